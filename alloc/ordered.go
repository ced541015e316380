package alloc

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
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
	arrival uint64 // counted as for placeInLine
	storage Buffer
	err     error    // why there will be no storage
	users   []*Queue // named by Use before there was any
	freed   bool     // before there was any
	doomed  bool     // FreeOrdered has been called

	freedAt progress.Tickets // the work that its queues had at the free
}

// AllocOrdered queues an allocation and returns at once. The memory is taken when
// r.Queue reaches it and the points of o.Wait are reached, so a program can be
// queued far ahead without holding all of its buffers at once.
//
// The buffer may be passed to queue operations straight away, but until then it has
// no memory and Addr returns 0. Later work on its own queue may touch it; other
// queues and the host must wait for o.Signal. If the allocation fails, so do the
// signals, as after [Queue.WaitFor].
func (a *Allocator) AllocOrdered(r Request, o Order) (Buffer, error) {
	d := new(demand)
	if err := a.newDemand(d, &r); err != nil {
		return Buffer{}, err
	}
	a.debug.prepare(d)
	p, wait := &promise{queue: d.queue, size: r.Size}, slices.Clone(o.Wait)
	d.promise, d.nested = p, true
	commit := &task{passive: !anyAwaited(wait), points: wait}
	commit.run = func(ctx context.Context) error {
		if err := a.awaitPoints(ctx, wait); err != nil || r.Size == 0 {
			return err
		}
		// Allocating touches no buffer, so the frees behind it may make its room.
		gave := commit.givesBack()
		commit.hold.end()
		a.wakeWatchers(commit, gave)
		if d.wait {
			d.untilClosed = ctx
		}
		_, err := a.allocate(a.ctx, d)
		return err
	}
	commit.skip = func(err error) {
		p.storage, p.err = Buffer{}, fmt.Errorf("the buffer was never allocated: %w", err)
		d.pool.forget(p)
	}
	accept := func() error {
		d.forCallback = a.inCallback() // the worker could not tell
		a.arrivals++
		p.arrival = a.arrivals
		return d.pool.expect(p)
	}
	if err := d.queue.pushOrdered(commit, o, accept); err != nil || r.Size == 0 {
		return Buffer{}, err
	}
	standIn := new(block)
	standIn.Data.Owner = owner{a: a, extra: &extra{extraState: extraState{promise: p}}}
	return Buffer{block: standIn, tag: promiseBit | uint64(r.Kind)<<kindShift, size: r.Size}, nil
}

// free frees p, which has no storage, and notes the work that its queues have so far, so
// that the storage will not be kept for the work after that.
func (p *promise) free() {
	if p.freed = true; p.err == nil {
		p.queue.queued(p.freedAt.Add)
		p.queue.a.workOfUsers(p.users, p.freedAt.Add)
	}
}

// keep gives p the new block b as its storage.
func (p *promise) keep(b *block) {
	a := p.queue.a
	p.storage = bufferOf(b)
	for _, q := range p.users {
		a.addUser(b, q)
	}
	if p.users = nil; p.freed {
		a.freeBehind(b, append(p.freedAt, space.PriorWork(b))...)
	} else if p.doomed {
		a.extraOf(b).doomed = true
	}
}

