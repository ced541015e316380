package model

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/alloc"
)

var (
	evictions        = expected("buffers freed by a pressure callback")
	sparesOffered    = expected("graphs, guarantees and pools that a pressure callback may give up")
	hopelessRequests = expected("requests that can never fit, checked to evict nothing")
)

// spareCache marks the context of a request for which the callback frees nothing.
type spareCache struct{}

// cacheBuffer hands a buffer over to the pressure callback, which may then free
// it for any request and on any goroutine.
func (m *machine) cacheBuffer() bool {
	const maxCached = 3
	b := pick(m.dice, m.buffers)
	m.mu.Lock()
	defer m.mu.Unlock()
	// With inspection a free waits, and the counters would be read in its midst.
	if b == nil || !b.stored || b.born != nil || len(m.cache) == maxCached || m.inspects() {
		return false
	}
	m.logf("buffer %d is cached", b.id)
	m.buffers, m.cache = without(m.buffers, b), append(m.cache, b)
	return true
}

func (m *machine) evict(ctx context.Context, _ *alloc.OutOfMemoryError) (retry bool) {
	if m.giveUpSpare() {
		return true
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pressed++; len(m.cache) == 0 || ctx.Value(spareCache{}) != nil {
		return false
	}
	b := m.cache[0]
	b.claims.Add(-1)
	if m.a.Free(b.Buffer) != nil { // the allocator is closing, or else the recount will tell
		b.claims.Add(1)
		return false
	}
	m.cache, m.evicted = m.cache[1:], append(m.evicted, b)
	return true
}

// spareKinds take size bytes of room, which the callback can give up without freeing a buffer.
// One that gets no room returns nil, as giving that up would be no progress.
var spareKinds = []func(m *machine, size int64) (giveUp func() error){
	func(m *machine, size int64) func() error {
		ctx, cancel := m.briefly()
		defer cancel()
		p, err := m.a.NewPool(ctx, alloc.PoolOptions{Budget: size, Guaranteed: true})
		if m.refused(err) {
			return nil
		}
		return p.Close
	},
	func(m *machine, size int64) func() error {
		if m.Sim.Unordered {
			return nil
		}
		g := insistOn(m, m.scout.BeginCapture)
		buf, err := m.a.Alloc(m.scout, size)
		if m.refused(err) {
			m.must(errors.Join(g.End(), g.Close()))
			return nil
		}
		m.local.add(size)
		m.must(errors.Join(m.a.Free(buf), g.End()))
		m.local.remove(size)
		return g.Close
	},
	func(m *machine, size int64) func() error {
		if !m.paged() || m.Options.NoGrow || m.Sim.MaxAddresses != 0 {
			return nil
		}
		p := insistOn(m, func() (*alloc.Pool, error) { return m.a.NewPool(m.ctx, alloc.PoolOptions{}) })
		m.sparePools = append(m.sparePools, p)
		buf, err := m.askForGrowable(m.ctx, alloc.Request{Queue: m.scout, Size: size, Pool: p})
		if m.refused(err) {
			return nil
		}
		m.local.add(buf.Size())
		m.local.remove(buf.Size())
		return func() error { return p.Sleep(m.ctx, alloc.DropContents) }
	},
}

// fillWithSpares takes about size bytes in more parts than a request retries without progress.
func (m *machine) fillWithSpares(size int64) {
	const parts = 6
	m.mendDrivers()
	var spares []func() error
	for range parts {
		if giveUp := pick(m.dice, spareKinds)(m, max(size/parts, 1)); giveUp != nil {
			spares = append(spares, giveUp)
		}
	}
	m.logf("the callback may give up %d graphs, guarantees and pools", len(spares))
	m.seen[sparesOffered] += int64(len(spares))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spares = spares
}

func (m *machine) dropSpares() {
	for m.giveUpSpare() {
	}
	for _, p := range m.sparePools {
		m.must(p.Close())
	}
	m.sparePools = nil
}

func (m *machine) giveUpSpare() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.spares) == 0 {
		return false
	}
	giveUp := m.spares[0]
	m.spares, m.pressed = m.spares[1:], m.pressed+1
	return giveUp() == nil // or else the next request will tell
}

func (m *machine) noteEvictions() {
	m.mu.Lock()
	evicted := m.evicted
	m.evicted = nil
	m.mu.Unlock()
	for _, b := range evicted {
		m.logf("buffer %d was freed under pressure", b.id)
		m.seen[evictions]++
		b.givenUp = true
		m.noteFreed(b)
	}
}

// cached returns the buffers that the callback has yet to free, and how often it has been called.
func (m *machine) cached() (buffers []*buffer, calls int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.cache, m.pressed
}

// checkHopeless is for a call that asks for a buffer of size bytes in all. If no free
// could make room for that, the function that it returns checks that none was asked for.
func (m *machine) checkHopeless(kind alloc.Kind, size int64, p *pool) (after func()) {
	most := m.Capacity
	if kind != alloc.DeviceLocal {
		most = m.Options.HostLimit
	}
	if p != nil && p.Budget != 0 {
		most = min(most, p.Budget)
	}
	if size <= most || !m.alone() {
		return func() {}
	}
	_, before := m.cached()
	return func() {
		m.seen[hopelessRequests]++
		if _, calls := m.cached(); calls != before {
			m.failf("%d bytes can never fit in %d, but the pressure callback was called", size, most)
		}
	}
}

// checkRoomy is for a call that needs size bytes in one place. It may be refused that, but if
// there is room, the function that it returns checks that nothing was evicted.
func (m *machine) checkRoomy(size int64, p *pool) (after func()) {
	if p.lacks(roundUp(size)) || !m.alone() || !m.roomy(alloc.Request{Size: size}) {
		return func() {}
	}
	_, before := m.cached()
	return func() {
		if _, calls := m.cached(); calls != before && !m.noteFaults() {
			m.failf("%d bytes have room, but the pressure callback was called", size)
		}
	}
}

// emptyCache takes the cached buffers back.
func (m *machine) emptyCache() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, b := range m.cache {
		b.tag, m.buffers = 0, append(m.buffers, b)
	}
	m.cache = nil
}
