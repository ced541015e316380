package alloc

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// Shrink makes g size bytes long, rounded up to a page, unless it is shorter. The
// rest is freed as [Allocator.Free] would: work queued so far may still touch it,
// and then its pages serve other buffers.
//
// It makes no driver call, but waits for those of other goroutines until ctx ends.
// A buffer that a graph retains cannot shrink.
func (g *Growable) Shrink(ctx context.Context, size int64) error {
	if !g.valid() {
		return errNoGrowable
	}
	if size <= 0 || size > g.maxSize {
		return fmt.Errorf("%w: %d bytes, for a buffer that grows from 1 to %d", ErrSize, size, g.maxSize)
	}
	a := g.first.allocator()
	a.lock()
	defer a.leave()
	// No Grow may be mapping pages behind it.
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	b, err := g.block()
	if size = space.RoundUp(size, a.info.PageSize); err != nil || size >= b.Size {
		return err
	}
	if isDoomed(b) {
		return fmt.Errorf("%w: its free is already queued", ErrFreed)
	} else if a.inGraph(b) {
		return fmt.Errorf("%w: a graph retains all of the buffer", ErrInvalid)
	}

	h, cut := a.heapOf(b), b.Size-size
	a.resize(b, -cut)
	tail := h.Split(b, size)
	if o := ownerOf(tail); o.a == nil { // or else a stale Buffer may be reading it
		o.a = a
	}
	x := a.extraOf(tail)
	x.freedSize, x.freedFrom = cut, ownerOf(b).pool
	for work := range ownerOf(b).extra.work.All() {
		x.work.Add(work)
	}
	a.workOn(b, x.work.Add)
	h.waiting.Add(tail)
	a.settle(tail)
	a.check()
	return nil
}

// inGraph reports whether a graph retains b, or a capture would if b were freed.
func (a *Allocator) inGraph(b *block) bool {
	captured := func(q *Queue) bool { return q.a == a && q.capture != nil }
	return a.retained(b) || captured(ownQueueOf(b)) || slices.ContainsFunc(a.extraOf(b).users, captured)
}

// retained reports whether an open graph keeps b, for itself or for its group.
func (a *Allocator) retained(b *block) bool {
	for work := range a.extraOf(b).work.All() {
		for g := range a.graphs {
			if work.Track == &g.track || work.Track == &g.scratch.track {
				return true
			}
		}
	}
	return false
}

// A tail is what Shrink has cut off, while it waits for work. That is work on the
// buffer itself, so Grow takes a tail back at once.

// tailsOf calls visit for each tail of the growable block b, and returns the block after them.
func tailsOf(b *block, visit func(*extra)) *block {
	for b = b.Next(); b.Size > 0 && !b.Free(); b = b.Next() {
		if x := ownerOf(b).extra; x != nil { // or else it is the block that a Grow has just taken
			visit(x)
		}
	}
	return b
}

// keepTails keeps the tails of b from being put back while the lock is released.
func keepTails(b *block) (tails []*extra) {
	tailsOf(b, func(x *extra) { x.kept, tails = true, append(tails, x) })
	return tails
}

// takeBackTails makes b as near to size bytes long as its tails allow.
func (a *Allocator) takeBackTails(b *block, tails []*extra, size int64) {
	h := a.heapOf(b)
	for _, x := range tails {
		tail := x.block
		if more := min(tail.Size, size-b.Size); more > 0 {
			a.setParked(tail, false)
			if x.freedSize -= more; more == tail.Size {
				h.waiting.Remove(tail)
				a.dropExtra(tail)
				h.Join(b)
				continue
			}
			h.Widen(b, more)
		}
		x.kept, x.unsettled = false, false
		a.settle(tail)
	}
}
