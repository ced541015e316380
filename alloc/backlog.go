package alloc

import (
	"context"
	"errors"
	"fmt"
)

// A task submits one piece of a queue's work. Its functions run without the lock.
type task struct {
	run func(context.Context) error
	// blocks says that run may wait, so that it belongs on the worker.
	blocks bool
	// marks says that it records an event, which a capture forbids.
	marks bool
	// passive says that it neither touches a buffer nor waits for work that does,
	// so that no free is parked behind it.
	passive bool

	// The rest applies only if the task is held back, and is optional.
	held func(*task)   // called under the lock, as it joins the backlog
	skip func(error)   // called in place of run, or after run has failed
	done chan struct{} // closed as it leaves the backlog
	hold hold          // frees that are behind it
	next *task
}

// A backlog is the work that a queue holds back on the host, behind a wait that
// the device cannot do. A worker goroutine runs while there is any.
type backlog struct {
	first, last *task
	// failure makes the worker skip tasks, until Synchronize reports it.
	failure error

	cancel  context.CancelCauseFunc
	stopped chan struct{}
}

func (l *backlog) empty() bool { return l.first == nil }

// interrupt ends the worker's waits. The result is closed when it has stopped.
func (l *backlog) interrupt() <-chan struct{} {
	if l.empty() {
		stopped := make(chan struct{})
		close(stopped)
		return stopped
	}
	l.cancel(fmt.Errorf("%w, with work still held back", errQueueClosed))
	return l.stopped
}

// Submit calls launch, which queues the program's own work on [Queue.Native],
// in its turn: at once, returning its error, or else on another goroutine when
// the work that is held back before it has been submitted. launch must not wait
// for q or close it.
func (q *Queue) Submit(launch func() error) error {
	if launch == nil {
		return fmt.Errorf("%w: nil function", ErrInvalid)
	}
	return q.do(&task{run: func(context.Context) error { return protect(launch) }})
}

// do runs t now, or adds it to the backlog.
func (q *Queue) do(t *task) error {
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	a := q.a
	a.KeepAlive()
	a.mu.Lock()
	err := q.acceptsLocked(t.blocks || t.marks)
	held := err == nil && (t.blocks || !q.backlog.empty() || q.backlog.failure != nil)
	if held {
		q.pushLocked(t)
	}
	a.mu.Unlock()
	if err != nil || held {
		return err
	}
	return t.run(a.ctx)
}

// acceptsLocked reports whether q takes new work, which may involve the host.
func (q *Queue) acceptsLocked(involvesHost bool) error {
	if err := q.usableLocked(); err != nil {
		return err
	}
	if involvesHost && q.capture != nil {
		return fmt.Errorf("%w: a graph cannot hold events, timelines or host transfers", ErrCapturing)
	}
	return nil
}

func (q *Queue) pushLocked(t *task) {
	l := &q.backlog
	if !t.passive {
		t.hold.begin(q)
	}
	if t.held != nil {
		t.held(t)
	}
	if !l.empty() {
		l.last.next, l.last = t, t
		return
	}
	ctx, cancel := context.WithCancelCause(q.a.ctx)
	l.first, l.last, l.cancel, l.stopped = t, t, cancel, make(chan struct{})
	q.enterLocked()
	go q.work(ctx, t)
}

// work runs the backlog from t on. If the program's function ends the goroutine,
// as a failing test does, another takes over.
func (q *Queue) work(ctx context.Context, t *task) {
	a, l := q.a, &q.backlog
	defer func() {
		if t != nil {
			t.run = func(context.Context) error { return fmt.Errorf("%w: runtime.Goexit", ErrPanic) }
			go q.work(ctx, t)
		}
	}()
	for t != nil {
		a.mu.Lock()
		err := a.err
		if err == nil {
			err = l.failure
		}
		a.mu.Unlock()

		var failure error
		if err == nil {
			if err = t.run(ctx); errors.Is(err, context.Canceled) && ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			failure = err
		}
		if err != nil && t.skip != nil {
			t.skip(err)
		}

		a.mu.Lock()
		if failure != nil {
			l.failure = failure
		}
		t.hold.end()
		if t.done != nil {
			close(t.done)
		}
		if t, l.first = t.next, t.next; t == nil {
			l.last = nil
			l.cancel(nil)
			close(l.stopped)
			q.unrefLocked()
			a.leaveLocked()
		}
		a.mu.Unlock()
	}
}
