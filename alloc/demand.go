package alloc

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A demand is a checked request on its way to a block.
type demand struct {
	heap      *heap
	queue     *Queue
	pool      *Pool
	requested int64
	need      space.Need[owner]
	wait      bool
	// forCallback says that a function of the program's has asked for it, while that runs for another request.
	forCallback bool
	inspect     bool // by the debug checks, when it is freed
	guarantee   bool // it asks for room to set aside, not for a block
	shareable   bool
	nested      bool // it is part of a transfer or of work that is held back, which Close waits for
	staging     bool // it is a piece of a transfer
	optional    bool // that piece only saves time, so it gets no buffer rather than fail
	stack       *stack
	// mayBeScratch lets a capture serve it from its scratch; then stock is not nil.
	mayBeScratch  bool
	stock         *stock
	scratchFailed bool   // in this round, it has found no place that the ledger allows
	takesBack     int64  // parked bytes that are its own: those of a Grow's tails, or of a wake's earlier parts
	grownFrom     int64  // bytes that a Grow keeps, whatever else is freed
	shift         *shift // nil unless it is part of a sleep or a wake
	// promise is that of an ordered allocation, which is served even if its queue
	// or its pool has been closed since it was accepted, unless drop.go says otherwise.
	promise *promise
	// untilClosed, if not nil, is the context of its callbacks, which the Close of its queue ends.
	untilClosed context.Context
}

// newDemand checks r and fills in d. It needs no lock.
func (a *Allocator) newDemand(d *demand, r *Request) error {
	q, err := a.ownQueue(r.Queue)
	switch {
	case err != nil:
	case r.Size < 0 || r.Size > maxSize:
		err = fmt.Errorf("%w: %d bytes", ErrSize, r.Size)
	case r.Align < 0 || r.Align > maxAlign || r.Align&(r.Align-1) != 0:
		err = fmt.Errorf("%w: %d is not a power of two up to 1 GiB", ErrAlignment, r.Align)
	case r.Whole && r.Align > unit:
		err = fmt.Errorf("%w: the driver aligns a whole allocation to %d bytes, not %d", ErrAlignment, unit, r.Align)
	case r.Size+max(r.Align-unit, 0) > a.largest:
		err = fmt.Errorf("%w: %d bytes, but the device allows %d", ErrTooLarge, r.Size, a.largest)
	case r.Kind >= numKinds:
		err = fmt.Errorf("%w: unknown kind %d", ErrInvalid, r.Kind)
	case r.Pool != nil && r.Pool.a != a:
		err = fmt.Errorf("%w: the pool", ErrForeign)
	case r.Pool != nil && r.Pool.opts.Guaranteed && r.Kind != DeviceLocal:
		err = fmt.Errorf("%w: a guaranteed pool holds only device-local memory", ErrInvalid)
	}
	if err != nil {
		return err
	}
	d.queue, d.pool, d.requested, d.wait = q, r.Pool, r.Size, r.Wait
	d.mayBeScratch = !r.Result && r.Kind == DeviceLocal
	h, size := a.sharedHeap(r.Kind, r.Size), space.RoundUp(r.Size, unit)
	if r.Whole || a.opts.Debug&DebugWhole != 0 && r.Align <= unit && !a.opts.NoGrow {
		h, size = a.heap(r.Kind, wholeChunks), a.transferSize(r.Size)
	}
	if r.GPUFirst {
		h = a.forGPUFirst(h)
	}
	d.aim(h, size, max(r.Align, unit))
	if a.opts.StackRate != 0 {
		d.stack = sampleStack(r.Size, a.opts.StackRate)
	}
	if r.Shareable {
		return a.aimShareable(d, r)
	}
	return nil
}

// aim says which block d needs. It needs no lock.
func (d *demand) aim(h *heap, size, align int64) {
	d.heap, d.need = h, space.Need[owner]{Size: size, Align: align}
	if h.Ordered {
		d.need.Taker = &d.queue.taker
	}
}

// ended returns why d will never be served, or nil.
func (d *demand) ended() error {
	switch {
	case d.queue.a.err != nil:
		return d.queue.a.err
	case d.queue.closed && d.promise == nil:
		return errQueueClosed
	case d.pool != nil && d.pool.closed && d.promise == nil:
		return errPoolClosed
	}
	return nil
}

func (d *demand) refusal() ledger.Refusal {
	refusal := d.heap.account.Refusal(d.requested, d.pool.share())
	switch {
	case refusal != ledger.BehindParked:
		return refusal
	case d.mayAdd(d.requested - d.takesBack - d.parkedScratch()):
		return ledger.None
	}
	return refusal
}

// mayAdd reports whether the ledger allows d bytes that are neither live nor parked yet.
func (d *demand) mayAdd(bytes int64) bool {
	return bytes <= 0 || d.heap.account.Refusal(min(bytes, d.requested), d.pool.share()) == ledger.None
}

// wholePages reports whether d loses nothing to rounding.
func (d *demand) wholePages() bool { return d.heap.role == private && !d.shareable }

// owedPages reports whether d asks for whole pages that its pool's guarantee still covers.
func (d *demand) owedPages() bool { return d.wholePages() && d.pool.share().IsOwed(d.need.Size) }

// room returns how many more bytes may be reserved for d.
func (d *demand) room() int64 { return d.roomIn(d.heap.account) }

func (d *demand) roomIn(c *account) int64 {
	if d.guarantee {
		return c.Unclaimed()
	}
	return c.Room(d.pool.share(), d.owedPages()) + d.covered()
}

// ownRoom is room without regard to the total, and as if d's pool were owed all its pages.
func (d *demand) ownRoom() int64 {
	return d.heap.account.OwnRoom(d.pool.share(), d.wholePages()) + d.covered()
}

// covered returns the bytes that are set aside for others, but that the pages of d's wake provide.
func (d *demand) covered() int64 {
	if d.shift == nil || d.shift.cover == nil || d.owedPages() { // an exact pool leaves room only to those that share no page
		return 0
	}
	return d.shift.cover.forOthers(d.pool.share())
}

// tightest returns the account whose limit leaves d the least room: its own or the total.
func (d *demand) tightest() *account {
	own, total := d.heap.account, &d.queue.a.total
	if total.Limit != 0 && !own.Frozen() && d.roomIn(total) == d.room() {
		return total
	}
	return own
}

// leastMemory returns the fewest reserved bytes that could hold d.
func (d *demand) leastMemory() int64 {
	h, c, need := d.heap, d.heap.account, d.need
	if h.role == largeBlocks && !d.inspect { // the heap may prefer a larger block than d needs
		need.Size = space.RoundUp(d.requested, unit)
	}
	least := need.Padded()
	if h.PageSize != 0 && (!c.Frozen() || h.pageBytes() > 0) { // on pages, aligning it costs only addresses
		if granule := d.queue.a.info.PageSize; need.Align > granule { // but a range may start at any of the driver's pages
			need.Size += h.PageSize - granule
		}
		least = min(least, space.RoundUp(need.Size, h.PageSize))
	}
	return least
}

// hopeless reports whether no amount of freeing would make room for the request.
func (t *attempt) hopeless() bool {
	h, c, memory := t.heap, t.heap.account, t.a.info.Memory
	least, size := t.leastMemory(), t.grownFrom+t.requested
	return max(least, size) > c.Most() || t.crowdedOut() ||
		c.Frozen() && h.role == wholeChunks ||
		t.budgeted() && size > t.pool.opts.Budget ||
		h.kind == DeviceLocal && memory != 0 && max(least, size) > memory
}
