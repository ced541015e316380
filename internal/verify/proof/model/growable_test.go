package model

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

func (m *machine) newGrowable() bool {
	q := m.ownQueue()
	if q == nil || m.a.Info().PageSize == 0 || m.Options.NoGrow {
		return false
	}
	r, p := m.someRequest(q)
	r = alloc.Request{Queue: r.Queue, Pool: r.Pool, Size: m.between(1, 2*granule)}
	if other := pick(m.dice, m.pools); other != nil && other.exact {
		r.Pool, p = other.Pool, other
	}
	maxSize := r.Size + m.between(0, m.Largest)
	if m.Capacity <= smallDevice && m.oneIn(8) {
		maxSize += m.Capacity
	}
	m.logf("queue %d asks for a growable of %d bytes", q.id, r.Size)
	owed, alone, addresses := m.owed(p, r.Size), m.alone(), m.dev.Stats().Addresses
	start := time.Now()
	g, err := m.a.NewGrowable(m.ctx, r, maxSize)
	if m.checkGuarantee(owed, err); owed && alone && p.freed == 0 && !m.noteFaults() && time.Since(start) > 0 {
		m.failf("a guarantee has waited for %v, though none of its own memory was freed", time.Since(start))
	}
	if more := m.dev.Stats().Addresses - addresses; alone && more > roundUp(maxSize) {
		m.failf("a growable of up to %d bytes has taken %d addresses", maxSize, more)
	}
	if !m.refused(err) {
		b := m.receive(g.Buffer(), q, p, granule)
		b.growable, b.maxSize = g, maxSize
		m.checkGrown(b, r.Size)
	}
	return true
}

func (m *machine) grow() bool {
	i := slices.IndexFunc(m.buffers, func(b *buffer) bool { return b.Size() < b.maxSize })
	if i < 0 {
		return false
	}
	b := m.buffers[i]
	size := m.between(b.Size()+1, b.maxSize)
	m.growTo(b, size, m.owed(b.pool, size-b.Size()) && (!b.shrunk || !slices.ContainsFunc(m.graphs, (*graph).capturing)))
	return true
}

func (m *machine) growTo(b *buffer, size int64, owed bool) {
	m.logf("buffer %d grows to %d", b.id, size)
	before, checkCalls := b.Buffer, m.checkHopeless(alloc.DeviceLocal, size, b.pool)
	checkEvictions := m.checkRoomy(size-b.Size(), b.pool)
	err := b.growable.Grow(m.ctx, size)
	checkCalls()
	checkEvictions()
	m.checkGuarantee(owed, err)
	m.checkInPlace(b)
	if m.refused(err) {
		size = before.Size()
	}
	b.Buffer, b.tag = b.growable.Buffer(), 0
	m.checkGrown(b, size)
	if b.Addr() != before.Addr() {
		m.failf("buffer %d has moved", b.id)
	}
	m.count(b, (*tally).grow, b.Size()-before.Size())
	m.settle()
	m.enter(b)
}

func (m *machine) shrink() bool {
	i := slices.IndexFunc(m.buffers, func(b *buffer) bool { return b.growable != nil && b.Size() > granule })
	if i < 0 {
		return false
	}
	b := m.buffers[i]
	before, size := b.Size(), m.between(1, b.Size())
	m.logf("buffer %d shrinks to %d", b.id, size)
	m.checkInPlace(b)
	// Nobody else can have what is cut off under a hold, so it can be had back.
	regrows := !b.owner.closed && m.alone() && m.oneIn(2)
	if regrows {
		_, undo := m.guaranteeTheRest(m.local.live)
		defer undo()
		defer insistOn(m, b.owner.Hold)()
	}
	err := b.growable.Shrink(m.ctx, size)
	if errors.Is(err, alloc.ErrInvalid) && len(m.graphs) > 0 {
		return true
	}
	m.must(err)
	m.noteKept(b)
	b.Buffer, b.shrunk = b.growable.Buffer(), true
	m.checkGrown(b, size)
	m.count(b, (*tally).lose, before-b.Size())
	m.enter(b)
	if !regrows && b.Size() < before && m.alone() && m.oneIn(2) { // its pages may have gone by the time of a capture
		m.finishAll()
		m.newGrowable()
		if q := m.ownQueue(); q != nil && m.beginCaptureOn(q) && slices.Contains(m.buffers, b) {
			m.growTo(b, before, false)
		}
	}
	if regrows && b.Size() < before {
		m.growTo(b, before, m.local.live+before-b.Size()+m.guaranteed() <= m.Capacity && !m.twoBounds() || b.pool != nil && b.pool.Guaranteed)
	}
	return true
}

// guaranteeTheRest tries to leave little room, so that bytes which count twice are missed. The pool may be nil.
func (m *machine) guaranteeTheRest(taken int64) (_ *pool, undo func()) {
	ctx, cancel := m.briefly()
	defer cancel()
	opts := alloc.PoolOptions{Budget: max(1, m.Capacity-taken-m.guaranteed()-4*granule), Guaranteed: true}
	p, err := m.a.NewPool(context.WithValue(ctx, spareCache{}, true), opts)
	if m.refused(err) {
		return nil, func() {}
	}
	return &pool{Pool: p, PoolOptions: opts, exact: true}, func() { m.tolerate(p.Close()) }
}

// lose is remove for a part of a buffer.
func (t *tally) lose(bytes int64) {
	t.live, t.freedNow, t.freed = t.live-bytes, t.freedNow+bytes, t.freed+bytes
}

func (m *machine) checkGrown(b *buffer, size int64) {
	if b.Size() != roundUp(size) {
		m.failf("buffer %d has %d bytes, for a request of %d", b.id, b.Size(), size)
	}
}

func roundUp(size int64) int64 { return (size + granule - 1) &^ (granule - 1) }
