package alloc

import (
	"context"

	"github.com/gpumem/gpumem/internal/core/space"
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
	// GPUFirst has [HostVisible] or [Managed] memory reused in queue order, as
	// device-local memory is. Work queued on Queue may touch the buffer at once, and
	// the CPU only once it is ready: see [Buffer.Ready].
	GPUFirst bool
	// Pool, if not nil, is charged for the buffer.
	Pool *Pool
	// Whole asks for a driver allocation of its own, such as a whole MTLBuffer,
	// for code that cannot pass an offset. It excludes an Align above 256.
	Whole bool
	// Result says that a buffer which is allocated during a capture will outlive it,
	// and so keeps it out of the scratch that a [GraphGroup] shares.
	Result bool
	// Shareable asks for a device-local buffer that other processes can open: see
	// package ipc. It has whole pages to itself, which start as zeros and go back to
	// the driver once it is freed. It excludes an Align above 256.
	Shareable bool
	// Wait blocks until there is room, behind the requests that began to wait
	// earlier. Requests without it do not queue. One that can never fit fails at once.
	Wait bool
}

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
	// This is allocWarm without its choices, as it is the call that counts most.
	if q.a == a && 0 < size && size <= a.largest {
		h, rounded, c := a.sharedHeap(DeviceLocal, size), space.RoundUp(size, unit), &a.accounts[deviceAccount]
		a.mu.Lock()
		if a.plain && q.plain && h.Ordered && c.Admits(size) {
			b := q.taker.TakeRecent(&h.Heap, rounded)
			if b == nil {
				b = h.TakeWarm(&q.taker, rounded)
			}
			if b != nil {
				c.Allocate(size)
				a.makeLive(b, q, size)
				buf := Buffer{b, a.space.Clock, space.Addr(b), size}
				a.publish(b, q)
				a.mu.Unlock()
				a.KeepAlive()
				return buf, nil
			}
		}
		a.mu.Unlock()
	}
	return a.allocSlow(q, size, nil)
}

// AllocWith is [Allocator.Alloc] with the choices of a [Request]. Any wait ends with
// ctx. Memory that the host can address is never in use by earlier work, unless
// r.GPUFirst is set.
func (a *Allocator) AllocWith(ctx context.Context, r Request) (Buffer, error) {
	if (r.Kind == DeviceLocal || r.GPUFirst && r.Kind < numKinds) && r.Align&^unit == 0 && !r.Whole && !r.Shareable && !r.Wait {
		if buf := a.allocWarm(r.Queue, r.Size, r.Kind, r.Pool); buf.block != nil {
			return buf, nil
		}
	}
	return a.allocWith(ctx, &r)
}

// allocWarm is the warm path, for memory that is reused in queue order. It returns
// the zero Buffer for anything else, bad arguments included. It takes the lock.
func (a *Allocator) allocWarm(q *Queue, size int64, kind Kind, p *Pool) (buf Buffer) {
	if !a.valid() {
		return buf
	}
	if q == nil {
		q = a.defaultQueue
	}
	if q.a != a || size <= 0 || size > a.largest || p != nil && p.a != a {
		return buf
	}
	h := a.sharedHeap(kind, size)
	if kind != DeviceLocal {
		h = a.forGPUFirst(h)
	}
	a.mu.Lock()
	if a.plain && q.plain && h.Ordered && (p == nil && h.account.Admits(size) || p != nil && p.admits(h, size)) {
		b := q.taker.TakeRecent(&h.Heap, space.RoundUp(size, unit))
		if b == nil {
			b = h.TakeWarm(&q.taker, space.RoundUp(size, unit))
		}
		if b != nil {
			h.account.Allocate(size)
			a.makeLive(b, q, size)
			buf = Buffer{b, a.space.Clock | uint64(kind)<<kindShift, space.Addr(b), size}
			if p != nil {
				p.add(b, size, false)
			}
			a.publish(b, q)
		}
	}
	a.mu.Unlock()
	a.KeepAlive()
	return buf
}

// allocSlow keeps the frame of Alloc small. It takes the lock.
//
//go:noinline
func (a *Allocator) allocSlow(q *Queue, size int64, p *Pool) (Buffer, error) {
	return a.allocWith(forever, &Request{Queue: q, Size: size, Pool: p})
}

// allocWith takes the lock.
func (a *Allocator) allocWith(ctx context.Context, r *Request) (Buffer, error) {
	var d demand
	if err := a.newDemand(&d, r); err != nil {
		return Buffer{}, err
	}
	a.debug.prepare(&d)
	a.KeepAlive()
	a.lock()
	defer a.leave()
	if r.Size == 0 {
		return Buffer{}, d.queue.usable()
	}
	return a.allocate(ctx, &d)
}

// allocate serves d with an ordinary buffer.
func (a *Allocator) allocate(ctx context.Context, d *demand) (Buffer, error) {
	if d.shareable {
		return a.obtain(ctx, d, shareableGoal{})
	}
	buf, err := a.obtain(ctx, d, allocGoal{})
	if err != nil || !d.inspect {
		return buf, err
	}
	if err := a.debug.poison(ctx, buf); err != nil {
		return Buffer{}, err
	}
	return a.debug.guard(buf)
}

// makeLive makes the taken block b a buffer of q.
func (a *Allocator) makeLive(b *block, q *Queue, size int64) {
	a.space.Clock++
	o := &b.Data.Owner
	if o.a == nil {
		o.a = a
	}
	b.Data.Taker, o.serial, o.requested = &q.taker, a.space.Clock, size
	q.refs++
}

// publish enters the new buffer b in the tables that the program has asked for.
func (a *Allocator) publish(b *block, q *Queue) {
	if a.observed {
		a.observe(ActionAlloc, b, q)
	}
	a.check()
}

// observe keeps the table of addresses and the history up to date with an
// allocation or a free.
func (a *Allocator) observe(action Action, b *block, q *Queue) {
	if a.history.record(action, b, q); action == ActionAlloc {
		a.addresses.add(b)
	} else {
		a.addresses.remove(b)
	}
}

// admit is makeLive with all that a request or an option may add.
func (a *Allocator) admit(b *block, d *demand) Buffer {
	d.heap.account.Allocate(d.requested)
	a.makeLive(b, d.queue, d.requested)
	if d.pool != nil {
		d.pool.add(b, d.requested, d.wholePages())
	}
	if d.staging {
		a.extraOf(b).staged = true
	} else if g := d.queue.capture; g != nil {
		g.admit(b, d)
	} else if d.inspect {
		a.extraOf(b).inspect = inspection{size: d.requested}
	}
	if d.heap.gpuFirst && a.opts.Debug&DebugEarly != 0 {
		a.extraOf(b).readyAt = d.queue.taker.Now()
	}
	if d.stack != nil {
		a.extraOf(b).sample = a.sites.add(d.stack, d.requested, a.opts.StackRate)
	}
	a.publish(b, d.queue)
	buf := bufferOf(b)
	if d.promise != nil {
		d.pool.forget(d.promise)
		d.promise.keep(b)
	}
	return buf
}