// FreeOrdered queues a free on q and returns at once. The free happens when q
// reaches it and the points of o.Wait are reached; until then buf may still be
// passed to queue operations. All work on buf must either come before the free on q,
// or have finished by those points. Events that lead through another device give that
// order only as long as that device is not lost.
//
// Later work on q waits for o.Wait too; to avoid that, give such frees a queue of
// their own.
//
// If a wait or q fails, buf is still freed, once each point of o.Wait is reached or
// has failed. Its memory is then protected as after [Allocator.Use] on q, and on each
// queue that has yet to signal a failed timeline, and [Allocator.Free]. A [Queue.WaitFor] that
// fails, is skipped or is dropped protects nothing, so a point that stands for work on
// buf belongs in o.Wait.
func (a *Allocator) FreeOrdered(q *Queue, buf Buffer, o Order) error {
	q, err := a.ownQueue(q)
	if err == nil && buf.block != nil {
		err = a.checkOwner(buf)
	}
	if err != nil {
		return err
	}
	wait := slices.Clone(o.Wait)
	t := &task{frees: buf, points: wait}
	t.run = func(ctx context.Context) error {
		if err := a.awaitPoints(ctx, wait); err != nil {
			return err
		}
		if b, p := buf.doomedPart(); p != nil {
			p.freed = true // all its work has come before this, so it will have none
		} else if b != nil {
			// The waits say nothing of the work of earlier owners.
			a.freeBehind(b, space.PriorWork(b), t.hold.track.Deferred())
		}
		return nil
	}
	t.skip = func(error) { q.freeOutOfTurn(buf, wait) }
	return q.pushOrdered(t, o, func() error { return a.doom(buf) })
}

// freeOutOfTurn carries out an ordered free that q has skipped. The points that
// have not failed may still stand for work on buf, but must not hold q up.
func (q *Queue) freeOutOfTurn(buf Buffer, wait []Point) {
	a, skipped := q.a, slices.Clone(q.backlog.owed) // the waits of q that would have come first
	free := func() {
		defer q.unref()
		// A point that has failed does not mean that the work before its signal has finished.
		var signallers []*Queue
		for _, p := range wait {
			signallers = append(signallers, p.unfinishedSignallers()...)
		}
		for _, signaller := range signallers {
			a.sweepMirrors(signaller)
		}
		b, p := buf.doomedPart()
		if p != nil {
			p.users = append(p.users, signallers...)
			p.free()
		}
		if b == nil {
			return
		}
		if a.err != nil && slices.ContainsFunc(wait, Point.unreached) {
			a.ending.keepMapped(b.Data.Segment)
		}
		for _, signaller := range signallers {
			a.awaitQueue(b, signaller)
		}
		a.awaitSkipped(b, skipped)
		a.addUser(b, q)
		a.free(b)
	}
	if q.refs++; !anyAwaited(wait) {
		free()
		return
	}
	a.spawn(func() {
		for i := range wait {
			_ = a.awaitPoints(a.ctx, wait[i:i+1]) // a failure ends the wait as well
		}
		free()
	})
}

// awaitSkipped gives b tickets for submitted work, which may be a peer's.
func (a *Allocator) awaitSkipped(b *block, skipped []ticket) {
	for _, work := range skipped {
		switch from, x := queueOf(work), a.extraOf(b); {
		case from == nil || x.nap.hasNoWork(): // as in awaitQueue
		case from.a == a:
			from.taker.Now() // so that it is polled
			x.work.Add(work)
		default:
			x.work.Add(a.mirrored(work))
		}
	}
}

// pushOrdered adds t and the signals of o to the backlog, if accept agrees. It
// takes the lock.
func (q *Queue) pushOrdered(t *task, o Order, accept func() error) error {
	if err := checkPoints(slices.Concat(o.Wait, o.Signal)); err != nil {
		return err
	}
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	if err := q.accepts(true); err != nil {
		return err
	}
	if err := accept(); err != nil {
		return err
	}
	q.push(t)
	q.push(q.signalTask(o.Signal))
	return nil
}

// doom makes any further free of buf an error.
func (a *Allocator) doom(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	b, err := a.freeable(buf)
	if err != nil {
		return err
	}
	if b != nil {
		a.extraOf(b).doomed = true
	}
	if p := buf.promise(); p != nil {
		p.doomed = true
	}
	return nil
}

// doomedPart returns the block that an ordered free has to free, or the promise if
// there is no storage yet. It works even after the allocator has stopped, so that
// Close blames nobody.
func (b Buffer) doomedPart() (*block, *promise) {
	if b.block == nil {
		return nil, nil
	}
	live, err := b.liveBlock()
	if live == nil && err == nil {
		return nil, b.promise()
	}
	return live, nil
}
