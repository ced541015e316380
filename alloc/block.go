package alloc

import (
	"iter"

	"github.com/gpumem/gpumem/internal/core/fit"
	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

type (
	block     = fit.Block[space.Record[owner]]
	blockList = fit.List[space.Record[owner]]
	segment   = space.Segment[owner]
	backing   = space.Backing[owner]
	ticket    = progress.Ticket
)

// An owner is what the allocator knows of a taken block.
type owner struct {
	// a is set once, before the record's first Buffer, which may read it without the lock.
	a *Allocator
	// serial numbers the allocation, and is 0 once no more work on it can be
	// submitted. At 64 bits it never wraps, so a stale handle never matches again.
	serial    uint64
	requested int64 // 0 unless live
	pool      *Pool
	extra     *extra
}

// An extra holds what few blocks need, to keep the others small.
type extra struct {
	// work has the tickets that keep the block from reuse once it is freed.
	work  progress.Watch
	block *block
	users []*Queue // named by Use
	extraState
}

// extraState is the part of an extra that is not recycled.
type extraState struct {
	doomed bool // FreeOrdered has been called

	// The rest of a waiting block's entry in the ledger.
	parked    bool
	freedSize int64
	freedFrom *Pool
	busyPages int64    // what that pool counts of a growable buffer that is not parked
	kept      bool     // a Grow is about to take it back
	unsettled bool     // a ticket has ended meanwhile
	staged    bool     // it is or was a piece of a transfer
	awaits    *promise // the ordered buffer on the other side of that transfer, or nil
	arrival   uint64   // when that transfer was held back, counted as for placeInLine

	loan             // zero unless a capture allocated it from its scratch
	promise *promise // of the stand-in for a buffer that has no storage yet
	nap     *nap     // if it is asleep
	sample  sample
	inspect inspection
	readyAt ticket // what DebugEarly has the CPU wait for
}

func ownerOf(b *block) *owner { return &b.Data.Owner }

// ownQueueOf returns the queue of a live or waiting block.
func ownQueueOf(b *block) *Queue { return (*Queue)(b.Data.Taker.Source().(*queueSource)) }

func isLive(b *block) bool { return b.Data.Owner.requested != 0 }

func (a *Allocator) heapOf(b *block) *heap { return &a.heaps[b.Data.Segment.Heap.ID] }

// extraOf returns the extra of the taken block b, which gets one if it has none.
func (a *Allocator) extraOf(b *block) *extra {
	o := ownerOf(b)
	if o.extra == nil {
		o.extra = takeSpare(&a.spareExtras)
		o.extra.block, o.extra.work.Listener = b, o.extra
	}
	return o.extra
}

func (a *Allocator) dropExtra(b *block) {
	x := ownerOf(b).extra
	x.work.Clear()
	x.countBusyPages(0)
	x.block, x.extraState = nil, extraState{}
	ownerOf(b).extra, a.spareExtras = nil, append(a.spareExtras, x)
}

// takeSpare returns the last of the recycled records, or else a new one.
func takeSpare[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	record := (*spare)[last]
	*spare = (*spare)[:last]
	return record
}

// blocks yields every block of every heap.
func (a *Allocator) blocks() iter.Seq[*block] {
	return func(yield func(*block) bool) {
		for i := range a.heaps {
			for s := range a.heaps[i].Segments() {
				for b := range s.Blocks() {
					if !yield(b) {
						return
					}
				}
			}
		}
	}
}
