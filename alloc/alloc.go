package alloc

import (
	"context"
	"errors"
	"fmt"
)

// A Request describes a buffer. Only Size is needed.
type Request struct {
	_ extensible

	// Queue is the buffer's own queue; nil is the default queue.
	Queue *Queue
	Size  int64
	// Align, if not 0, is a power of two up to 1 GiB that divides the buffer's
	// address. Addresses are always multiples of 256.
	Align int64
	Kind  Kind
	// Pool, if not nil, is charged for the buffer.
	Pool *Pool
	// Whole asks for a driver allocation of its own, such as a whole MTLBuffer,
	// for code that cannot pass an offset. It excludes an Align above 256.
	Whole bool
	// Wait blocks until there is room, behind the requests that began to wait
	// earlier. Requests without it do not queue. One that can never fit fails at once.
	Wait bool
}

// A demand is a checked request on its way to a block.
type demand struct {
	heap      *heap
	queue     *Queue
	pool      *Pool
	requested int64
	size      int64 // of the block
	align     int64
	wait      bool
	inspect   bool // by the debug checks, when it is freed
	stack     *stack
	// promise is that of an ordered allocation, which is served even if its queue
	// or its pool has been closed since it was accepted.
	promise *promise

	polled     bool  // the queues have been asked which frees have finished
	lastResort bool  // nothing is left to wait for
	blockedBy  point // goes with errBlocked
}

// padded returns the size of a hole that is sure to hold d aligned.
func (d *demand) padded() int64 { return d.size + d.align - unit }

// Alloc returns size bytes of device-local memory, with unspecified contents,
// that work queued on q from now on may use. A nil q is the default queue.
// Size 0 gives the zero Buffer.
//
// Alloc never waits for room. Before it fails for want of memory, it waits for
// submitted work on buffers that were freed; [Allocator.AllocWith] can cancel that.
func (a *Allocator) Alloc(q *Queue, size int64) (Buffer, error) {
	if !a.valid() {
		return Buffer{}, errNoAllocator
	}
	if q == nil {
		q = a.defaultQueue
	}
	if q.a == a && 0 < size && size <= a.largest {
		if !a.mu.TryLock() {
			a.lockContended()
		}
		if a.plain && q.plain {
			var b *block
			rounded := roundUp(size, unit)
			if q.recent.awake() && size < smallSize {
				b = q.recent.take(rounded)
			}
			if b == nil {
				b = a.sharedHeap(DeviceLocal, size).takeWarm(q, rounded)
			}
			if b != nil {
				a.letLocked(b, size, &a.accounts[deviceAccount])
				buf := Buffer{b, a.serial, addrOf(b), size}
				if a.byAddr != nil {
					a.byAddr[buf.addr] = b
				}
				a.checkLocked()
				a.mu.Unlock()
				a.KeepAlive()
				return buf, nil
			}
		}
		a.mu.Unlock()
	}
	return a.allocSlow(q, size)
}

// allocSlow keeps the frame of Alloc small.
//
//go:noinline
func (a *Allocator) allocSlow(q *Queue, size int64) (Buffer, error) {
	return a.AllocWith(context.Background(), Request{Queue: q, Size: size})
}

// AllocWith is [Allocator.Alloc] with all the choices. Any wait ends with ctx.
// Memory that the host can address is never in use by earlier work.
func (a *Allocator) AllocWith(ctx context.Context, r Request) (Buffer, error) {
	d, err := a.newDemand(r)
	if err != nil || r.Size == 0 {
		return Buffer{}, err
	}
	a.prepareDebug(&d)
	return a.allocate(ctx, &d)
}

func (a *Allocator) newDemand(r Request) (demand, error) {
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
	case r.Size == 0:
		a.mu.Lock()
		err = q.usableLocked()
		a.mu.Unlock()
	}
	if err != nil {
		return demand{}, err
	}
	d := demand{queue: q, pool: r.Pool, requested: r.Size, align: max(r.Align, unit), wait: r.Wait}
	if r.Whole || a.opts.Debug&DebugWhole != 0 && r.Align <= unit && !a.opts.NoGrow {
		d.heap, d.size = a.heap(r.Kind, wholeChunks), a.transferSize(r.Size)
	} else {
		d.heap, d.size = a.sharedHeap(r.Kind, r.Size), roundUp(r.Size, unit)
	}
	if a.opts.StackRate != 0 {
		d.stack = sampleStack(r.Size, a.opts.StackRate)
	}
	return d, nil
}

