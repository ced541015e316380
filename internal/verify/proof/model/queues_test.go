package model

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing/synctest"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

// A queue is the program's record of an alloc.Queue.
type queue struct {
	*alloc.Queue
	id      int
	a       *alloc.Allocator
	sim     *alloctest.Sim
	adopted bool
	closed  bool
	last    *alloc.Event // behind all its work, if it is closed and one is kept

	timeline  *alloc.Timeline // that only it signals
	signalled uint64

	capture *graph
	batch   *batch
	encoder *encoder
	holds   atomic.Int32 // that are open
}

func (m *machine) addQueue(a *alloc.Allocator, sim *alloctest.Sim, native *alloc.Queue) *queue {
	m.names++
	q := &queue{Queue: native, id: m.names, a: a, sim: sim, timeline: a.NewTimeline()}
	m.logf("queue %d is native %d (peer: %t)", q.id, q.Native(), a != m.a)
	m.queues = append(m.queues, q)
	return q
}

// running reports whether q takes any work, unlike one that is being captured or has an open batch.
func (q *queue) running() bool { return q.capture == nil && q.batch == nil }

// anyQueue returns a running queue, or nil.
func (m *machine) anyQueue() *queue {
	if q := pick(m.dice, m.queues); q.running() {
		return q
	}
	return nil
}

// ownQueue is anyQueue without the peer's.
func (m *machine) ownQueue() *queue {
	if q := m.anyQueue(); q != nil && q.a == m.a {
		return q
	}
	return nil
}

func (m *machine) newQueue() bool {
	if len(m.queues) >= m.Queues {
		return false
	}
	a, sim := m.a, m.dev.Sim
	if m.peer != nil && !m.peer.stopped && m.oneIn(4) {
		a, sim = m.peer.Allocator, m.peer.sim
	}
	open, adopt := a.NewQueue, m.oneIn(3)
	if adopt {
		native := sim.NewQueue()
		open = func() (*alloc.Queue, error) { return a.AdoptQueue(native) }
	}
	m.addQueue(a, sim, insistOn(m, open)).adopted = adopt
	return true
}

func (m *machine) closeQueue() bool {
	q := m.anyQueue()
	if q == nil || q.Queue == q.a.DefaultQueue() {
		return false
	}
	m.logf("close queue %d", q.id)
	if q.holds.Load() > 0 {
		m.expect(alloc.ErrInvalid, q.Close())
		return true
	}
	if m.holdsWork(q) {
		// Close waits for an ordered allocation, and drops what is behind a point.
		last := new(task)
		m.submit(q, nil, last)
		if err := q.Close(); last.ran.Load() {
			m.tolerate(err)
		} else if m.broken = true; !isCause(err) {
			m.expect(alloc.ErrClosed, err)
		}
		m.mendDrivers() // a Close that failed has left it open, and the next reports the dropped work again
		if err := q.Close(); !isCause(err) {
			m.must(err)
		}
	} else {
		if m.oneIn(2) {
			m.keepLastEvent(q)
		}
		m.insist(q.Close)
	}
	if q.adopted {
		q.sim.DestroyQueue(q.Native())
	}
	q.closed, m.queues = true, without(m.queues, q)
	_, err := q.a.Alloc(q.Queue, 1)
	m.expect(alloc.ErrClosed, err)
	return true
}

var judgedStreams = expected("closed queues checked to be gone while buffers live")

