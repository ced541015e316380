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

// A workerWait is what a request has spent on that. Frees that do not help may end each
// sleep at once, so its rounds count too, and in the end it no longer wakes for them.
type workerWait struct {
	began  time.Time // by ownTime
	sleeps int
	spent  bool
}

// awaitWorkers sleeps until one worker has caught up, or room has appeared.
func (t *attempt) awaitWorkers() (bool, error) {
	a, w := t.a, &t.workerWait
	if t.optional || w.spent || t.hopeless() {
		return false, nil
	}
	if t.catchUp == 0 {
		a.arrivals++
		t.catchUp = a.arrivals
	}
	// The worker that helps may be waiting for another, so any that can go on is worth the wait.
	own := t.ownWorker()
	behind := func(q *Queue) bool { return q != own && t.isAheadOf(q) }
	i := slices.IndexFunc(a.queues.working, behind)
	if i < 0 || !slices.ContainsFunc(a.queues.working, func(q *Queue) bool { return q != own && t.gainsFrom(q) }) || t.inCallback() {
		return false, nil
	}
	if w.sleeps++; w.sleeps == 1 {
		w.began = t.ownTime()
	}
	if w.spent = t.ownTime().Sub(w.began) >= patience; !w.spent {
		t.efforts = efforts{catchUp: t.catchUp}
		return true, t.sleep(nil, wakeOn{room: w.sleeps <= maxWakeUps, timer: true, worker: a.queues.working[i]})
	}
	for _, q := range a.queues.working {
		if behind(q) {
			q.backlog.first.slow = true
		}
	}
	return false, nil
}

// ownTime is a clock that stands still while the request waits for anything but the workers.
func (t *attempt) ownTime() time.Time { return time.Now().Add(-t.place.waited.read()) }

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
	for next := l.first; next != nil && next.arrival < t.catchUp && !next.slow && !l.stopsAt(next); next = next.next {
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
