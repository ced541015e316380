package alloc

import (
	"context"
	"errors"
	"fmt"
)

// A Growable is a buffer that grows in place: its address stays and nothing is
// copied. Its size is always a multiple of [Info.PageSize], and counts as live in full.
type Growable struct {
	first   Buffer
	segment *segment
	maxSize int64
}

// growth is what backs a growable segment. It changes only under the memory turn.
type growth struct {
	pages   []Page
	mapped  int // how many of them
	growing bool
}

// NewGrowable allocates a device-local buffer of at least r.Size bytes, which
// must not be 0, that can grow to maxSize. Only this first allocation may wait
// for room. Without page mapping, or with [Options.NoGrow], it returns
// [errors.ErrUnsupported].
func (a *Allocator) NewGrowable(ctx context.Context, r Request, maxSize int64) (*Growable, error) {
	if !a.valid() {
		return nil, errNoAllocator
	}
	if a.mapper == nil || r.Kind != DeviceLocal || r.Whole || a.opts.NoGrow {
		return nil, fmt.Errorf("gpumem: a growable buffer needs mapped device-local pages: %w", errors.ErrUnsupported)
	}
	d, err := a.newDemand(r)
	pageSize := a.info.PageSize
	switch {
	case err != nil:
		return nil, err
	case r.Size == 0 || maxSize < r.Size || maxSize > mostAddresses:
		return nil, fmt.Errorf("%w: from %d bytes to %d", ErrSize, r.Size, maxSize)
	case r.Align > pageSize:
		return nil, fmt.Errorf("%w: a growable buffer is aligned to its pages", ErrAlignment)
	}
	d.heap, d.requested = a.heap(DeviceLocal, singleUse), roundUp(r.Size, pageSize)
	d.size, maxSize = d.requested, roundUp(maxSize, pageSize)
	g := &Growable{maxSize: maxSize}
	g.first, err = a.allocateWith(ctx, &d, func() (*block, error) { return g.supply(&d) })
	if err != nil {
		return nil, err
	}
	return g, nil
}

// supply needs the memory turn and takes the lock.
func (g *Growable) supply(d *demand) (*block, error) {
	a, h := d.heap.a, d.heap
	if err := h.makeRoom(d.size, d.room, anyFrame); err != nil {
		return nil, err
	}
	addr, err := a.mapper.NewRange(g.maxSize)
	if err := a.memoryCall("reserving addresses", err); err != nil {
		return nil, err
	}
	a.mu.Lock()
	hole := h.addChunk(Chunk{Addr: addr, Size: g.maxSize}, 0)
	s := hole.Data.segment
	g.segment, s.growth = s, new(growth)
	b := h.take(hole, hole.Offset, hole.Size, d.queue)
	a.mu.Unlock()

	if err := s.back(d, d.size); err != nil {
		a.mu.Lock()
		h.put(b, point{})
		a.mu.Unlock()
		return nil, errors.Join(err, a.release(h.account, 0, nil))
	}
	return b, nil
}

func (g *Growable) valid() bool { return g != nil && g.first.block != nil }

// Buffer returns the buffer at its current size. Freeing it, or any earlier
// result, frees the whole of g.
func (g *Growable) Buffer() Buffer {
	if !g.valid() {
		return Buffer{}
	}
	buf, a := g.first, g.first.allocator()
	a.mu.Lock()
	defer a.mu.Unlock()
	if b, _ := a.liveLocked(buf); b != nil {
		buf.size = b.Data.requested
	}
	return buf
}