// checkClosedQueuesGo checks that, once all work has finished, only its own buffers
// and events keep a closed queue.
func (m *machine) checkClosedQueuesGo() {
	if m.noteFaults() || m.parks() || len(m.waiters)+len(m.graphs) > 0 || m.rival != nil {
		return
	}
	for range 2 { // the first Trim may record marks
		m.finishAll()
		synctest.Wait() // an overdrawn allocator may be waiting for a closed queue
		m.tolerate(m.a.Trim(m.ctx))
	}
	if m.noteFaults() {
		return
	}
	needed := map[*queue]bool{}
	for _, q := range slices.Concat(m.queues, m.closed) {
		needed[q] = true
	}
	cache, _ := m.cached()
	for _, b := range slices.Concat(m.buffers, cache) {
		needed[b.owner] = true
	}
	most := 1 // the scout
	if m.inspects() {
		most++
	}
	for q := range needed {
		if q.a == m.a {
			most++
		}
	}
	m.seen[judgedStreams]++
	if streams := m.dev.Stats().Streams; streams > most {
		m.failf("%d streams are left, but the program needs %d", streams, most)
	}
}

// destroyAdoptedQueues is for an allocator whose Close has yet to succeed.
func (m *machine) destroyAdoptedQueues() {
	for _, q := range m.queues {
		if !q.adopted || q.a != m.a || !q.running() || q.holds.Load() > 0 {
			continue
		}
		if err := q.Close(); !errors.Is(err, alloc.ErrBatchOpen) { // it may be committed, but not ended
			m.must(err)
			q.sim.DestroyQueue(q.Native())
		}
	}
}

func (m *machine) keepLastEvent(q *queue) {
	const kept = 2
	q.last = insistOn(m, q.Record)
	m.closed = append(m.closed, q)
	m.releaseEvents(kept)
}

func (m *machine) releaseEvents(keep int) {
	for ; len(m.closed) > keep; m.closed = m.closed[1:] {
		m.tolerate(m.closed[0].last.Close())
		m.closed[0].last = nil
	}
}

// orderable reports whether other work can be ordered after q's.
func (q *queue) orderable() bool { return q.running() && (!q.closed || q.last != nil) }

// order puts the later work of to behind the work queued so far on from.
func (m *machine) order(from, to *queue) {
	switch {
	case from == to && !m.Sim.Unordered:
	case from.closed:
		m.insist(func() error { return to.Wait(from.last) })
	case m.oneIn(8):
		m.logf("queue %d waits for a signal of queue %d", to.id, from.id)
		m.waitFor(to, m.signal(from))
	default:
		m.logf("queue %d waits for an event of queue %d", to.id, from.id)
		e := insistOn(m, from.Record)
		m.insist(func() error { return to.Wait(e) })
		m.tolerate(e.Close())
	}
}

// nextPoint returns a point for q to signal. The simulated GPU finishes whatever
// the host waits for, as it does for a signal, so q is often stalled first.
func (m *machine) nextPoint(q *queue) alloc.Point {
	if m.oneIn(2) {
		m.stallQueue(q)
	}
	q.signalled, m.signals = q.signalled+1, true
	return q.timeline.At(q.signalled)
}

func (m *machine) signal(q *queue) alloc.Point {
	p := m.nextPoint(q)
	m.insist(func() error { return q.Signal(p) })
	return p
}

// progress lets the GPU finish some work.
func (m *machine) progress() bool {
	switch q := pick(m.dice, m.queues); {
	case m.oneIn(3):
		m.unstall()
	case m.oneIn(40):
		m.finishAll()
	case m.Sim.Lag > 0 && q.a == m.a:
		m.dev.Tick()
	default:
		n := 1 + m.IntN(8)
		m.logf("queue %d finishes %d", q.id, n)
		q.sim.Finish(q.Native(), n)
	}
	return true
}

func (m *machine) stall() bool {
	m.stallQueue(pick(m.dice, m.queues))
	return true
}

func (m *machine) stallQueue(q *queue) {
	m.logf("queue %d stalls", q.id)
	release := q.sim.Stall(q.Native())
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stalls = append(m.stalls, release)
}

// unstall may be called from any goroutine.
func (m *machine) unstall() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, release := range m.stalls {
		release()
	}
	m.stalls = slices.Delete(m.stalls, 0, len(m.stalls))
}

func (m *machine) finishAll() {
	m.unstall()
	m.dev.FinishAll()
	if m.peer != nil {
		m.peer.sim.FinishAll()
	}
}
