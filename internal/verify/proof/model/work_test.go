package model

import (
	"bytes"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

// A kernel touches all of a buffer, on which it has a claim until it is launched.
type kernel struct {
	buffer        *buffer
	handle        alloc.Buffer // at its size then
	expect, write byte         // 0 for neither
}

func (m *machine) newTag() byte { return byte(1 + m.IntN(254)) }

func (b *buffer) reading() kernel {
	b.claims.Add(1)
	return kernel{buffer: b, handle: b.Buffer, expect: b.tag}
}

// writing returns a kernel that writes a new tag.
func (m *machine) writing(b *buffer) kernel {
	k := b.reading()
	b.tag = m.newTag()
	k.expect, k.write = 0, b.tag
	return k
}

func (k kernel) run(sim *alloctest.Sim, native uintptr) error { return sim.Launch(native, k.access()) }

func (k kernel) access() alloctest.Access {
	access := alloctest.Access{Addr: k.handle.Addr(), Size: k.handle.Size()}
	switch {
	case k.write != 0:
		access.Mode, access.Value = alloctest.Write, k.write
	case k.expect != 0:
		access.Mode, access.Value = alloctest.Expect, k.expect
	}
	return access
}

func (m *machine) launch(q *queue, k kernel) {
	m.submit(q, func() error { return k.run(q.sim, q.Native()) }, &task{always: func() { k.buffer.claims.Add(-1) }})
}

func (m *machine) use(b *buffer, q *queue) {
	if q != b.owner && (!slices.Contains(b.users, q) || b.born != nil) { // a Use in a capture orders only the graph
		b.users = append(without(b.users, q), q)
		if !q.batching() && m.oneIn(4) {
			m.insist(func() error { return m.transferNothing(b, q) })
		} else {
			m.insist(func() error { return b.owner.a.Use(q.Queue, b.Buffer) })
		}
	}
}

// transferNothing implies Use, like any transfer.
func (m *machine) transferNothing(b *buffer, q *queue) error {
	none, err := b.Slice(0, 0)
	m.must(err)
	switch how := m.IntN(3); {
	case how == 0 && q.running():
		return q.Upload(m.ctx, b.Buffer, nil)
	case how == 1:
		return q.Copy(alloc.Buffer{}, none)
	}
	return q.Fill(none, 0)
}

func (b *buffer) writable() bool {
	return !b.encoded && !slices.ContainsFunc(b.touchers, func(q *queue) bool { return !q.orderable() })
}

// acquire orders q after all work on the writable buffer b.
func (m *machine) acquire(b *buffer, q *queue) {
	for _, other := range b.touchers {
		m.order(other, q)
	}
	b.writer, b.touchers, b.launched, b.awaiter = q, append(b.touchers[:0], q), false, nil
}

// share orders q after the last write to the writable buffer b.
func (m *machine) share(b *buffer, q *queue) {
	b.launched, b.awaiter = false, nil
	reads := slices.Contains(b.touchers, q)
	if b.writer != nil && (!reads || b.writer == q) {
		m.order(b.writer, q)
	}
	if !reads {
		b.touchers = append(b.touchers, q)
	}
}

func (m *machine) kernel() bool {
	q, b := m.anyQueue(), pick(m.dice, m.buffers)
	if q == nil || b == nil || !b.writable() {
		return false
	}
	// Every wait of the program's could hide one that the allocator forgot.
	if mine := pick(m.dice, b.touchers); mine != nil && !mine.closed && m.oneIn(2) {
		q = mine
	}
	m.touch(b, q, len(b.touchers) == 0 && !m.oneIn(3) || m.oneIn(4))
	return true
}

func (m *machine) touch(b *buffer, q *queue, write bool) {
	if m.trace != nil {
		m.trace("queue %d touches buffer %d (write: %t)", q.id, b.id, write)
	}
	m.use(b, q)
	if write {
		m.acquire(b, q)
		m.launch(q, m.writing(b))
	} else {
		m.share(b, q)
		m.launch(q, b.reading())
	}
}

// transfer fills or copies, which needs no Use.
func (m *machine) transfer() bool {
	q, dst, src := m.anyQueue(), pick(m.dice, m.buffers), pick(m.dice, m.buffers)
	if q == nil || dst == nil || !dst.writable() || !src.writable() {
		return false
	}
	m.acquire(dst, q)
	dst.copied, src.copied = true, true
	if src == dst || src.Size() < dst.Size() {
		m.logf("queue %d fills buffer %d", q.id, dst.id)
		dst.tag = m.newTag()
		m.insist(func() error { return q.Fill(dst.Buffer, dst.tag) })
		return true
	}
	m.logf("queue %d copies buffer %d to %d", q.id, src.id, dst.id)
	part, err := src.Slice(m.between(0, src.Size()-dst.Size()), dst.Size())
	m.must(err)
	m.share(src, q)
	dst.tag = src.tag
	m.insist(func() error { return q.Copy(dst.Buffer, part) })
	return true
}

func (m *machine) checkBytes(b *buffer, data []byte) {
	if b.tag != 0 && bytes.Count(data, []byte{b.tag}) != len(data) {
		m.failf("buffer %d has lost its contents", b.id)
	}
}

// await waits on the host for all work on a buffer, and then touches it there.
func (m *machine) await() bool {
	m.flush()
	b := pick(m.dice, m.buffers)
	if b == nil || !b.writable() || len(b.touchers) == 0 {
		return false
	}
	m.logf("the host awaits buffer %d", b.id)
	for _, q := range b.touchers {
		switch {
		case q.closed:
			m.insist(func() error { return q.last.Wait(m.ctx) })
		case m.oneIn(3):
			p := m.signal(q)
			if err := p.Timeline.Wait(m.ctx, p.Value); err != nil {
				m.tolerate(err)
				return true
			}
		case m.oneIn(2):
			m.pollEvent(q)
		default:
			m.synchronize(q)
		}
	}
	b.writer, b.touchers = nil, b.touchers[:0]
	if b.Kind() != alloc.DeviceLocal {
		m.touchOnHost(b)
	}
	return true
}

// synchronize checks that a signal has been delivered by the time its work is known to have finished.
func (m *machine) synchronize(q *queue) {
	if m.oneIn(4) {
		m.signal(q)
	}
	m.insist(func() error { return q.Synchronize(m.ctx) })
	if value, err := q.timeline.Value(); value != q.signalled && err == nil {
		m.failf("queue %d is synchronized, but has signalled only %d of %d", q.id, value, q.signalled)
	}
}

func (m *machine) pollEvent(q *queue) {
	e := insistOn(m, q.Record)
	for done := false; !done; q.sim.Finish(q.Native(), 4) {
		if done = insistOn(m, e.Done); !done && len(m.held) > 0 {
			time.Sleep(time.Millisecond) // a worker may be waiting for the clock
		}
	}
	m.tolerate(e.Close())
}

// touchOnHost checks and rewrites the bytes of b. The device cannot see the host,
// so a kernel that is ordered after nothing races in its place.
func (m *machine) touchOnHost(b *buffer) {
	data, err := b.Bytes()
	m.must(err)
	m.checkBytes(b, data)
	m.must(m.writing(b).run(m.dev.Sim, m.probe))
	b.claims.Add(-1)
	m.dev.Finish(m.probe, -1)
	m.checkBytes(b, data)
}
