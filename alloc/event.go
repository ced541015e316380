package alloc

import (
	"context"
	"errors"
	"fmt"
)

// An Event is a place in a queue's work. It keeps the queue alive until it is closed.
type Event struct {
	queue  *Queue
	closed bool

	// ready, if not nil, is closed once the work before the event has been
	// submitted; at and err may be read from then on.
	ready chan struct{}
	at    point
	err   error
}

// Record returns an event behind all the work queued so far.
func (q *Queue) Record() (*Event, error) {
	e := &Event{queue: q}
	t := &task{
		run:   func(context.Context) error { e.at, e.err = q.mark(); return e.err },
		skip:  func(err error) { e.err = err },
		held:  func(t *task) { e.ready = make(chan struct{}); t.done = e.ready },
		marks: true, passive: true,
	}
	if err := q.enter(); err != nil {
		return nil, err
	}
	if err := q.do(t); err != nil {
		q.leave()
		return nil, err
	}
	q.a.leave() // the event keeps the reference to q
	return e, nil
}

// Wait orders the work queued on q from now on after e, which may come from
// another allocator. It blocks only for an event of another back end.
func (q *Queue) Wait(e *Event) error {
	if err := e.check(); err != nil {
		return err
	}
	return q.do(&task{
		blocks: !e.recorded(),
		run: func(ctx context.Context) error {
			if err := e.awaitRecord(ctx); err != nil {
				return err
			}
			return q.orderAfter(ctx, e.at)
		},
	})
}

// Done reports whether the work before e has finished.
func (e *Event) Done() (bool, error) {
	if err := e.check(); err != nil || !e.recorded() {
		return false, err
	}
	if e.err != nil {
		return false, e.err
	}
	a := e.queue.a
	if err := a.enter(); err != nil {
		return false, err
	}
	defer a.leave()
	if e.reached() {
		return true, nil
	}
	err := e.queue.poll(false)
	return e.reached(), err
}

// Wait blocks until the work before e has finished, or ctx ends.
func (e *Event) Wait(ctx context.Context) error {
	if err := e.check(); err != nil {
		return err
	}
	a := e.queue.a
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	if err := e.awaitRecord(ctx); err != nil {
		return err
	}
	return e.queue.await(ctx, e.at.epoch)
}

// Close gives e up. Waits that were queued on it stay in force.
func (e *Event) Close() error {
	if e == nil || e.queue == nil {
		return errNoEvent
	}
	q, a := e.queue, e.queue.a
	a.mu.Lock()
	twice, sealed := e.closed, q.sealed
	if !twice {
		e.closed = true
		q.unrefLocked()
	}
	a.mu.Unlock()
	if twice || a.enter() != nil {
		return nil
	}
	defer a.leave()
	if sealed {
		if err := q.poll(false); err != nil {
			return errors.Join(err, a.reap())
		}
	}
	return a.reap()
}

var (
	errNoEvent     = fmt.Errorf("%w: no event", ErrInvalid)
	errEventClosed = fmt.Errorf("%w: the event", ErrClosed)
)

func (e *Event) check() error {
	if e == nil || e.queue == nil {
		return errNoEvent
	}
	e.queue.a.mu.Lock()
	defer e.queue.a.mu.Unlock()
	if e.closed {
		return errEventClosed
	}
	return e.queue.a.err
}

func (e *Event) recorded() bool { return e.ready == nil || isClosed(e.ready) }

func (e *Event) awaitRecord(ctx context.Context) error {
	if e.ready != nil {
		if err := receive(ctx, e.queue.a.ctx, e.ready); err != nil {
			return err
		}
	}
	return e.err
}

func (e *Event) reached() bool {
	e.queue.a.mu.Lock()
	defer e.queue.a.mu.Unlock()
	return e.at.reached()
}
