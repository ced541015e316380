package alloc

import (
	"cmp"
	"context"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A freed block goes straight to its queue's ordered list if only that queue may
// still touch it. Every other freed block waits here, with a ticket for each piece
// of work that may, and moves on as those end.

// TicketEnded implements [progress.Listener].
func (x *extra) TicketEnded() {
	if x.forgetLaterWork(); x.kept {
		x.unsettled = true
	} else if !isLive(x.block) {
		ownerOf(x.block).a.settle(x.block)
	}
}

// parks reports whether work keeps memory parked: it is not submitted yet, or
// it is another allocator's.
func parks(work ticket) bool {
	_, foreign := work.Track.Source().(*mirror)
	return foreign || work.Track.Source() == nil
}

// settle moves the waiting block b as far as its tickets allow.
func (a *Allocator) settle(b *block) {
	h, x := a.heapOf(b), ownerOf(b).extra
	if x.nap.hasNoWork() && !h.hasImports() && x.nap.shift.letGo(x.nap) { // that has settled it
		return
	}
	defer a.announce(h.account)
	if a.isShared(b) {
		defer a.shed()
	}
	if a.setParked(b, !x.work.Every(func(work ticket) bool { return !parks(work) })); x.parked {
		x.countBusyPages(0)
		return
	} else if h.role == private && b.Data.Segment.IsRange() {
		x.countBusyPages(x.freedSize)
	}
	ownerOf(b).serial = 0
	sole, _ := x.work.Sole()
	switch q := queueOf(sole); {
	case x.nap != nil && x.work.Empty():
		a.putAsleep(b)
	case x.inspect.size != 0:
		a.debug.receive(x)
	case x.work.Empty():
		a.putWaiting(b, nil, 0)
	case q != nil && h.Ordered:
		a.putWaiting(b, &q.taker, sole.Number)
	}
}

func (a *Allocator) setParked(b *block, parked bool) {
	x := ownerOf(b).extra
	if x.parked == parked {
		return
	}
	bytes := x.freedSize
	if x.parked = parked; !parked {
		bytes = -bytes
	}
	a.heapOf(b).account.Park(bytes, x.freedFrom.share())
}

// helpsOthers reports whether the end of its work leaves more of the limit to requests outside its pool.
func (x *extra) helpsOthers() bool { return x.busyPages == 0 || !x.freedFrom.counts.CountsOnItsPages() }

func (x *extra) countBusyPages(bytes int64) {
	if bytes != x.busyPages && x.freedFrom != nil {
		x.freedFrom.counts.AwaitPages(bytes - x.busyPages)
		x.busyPages = bytes
	}
}

// putWaiting moves b to a free list, behind the work of t up to number.
func (a *Allocator) putWaiting(b *block, t *space.Taker[owner], number uint64) {
	h := a.heapOf(b)
	h.waiting.Remove(b)
	a.dropExtra(b)
	h.Put(b, t, number)
}

// adoptWaiting gives q the waiting blocks of h whose work it is ordered after,
// and reports whether there were any.
func (a *Allocator) adoptWaiting(q *Queue, h *heap) (adopted bool) {
	for _, earlier := range q.taker.After() {
		for listener := range earlier.Listeners() {
			x, ok := listener.(*extra)
			if ok && !isLive(x.block) && a.heapOf(x.block) == h && x.inspect.size == 0 && x.work.Every(q.taker.Allows) {
				var number uint64
				for work := range x.work.All() {
					number = max(number, q.taker.NumberAfter(work))
				}
				a.putWaiting(x.block, &q.taker, number)
				adopted = true
			}
		}
	}
	return adopted
}

// flushRecent files the small blocks that queues keep whole.
func (a *Allocator) flushRecent() {
	for _, track := range a.book.Pending() {
		if q := queueOf(track.Unfinished()); q != nil {
			q.taker.Flush()
		}
	}
}

// pollPending learns, without waiting, how far all unfinished work has got. One
// failure does not keep it from the rest.
func (a *Allocator) pollPending() error {
	var few [32]ticket
	work := progress.Tickets(few[:0])
	for _, track := range a.book.Pending() {
		work = append(work, ticket{Track: track, Number: track.Named()})
	}
	return cmp.Or(pollEach(work), a.debug.Poll())
}

func pollEach(work progress.Tickets) (err error) {
	for _, w := range work {
		if !w.Done() && w.Track.Source() != nil {
			err = cmp.Or(err, w.Track.Source().Poll())
		}
	}
	return err
}

// await blocks until work, which is not deferred, has finished.
func await(ctx context.Context, work ticket) error {
	if work.Done() {
		return nil
	}
	return work.Track.Source().Await(ctx, work.Number)
}

// await is the function of that name, but also ends when the allocator stops.
func (a *Allocator) await(ctx context.Context, work ticket) error {
	return within(ctx, a.ctx, func(ctx context.Context) error { return await(ctx, work) })
}
