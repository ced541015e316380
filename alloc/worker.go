package alloc

import (
	"slices"
	"time"
)

// A task stays in the backlog for a moment after its points are reached, until the worker
// gets to it. A request that is short of room lets the workers catch up, as they may free
// memory or submit the work on freed memory.

// A catchUp bounds that wait. The workers run functions of the program's, which may need the request to return.
type catchUp struct {
	arrival uint64 // it waits for the tasks before this; 0 until it first does
	began   time.Time
}

// awaitWorkers sleeps until one worker has caught up, or room has appeared.
func (t *attempt) awaitWorkers() (bool, error) {
	a, c := t.a, &t.catchUp
	mayHelp := a.orderedFrees > 0 || a.total.Parked > 0 && t.obstacle() <= parkedFrees
	if !mayHelp || t.optional || t.hopeless() || t.inCallback() {
		return false, nil
	}
	if c.arrival == 0 {
		a.arrivals++
		*c = catchUp{a.arrivals, time.Now()}
	}
	i := slices.IndexFunc(a.queues.all, func(q *Queue) bool {
		return t.isAheadOf(q) && (t.promise == nil || t.queue != q) && !q.inLaunch()
	})
	if i < 0 || time.Since(c.began) >= patience {
		return false, nil
	}
	q := a.queues.all[i]
	first := q.backlog.first
	t.efforts = efforts{catchUp: *c}
	defer t.starve()()
	err := t.sleep(nil, wakeOn{room: true, timer: true, worker: q})
	if time.Since(c.began) >= patience && q.backlog.first == first {
		first.slow = true
	}
	return true, err
}

// isAheadOf reports whether the worker of q has yet to catch up with the request, and can.
func (t *attempt) isAheadOf(q *Queue) bool {
	first := q.backlog.first
	return first != nil && first.arrival < t.catchUp.arrival && !first.slow && !first.starved && (first.waits == nil || !first.waits())
}

// wakeWatchers must follow any change to the first task.
func (q *Queue) wakeWatchers() {
	for _, t := range q.backlog.watchers {
		if !t.isAheadOf(q) {
			t.wakeUp()
		}
	}
}

// starve has nobody wait for the worker of an ordered allocation, until end.
func (t *attempt) starve() (end func()) {
	if t.promise == nil {
		return func() {}
	}
	own := t.queue.backlog.first
	own.starved = true
	t.queue.wakeWatchers()
	return func() { own.starved = false }
}
