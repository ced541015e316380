package model

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

const (
	maxWaiters = 4
	// ownQueueWait is longer than a request waits for its own queue, to save memory.
	ownQueueWait = 250 * time.Millisecond
)

var (
	waitersServed    = expected("waiters served after a wait")
	waitersCancelled = expected("waiters cancelled")
	waitersClosed    = expected("waiters ended by a Close")
	waitersInLine    = expected("waiters that came behind another")
	waitersJudged    = expected("waiters found to have no room")
)

// A waiter is a request with Wait, or a guaranteed pool, on a goroutine of its own.
type waiter struct {
	id      int
	request alloc.Request
	queue   *queue // nil if it is for a guarantee of request.Size
	pool    *pool
	// overLimit and overBudget say what surely refused it when it arrived.
	overLimit, overBudget bool
	overTotal             bool // and overLimit is the total's doing alone
	cancel                context.CancelFunc
	cancelled, waited     bool

	done      atomic.Bool // the fields below are set
	buffer    alloc.Buffer
	guarantee *alloc.Pool
	err       error
}

func (m *machine) startWaiter() bool {
	q := m.ownQueue()
	if q == nil || len(m.waiters) == maxWaiters {
		return false
	}
	w := &waiter{queue: q}
	w.request, w.pool = m.someRequest(q)
	r := &w.request
	if r.Kind == alloc.DeviceLocal && m.Capacity <= smallDevice && m.oneIn(2) {
		r.Size = min(max(m.Capacity-m.local.live, 0)+m.between(1, m.Largest), m.Capacity*3/4)
		if len(m.pools) < maxPools && m.oneIn(6) {
			w.queue, w.pool, *r = nil, nil, alloc.Request{Size: r.Size}
		}
	} else if m.Options.TotalLimit != 0 && m.host.live > 0 {
		w.pool, *r = nil, alloc.Request{Queue: q.Queue, Size: m.Options.HostLimit - m.host.live + 1, Kind: alloc.HostVisible}
	}
	if m.sendOff(w); m.Options.TotalLimit != 0 || m.oneIn(2) {
		m.followWaiters(q)
	}
	return true
}

// followWaiters sends a request that needs little room after the others. Its pool may then close.
func (m *machine) followWaiters(q *queue) {
	if m.settle(); len(m.waiters) == 0 || len(m.waiters) == maxWaiters {
		return
	}
	r, p := alloc.Request{Queue: q.Queue, Size: m.between(1, kiB)}, pick(m.dice, m.pools)
	if m.Options.TotalLimit != 0 && m.waiters[0].request.Kind == alloc.DeviceLocal || m.oneIn(4) {
		r.Kind = alloc.HostVisible
	}
	if p == nil || p.Guaranteed {
		p = nil
	} else {
		r.Pool = p.Pool
	}
	m.sendOff(&waiter{queue: q, pool: p, request: r})
	if m.settle(); p != nil && len(m.held) == 0 && m.oneIn(2) {
		m.emptyPool(p, true)
	} else if m.Options.TotalLimit != 0 {
		m.serveWaiters()
	}
}

// crowdPool has a request wait for a pool's budget, and a small one come after it.
func (m *machine) crowdPool() bool {
	q, p := m.ownQueue(), pick(m.dice, m.pools)
	if q == nil || p == nil || p.exact || p.Budget == 0 || p.live == 0 || len(m.waiters)+2 > maxWaiters {
		return false
	}
	for _, size := range []int64{p.Budget - p.live + 1, m.between(1, kiB)} {
		m.sendOff(&waiter{queue: q, pool: p, request: alloc.Request{Queue: q.Queue, Size: size, Pool: p.Pool}})
		m.rest()
	}
	m.settle()
	if i := slices.IndexFunc(m.buffers, func(b *buffer) bool { return b.pool == p }); i >= 0 && m.oneIn(2) {
		m.freeBuffer(m.buffers[i])
		m.serveWaiters()
	} else if tooLow := max(p.Budget-p.live, 0) / miB * miB; m.movableLimit() != 0 && tooLow >= max(miB, m.leastLimit()) && tooLow < m.Capacity {
		before := m.Capacity
		m.flush()
		m.setLimit(tooLow)
		m.serveWaiters()
		m.setLimit(before)
	}
	return true
}

func (m *machine) sendOff(w *waiter) {
	m.names++
	r := &w.request
	w.id, r.Wait = m.names, true
	if cache, _ := m.cached(); len(cache) == 0 && len(m.held) == 0 && m.rival == nil { // or room may appear at once
		w.overBudget = w.pool.lacks(r.Size)
		w.overLimit = r.Kind == alloc.DeviceLocal && m.local.live+r.Size > m.Capacity && (w.pool == nil || w.pool.Budget == 0)
		w.overTotal = m.sharesTotal() && !m.twoBounds()
	}
	if slices.ContainsFunc(m.waiters, w.behind) {
		m.seen[waitersInLine]++
	}
	m.logf("waiter %d asks for %+v (guarantee: %t)", w.id, *r, w.queue == nil)
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(m.ctx)
	m.waiters = append(m.waiters, w)
	go func() {
		defer w.done.Store(true)
		if w.queue == nil {
			w.guarantee, w.err = m.a.NewPool(ctx, w.poolOptions())
		} else {
			w.buffer, w.err = m.a.AllocWith(ctx, w.request)
		}
	}()
}

func (w *waiter) poolOptions() alloc.PoolOptions {
	return alloc.PoolOptions{Budget: w.request.Size, Guaranteed: true}
}

