package alloc

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A scratch is the memory that one graph, or the graphs of one group, allocate and
// free while they are captured.
//
// Each branch of a capture is a taker, whose track counts captured work as a queue's
// counts real work. So its frees are split, merged, moved and reused in the same
// way. Those tracks finish only when the last graph is closed and has run.
type scratch struct {
	a      *Allocator
	book   progress.Book
	stocks []*stock
	// inherited is the real work that the takers are ordered after, and earlier is
	// one queue's ticket that covers it all.
	inherited progress.Tickets
	earlier   ticket
	borrowed  ticket // what earlier was at the last capture that took over busy memory

	graphs    int // that are not closed
	capturing bool
	launches  progress.Tickets // of those that are
	// track is deferred until the last is closed, and remaining follows it from then on.
	track     progress.Track
	remaining progress.Watch
}

// A stock is the part of a scratch that one guaranteed pool has freed, and nobody
// else may take, or else all the rest. It is the source of its takers' tracks.
type stock struct {
	*scratch
	guarantee *ledger.Pool // or nil
	// takers serve the branches of each capture in turn. Between captures the first
	// has all the free blocks, and is ordered after the others.
	takers []*space.Taker[owner]
	parked []parcel
	asleep []parcel // not counted as parked, since the driver has their pages
}

// A parcel is the bytes that a stock has parked behind one ticket. Like the ledger,
// it counts what was requested, wherever the blocks lie.
type parcel struct {
	work  ticket
	bytes int64
}

// A loan describes a buffer that a capture has from its scratch.
type loan struct {
	capture *Graph
	stock   *stock
	earlier ticket // the captured work of its memory's earlier owners
	escaped bool   // work outside the capture may have touched it
}

func (a *Allocator) newScratch() *scratch {
	s := &scratch{a: a}
	s.remaining.Listener = s
	return s
}

// stockFor returns the stock for requests in p, which may be nil.
func (s *scratch) stockFor(p *Pool) *stock {
	guarantee := p.share()
	if !guarantee.Guaranteed() {
		guarantee = nil
	}
	i := slices.IndexFunc(s.stocks, func(k *stock) bool { return k.guarantee == guarantee })
	if i < 0 {
		i, s.stocks = len(s.stocks), append(s.stocks, &stock{scratch: s, guarantee: guarantee})
	}
	return s.stocks[i]
}

func (k *stock) taker(branch int) *space.Taker[owner] {
	for len(k.takers) <= branch {
		k.takers = append(k.takers, &space.Taker[owner]{Lasting: true, Inherits: k.hasLapsed})
		k.book.Open(&k.takers[len(k.takers)-1].Track, k)
		k.orderAfter(len(k.takers)-1, k.inherited)
	}
	return k.takers[branch]
}

// orderAfter orders a branch after work, except that of the scratch's other guarantees.
func (k *stock) orderAfter(branch int, work progress.Tickets) {
	t := k.taker(branch)
	for _, w := range work {
		other, _ := w.Track.Source().(*stock)
		foreign := other != nil && other != k && other.scratch == k.scratch && !other.lapsed()
		if !foreign && w.Track != &t.Track {
			t.OrderAfter(w)
		}
	}
}

// lapsed reports whether k is that of a pool which has been closed.
func (k *stock) lapsed() bool { return k.guarantee != nil && !k.guarantee.Guaranteed() }

// hasLapsed reports whether source is a lapsed stock of s, whose memory any other may have.
func (s *scratch) hasLapsed(source progress.Source) bool {
	k, ok := source.(*stock)
	return ok && k.scratch == s && k.lapsed()
}

// orderAllAfter is [stock.orderAfter] for every stock.
func (s *scratch) orderAllAfter(branch int, work progress.Tickets) {
	for _, k := range s.stocks {
		k.orderAfter(branch, work)
	}
}

// cut returns tickets for the work that a branch has so far, and for all that it is ordered after.
func (s *scratch) cut(branch int) (work progress.Tickets) {
	for _, k := range s.stocks {
		t := k.taker(branch)
		work.Add(t.Now())
		work.AddAll(t.After())
		t.Cut()
	}
	return work
}

