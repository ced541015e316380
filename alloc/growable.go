package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// A Growable is a buffer that grows and shrinks in place: its address stays and nothing is
// copied. Its size is always a multiple of [Info.PageSize], and counts as live in full.
type Growable struct {
	first   Buffer
	maxSize int64
}

// NewGrowable allocates a device-local buffer of at least r.Size bytes, which
// must not be 0, that can grow to maxSize. Only this first allocation may wait
// for room. Without page mapping, or with [Options.NoGrow], it returns
// [errors.ErrUnsupported].
func (a *Allocator) NewGrowable(ctx context.Context, r Request, maxSize int64) (*Growable, error) {
	if !a.valid() {
		return nil, errNoAllocator
	}
	if a.mapper == nil || r.Kind != DeviceLocal || r.Whole || r.Shareable || a.opts.NoGrow {
		return nil, fmt.Errorf("gpumem: a growable buffer needs mapped device-local pages: %w", errors.ErrUnsupported)
	}
	var d demand
	pageSize := a.info.PageSize
	switch err := a.newDemand(&d, &r); {
	case err != nil:
		return nil, err
	case r.Size == 0 || maxSize < r.Size || maxSize > mostAddresses:
		return nil, fmt.Errorf("%w: from %d bytes to %d", ErrSize, r.Size, maxSize)
	case r.Align > pageSize:
		return nil, fmt.Errorf("%w: a growable buffer is aligned to its pages", ErrAlignment)
	}
	d.requested, maxSize = space.RoundUp(r.Size, pageSize), space.RoundUp(maxSize, pageSize)
	d.aim(a.heap(DeviceLocal, private), d.requested, unit)
	a.lock()
	defer a.leave()
	first, err := a.obtain(ctx, &d, newGrowableGoal{maxSize: maxSize})
	if err != nil {
		return nil, err
	}
	return &Growable{first, maxSize}, nil
}

// newGrowableGoal is the first block of a range of its own.
type newGrowableGoal struct {
	bufferGoal
	maxSize int64
}

func (g newGrowableGoal) supply(t *attempt) (*block, error) {
	if err := t.makeRoomForGrowth(); err != nil {
		return nil, err
	}
	// It may live on idle pages, and so never come to the release in grow.
	t.note(t.a.releaseSpent(t.heap.cannotMap))
	s, err := g.addresses(t)
	if err != nil {
		return nil, err
	}
	t.need.At = s.First()
	b, err := t.supplyPages()
	if err != nil {
		t.heap.Abandon(s)
		t.note(t.a.releaseSpent(anyBacking))
	}
	return b, err
}

// addresses returns an empty range. During a capture none is released, so a request
// that tries again has that of its last try.
func (g newGrowableGoal) addresses(t *attempt) (*segment, error) {
	if h := t.heap; h.SpentRange() != nil {
		for s := range h.Segments() {
			if s.Size == g.maxSize && s.First().Free() && s.First().Size == s.Size && !s.IsMapped() {
				h.RangeReleased(s)
				return h.AddRange(s.Addr, s.Size), nil
			}
		}
	}
	return t.a.newRange(t.heap, g.maxSize)
}

// makeRoomForGrowth counts the idle pages that it can take as room, since they
// need only be mapped. So a guarantee holds even while nothing may be released.
func (t *attempt) makeRoomForGrowth() error {
	heaps := append(t.donors(), &t.heap.Heap)
	bytes, room := t.need.Size, t.room()
	for m := range space.Idle(heaps...) {
		if bytes <= room {
			break
		} else if m.Chunk == nil {
			bytes -= m.Size
		}
	}
	return t.makeRoom(bytes, func(m *backing) bool { return m.Chunk != nil || !slices.Contains(heaps, m.Heap) })
}

var errNoGrowable = fmt.Errorf("%w: no growable buffer", ErrInvalid)

func (g *Growable) valid() bool { return g != nil && g.first.block != nil }

