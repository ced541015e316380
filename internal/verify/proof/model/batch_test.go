package model

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
)

var (
	reusedInBatch  = expected("buffers that got memory of their own batch")
	flushedBatches = expected("batches flushed")
	batchWaiters   = expected("waits for room in a batch that had to flush it")
	unreadyBuffers = expected("GPU-first buffers that were not ready")
)

// A batch is an open command buffer that has its queue to itself. The device knows
// its kernels from the start, and reports whatever overtakes them.
type batch struct {
	buffers []*buffer // that it has allocated or touched
	flushes int
	// canFlush says that it has a function for that, and hoards that it has freed a
	// buffer of its queue since that was last called.
	canFlush, hoards bool
}

func (q *queue) batching() bool { return q.batch != nil }

func (m *machine) beginBatch() bool { return m.beginBatchOn(m.anyQueue()) }

func (m *machine) beginBatchOn(q *queue) bool {
	if q == nil || slices.ContainsFunc(m.waiters, func(w *waiter) bool { return w.queue == q }) {
		return false
	}
	// Ordering may hold work back, which a batch does not allow.
	older := pick(m.dice, m.buffers)
	if older != nil && older.stored && older.writable() {
		m.use(older, q)
		m.acquire(older, q)
	} else {
		older = nil
	}
	t := new(batch)
	var flush func() error
	if t.canFlush = m.oneIn(2); t.canFlush {
		flush = func() error {
			t.flushes, t.hoards = t.flushes+1, false
			return q.sim.Commit(q.Native())
		}
	}
	m.logf("queue %d begins a batch (flush: %t)", q.id, flush != nil)
	refused, err := m.beginUnlessHeld(q, func() error { return q.BeginBatch(flush) })
	if refused {
		return true
	}
	m.must(err)
	if q.batch = t; older != nil {
		m.encodeIn(q, older)
	}
	return true
}

// continueBatch adds to an open batch, or ends it.
func (m *machine) continueBatch() bool {
	i := slices.IndexFunc(m.queues, (*queue).batching)
	if i < 0 {
		return false
	}
	q := m.queues[i]
	switch b := pick(m.dice, q.batch.buffers); {
	case m.oneIn(8):
		m.endBatch(q)
	case b != nil && slices.Contains(m.buffers, b) && m.oneIn(2):
		m.expect(alloc.ErrBatchOpen, q.Fill(b.Buffer, 0))
		if !m.Sim.Unordered {
			m.must(q.sim.Encode(q.Native(), b.reading().access()))
			b.claims.Add(-1)
		}
		m.freeBuffer(b)
		q.batch.hoards = q.batch.hoards || b.owner == q
	case q.a == m.a && q.batch.canFlush && q.batch.hoards && m.oneIn(4):
		m.waitInBatch(q)
	case q.a == m.a && !m.full():
		m.allocInBatch(q)
	}
	return true
}

// waitInBatch has the batch's own goroutine wait for room in vain. It must not sit
// on the batch's frees meanwhile, as any other waiter may need them.
func (m *machine) waitInBatch(q *queue) {
	if cache, _ := m.cached(); len(cache) > 0 || len(m.held) > 0 || m.Options.NoGrow {
		return // room may appear
	}
	r := alloc.Request{Queue: q.Queue, Size: max(m.Capacity-m.local.live, 0) + 1, Wait: true}
	m.logf("the batch of queue %d waits for %d bytes", q.id, r.Size)
	ctx, cancel := m.briefly()
	defer cancel()
	_, err := m.requestInAnyForm(ctx, r)
	if !m.refused(err) {
		m.failf("%+v was served with %+v", r, m.local)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		if m.seen[batchWaiters]++; q.batch.hoards {
			m.failf("queue %d waits for room, but has not flushed its batch", q.id)
		}
	}
}

func (m *machine) allocInBatch(q *queue) {
	t := q.batch
	b := m.allocOn(q)
	if b == nil || q.batch != t || !slices.Contains(m.buffers, b) { // a recovery ends all batches
		return
	}
	if slices.ContainsFunc(t.buffers, func(old *buffer) bool { return old.freed && old.Addr() == b.Addr() }) {
		m.seen[reusedInBatch]++
	}
	m.acquire(b, q)
	m.encodeIn(q, b)
}

func (m *machine) encodeIn(q *queue, b *buffer) {
	m.logf("the batch of queue %d writes buffer %d", q.id, b.id)
	b.encoded, q.batch.buffers = true, append(q.batch.buffers, b)
	m.must(q.sim.Encode(q.Native(), m.writing(b).access()))
	b.claims.Add(-1)
}

func (m *machine) endBatch(q *queue) {
	m.commitBatch(q)
	m.must(q.EndBatch())
}

func (m *machine) commitBatch(q *queue) {
	m.logf("queue %d commits its batch", q.id)
	m.must(q.sim.Commit(q.Native()))
	for _, b := range q.batch.buffers {
		b.encoded = false
	}
	m.seen[flushedBatches] += int64(q.batch.flushes)
	q.batch = nil
}

// eachBatch calls end for the queues that have an open batch.
func (m *machine) eachBatch(end func(*queue)) {
	for _, q := range m.queues {
		if q.batching() {
			end(q)
		}
	}
}

// touchWhenNew has the CPU touch a new host-visible buffer as soon as it may.
func (m *machine) touchWhenNew(b *buffer) {
	if b.Kind() == alloc.DeviceLocal {
		return
	}
	if b.gpuFirst && !m.ready(b) {
		m.seen[unreadyBuffers]++
		ctx, cancel := m.briefly()
		defer cancel()
		if m.oneIn(2) {
			return
		} else if err := b.WaitReady(ctx); err != nil {
			if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, alloc.ErrCapturing) && !errors.Is(err, alloc.ErrBatchOpen) {
				m.tolerate(err)
			}
			return
		}
	}
	m.touchOnHost(b)
}

func (m *machine) ready(b *buffer) bool {
	ready, err := b.Ready()
	m.tolerate(err)
	return ready
}
