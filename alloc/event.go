package alloc

import (
	"context"
	"errors"
	"fmt"
)

var (
	errNoEvent     = fmt.Errorf("%w: no event", ErrInvalid)
	errEventClosed = fmt.Errorf("%w: the event", ErrClosed)
)

// An Event is a place in a queue's work. It keeps the queue alive until it is closed.
type Event struct {
	queue    *Queue
	closed   bool
	junction *junction // nil unless it was recorded in a capture

	// ready, if not nil, is closed once the work before the event has been
	// submitted; at and err may be read from then on.
	ready chan struct{}
	at    ticket
	err   error

	resumed uint64 // the backlog's count when err was set
}

// Record returns an event behind all the work queued so far. One that is
// recorded in a capture serves only to fork and join that capture, by [Queue.Wait].
func (q *Queue) Record() (e *Event, err error) {
	if err := q.enter(); err != nil {
		return nil, err
	}
	defer q.leave()
	if g := q.settledCapture(); g != nil {
		e, err = g.record(q)
	} else {
		e, err = q.recordEvent()
	}
	if err == nil {
		q.refs++
	}
	return e, err
}

// recordEvent returns an event that does not keep q alive, and needs no closing.
func (q *Queue) recordEvent() (*Event, error) {
	e := &Event{queue: q}
	t := &task{
		run: func(context.Context) (err error) {
			e.at, err = q.mark(forever)
			return err
		},
		skip:  func(err error) { e.err, e.resumed = err, q.backlog.resumed },
		marks: true, passive: true,
	}
	if q.holdsBack() {
		e.ready = make(chan struct{})
		t.done = e.ready
	}
	if err := q.do(t); err != nil {
		return nil, err
	}
	return e, nil
}

// Wait orders the work queued on q from now on after e, which may come from another
// allocator. The caller waits for e only if it comes from another back end. If e was
// recorded in a capture, q is part of that capture from now until it ends.
func (q *Queue) Wait(e *Event) error {
	if err := e.enter(); err != nil {
		return err
	}
	e.queue.a.leave()
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	if e.junction != nil {
		if err := q.orderAfterJunction(e.junction); err != nil {
			return err
		}
		return e.junction.graph.followEarlyUses(q)
	}
	t := &task{
		run: func(ctx context.Context) error {
			if err := e.awaitRecord(ctx, q.a); err != nil {
				return err
			}
			if q.capture != nil && e.queue == q { // the graph may be launched on another queue
				q.capture.prior.Add(e.at)
			}
			return q.orderAfter(ctx, e.at)
		},
	}
	t.skip = func(error) { // a later FreeOrdered may count on it
		if e.recorded() && e.err == nil {
			q.backlog.owed = withLatest(q.backlog.owed, e.at)
		}
	}
	if !e.recorded() {
		t.blocks, t.follows = true, []chan struct{}{e.ready}
	}
	return q.do(t)
}

// Done reports whether the work before e has finished.
func (e *Event) Done() (done bool, err error) {
	if err := e.enter(); err != nil {
		return false, err
	}
	defer e.queue.a.leave()
	if !e.recorded() || e.err != nil {
		return false, e.err
	}
	if !e.at.Done() {
		err = e.queue.poll()
	}
	return e.at.Done(), err
}

// Wait blocks until the work before e has finished, or ctx ends.
func (e *Event) Wait(ctx context.Context) error {
	if err := e.enter(); err != nil {
		return err
	}
	a := e.queue.a
	defer a.leave()
	err := e.wait(ctx)
	// Only where they are wired, since on CUDA and HIP a release waits for the whole device.
	if err == nil && a.resident != nil {
		_ = a.releaseImports(ctx) // Synchronize and Trim try again, and report a failure
	}
	return err
}

func (e *Event) wait(ctx context.Context) error {
	a := e.queue.a
	if err := e.awaitRecord(ctx, a); err != nil {
		return err
	}
	return a.await(ctx, e.at)
}

// Close gives e up. Waits that were queued on it stay in force.
func (e *Event) Close() (err error) {
	if e == nil || e.queue == nil {
		return errNoEvent
	}
	q, a := e.queue, e.queue.a
	a.lock()
	defer a.leave()
	if e.closed {
		return nil
	}
	e.closed = true
	if q.unref(); a.err != nil {
		return nil
	}
	if q.sealed {
		err = q.poll()
	}
	return errors.Join(err, a.tidy())
}

// enter is [Allocator.enter] for a call that needs e open.
func (e *Event) enter() error {
	if e == nil || e.queue == nil {
		return errNoEvent
	}
	a := e.queue.a
	a.lock()
	if !e.closed && a.err == nil {
		return nil
	}
	defer a.leave()
	if e.closed {
		return errEventClosed
	}
	return a.err
}

// recorded needs no lock.
func (e *Event) recorded() bool { return e.ready == nil || isClosed(e.ready) }

// awaitRecord runs under the lock of locked, which need not be e's allocator.
func (e *Event) awaitRecord(ctx context.Context, locked *Allocator) error {
	if !e.recorded() {
		if err := locked.receive(ctx, e.queue.a.ctx, e.ready); err != nil {
			return err
		}
	}
	return e.err
}