// behind reports whether w must not be served before earlier.
func (w *waiter) behind(earlier *waiter) bool {
	if earlier.overBudget {
		return w.pool == earlier.pool && earlier.pool.lacks(earlier.request.Size-w.buffer.Size())
	}
	return earlier.overLimit && (w.request.Kind == alloc.DeviceLocal || earlier.overTotal) && (w.pool == nil || !w.pool.Guaranteed)
}

// mayWaitFor reports whether earlier is a reason for w to wait: they share a
// budget, or they share a limit and nothing else holds earlier up.
func (w *waiter) mayWaitFor(earlier *waiter) bool {
	return w.pool != nil && w.pool == earlier.pool && w.pool.Budget != 0 || w.sharesLimit(earlier) && !earlier.pool.lacks(earlier.request.Size)
}

func (w *waiter) sharesLimit(other *waiter) bool {
	return (w.request.Kind == alloc.DeviceLocal) == (other.request.Kind == alloc.DeviceLocal)
}

// doomed reports whether something has happened that has to end the wait.
func (w *waiter) doomed() bool {
	return w.cancelled || w.pool != nil && w.pool.closed || w.queue != nil && w.queue.closed
}

func (m *machine) cancelWaiter() bool {
	w := pick(m.dice, m.waiters)
	if w != nil {
		m.logf("waiter %d is cancelled", w.id)
		w.cancelled = true
		w.cancel()
	}
	return w != nil
}

func (m *machine) cancelWaiters() {
	for _, w := range m.waiters {
		w.cancelled = true
		w.cancel()
	}
	m.rest()
}

// noteWaiters takes the results of those that have returned. All must be at rest.
func (m *machine) noteWaiters() {
	if slices.ContainsFunc(m.waiters, func(w *waiter) bool { return w.doomed() && !w.cancelled && !w.done.Load() }) {
		time.Sleep(ownQueueWait)
		synctest.Wait()
	}
	var waiting []*waiter
	for _, w := range m.waiters {
		if w.done.Load() {
			m.noteWaiter(w, waiting)
		} else if w.waited, waiting = true, append(waiting, w); w.doomed() {
			m.failf("waiter %d goes on waiting after its context, its pool or its queue has ended", w.id)
		}
	}
	m.waiters = waiting
}

func (m *machine) noteWaiter(w *waiter, earlier []*waiter) {
	m.logf("waiter %d returns %v", w.id, w.err)
	w.cancel()
	switch {
	case w.cancelled && errors.Is(w.err, context.Canceled):
		m.seen[waitersCancelled]++
		m.failures++
		return
	case w.doomed() && errors.Is(w.err, alloc.ErrClosed):
		m.seen[waitersClosed]++
		m.interrupted = true
		return
	case w.waited && errors.Is(w.err, alloc.ErrOutOfMemory) && !w.cancelled && !m.Faults && m.plain(w.request):
		m.failf("waiter %d gave up: %w", w.id, w.err)
	case m.refused(w.err):
		return
	}
	if w.waited {
		m.seen[waitersServed]++
	}
	if w.queue == nil {
		m.addPool(w.guarantee, w.poolOptions())
	} else {
		b := m.addBuffer(w.buffer, w.queue, w.pool)
		b.gpuFirst = w.request.GPUFirst
		m.admit(b, w.request.Align)
		m.arrived = append(m.arrived, b)
	}
	if i := slices.IndexFunc(earlier, w.behind); i >= 0 {
		m.failf("waiter %d has overtaken waiter %d", w.id, earlier[i].id)
	}
}

// enterWaiters enters the waiters' buffers in the ledger, once skipped work has given up its claims.
func (m *machine) enterWaiters() {
	for _, b := range m.arrived {
		m.touchWhenNew(b)
		m.enter(b)
	}
	m.arrived = m.arrived[:0]
}

// crowdsTotal reports whether w may have to wait for an earlier waiter of another kind, as
// the total might not leave that kind all of its own limit.
func (m *machine) crowdsTotal(w *waiter, earlier []*waiter) bool {
	r := w.request
	competes := func(e *waiter) bool { return !w.sharesLimit(e) && !e.pool.lacks(e.request.Size) }
	switch {
	case !m.sharesTotal() || !slices.ContainsFunc(earlier, competes):
		return false
	case m.Sim.Unified:
		return true
	}
	local := m.ownLimit(alloc.DeviceLocal)
	if r.Kind == alloc.DeviceLocal { // it may start a page or a chunk
		local = m.dev.Stats().Held + m.guaranteed() + r.Size + r.Align + m.Options.TotalLimit/16 + granule
	}
	return local+m.Options.HostLimit > m.Capacity
}

// serveWaiters lets the GPU catch up and time pass, after which the first waiter
// of each line must lack room.
func (m *machine) serveWaiters() bool {
	if len(m.waiters) == 0 {
		return false
	}
	m.flush()
	time.Sleep(2 * ownQueueWait)
	m.settle()
	for i, w := range m.waiters {
		if w.request.Kind == alloc.DeviceLocal && w.request.Size > m.Capacity {
			m.failf("waiter %d goes on waiting for more than the limit", w.id)
		}
		if slices.ContainsFunc(m.waiters[:i], w.mayWaitFor) || m.crowdsTotal(w, m.waiters[:i]) {
			continue
		}
		if m.seen[waitersJudged]++; !w.pool.lacks(w.request.Size) && m.surelyFits(w.request) {
			m.failf("waiter %d misses room: %+v", w.id, m.a.Stats().Device)
		}
	}
	return true
}