// Grow makes g at least size bytes long. It never waits for room, though like
// [Allocator.AllocWith] it may wait for pending frees until ctx ends. If it
// fails, g is as it was.
func (g *Growable) Grow(ctx context.Context, size int64) error {
	if !g.valid() {
		return fmt.Errorf("%w: no growable buffer", ErrInvalid)
	}
	if size < 0 || size > g.maxSize {
		return fmt.Errorf("%w: %d bytes, for a buffer that grows to %d", ErrSize, size, g.maxSize)
	}
	a, s := g.first.allocator(), g.segment
	size = roundUp(size, a.info.PageSize)
	var d demand
	// Another goroutine may grow or free g whenever the lock is released.
	update := func() (*block, error) {
		b, err := a.liveLocked(g.first)
		if err != nil {
			return nil, err
		}
		more := max(0, size-b.Data.requested)
		d.heap, d.queue, d.pool, d.requested, d.size = s.heap, a.defaultQueue, b.Data.pool, more, more
		return b, nil
	}
	a.mu.Lock()
	_, err := update()
	a.mu.Unlock()
	if err != nil || d.requested == 0 {
		return err
	}
	return a.obtain(ctx, &d, func() error {
		a.mu.Lock()
		_, err := update()
		if err == nil {
			err = d.refusal()
		}
		a.mu.Unlock()
		if err == nil {
			err = s.back(&d, size)
		}
		if err != nil {
			return err
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		b, err := update()
		if err == nil {
			err = d.refusal()
		}
		if err == nil && d.requested > 0 {
			a.enlargeLocked(b, d.requested)
		}
		return err
	})
}

func (a *Allocator) enlargeLocked(b *block, more int64) {
	t := &b.Data
	a.history.record(ActionFree, b, t.queue)
	t.requested += more
	a.history.record(ActionAlloc, b, t.queue)
	t.segment.heap.account.addLive(more)
	if t.pool != nil {
		t.pool.chargeLocked(more)
	}
	if t.extra != nil {
		t.extra.sample.enlarge(more)
	}
	a.checkLocked()
}

// back maps pages under the first size bytes of the growable segment s. It needs
// the memory turn and takes the lock.
func (s *segment) back(d *demand, size int64) error {
	h, g := s.heap, s.growth
	a, pageSize := h.a, h.a.info.PageSize
	n := int(size / pageSize)
	if missing := int64(n - len(g.pages)); missing > 0 {
		// s may be freed meanwhile, and must not be evicted to make room for itself.
		g.growing = true
		defer func() { g.growing = false }()
		err := h.grow(d, missing*pageSize, anyFrame, func() error {
			pages, err := h.newPages(missing, pageSize)
			g.pages = append(g.pages, pages...)
			s.charge(int64(len(pages)) * pageSize)
			return err
		})
		if err != nil {
			return err
		}
	}
	if g.mapped < n {
		addr := s.chunk.Addr + uint64(int64(g.mapped)*pageSize)
		if err := a.memoryCall("mapping pages", a.mapper.Map(addr, g.pages[g.mapped:n])); err != nil {
			unmapped := g.pages[g.mapped:]
			g.pages = g.pages[:g.mapped]
			s.charge(-int64(len(unmapped)) * pageSize)
			h.discardPages(unmapped)
			return err
		}
		g.mapped = n
	}
	return nil
}

// charge changes the size of the growable segment's frame. It takes the lock.
func (s *segment) charge(bytes int64) {
	h, f := s.heap, s.pages[0].frame
	h.a.mu.Lock()
	defer h.a.mu.Unlock()
	if f.size += bytes; f.next != nil {
		h.idle.bytes += bytes
	}
	h.charge(bytes)
}

// destroyGrowable releases the pages and the addresses of s.
func (a *Allocator) destroyGrowable(s *segment) error {
	g, pageSize := s.growth, a.info.PageSize
	for last := len(g.pages) - 1; last >= 0; last-- {
		if last < g.mapped {
			addr := s.chunk.Addr + uint64(int64(last)*pageSize)
			if err := a.memoryCall("unmapping a page", a.mapper.Unmap(addr, g.pages[last])); err != nil {
				return err
			}
			g.mapped = last
		}
		if err := a.memoryCall("releasing a page", a.mapper.FreePage(g.pages[last])); err != nil {
			return err
		}
		g.pages = g.pages[:last]
		s.charge(-pageSize)
	}
	return a.memoryCall("releasing addresses", a.mapper.FreeRange(s.chunk.Addr, s.size))
}