// inherit lets the first branch have what q may have. q is ordered after s.earlier,
// and has just recorded the mark with which its capture begins.
func (s *scratch) inherit(q *Queue) {
	if q.taker.Named() <= q.taker.Reached() {
		return
	}
	q.taker.Flush()
	q.taker.Now() // so that q is polled until it has passed that mark
	s.borrowed, s.earlier = s.carried(), q.submitted()
	for _, k := range s.stocks {
		for _, t := range k.takers {
			t.Borrowed = false
		}
	}
	s.inherited.Prune()
	s.inherited.AddAll(q.taker.After())
	s.inherited.Add(s.earlier)
	s.orderAllAfter(0, s.inherited)
}

// carried returns a ticket that covers the real work on the memory that s has taken.
func (s *scratch) carried() ticket {
	for _, k := range s.stocks {
		if slices.ContainsFunc(k.takers, func(t *space.Taker[owner]) bool { return t.Borrowed }) {
			return s.earlier
		}
	}
	return s.borrowed
}

// park counts bytes that have been freed behind work.
func (k *stock) park(work ticket, bytes int64) {
	i := slices.IndexFunc(k.parked, func(p parcel) bool { return p.work == work })
	if i < 0 {
		i, k.parked = len(k.parked), append(k.parked, parcel{work: work})
	}
	k.parked[i].bytes += bytes
	k.a.accounts[deviceAccount].Park(bytes, k.guarantee)
}

// debit takes up to bytes out of the parcels whose work is allowed, and returns how many it took.
func debit(parcels *[]parcel, allowed func(ticket) bool, bytes int64) (taken int64) {
	for i, p := range slices.Backward(*parcels) { // more branches can count on the older ones
		if allowed(p.work) {
			part := min(bytes-taken, p.bytes)
			(*parcels)[i].bytes, taken = p.bytes-part, taken+part
		}
	}
	*parcels = slices.DeleteFunc(*parcels, func(p parcel) bool { return p.bytes == 0 })
	return taken
}

// unpark stops counting up to bytes of those whose work is allowed, and returns how many that was.
func (k *stock) unpark(allowed func(ticket) bool, bytes int64) int64 {
	bytes = debit(&k.parked, allowed, bytes)
	k.a.accounts[deviceAccount].Park(-bytes, k.guarantee)
	return bytes
}

func (k *stock) unparkAll() { k.unpark(func(ticket) bool { return true }, ledger.Unbounded) }

// reuse stops counting the bytes that a branch has taken back for d, of k or of a lapsed stock.
func (k *stock) reuse(branch *progress.Track, d *demand) {
	bytes := max(0, d.requested-d.need.Added)
	takeFrom := func(from *stock) {
		bytes -= from.unpark(branch.Allows, bytes)
		bytes -= debit(&from.asleep, branch.Allows, bytes) // parcels are not tied to the memory that stays
	}
	takeFrom(k)
	for _, other := range k.stocks {
		if other.lapsed() {
			takeFrom(other)
		}
	}
}

// parkUnused is for a block of which d has made no use. If a
// branch took it, its pages are that branch's all the same.
func parkUnused(b *block, d *demand) {
	if work := space.PriorWork(b); !work.Done() {
		if k, ok := work.Track.Source().(*stock); ok && k.graphs > 0 {
			k.reuse(work.Track, d)
			k.park(work, d.requested)
		}
	}
}

// lend makes b, which one of k's takers has taken for d, fit to be a buffer.
func (k *stock) lend(b *block, d *demand) {
	x := k.a.extraOf(b)
	x.loan = loan{capture: d.queue.capture, stock: k, earlier: ticket{Track: &d.need.Taker.Track, Number: b.Number}}
	x.work.Add(k.track.Deferred())
	if b.Number == 0 {
		return
	}
	k.reuse(&d.need.Taker.Track, d)
	// Only the real work on its memory can be waited for, and its queue is ordered after that.
	if b.Number = 0; !k.carried().Done() {
		b.Number = d.queue.submitted().Number
	}
}

// takeBack gives a branch the waiting block b, if it is ordered after all the work on it.
func takeBack(b *block, branch int) bool {
	x := ownerOf(b).extra
	k, t := x.stock, x.stock.taker(branch)
	if !x.work.Every(t.Allows) {
		return false
	}
	k.a.setParked(b, false)
	k.park(t.Now(), x.freedSize)
	k.a.putWaiting(b, t, t.Now().Number)
	k.a.announce(&k.a.accounts[deviceAccount])
	return true
}

