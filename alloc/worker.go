package alloc

import (
	"slices"
	"time"
)

// A task stays in the backlog for a moment after its points are reached, until the worker
// gets to it. Nothing has to fail for memory that is only behind that.

// awaitWorkers waits for the workers that are about to free memory, or to submit the
// work on freed memory. A request with Wait is woken by that anyway.
func (t *attempt) awaitWorkers() (bool, error) {
	if t.wait || t.optional || t.hopeless() || t.inCallback() || !slices.ContainsFunc(t.a.queues.all, t.expectsRoomFrom) {
		return false, nil
	}
	t.efforts = efforts{}
	return true, t.sleep(nil, wakeOn{room: true, timer: true})
}

// expectsRoomFrom reports whether the worker of q, with no help, reaches a task that is older
// than the request and keeps memory from it.
func (t *attempt) expectsRoomFrom(q *Queue) bool {
	if q.backlog.empty() || t.promise != nil && t.queue == q || q.inLaunch() {
		return false
	}
	for next := q.backlog.first; next != nil && next.arrival < t.place.arrival && !next.stuck(); next = next.next {
		if next.frees || t.obstacle() <= parkedFrees && next.hold.track.Watched() {
			return q.workerMoves()
		}
	}
	return false
}

func (t *task) stuck() bool { return t.waits != nil && t.waits() }

// stuckBehind reports whether a task of q that waits for one in the backlog of other is stuck too.
// Such waits form no circle, as each is for an older task.
func (q *Queue) stuckBehind(other *Queue) bool { return other.a != q.a || other.backlog.first.stuck() }

// workerMoves reports whether the first task is worth waiting for. One that takes long may be
// a function of the program's that needs the request to return.
func (q *Queue) workerMoves() bool {
	first := q.backlog.first
	if first.awaitedSince.IsZero() {
		first.awaitedSince = time.Now()
	}
	return time.Since(first.awaitedSince) < patience
}

// awaitsRoom reports whether an ordered allocation of q is asleep with Wait set.
func (q *Queue) awaitsRoom() bool {
	return slices.ContainsFunc(q.sleepers, func(t *attempt) bool { return t.wait && t.promise != nil })
}
