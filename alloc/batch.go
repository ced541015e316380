package alloc

import (
	"cmp"
	"fmt"
)

var errNoBatch = fmt.Errorf("%w: no batch is open", ErrInvalid)

// A batch leaves numbers for the work that is committed ahead of it: one for each hold
// that is open, and batchGap for its waits and for peers. A peer takes one for its earlier frees,
// and one to close.
const batchGap = 1 << 20

// A batch is a command buffer that the program is still encoding. Its work has the
// queue's own numbers, so the queue reuses its frees as it does any others. But no mark
// covers those numbers before the commit, so that nobody else can wait for them.
type batch struct {
	from  uint64 // the first number that is not submitted; 0 if no batch is open
	own   uint64 // the first number of its own work; from rises towards it
	since uint64 // the last allocation before it began
	place uint64 // among the queue's holds, so that a peer knows which frees came before it
	flush func() error
	next  *batch // while flush runs, the one that will follow
}

func (b *batch) open() bool { return b.from != 0 }

// holds reports whether the work of the queue's number is not submitted yet.
func (b *batch) holds(number uint64) bool { return b.open() && number >= b.from }

// BeginBatch says that the program is encoding a command buffer for q, which it will
// commit before it calls [Queue.EndBatch]. Memory of q that is freed meanwhile goes to
// later allocations on q, and to nothing else. The program must see to it that
//
//   - no other work touches those allocations before the batch does, and
//   - work that is encoded after an allocation runs after all that was encoded before it,
//     as it does in a serial encoder, or behind a barrier.
//
// Transfers, events and all other work that the allocator would queue ahead of the
// batch fail with [ErrBatchOpen]. [Queue.Wait] is allowed, unless the event is held back.
//
// If flush is not nil, an allocation on q calls it when the memory that the batch has
// freed should be released. It commits what has been encoded, and starts a new command
// buffer in which the batch goes on. Its error is the allocation's. No lock is held.
// Its own requests neither wait for room nor reach the [Allocator.OnPressure] callbacks.
func (q *Queue) BeginBatch(flush func() error) error {
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	if err := q.accepts(true); err != nil {
		return err
	} else if q.holdsBack() {
		return fmt.Errorf("%w: the queue has work that is held back; synchronize it before beginning a batch", ErrInvalid)
	}
	q.batch = q.nextBatch(flush)
	return nil
}

// nextBatch returns a batch for the work of q from now on.
func (q *Queue) nextBatch(flush func() error) batch {
	from := q.cut(batchGap+uint64(q.openHolds)) + 1
	return batch{from: from, own: q.taker.Open(), since: q.a.space.Clock, place: q.holdsBegun.Add(1), flush: flush}
}

// aheadOfBatch returns a ticket for the work in the native queue while a batch is open.
// It takes a new number, since that work may be later than every mark so far.
func (q *Queue) aheadOfBatch() ticket {
	work := q.taker.Now() // if the gap is used up
	if b := &q.batch; b.from < b.own {
		work.Number, b.from = b.from, b.from+1
	}
	return work
}

// batchAt returns a ticket for the work that the open batch had when q had begun
// that many holds and batches.
func (q *Queue) batchAt(holds uint64) ticket {
	work := q.taker.Now()
	if next := q.batch.next; next != nil && holds < next.place {
		work.Number = next.from - 1
	}
	return work
}

// EndBatch says that the command buffer of the open batch has been committed, or
// will never be. It does not wait.
func (q *Queue) EndBatch() error {
	if !q.valid() {
		return errNoQueue
	}
	q.a.lock() // even if the allocator has stopped, as its peers may be waiting for the batch
	defer q.a.leave()
	if !q.batch.open() {
		return cmp.Or(q.usable(), errNoBatch)
	}
	q.batch = batch{}
	q.a.announceAll()
	return q.a.err
}

// enterToSubmit is enter for a call that puts work in the native queue.
func (q *Queue) enterToSubmit() error {
	err := q.enter()
	if err == nil && q.batch.open() {
		q.leave()
		return ErrBatchOpen
	}
	return err
}

// lastSubmitted returns the highest number that a new mark would cover.
func (q *Queue) lastSubmitted() uint64 {
	if q.batch.open() {
		return q.batch.from - 1
	}
	return q.taker.Open()
}

// confinedToBatch reports whether the live block b may have had an earlier owner in
// a batch that is still open. Going by the time of the allocation, and not by where it
// was placed, makes a program's mistake show on every run.
func (a *Allocator) confinedToBatch(b *block) bool {
	batch := &ownQueueOf(b).batch
	return batch.open() && ownerOf(b).serial > batch.since && a.heapOf(b).Ordered
}

// mayFlush reports whether the request may have its queue's batch committed. Staging,
// a guarantee and a Grow need not come from the goroutine that encodes it.
func (d *demand) mayFlush() bool {
	b := &d.queue.batch
	return b.flush != nil && b.next == nil && !d.nested && !d.guarantee && d.grownFrom == 0
}

// flushBatch has the program commit the batch of the request's queue, if that has
// freed anything, so that the request can wait for its work. One that waits for room
// does so whatever is in its way, as the requests before it may need that memory.
func (t *attempt) flushBatch() (bool, error) {
	a, q := t.a, t.queue
	if t.flushed || !t.mayFlush() || !q.batch.holds(q.taker.Named()) || (!t.wait || t.hopeless()) && t.obstacle() != noFreeBlock {
		return false, nil
	}
	// First, since what the function frees may belong to the next command buffer.
	before, next := q.batch.own, q.nextBatch(q.batch.flush)
	t.flushed, q.batch.next = true, &next
	defer func() { q.batch.next = nil }()
	if err := t.callBack(next.flush); err != nil {
		return false, fmt.Errorf("flushing a batch: %w", err)
	}
	if q.batch.own == before {
		q.batch = next
		a.announceAll()
	}
	t.restart()
	return true, nil
}