// drop is for a graph that has been closed, and whose launches end with work.
func (s *scratch) drop(work ticket) {
	s.launches.Prune()
	s.launches.Add(work)
	if s.graphs--; s.graphs == 0 {
		s.track.Replace(append(s.launches, s.carried())...)
		s.remaining.Add(s.track.Deferred())
		s.TicketEnded()
	}
}

// TicketEnded implements [progress.Listener].
func (s *scratch) TicketEnded() {
	if !s.remaining.Every(func(work ticket) bool { return !parks(work) }) {
		return
	}
	for _, k := range s.stocks {
		k.unparkAll()
		k.asleep = nil
		for _, t := range k.takers {
			s.release(t)
		}
	}
	s.a.announceAll()
}

// release gives the blocks of t to everyone if the last launch has finished, and
// meanwhile to the queues that are ordered after it.
func (s *scratch) release(t *space.Taker[owner]) {
	if s.remaining.Empty() {
		s.a.space.Advance(t, t.Open())
		t.ForgetOrder() // or each scratch would keep the one before it
		s.inherited = nil
	}
	for work := range s.remaining.All() {
		if q := queueOf(work); q != nil && s.remaining.Every(q.taker.Allows) {
			q.taker.OrderAfter(t.Now())
		}
	}
}

// Poll implements [progress.Source].
func (s *scratch) Poll() error { return pollEach(s.remaining.Append(nil)) }

// Awaitable implements [progress.Source].
func (s *scratch) Awaitable(uint64) bool { return s.graphs == 0 && s.remaining.Every(ticket.Awaitable) }

// Await implements [progress.Source].
func (s *scratch) Await(ctx context.Context, number uint64) error {
	if !s.Awaitable(number) {
		return errNotSubmitted
	}
	for _, work := range s.remaining.Append(nil) {
		if err := await(ctx, work); err != nil {
			return err
		}
	}
	return nil
}

// followCapture points the request at its queue's branch while that is being
// captured, and otherwise at the queue.
func (t *attempt) followCapture() {
	g := t.queue.capture
	branch := g.branchOf(t.queue)
	switch {
	case branch >= 0 && t.mayBeScratch && t.heap.kind == DeviceLocal && t.heap.KeepsRecent:
		k := g.scratch.stockFor(t.pool)
		if t.need.Taker == k.taker(branch) {
			return
		}
		if slices.ContainsFunc(k.stocks, (*stock).lapsed) {
			k.orderAfter(branch, k.cut(branch))
		}
		t.stock, t.need.Taker, t.need.Frugal, t.need.MayAdd = k, k.taker(branch), true, t.mayAdd
		if g.group != nil { // what lies between its captures would cost a page for each
			t.need.Shuns = isNotScratch
		}
	case t.stock != nil:
		t.stock = nil
		t.aim(t.heap, t.need.Size, t.need.Align)
	}
}

func isNotScratch(b *block) bool { return ownerOf(b).extra == nil || ownerOf(b).extra.stock == nil }

// leaveScratch lets a request have memory that its graphs do not keep yet, once
// moving their own idle pages is no way to serve it.
func (t *attempt) leaveScratch() (changed bool, err error) {
	if !t.need.Frugal {
		return false, nil
	}
	if t.heap.KeepsIdlePages(t.need.Taker) {
		if _, err = t.pollAll(); err == nil {
			_, err = t.takeMemory()
		}
	}
	t.need.Frugal = false
	t.restart()
	return true, err
}

// mayJoinScratch reports whether unfinished frees would make a place that the ledger allows.
func (t *attempt) mayJoinScratch() bool {
	o := t.heap.account.outlook(&t.need, t.canAwait, anyWaiting)
	run, added := o.Run(&t.heap.Heap, t.heap.waiting.All()), t.requested
	for _, b := range run {
		if b.Free() && isScratchWork(space.PriorWork(b)) {
			added -= b.Size
		}
	}
	return run != nil && t.mayAdd(added)
}

// parkedScratch returns the parked bytes of its graphs that d may take back. Each placement
// asks the ledger again, for the bytes that it would really add.
func (d *demand) parkedScratch() (bytes int64) {
	if d.stock == nil || d.scratchFailed {
		return 0
	}
	for _, k := range d.stock.stocks {
		for _, p := range k.parked {
			if d.need.Taker.Allows(p.work) {
				bytes += p.bytes
			}
		}
	}
	return bytes
}
