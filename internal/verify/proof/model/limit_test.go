package model

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var (
	overdrafts      = expected("limits set below what is reserved")
	refusedLimits   = expected("limits refused for a guarantee")
	repeatedLimits  = expected("refused limits repeated once all work had finished")
	hurriedLimits   = expected("limits whose context ended")
	judgedOverdraft = expected("overdrafts checked to have no idle memory")
)

// moveLimit makes the capacity anything from a third of the first limit to all of it.
func (m *machine) moveLimit() bool {
	limit := m.movableLimit()
	if limit == 0 {
		if m.Options.NoGrow { // the reserve stays the limit
			m.must(m.a.SetLimit(m.ctx, m.between(m.fixed, m.Capacity)))
		}
		return m.Options.NoGrow
	}
	if m.Capacity == limit || m.oneIn(4) {
		limit = max(m.between(limit/3/miB, limit/miB)*miB, m.leastLimit())
	}
	if len(m.pools) < maxPools && m.oneIn(2) {
		m.openPool(alloc.PoolOptions{Budget: 2 * granule, Guaranteed: true})
	}
	if m.guaranteed() > 0 && m.oneIn(2) { // the guarantees need the room of a buffer that still has work
		m.freeAfterUse()
		needed := m.occupied(extentsOf(m.liveOf(true), nil)) + m.guaranteed() + m.hostShare()
		limit = min(max(roundUp(needed)+m.between(0, 2)*miB, m.movableLimit()/3, m.leastLimit()), m.Capacity)
	} else if owed, _ := m.owedInPages(); owed > 0 && m.Faults { // the guarantee needs a release, which fails
		limit = min(max((m.limited().Reserved+owed-1)/miB*miB, m.movableLimit()/3, m.leastLimit()), m.Capacity)
		m.faults.arm(memoryMethods, 0, 1, errInjected)
	}
	if m.oneIn(4) {
		m.hurryLimit(limit)
	} else {
		m.setLimit(limit)
	}
	return true
}

// hurryLimit gives SetLimit no time, or less than a rival's growth spends in the driver.
func (m *machine) hurryLimit(limit int64) {
	ctx, cancel := m.briefly()
	defer cancel()
	if m.oneIn(3) {
		cancel()
	} else if m.alone() && !m.inspects() && !m.sleeping {
		m.dev.slow.Store(true)
		defer time.Sleep(2 * brief) // the slow call may be one that sheds memory
		defer m.dev.slow.Store(false)
		m.startRival(nil, m.someSize())
		synctest.Wait()
	}
	m.setLimitUntil(ctx, limit)
}

// freeAfterUse frees a new buffer of any form that a peer, or else any queue, has written.
func (m *machine) freeAfterUse() {
	q, user := m.ownQueue(), m.anyQueue()
	if i := slices.IndexFunc(m.queues, func(q *queue) bool { return q.a != m.a && q.running() }); i >= 0 {
		user = m.queues[i]
	}
	if q == nil || user == nil {
		return
	}
	buf, err := m.requestInAnyForm(m.ctx, alloc.Request{Queue: q.Queue, Size: m.between(granule, m.Largest)})
	if m.noteEvictions(); m.refused(err) {
		return
	}
	b := m.receive(buf, q, nil, 0)
	m.touch(b, user, true)
	m.freeBuffer(b)
	yield(m.IntN(8))
}

// movableLimit returns the first value of the total limit, or else of the limit, or 0.
func (s setup) movableLimit() int64 {
	if s.Options.NoGrow {
		return s.Options.TotalLimit
	}
	return cmp.Or(s.Options.TotalLimit, s.Options.Limit)
}

func (m *machine) leastLimit() int64 { return max(m.Options.Reserve, m.fixed) }

// crowdReserve lowers the total limit to about a NoGrow reserve, which shares no room with other kinds.
func (m *machine) crowdReserve() bool {
	q := m.ownQueue()
	if q == nil || !m.Options.NoGrow || m.Options.TotalLimit == 0 || len(m.waiters) > 0 {
		return false
	}
	m.flush()
	m.setLimit(m.fixed + m.between(0, 2)*m.Options.HostLimit/2)
	if m.settle(); m.oneIn(2) {
		m.sendOff(&waiter{queue: q, request: alloc.Request{Queue: q.Queue, Size: m.fixed}})
		m.rest()
		m.sendOff(&waiter{queue: q, request: alloc.Request{Queue: q.Queue, Size: m.between(1, kiB), Kind: alloc.HostVisible}})
		return m.serveWaiters()
	}
	rest := m.left(alloc.DeviceLocal) - m.guaranteed()
	if rest <= 0 || m.parks() || len(m.graphs) > 0 || m.peer != nil || m.twoBounds() {
		return true
	}
	ctx, cancel := m.briefly()
	defer cancel()
	p, err := m.a.NewPool(ctx, alloc.PoolOptions{Budget: rest, Guaranteed: true})
	if m.checkGuarantee(true, err); !m.refused(err) {
		m.tolerate(p.Close())
	}
	return true
}

