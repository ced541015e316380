package alloc

import (
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core/ledger"
)

// A task stays in the backlog for a moment after its points are reached, until the worker
// gets to it. A request that is short of room lets the workers catch up, as they may free
// memory or submit the work on freed memory. It does so only for a while, as they run functions
// of the program's, which may need the request to return.

// awaitWorkers sleeps until a task has given something back, or no worker can go on. It does
// not wake for other room, as frees that do not help would keep it from ever sleeping.
func (t *attempt) awaitWorkers() (bool, error) {
	a := t.a
	if t.optional || t.waitedForWorkers >= patience || t.hopeless() {
		return false, nil
	}
	if t.catchUp == 0 {
		a.arrivals++
		t.catchUp, t.worker = a.arrivals, t.ownWorker()
	}
	// The worker that helps may be waiting for another, so any that can go on is worth the wait.
	if !slices.ContainsFunc(a.queues.working, t.isAheadOf) || !slices.ContainsFunc(a.queues.working, t.gainsFrom) || t.inCallback() {
		return false, nil
	}
	began := time.Now()
	err := t.sleep(nil, wakeOn{workers: true, timer: true})
	t.waitedForWorkers += time.Since(began)
	for _, q := range a.queues.working {
		if t.waitedForWorkers >= patience && t.isAheadOf(q) {
			q.backlog.first.slow = true
		}
	}
	return true, err
}

// ownWorker returns the queue whose worker has made the request, or nil.
func (t *attempt) ownWorker() *Queue {
	if t.promise != nil {
		return t.queue
	} else if i := slices.IndexFunc(t.a.queues.working, (*Queue).inLaunch); i >= 0 {
		return t.a.queues.working[i]
	}
	return nil
}

// isAheadOf reports whether the worker of q has yet to catch up with the request, and can go on.
func (t *attempt) isAheadOf(q *Queue) bool {
	l := &q.backlog
	if q == t.worker || l.empty() || l.first.arrival >= t.catchUp || l.first.slow || l.request != nil && l.request.place.wake != nil {
		return false
	}
	return !l.stopsAt(l.first) && (l.failure != nil || !slices.ContainsFunc(l.first.follows, isOpen))
}

// stopsAt reports whether the worker has to wait for a point of t.
func (l *backlog) stopsAt(t *task) bool {
	return l.failure == nil && anyAwaited(t.points) && !slices.ContainsFunc(t.points, Point.failed)
}

// gainsFrom reports whether q has a task that may make room for the request, ahead of any unreached point.
func (t *attempt) gainsFrom(q *Queue) bool {
	l, parked := &q.backlog, t.obstacle() <= parkedFrees && t.a.total.Parked > 0
	for next := l.first; q != t.worker && next != nil && next.arrival < t.catchUp && !next.slow && !l.stopsAt(next); next = next.next {
		if parked && next.parksMemory() || t.gainsFromFreeOf(next.frees) {
			return true
		}
	}
	return false
}

func (t *attempt) gainsFromFreeOf(buf Buffer) bool {
	switch b, p := buf.doomedPart(); {
	case b == nil && p == nil:
		return false
	case t.refusal() == ledger.OverBudget:
		return b == nil || ownerOf(b).pool == t.pool
	}
	return (buf.Kind() == DeviceLocal) == (t.heap.kind == DeviceLocal) || t.a.total.Limit != 0 || t.a.info.Unified
}

// givesBack reports whether the end of t may make room.
func (t *task) givesBack() bool { return t.frees.block != nil || t.parksMemory() }

func (t *task) parksMemory() bool {
	return t.hold.track.Watched() || t.own.Watched() || t.launchesGraph
}

// wakeWatchers is told when a task has ended, or its request begins to wait.
func (a *Allocator) wakeWatchers(about *task, gaveBack bool) {
	for _, t := range a.queues.watchers {
		if gaveBack && about.arrival < t.catchUp {
			t.efforts = efforts{catchUp: t.catchUp, worker: t.worker}
			t.wakeUp()
		} else if !slices.ContainsFunc(a.queues.working, t.isAheadOf) {
			t.wakeUp()
		}
	}
}
