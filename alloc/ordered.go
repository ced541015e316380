package alloc

import (
	"context"
	"fmt"
	"slices"
)

// An Order places an operation on timelines: it happens, in its queue's order,
// after every point in Wait is reached, and then raises those in Signal.
type Order struct {
	_ extensible

	Wait, Signal []Point
}

// A promise is a buffer whose storage is allocated in its queue's order.
type promise struct {
	queue   *Queue
	size    int64
	storage Buffer
	err     error    // why there will be no storage
	users   []*Queue // named by Use before there was any
	freed   bool     // before there was any
	freedAt *hold    // in its queue
	doomed  bool     // FreeOrdered has been called
}

// AllocOrdered queues an allocation and returns at once, so that memory follows
// what is live on the device's timeline rather than all that is queued.
//
// The buffer may be passed to queue operations straight away, but it has no
// storage, and Addr returns 0, until the allocation's turn has come. Work behind
// it on its own queue may touch it; other queues and the host wait for o.Signal.
// If the allocation fails, so do the signals, as after [Queue.WaitFor].
func (a *Allocator) AllocOrdered(r Request, o Order) (Buffer, error) {
	d, err := a.newDemand(r)
	if err != nil {
		return Buffer{}, err
	}
	a.prepareDebug(&d)
	p, wait := &promise{queue: d.queue, size: r.Size}, slices.Clone(o.Wait)
	d.promise = p
	commit := &task{passive: !slices.ContainsFunc(wait, Point.awaited)}
	commit.run = func(ctx context.Context) error {
		if err := awaitPoints(ctx, wait); err != nil || r.Size == 0 {
			return err
		}
		// Allocating touches no buffer, so the frees behind it may make its room.
		a.mu.Lock()
		commit.hold.end()
		d.wait = d.wait && (d.pool == nil || !d.pool.closed)
		a.mu.Unlock()
		if !d.wait {
			ctx = a.ctx // closing the queue drops only what could wait for ever
		}
		_, err := a.allocate(ctx, &d)
		return err
	}
	commit.skip = func(err error) {
		a.mu.Lock()
		defer a.mu.Unlock()
		p.storage, p.err = Buffer{}, fmt.Errorf("the buffer was never allocated: %w", err)
		d.pool.forgetLocked(p)
	}
	if err := d.queue.pushOrdered(commit, o, func() error { return d.pool.expectLocked(p) }); err != nil || r.Size == 0 {
		return Buffer{}, err
	}
	standIn := &block{Data: tenant{a: a, extra: &extra{promise: p}}}
	return Buffer{block: standIn, tag: promiseBit | uint64(r.Kind)<<kindShift, size: r.Size}, nil
}

// freeLocked frees p, which has no storage, and marks the place in its queue, so
// that the storage will not be kept for the work after that.
func (p *promise) freeLocked() {
	if p.freed = true; p.err == nil {
		place := &task{run: func(context.Context) error { return nil }}
		p.queue.pushLocked(place)
		p.freedAt = &place.hold
	}
}

// keepLocked gives p the new block b as its storage.
func (a *Allocator) keepLocked(p *promise, b *block) {
	p.storage = bufferOf(b)
	for _, q := range p.users {
		a.addUserLocked(b, q)
	}
	if p.users = nil; p.freed {
		a.freeBehindLocked(b, p.freedAt)
	} else if p.doomed {
		a.extraLocked(b).doomed = true
	}
}

// FreeOrdered queues a free on q and returns at once. Until its turn has come,
// buf may still be passed to queue operations. Its memory may then be reused:
// o.Wait, and the work before it on q, must cover all work on buf. Later work on
// q waits for o.Wait too; to avoid that, give such frees a queue of their own.
//
// If a wait or q fails, buf is freed as by [Allocator.Use] on q and
// [Allocator.Free], once each point of o.Wait is reached or has failed.
func (a *Allocator) FreeOrdered(q *Queue, buf Buffer, o Order) error {
	q, err := a.ownQueue(q)
	if err == nil && buf.block != nil {
		err = a.checkOwner(buf)
	}
	if err != nil {
		return err
	}
	wait := slices.Clone(o.Wait)
	t := new(task)
	t.run = func(ctx context.Context) error {
		err := awaitPoints(ctx, wait)
		if err == nil {
			a.freeDoomed(buf, func(b *block) {
				// The waits say nothing of the work of earlier tenants.
				a.evacuateLocked(b).waits.add(priorWork(b))
				t.hold.park(b)
				a.dropQueuesLocked(b)
			})
		}
		return err
	}
	t.skip = func(error) { q.freeOutOfTurn(buf, wait) }
	return q.pushOrdered(t, o, func() error { return a.doomLocked(buf) })
}

// freeOutOfTurn carries out an ordered free that q has skipped. The points that
// have not failed may still stand for work on buf, but must not hold q up.
func (q *Queue) freeOutOfTurn(buf Buffer, wait []Point) {
	a := q.a
	free := func() {
		a.freeDoomed(buf, func(b *block) {
			if s := b.Data.segment; a.err != nil && slices.ContainsFunc(wait, Point.unreached) {
				s.mayBeRead = true
			}
			a.addUserLocked(b, q)
			a.freeLocked(b)
		})
	}
	if !slices.ContainsFunc(wait, Point.awaited) {
		free()
		return
	}
	a.mu.Lock()
	q.enterLocked()
	a.mu.Unlock()
	go func() {
		defer q.leave()
		for _, p := range wait {
			_ = p.Timeline.Wait(a.ctx, p.Value) // a failure ends the wait as well
		}
		free()
	}()
}

// pushOrdered adds t and the signals of o to the backlog, if accept, which runs
// under the lock, agrees.
func (q *Queue) pushOrdered(t *task, o Order, accept func() error) error {
	if err := checkPoints(slices.Concat(o.Wait, o.Signal)); err != nil {
		return err
	}
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	if err := q.acceptsLocked(true); err != nil {
		return err
	}
	if err := accept(); err != nil {
		return err
	}
	q.pushLocked(t)
	q.pushLocked(q.signalTask(o.Signal))
	return nil
}

// doomLocked makes any further free of buf an error.
func (a *Allocator) doomLocked(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	b, err := a.freeableLocked(buf)
	if err != nil {
		return err
	}
	if b != nil {
		a.extraLocked(b).doomed = true
	}
	if p := buf.promise(); p != nil {
		p.doomed = true
	}
	return nil
}

// freeDoomed calls free, under the lock, with the block of buf if it has one. It
// counts even after the allocator has stopped, so that Close blames nobody.
func (a *Allocator) freeDoomed(buf Buffer, free func(*block)) {
	if buf.block == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if b, err := buf.blockLocked(); b != nil {
		free(b)
	} else if err == nil {
		buf.promise().freeLocked()
	}
}
