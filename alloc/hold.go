package alloc

import (
	"sort"

	"github.com/gpumem/gpumem/internal/core/progress"
)

// A hold stands for work that belongs in a queue but is not in its native queue
// yet. No mark can cover that work, so its ticket is deferred.
type hold struct {
	track      progress.Track
	queue      *Queue // nil once it has ended
	prev, next *hold
	number     uint64 // counts the queue's holds
	explicit   bool
}

// Hold keeps the buffers of q that are freed from now on from being reused
// until release is called. Call it when opening a native command buffer for q,
// and release after committing that. Holds may overlap, and q cannot be closed
// while one is open. Calling release again, or after an error, does nothing.
// To reuse memory inside the command buffer, call [Queue.BeginBatch] instead.
func (q *Queue) Hold() (release func(), err error) {
	if err := q.enter(); err != nil {
		return func() {}, err
	}
	defer q.leave()
	h := &hold{explicit: true}
	if q.inLaunch() { // the frees behind the launch are behind this work too
		h.insertBefore(&q.backlog.first.hold)
	} else {
		h.begin(q)
	}
	q.openHolds++
	return func() {
		q.a.lock()
		defer q.a.leave()
		h.end()
	}, nil
}

func (h *hold) begin(q *Queue) {
	h.number = q.holdsBegun.Add(1)
	if h.queue, h.prev = q, q.lastHold; h.prev != nil {
		h.prev.next = h
	}
	q.lastHold = h
	q.replan()
}

// holdsOfLaunch counts the open holds of the held-back launch that is running.
func (q *Queue) holdsOfLaunch() (n int) {
	if t := q.backlog.first; t != nil {
		for h := t.hold.prev; h != nil && h.number == t.hold.number; h = h.prev {
			n++
		}
	}
	return n
}

func (h *hold) insertBefore(next *hold) {
	h.queue, h.number, h.prev, h.next = next.queue, next.number, next.prev, next
	if next.prev = h; h.prev != nil {
		h.prev.next = h
	}
}

// end replaces the ticket of h by that of the hold before it or, if there is none,
// by one for the queue's submitted work.
func (h *hold) end() {
	q, prev := h.queue, h.prev
	if q == nil {
		return
	}
	if h.explicit {
		q.openHolds--
	}
	if h.next != nil {
		h.next.prev = prev
	} else {
		q.lastHold = prev
	}
	q.replan()
	if prev != nil {
		prev.next = h.next
	}
	h.queue, h.prev, h.next = nil, nil, nil
	if prev != nil {
		h.track.Replace(prev.track.Deferred())
		return
	}
	work := q.at(q.batch.own) // all that it keeps waits for an earlier batch anyway
	if !q.batch.open() || q.batch.place >= h.number {
		work = q.committed()
	}
	q.noteRelease(release{h.number, work.Number})
	h.track.Replace(work)
}

// A release says that the work of a hold, and of later ones that had ended by then, is
// covered by a number of its queue. A peer needs it for a free that came during the hold.
type release struct{ hold, number uint64 }

// noteRelease keeps the list rising in both fields, and about as short as that of the recorded marks.
func (q *Queue) noteRelease(r release) {
	list := q.released
	for len(list) > 0 && list[0].number <= q.taker.Reached() {
		list = list[1:]
	}
	for last := len(list) - 1; last > 0 && !q.marks.recording; last-- { // one mark ends both
		if n := list[last].number; q.batch.holds(n) || q.marks.covering(list[last-1].number) != q.marks.covering(n) {
			break
		}
		list[last-1].number, list = list[last].number, list[:last]
	}
	if len(list) == 0 || r.number > list[len(list)-1].number {
		list = append(list, r)
	}
	q.released = list
}

// releasedBy returns a number that covers the unfinished work of the ended holds up to the given one, or 0.
func (q *Queue) releasedBy(hold uint64) uint64 {
	if later := sort.Search(len(q.released), func(i int) bool { return q.released[i].hold > hold }); later > 0 {
		return q.released[later-1].number
	}
	return 0
}

// committed is [Queue.submitted], and has q polled, which an earlier number alone would not.
func (q *Queue) committed() ticket {
	q.taker.Now()
	return q.submitted()
}
