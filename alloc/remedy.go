package alloc

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// An obstacle is what keeps a request from being served. Fewer remedies help
// with each than with the one before it.
type obstacle uint8

const (
	noFreeBlock     obstacle = iota // the ledger has room
	parkedFrees                     // it would have room if they had ended
	liveBuffers                     // the program has to free something
	earlierRequests                 // they wait for room too
)

// remedies are all that a request can do to get memory, the cheapest first. Each
// helps with the obstacles up to upTo, and reports whether to look again.
var remedies = [...]struct {
	upTo  obstacle
	apply func(*attempt) (changed bool, err error)
}{
	{noFreeBlock, (*attempt).leaveScratch},
	{noFreeBlock, (*attempt).useOrder},
	{noFreeBlock, (*attempt).growForManyQueues},
	{noFreeBlock, (*attempt).pollLikeliest},
	{parkedFrees, (*attempt).pollAll},
	{noFreeBlock, (*attempt).borrowMemory},
	{noFreeBlock, (*attempt).takeMemory},
	{noFreeBlock, (*attempt).takeAnyMemory},
	{noFreeBlock, (*attempt).orderBehindOthers},
	{earlierRequests, (*attempt).flushBatch},
	{parkedFrees, (*attempt).awaitWork},
	{liveBuffers, (*attempt).awaitWorkers},
	{liveBuffers, (*attempt).stageLess},
	{liveBuffers, (*attempt).askProgram},
	{earlierRequests, (*attempt).awaitRoom},
}

// useOrder takes over the frees that the queue is already ordered after.
func (t *attempt) useOrder() (bool, error) {
	if !t.heap.Ordered || t.stock != nil || len(t.queue.taker.After()) == 0 {
		return false, nil
	}
	adopted := t.a.adoptWaiting(t.queue, t.heap)
	return t.heap.Adopt(&t.need) || adopted, nil
}

// growForManyQueues takes memory for a small block without polling, if many queues
// each keep about one. Polling would take those from them, again and again.
func (t *attempt) growForManyQueues() (bool, error) {
	busy := int64(min(len(t.a.book.Pending()), len(t.a.queues.all))) // mirrors keep no blocks for themselves
	if t.heap.role != smallBlocks || t.a.opts.Frugal || !t.heap.Ordered || busy < manyQueues || t.heap.Reserved() >= 2*busy*t.need.Size {
		return false, nil
	}
	if err := t.queue.checkUndeclaredCapture(t.ctx); err != nil {
		return false, err
	}
	return t.takeMemory()
}

// pollLikeliest polls only the queue whose frees would fit best. That is far
// cheaper than polling them all, and leaves the others their blocks.
func (t *attempt) pollLikeliest() (bool, error) {
	if t.heap.PageSize == 0 {
		return false, nil
	}
	giver := t.heap.LikeliestGiver(&t.need)
	if giver != nil {
		t.note(giver.Source().Poll())
	}
	return giver != nil, nil
}

// pollAll learns which frees have finished.
func (t *attempt) pollAll() (bool, error) {
	t.note(t.a.pollPending())
	t.note(t.a.tidy())
	err := t.queue.checkUndeclaredCapture(t.ctx)
	t.a.flushRecent()
	// A chunk is better left whole while there is room, so that it can be released.
	if t.heap.PageSize != 0 {
		t.heap.SplitOffFinished(t.need.Taker)
	}
	t.polled, t.seen = true, t.heap.account.version()
	return true, err
}

// errBusy asks for another try once attempt.busy has ended.
var errBusy = errors.New("memory is still in use")

// takeMemory moves, releases or takes memory, with driver calls.
func (t *attempt) takeMemory() (bool, error) {
	err := t.supplyInTurn()
	switch {
	case errors.Is(err, errBusy):
		err = t.awaitOwnWork()
		t.restart()
	case errors.Is(err, ErrOutOfMemory) && !errors.Is(err, errPageKept):
		t.cause, err = err, nil
	}
	return true, err
}

// takeAnyMemory gives up on good placement. It tries every hole, those of the
// other heap too, and an exact chunk, which may fit where whole pages do not.
func (t *attempt) takeAnyMemory() (bool, error) {
	other := t.a.sibling(t.heap)
	if other == nil || t.need.Resume != nil {
		return false, nil
	}
	t.lastResort, t.need.Shuns, t.need.Packs = true, nil, true
	t.heap.SplitOffFinished(t.need.Taker)
	other.SplitOffFinished(t.need.Taker)
	if t.heap.Ordered && t.stock == nil {
		t.a.adoptWaiting(t.queue, other)
		other.Adopt(&t.need)
	}
	if t.heap.PageSize == 0 {
		return true, nil
	}
	forPages := t.cause
	changed, err := t.takeMemory()
	// A limit that has no room for the chunk may have room for the pages.
	if forPages != nil && refuserOf(forPages) == RefusedByDriver && refuserOf(t.cause) == RefusedByLimit {
		t.cause = forPages
	}
	return changed, err
}

func (t *attempt) supplyInTurn() error {
	a := t.a
	if err := a.acquire(t.ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	if err := t.recheck(); err != nil || t.served || t.takeReady() || !t.isFirst() {
		return err
	}
	if err := refusalErrors[t.refusal()]; err != nil {
		return err
	}
	reserved := a.total.Reserved
	b, err := t.goal.supply(t)
	if a.overdrawn() && (!a.shedding || a.total.Reserved > reserved) { // a limit may have been lowered meanwhile
		a.shed()
	}
	if err != nil {
		return err
	}
	// The lock was released, so the budget or the queue may be gone.
	if err = t.recheck(); err == nil {
		err = refusalErrors[t.refusal()]
	}
	if err == nil && t.stock != nil && !t.mayAdd(t.need.Added) {
		err = errOverLimit
	}
	if err == nil && (b == nil || !t.mayBeScratch || b.Data.Taker == t.need.Taker) {
		t.finish(b)
	} else if t.goal.putBack(t, b); t.heap.role == private {
		// The program may unmap an import that has failed, unless it is told.
		kept := a.releaseSpent(t.heap.cannotMap)
		if t.note(kept); kept != nil && err != nil && t.heap.hasImports() {
			err = errors.Join(err, kept)
		}
	}
	if err == nil && !t.served { // a capture has begun or ended meanwhile
		t.restart()
	}
	return err
}

// awaitOwnWork waits for work that the queue is ordered after anyway, so that its
// memory can be replaced. If that takes too long, the queue grows instead.
func (t *attempt) awaitOwnWork() error {
	busy := t.busy            // a flush starts a new round
	if t.need.Resume != nil { // it has no other place to go
		if slices.Contains(t.unusable, busy.Track) {
			return cmp.Or(t.fault, errPageKept)
		}
		return t.awaitWorkOrRoom([]ticket{busy})
	}
	if t.queue.batch.holds(busy.Number) {
		if _, err := t.flushBatch(); err != nil || t.ended() != nil {
			return err
		}
	}
	limit := patience
	if t.staging {
		limit = stagingPatience
	}
	brief, cancel := context.WithTimeout(t.a.ctx, limit)
	defer cancel()
	defer context.AfterFunc(t.ctx, cancel)()
	if err := await(brief, busy); err != nil {
		if t.ctx.Err() != nil {
			return whyEnded(t.ctx, t.a.ctx)
		}
		t.queue.stalled = busy
	}
	return nil
}
