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

// awaitWorkers sleeps until one worker has caught up, or room has appeared.
func (t *attempt) awaitWorkers() (bool, error) {
	a := t.a
	if t.optional || t.waitedForWorkers >= patience || t.hopeless() {
		return false, nil
	}
	if t.catchUp == 0 {
		a.arrivals++
		t.catchUp = a.arrivals
	}
	// The worker that helps may be waiting for another, so any that can go on is worth the wait.
	own := t.ownWorker()
	i := slices.IndexFunc(a.queues.working, func(q *Queue) bool { return q != own && t.isAheadOf(q) })
	if i < 0 || !slices.ContainsFunc(a.queues.working, func(q *Queue) bool { return q != own && t.gainsFrom(q) }) || t.inCallback() {
		return false, nil
	}
	t.efforts = efforts{catchUp: t.catchUp}
	began := time.Now()
	err := t.sleep(nil, wakeOn{room: true, timer: true, worker: a.queues.working[i]})
	if t.waitedForWorkers += time.Since(began); t.waitedForWorkers >= patience {
		for _, q := range a.queues.working {
			if q != own && t.isAheadOf(q) {
				q.backlog.first.slow = true
			}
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
	if l.empty() || l.first.arrival >= t.catchUp || l.first.slow || l.request != nil && l.request.place.wake != nil {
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
	for next := l.first; next != nil && next.arrival < t.catchUp && !l.stopsAt(next); next = next.next {
		if parked && (next.hold.track.Watched() || next.launchesGraph) || t.gainsFromFreeOf(next.frees) {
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

// wakeWatchers must follow any change that may stop the worker.
func (q *Queue) wakeWatchers() {
	for _, t := range q.backlog.watchers {
		if !t.isAheadOf(q) {
			t.wakeUp()
		}
	}
}