// block returns the live block of g, whatever its size by now.
func (g *Growable) block() (*block, error) { return g.first.allocator().live(g.first.view(0, 0)) }

// Buffer returns the buffer at its current size. Freeing it, or any earlier
// result, frees the whole of g.
func (g *Growable) Buffer() Buffer {
	if !g.valid() {
		return Buffer{}
	}
	buf, a := g.first, g.first.allocator()
	a.lock()
	defer a.leave()
	if b, _ := buf.liveBlock(); b != nil {
		buf.size = ownerOf(b).requested
	}
	return buf
}

// Grow makes g at least size bytes long. It never waits for room, though like
// [Allocator.AllocWith] it may wait for pending frees until ctx ends. If it
// fails, g is as it was.
func (g *Growable) Grow(ctx context.Context, size int64) error {
	if !g.valid() {
		return errNoGrowable
	}
	if size < 0 || size > g.maxSize {
		return fmt.Errorf("%w: %d bytes, for a buffer that grows to %d", ErrSize, size, g.maxSize)
	}
	a := g.first.allocator()
	a.lock()
	defer a.leave()
	b, err := g.block()
	if err != nil || size <= ownerOf(b).requested {
		return err
	}
	d := demand{heap: a.heapOf(b), queue: a.defaultQueue, pool: ownerOf(b).pool}
	_, err = a.obtain(ctx, &d, &growGoal{growable: g, size: space.RoundUp(size, a.info.PageSize)})
	return err
}

// growGoal is the tails and the block that follow a growable buffer, up to size.
type growGoal struct {
	growable *Growable
	size     int64
	tails    []*extra // from supply on
}

// refresh follows the other goroutines that grow, shrink or free the buffer.
func (g *growGoal) refresh(t *attempt) error {
	b, err := g.growable.block()
	if err != nil {
		return err
	}
	t.takesBack = 0
	after := tailsOf(b, func(x *extra) {
		if x.parked {
			t.takesBack += x.freedSize
		}
	})
	t.grownFrom, t.requested = b.Size, max(0, g.size-b.Size)
	t.need = space.Need[owner]{Size: max(0, b.Offset+g.size-after.Prev().End()), Align: unit, At: after}
	t.served = t.requested == 0
	return nil
}

func (g *growGoal) supply(t *attempt) (b *block, err error) {
	if g.tails = keepTails(g.growable.first.block); t.need.Size == 0 {
		return nil, nil
	}
	if b, err = t.supplyPages(); err != nil {
		t.note(t.a.releaseSpent(anyBacking))
		g.putBack(t, nil)
	}
	return b, err
}

func (g *growGoal) putBack(t *attempt, b *block) {
	bufferGoal{}.putBack(t, b)
	for _, x := range g.tails {
		if x.kept = false; x.unsettled { // or else the request would announce room to itself
			x.unsettled = false
			t.a.settle(x.block)
		}
	}
	g.tails = nil
}

func (g *growGoal) accept(t *attempt, taken *block) {
	b := g.growable.first.block
	if t.a.takeBackTails(b, g.tails, g.size); taken != nil {
		t.heap.Join(b)
	}
	t.a.resize(b, t.requested)
	t.a.check()
}

// resize counts the bytes that the growable buffer b gains or, if they are negative, loses.
func (a *Allocator) resize(b *block, bytes int64) {
	a.history.record(ActionFree, b, ownQueueOf(b))
	ownerOf(b).requested += bytes
	a.history.record(ActionAlloc, b, ownQueueOf(b))
	a.recount(b, bytes)
}

// recount changes what the live block b counts for in its account, pool and site.
func (a *Allocator) recount(b *block, bytes int64) {
	o := ownerOf(b)
	a.heapOf(b).account.Enlarge(bytes)
	if o.pool != nil {
		o.pool.counts.Enlarge(bytes)
		o.pool.charged()
	}
	if o.extra != nil {
		o.extra.sample.enlarge(bytes)
	}
}
