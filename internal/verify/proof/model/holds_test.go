package model

import "slices"

var (
	overtakenBatches = expected("held work committed ahead of a batch")
	holdsInCaptures  = expected("holds ended during a capture")
)

// An encoder is an open command buffer: work that the program holds back itself.
type encoder struct {
	release func()
	kernels []kernel
}

func (m *machine) openEncoder(q *queue) {
	if q.encoder == nil {
		m.logf("queue %d opens a hold", q.id)
		release := insistOn(m, q.Hold)
		q.holds.Add(1)
		q.encoder = &encoder{release: func() { release(); q.holds.Add(-1) }}
	}
}

// hold opens a command buffer, and leaves it empty. The queue may have a batch or a capture.
func (m *machine) hold() bool {
	m.openEncoder(pick(m.dice, m.queues))
	return true
}

func (m *machine) encode() bool { return m.encodeOn(m.anyQueue(), pick(m.dice, m.buffers)) }

func (m *machine) encodeOn(q *queue, b *buffer) bool {
	if q == nil || b == nil || !b.stored || !b.writable() {
		return false
	}
	m.openEncoder(q)
	m.logf("queue %d encodes a write of buffer %d", q.id, b.id)
	m.use(b, q)
	m.acquire(b, q)
	b.encoded = true
	q.encoder.kernels = append(q.encoder.kernels, m.writing(b))
	return true
}

func (m *machine) commit() bool {
	i := slices.IndexFunc(m.queues, (*queue).mayCommit)
	if i >= 0 {
		m.commitEncoder(m.queues[i])
	}
	return i >= 0
}

func (q *queue) encoding() bool { return q.encoder != nil }

// mayCommit reports whether q has an encoder, none of whose kernels would be captured.
func (q *queue) mayCommit() bool {
	return q.encoding() && (q.capture == nil || len(q.encoder.kernels) == 0)
}

func (m *machine) commitEncoder(q *queue) {
	m.launchEncoded(q)
	m.logf("queue %d ends its hold", q.id)
	release := q.encoder.release
	if q.encoder = nil; q.running() {
		m.submit(q, nil, &task{always: release})
		return
	}
	if release(); q.capture != nil {
		m.seen[holdsInCaptures]++
	}
}

// launchEncoded commits the kernels of q's encoder, and leaves its hold open.
func (m *machine) launchEncoded(q *queue) {
	m.logf("queue %d commits", q.id)
	for _, k := range q.encoder.kernels {
		if k.buffer.encoded = false; !q.batching() {
			m.launch(q, k)
			continue
		}
		m.seen[overtakenBatches]++
		m.must(k.run(q.sim, q.Native()))
		k.buffer.claims.Add(-1)
	}
	q.encoder.kernels = nil
}

func (m *machine) overlap() bool { return m.overlapOn(m.anyQueue()) }

// overlapOn frees a buffer under a hold that ends during a later batch or capture.
// A batch must not keep that memory from Trim, which does nothing during a capture.
func (m *machine) overlapOn(q *queue) bool {
	b, judged := pick(m.dice, m.buffers), m.trimFreesAll()
	if !m.encodeOn(q, b) {
		return false
	}
	if m.freeBuffer(b); m.oneIn(2) { // a mark from before the held work, of which a peer learns nothing
		m.tolerate(insistOn(m, q.Record).Close())
	}
	if m.settle(); q.a == m.a && m.oneIn(3) {
		m.beginCaptureOn(q)
	} else {
		m.beginBatchOn(q)
	}
	if m.oneIn(2) { // the queue gets a mark from before the held work
		m.tolerate(m.a.Trim(m.ctx))
	}
	if !q.mayCommit() {
		return true
	}
	if m.commitEncoder(q); judged && q.batching() && len(m.held) == 0 && !m.noteFaults() && m.oneIn(2) {
		m.mendDrivers()
		m.checkTrim()
	}
	return true
}
