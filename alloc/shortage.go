package alloc

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// These bound one request's efforts while other goroutines go on freeing, and
// take the memory before it can.
const (
	maxChained  = 4
	maxRenewals = 16
	maxWakeUps  = 16
)

// outlook returns a view of the account's freed memory, in which usable work counts
// as good as finished. It includes the waiting blocks for which counts holds.
func (c *account) outlook(need *space.Need[owner], usable func(ticket) bool, counts func(*extra) bool) *space.Outlook[owner] {
	o := &space.Outlook[owner]{Need: need, Waiting: space.Waiting[owner]{}, Usable: usable, Obstacle: func(ticket) {}}
	for i := range c.heaps {
		for b := range c.heaps[i].waiting.All() {
			if x := ownerOf(b).extra; counts(x) {
				o.Waiting[b] = &x.work
			}
		}
	}
	return o
}

// workOnFrees calls found with each usable ticket on the account's freed memory.
// Of the waiting blocks it looks at those for which counts holds.
func (c *account) workOnFrees(usable func(ticket) bool, counts func(*extra) bool, found func(ticket)) *space.Outlook[owner] {
	o := c.outlook(new(space.Need[owner]), usable, counts)
	o.Obstacle = found
	for i := range c.heaps {
		o.Everything(&c.heaps[i].Heap, c.heaps[i].waiting.All())
	}
	o.Obstacle = func(ticket) {}
	return o
}

// canAwait reports whether the request may wait for work. An optional piece is worth
// no wait but for its own queue, which the download waits for anyway.
func (t *attempt) canAwait(work ticket) bool {
	return work.Awaitable() && !slices.Contains(t.unusable, work.Track) && (!t.optional || queueOf(work) == t.queue)
}

// helpers returns the account whose freed memory could make room for the request.
func (t *attempt) helpers() *account {
	own, total, device := t.heap.account, &t.a.total, &t.a.accounts[deviceAccount]
	room, ownRoom := t.roomIn(total), t.ownRoom()
	wanted, othersHelp := t.need.Padded()+t.heap.PageSize, false
	switch {
	case device.Frozen():
	case t.refusal() == ledger.BehindParked:
		othersHelp = room < wanted
	case device.pinned: // no kind can give memory to another
	case refuserOf(t.cause) == RefusedByDriver:
		// A driver that has refused several pages may give the one chunk that the total has no room for.
		othersHelp = t.a.info.Unified || t.lastResort && room < min(t.need.Padded(), ownRoom)
	default:
		othersHelp = room < min(wanted, ownRoom)
	}
	if othersHelp {
		return total
	}
	return own
}

// helpfulWork returns the earliest ticket of each track that stands between the
// request and freed memory. It returns none if even all of that memory would not do.
func (t *attempt) helpfulWork() (earliest progress.Tickets) {
	t.a.flushRecent()
	parked := t.refusal() == ledger.BehindParked
	slots := map[*progress.Track]int{}
	byLimit := refuserOf(t.cause) == RefusedByLimit
	comesFree := func(x *extra) bool {
		return x.work.Every(t.canAwait) && (!byLimit || x.freedFrom == t.pool || x.helpsOthers())
	}
	o := t.helpers().workOnFrees(t.canAwait, comesFree, func(work ticket) {
		if i, ok := slots[work.Track]; ok {
			earliest[i].Number = min(earliest[i].Number, work.Number)
		} else if !parked || parks(work) {
			slots[work.Track], earliest = len(earliest), append(earliest, work)
		}
	})
	// The end of parked work satisfies the ledger, but a capture lets no memory go to make room for a whole buffer.
	ledgerOnly := parked && (!t.heap.account.pinned || t.heap.role != wholeChunks || t.room() >= t.need.Padded())
	if o.Need = &t.need; len(earliest) == 0 || !ledgerOnly && !t.mayBeServed(o) {
		return nil
	}
	return earliest
}

// idleSoon returns the idle bytes of c that are finished, and those that it gains
// when the usable work in o has.
func (c *account) idleSoon(o *space.Outlook[owner]) (finished, gain int64) {
	for i := range c.heaps {
		h := &c.heaps[i]
		if h.account.pinned && h.PageSize == 0 { // it can be neither released nor moved
			continue
		}
		gain += o.Backings(&h.Heap, h.waiting.All(), maxSize, false)
		for m := range space.Idle(&h.Heap) {
			if m.Finished() {
				finished += m.Size
			}
		}
	}
	return finished, gain
}

// finishedPages returns the bytes of the idle pages of h that any placement has counted on already.
func (h *heap) finishedPages() (bytes int64) {
	for m := range space.Idle(&h.Heap) {
		if m.Chunk == nil && m.Finished() {
			bytes += m.Size
		}
	}
	return bytes
}

// pagesInBatch returns the bytes of the idle pages that the request may have as they are, although
// it cannot wait for their work: those that the open batch of its queue has freed.
func (t *attempt) pagesInBatch() (bytes int64) {
	if !t.heap.Ordered || !t.queue.batch.open() {
		return 0
	}
	for m := range space.Idle(&t.heap.Heap) {
		for work := range m.Work() {
			if m.Chunk == nil && queueOf(work) == t.queue && t.queue.batch.holds(work.Number) {
				bytes += m.Size
				break
			}
		}
	}
	return bytes
}