// allocate serves d from the free blocks or, failing that, by all other means.
func (a *Allocator) allocate(ctx context.Context, d *demand) (buf Buffer, err error) {
	a.KeepAlive()
	a.mu.Lock()
	buf, served := a.allocateReadyLocked(d)
	a.mu.Unlock()
	if !served && !d.wait {
		buf, served, err = a.allocateFromOneQueue(d)
	}
	if !served && err == nil {
		buf, err = a.allocateWith(ctx, d, nil)
	}
	if err == nil && d.inspect {
		return a.guard(buf)
	}
	return buf, err
}

func (a *Allocator) allocateReadyLocked(d *demand) (Buffer, bool) {
	var b *block
	refusal := d.refusal()
	if g := d.queue.capture; g != nil && (refusal == nil || errors.Is(refusal, errBehindParked)) {
		b = g.reuseLocked(d)
	}
	if b == nil && refusal == nil && (!d.wait || a.waiting == 0) {
		b = d.heap.takeReady(d)
	}
	if b == nil {
		return Buffer{}, false
	}
	return a.admitLocked(b, d), true
}

// allocateFromOneQueue polls only the queue whose frees would fit d best. That
// is far cheaper than polling them all, and leaves the others their blocks.
func (a *Allocator) allocateFromOneQueue(d *demand) (buf Buffer, served bool, err error) {
	a.mu.Lock()
	var best *block
	for _, q := range a.queues.all {
		if lane := q.lanes[d.heap.id]; lane != nil && q != d.queue {
			best = better(best, lane.Ceiling(d.padded(), 0))
		}
	}
	if best == nil || d.heap.pageSize == 0 || d.refusal() != nil {
		a.mu.Unlock()
		return Buffer{}, false, nil
	}
	q := best.Data.queue
	q.enterLocked()
	a.mu.Unlock()
	defer q.leave()
	if err := q.poll(true); err != nil {
		return Buffer{}, false, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	buf, served = a.allocateReadyLocked(d)
	return buf, served, nil
}

// allocateWith is the slow path. If supply is nil, the heap's own is used.
func (a *Allocator) allocateWith(ctx context.Context, d *demand, supply func() (*block, error)) (buf Buffer, err error) {
	err = a.obtain(ctx, d, func() (err error) {
		var b *block
		if supply != nil {
			b, err = supply()
		} else {
			b, err = d.heap.supply(d)
		}
		if err != nil {
			return err
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		// The lock was released, so the budget or the queue may be gone.
		if err := d.refusal(); err != nil {
			b.Data.segment.heap.put(b, priorWork(b))
			return err
		}
		buf = a.admitLocked(b, d)
		return nil
	})
	return buf, err
}

// supply takes a block for d, with driver calls if need be. It needs the memory
// turn and takes the lock.
func (h *heap) supply(d *demand) (*block, error) {
	h.a.mu.Lock()
	b := h.takeReady(d)
	if b == nil && d.lastResort && h.role <= largeBlocks {
		b = h.a.heap(h.kind, largeBlocks-h.role).takeReady(d)
	}
	h.a.mu.Unlock()
	if b != nil {
		return b, nil
	}
	if h.pageSize != 0 {
		b, err := h.supplyPages(d)
		// An exact chunk may fit where whole pages do not.
		if !errors.Is(err, errNoAddresses) && (!d.lastResort || !errors.Is(err, ErrOutOfMemory)) {
			return b, err
		}
	}
	return h.supplyChunk(d)
}

// letLocked makes the taken block b live.
func (a *Allocator) letLocked(b *block, size int64, c *account) {
	a.serial++
	t := &b.Data
	if t.a == nil {
		t.a = a
	}
	t.serial, t.requested = a.serial, size
	t.queue.refs++
	c.Allocs++
	c.addLive(size)
}

// admitLocked is letLocked with all that a request or an option may add.
func (a *Allocator) admitLocked(b *block, d *demand) Buffer {
	a.letLocked(b, d.requested, d.heap.account)
	if d.pool != nil {
		d.pool.addLocked(b)
	}
	if d.guaranteed() {
		a.announceRoomLocked() // less is set aside, though perhaps no more is reserved
	}
	if g := d.queue.capture; g != nil {
		g.retainLocked(b)
		b.Data.extra.capture = g
	} else if d.inspect {
		a.extraLocked(b).inspect = inspection{size: d.requested}
	}
	if d.stack != nil {
		a.extraLocked(b).sample = a.sites.add(d.stack, d.requested, a.opts.StackRate)
	}
	if a.byAddr != nil {
		a.byAddr[addrOf(b)] = b
	}
	a.history.record(ActionAlloc, b, d.queue)
	buf := bufferOf(b)
	if d.promise != nil {
		d.pool.forgetLocked(d.promise)
		a.keepLocked(d.promise, b)
	}
	a.checkLocked()
	return buf
}