// limited returns the counters that the limit applies to.
func (m *machine) limited() alloc.Usage {
	if m.Options.TotalLimit != 0 {
		return m.a.Stats().Total
	}
	return m.a.Stats().Device
}

func (m *machine) setLimit(limit int64) { m.setLimitUntil(m.ctx, limit) }

func (m *machine) setLimitUntil(ctx context.Context, limit int64) {
	m.logf("the limit moves to %d", limit)
	for _, w := range m.waiters {
		w.overLimit = false
	}
	set := m.a.SetLimit
	if m.Options.TotalLimit != 0 {
		set = m.a.SetTotalLimit
	}
	alone := m.alone()
	err := set(ctx, limit)
	if errors.Is(err, alloc.ErrOutOfMemory) && alone && !m.noteFaults() && !slices.ContainsFunc(m.graphs, (*graph).capturing) && m.limited().Limit != limit {
		m.mendDrivers()
		m.finishAll()
		m.must(m.a.Trim(m.ctx))
		if m.seen[repeatedLimits]++; set(m.ctx, limit) == nil {
			m.failf("a limit is set once all work has finished and after a Trim, but got %w", err)
		}
	}
	if m.awaitRival(); ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		m.seen[hurriedLimits]++
		if err = nil; m.limited().Limit != limit {
			if now := m.limited(); now.Limit != m.Capacity {
				m.failf("from %d to %d, a call that gave up has left %+v", m.Capacity, limit, now)
			}
			return
		}
	}
	switch now := m.limited(); {
	case errors.Is(err, alloc.ErrOutOfMemory) && !errors.Is(err, errInjected):
		m.seen[refusedLimits]++
		waits := slices.ContainsFunc(m.waiters, func(w *waiter) bool { return w.queue == nil })
		if now.Limit != m.Capacity || limit >= m.Capacity || !waits && !slices.ContainsFunc(m.pools, func(p *pool) bool { return p.Guaranteed }) {
			m.failf("from %d to %d, with %+v: %w", m.Capacity, limit, now, err)
		}
	case now.Limit == limit:
		m.tolerate(err)
		if _, owed := m.owedInPages(); alone && limit < m.Capacity && owed > 0 && now.Reserved+owed > limit {
			m.failf("the limit has moved to %d, but %d bytes are reserved and %d guaranteed", limit, now.Reserved, owed)
		}
		// Waiters may have grown into the old limit just before it moved.
		if m.Capacity, m.mayHold = limit, max(limit, now.Reserved); now.Reserved > limit {
			m.seen[overdrafts]++
		}
	default:
		m.expect(errInjected, err)
	}
}

// owedInPages returns what the exact guarantees surely still cover, and how much of that cannot
// be reserved already: pages that a pool has freed count towards its guarantee while their work runs.
func (m *machine) owedInPages() (bytes, unreserved int64) {
	for _, p := range m.pools {
		if m.owed(p, 0) && (m.peer == nil || p.allocs == 0) { // what a peer has used is parked
			bytes, unreserved = bytes+p.Budget-p.live, unreserved+max(p.Budget-p.live-p.freed, 0)
		}
	}
	return bytes, unreserved
}

// checkOverdraft checks that nothing is taken beyond the limit, and nothing kept
// there without a reason.
func (m *machine) checkOverdraft() {
	if m.movableLimit() == 0 {
		return
	}
	held := m.limited().Reserved
	if held > max(m.Capacity, m.mayHold) {
		m.failf("%d bytes are held, up from %d, under a limit of %d", held, m.mayHold, m.Capacity)
	}
	m.mayHold = held
	if held <= m.Capacity || m.Faults || m.peer != nil || len(m.graphs) > 0 || m.dev.Stats().Unfinished > 0 || m.parks() || len(m.stalls) > 0 {
		return
	}
	m.seen[judgedOverdraft]++
	m.must(m.a.TrimTo(m.ctx, 0))
	if now := m.limited().Reserved; now != held {
		m.failf("%d idle bytes were kept over the limit", held-now)
	}
}

func (m *machine) trimBesideStall() bool {
	if q := m.ownQueue(); q != nil && q.running() {
		m.stallQueue(q)
		defer m.unstall()
	}
	return m.trimTo()
}

func (m *machine) trimTo() bool {
	most := m.between(0, m.Capacity)
	m.logf("trim to %d", most)
	before, overdrawn := m.dev.Stats().Held, m.limited().Reserved > m.Capacity
	start, alone := time.Now(), m.alone() && !m.Faults && !m.inspects() && !m.parks() && len(m.graphs) == 0
	m.tolerate(m.a.TrimTo(m.ctx, most))
	if alone && time.Since(start) > 0 && m.dev.Stats().Held == before {
		m.failf("a trim to %d has waited for a stalled queue, and given nothing back", most)
	}
	if quiet := len(m.held)+len(m.waiters) == 0 && !overdrawn && !m.Faults && !m.shares; quiet && before <= most && m.dev.Stats().Held != before && m.Options.IdleTimeout == 0 {
		m.failf("a trim to %d gave back some of %d", most, before)
	}
	return true
}