// mayBeServed reports whether the request could be served once the usable work in
// o has finished. In doubt it says yes.
func (t *attempt) mayBeServed(o *space.Outlook[owner]) bool {
	c, helpers, byDriver := t.heap.account, t.helpers(), refuserOf(t.cause) == RefusedByDriver
	if byDriver && c.Floor == 0 { // a full driver takes nothing from the reserve for another kind
		spare := helpers.aboveFloor()
		o.Stays = func(m *backing) bool { return t.a.heaps[m.Heap.ID].floored() && neededForFloor(m, spare) }
	}
	if c.pinned && t.heap.PageSize == 0 { // it can neither map idle pages nor release them
		o.Stays = anyBacking
	}
	finished, gain := helpers.idleSoon(o)
	room := t.room()
	if t.pool.share().Guaranteed() { // it is owed its own pages once they have finished
		room = max(room, c.Room(t.pool.share(), t.wholePages()))
	}
	room += finished + gain
	if helpers != c { // other kinds give no room under this account's capacity
		ownFinished, ownGain := c.idleSoon(o)
		room = min(room, t.ownRoom()+ownFinished+ownGain)
	}
	least, sharesPages := t.need.Padded(), t.heap.PageSize != 0 && t.heap.Layout == space.Shared
	if sharesPages { // it may begin and end on pages that live buffers keep, and aligning it costs only addresses
		least = t.need.Size - 2*t.heap.PageSize - t.pagesInBatch()
	}
	if t.lacking > 0 && (t.stock != nil || t.need.Resume != nil) { // it can have pages that a scratch keeps, too
		least = min(least, t.lacking+t.heap.finishedPages())
	}
	// Nobody knows how little the driver lacks, but the limits and the headroom tell.
	hasHeadroom := t.headroomSoon() >= least
	if (byDriver || !c.Frozen() && room >= least) && hasHeadroom && (gain > 0 || o.SavesPage(&t.heap.Heap, t.heap.waiting.All())) {
		return true
	}
	if c.Frozen() && t.heap.PageSize != 0 && finished+gain >= least {
		return true
	}
	if sharesPages && hasHeadroom && t.mayMovePages(o, least) {
		return true // moving pages needs no room
	}
	// The queue's own work is no obstacle to it, except behind a debug check.
	other := t.a.sibling(t.heap)
	return o.Run(&t.heap.Heap, t.heap.waiting.All()) != nil || other != nil && o.Run(&other.Heap, other.waiting.All()) != nil
}

// mayMovePages reports whether the usable work in o frees the pages that the request lacks, or
// may leave it another place that needs no more than the heap's idle pages.
func (t *attempt) mayMovePages(o *space.Outlook[owner], least int64) bool {
	h := t.heap
	gain := o.Backings(&h.Heap, h.waiting.All(), maxSize, true)
	if t.lacking > 0 && gain >= t.lacking {
		return true
	}
	idle := h.finishedPages() + o.Backings(&h.Heap, h.waiting.All(), maxSize, false)
	return idle >= least && (gain > 0 || o.SavesPage(&h.Heap, h.waiting.All()))
}

// orderBehindOthers has the queue wait, on the device, for the other queues whose
// frees would serve the request. So the host need not wait.
func (t *attempt) orderBehindOthers() (bool, error) {
	a, h, q := t.a, t.heap, t.queue
	if t.need.Taker == nil || t.chained == maxChained || a.captures > 0 {
		return false, nil
	}
	if err := a.acquire(t.ctx, a.ctx, a.memoryTurn); err != nil {
		return false, err
	}
	defer a.memoryTurn.release()
	if t.recheck() != nil || t.takeReady() || a.captures > 0 {
		return true, nil
	}
	a.flushRecent()
	var work progress.Tickets
	o := h.account.outlook(&t.need,
		func(work ticket) bool { return queueOf(work) != nil && t.canAwait(work) },
		func(x *extra) bool { return x.inspect.size == 0 })
	o.Obstacle = work.Add
	run := o.Run(&h.Heap, h.waiting.All())
	if run == nil && t.lacking > 0 && t.helpfulWork() != nil {
		o.Backings(&h.Heap, h.waiting.All(), t.lacking, true)
	}
	if run == nil && len(work) == 0 {
		return true, nil
	}

	t.chained++
	h.Claim(run)
	for _, earlier := range work {
		if err := q.waitOnDevice(t.ctx, earlier); err != nil {
			if t.chained = maxChained; !errors.Is(err, ErrCapturing) && !errors.Is(err, errors.ErrUnsupported) {
				t.note(err)
			}
			break
		}
	}
	h.EndClaim(&q.taker)
	a.adoptWaiting(q, h)
	a.announce(h.account)
	t.restart()
	return true, nil
}

// awaitWork waits on the host until any of the work on freed memory has finished,
// or until room appears in another way.
func (t *attempt) awaitWork() (bool, error) {
	if t.hopeless() {
		return false, nil
	}
	t.scratchFailed = t.stock != nil && t.lacking == 0 && !t.mayJoinScratch()
	work := t.helpfulWork()
	if !slices.ContainsFunc(work, t.horizon.Cover) {
		if len(work) == 0 && !t.stale() {
			return false, nil
		}
		if t.renewals++; t.renewals > maxRenewals {
			return false, nil
		}
		for _, w := range work {
			t.horizon.Add(ticket{Track: w.Track, Number: w.Track.Named()})
		}
	}
	return true, t.awaitWorkOrRoom(work)
}

// awaitWorkOrRoom sleeps, but frees that do not help cannot keep it from ever waiting.
func (t *attempt) awaitWorkOrRoom(work progress.Tickets) error {
	t.wakeUps++
	restless := t.wakeUps > maxWakeUps && len(work) > 0
	return t.sleep(work, wakeOn{room: !restless, timer: restless || t.missesNews()})
}
