package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
)

var errDropped = fmt.Errorf("%w, with work still held back", errQueueClosed)

// A task submits one piece of a queue's work.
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

	// skip is called in place of run, or after run has failed. It must keep the lock, or
	// a Synchronize could end the failure before the tasks behind this one are skipped.
	skip func(error)
	done chan struct{} // closed as it leaves the backlog
	// prior is the work of earlier owners. The task declares a use of their memory,
	// which lasts, so the queue is ordered after them even if it is skipped.
	prior     []ticket
	launching bool // the program's function is running
	hold      hold
	// own stands for the task's work alone, where hold includes that of the holds before it.
	own  progress.Track
	err  error // why it has failed or was skipped
	next *task

	// These tell a request whether the task is worth waiting for; see worker.go.
	points        []Point         // that it waits for
	follows       []chan struct{} // the done of the tasks that it waits for
	frees         Buffer
	launchesGraph bool
	arrival       uint64 // counted as for placeInLine
	slow          bool   // a request has given up waiting for it
}

// A backlog is the work that a queue holds back on the host, behind a wait that
// the device cannot do. A worker goroutine runs while there is any.
type backlog struct {
	first, last *task
	// failure makes the worker skip tasks, until Synchronize reports it.
	failure error
	owed    []ticket // the prior work of those tasks
	resumed uint64   // counts the failures that have ended

	request *attempt // the worker's own, while that sleeps
	worker  string   // its goroutine, once it has run a function of the program's
	closing bool     // Close is waiting for the worker
	cancel  context.CancelCauseFunc
	stopped chan struct{}
}

func (l *backlog) empty() bool { return l.first == nil }

// holdsBack reports whether new work has to join the backlog.
func (q *Queue) holdsBack() bool { return !q.backlog.empty() || q.backlog.failure != nil }

// inLaunch reports whether the caller is a function from Submit that was held back.
func (q *Queue) inLaunch() bool {
	l := &q.backlog
	return !l.empty() && l.first.launching && l.worker == goroutineID()
}

// resume ends the failure that e has met, once q has the order that its skipped tasks
// have declared. If another goroutine was faster, q may have failed again since.
func (q *Queue) resume(ctx context.Context, e *Event) error {
	for l := &q.backlog; l.resumed == e.resumed; {
		if q.closed { // Close has to report it too
			break
		} else if len(l.owed) == 0 {
			l.failure, l.resumed = nil, l.resumed+1
			break
		}
		work := l.owed[0]
		if err := q.orderAfter(ctx, work); err != nil && !errors.Is(err, ErrDeviceLost) { // a lost peer does no more work
			return err
		} else if len(l.owed) > 0 && l.owed[0] == work { // or else another goroutine was faster
			l.owed = l.owed[1:]
		}
	}
	return nil
}

// stopSubmitting ends the worker's waits, and has q refuse new work. That takes effect
// behind the work that is held back, whose launches may still allocate on q. It returns
// once the worker has stopped and no function from Submit is running.
func (q *Queue) stopSubmitting() {
	refuse := func(error) {
		q.setClosed(true)
		q.sleepers.wakeAll()
	}
	if l := &q.backlog; l.empty() {
		refuse(nil)
	} else {
		q.push(&task{passive: true, skip: refuse, run: func(context.Context) error { refuse(nil); return nil }})
		l.closing = true
		l.cancel(errDropped)
		q.sleepers.wakeAll()
		_ = q.a.receive(forever, forever, l.stopped)
		l.closing = false
	}
	_ = q.a.unlocked(func() error {
		q.launching.Wait()
		return nil
	})
}

// Submit calls launch, which queues the program's own work on [Queue.Native], in
// order with the work that is held back on q. If there is none, launch runs at once
// and Submit returns its error. Otherwise it runs later, on another goroutine.
// launch must not wait for q, or close it or the allocator. Nor may its kernels depend on
// work that it asks of q, such as a Fill or a Wait: that joins the end of what is held back.
func (q *Queue) Submit(launch func() error) error {
	if launch == nil {
		return fmt.Errorf("%w: nil function", ErrInvalid)
	}
	if err := q.enterToSubmit(); err != nil {
		return err
	}
	defer q.leave()
	if q.backlog.closing { // it would run on a closed queue
		return errQueueClosed
	}
	t := new(task)
	t.run = func(context.Context) error {
		if t.launching = true; q.backlog.first == t && q.backlog.worker == "" {
			q.backlog.worker = goroutineID()
		}
		q.launching.Add(1)
		defer q.launching.Done()
		return q.a.callProgram(launch)
	}
	return q.do(t)
}

// do runs t now, or adds it to the backlog.
func (q *Queue) do(t *task) error {
	if err := q.accepts(t.blocks || t.marks); err != nil {
		return err
	}
	if q.a.KeepAlive(); t.blocks || q.holdsBack() {
		q.push(t)
		return nil
	}
	return t.run(q.a.ctx)
}

// accepts reports whether q takes new work, which may involve the host.
func (q *Queue) accepts(involvesHost bool) error {
	if err := q.usable(); err != nil {
		return err
	}
	if involvesHost && q.batch.open() {
		return ErrBatchOpen
	}
	if involvesHost && q.capture != nil {
		return fmt.Errorf("%w: a graph cannot hold timelines, host waits or host transfers", ErrCapturing)
	}
	return nil
}

func (q *Queue) push(t *task) {
	l := &q.backlog
	if t.arrival = q.a.arrivals; !t.passive {
		t.hold.begin(q)
	}
	if !l.empty() {
		l.last.next, l.last = t, t
		return
	}
	ctx, cancel := context.WithCancelCause(q.a.ctx)
	l.first, l.last, l.cancel, l.stopped = t, t, cancel, make(chan struct{})
	q.refs++
	q.a.queues.working = append(q.a.queues.working, q)
	q.a.spawn(func() { q.work(ctx) })
}

// work runs the backlog. If the program's function ends the goroutine, as a
// failing test does, another takes over.
func (q *Queue) work(ctx context.Context) {
	a, l := q.a, &q.backlog
	l.worker = ""
	defer func() {
		if !l.empty() {
			l.first.run = func(context.Context) error { return fmt.Errorf("%w: runtime.Goexit", ErrPanic) }
			a.spawn(func() { q.work(ctx) })
		}
	}()
	for t := l.first; t != nil; t = l.first {
		err := cmp.Or(a.err, l.failure)
		if err == nil {
			if err = t.run(ctx); errors.Is(err, context.Canceled) && ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			l.failure = err
		}
		if t.err = err; err != nil {
			if l.owed = withLatest(l.owed, t.prior...); t.skip != nil {
				t.skip(err)
			}
		}
		gave := t.givesBack()
		if !t.passive {
			t.own.Replace(q.committed())
		}
		if t.hold.end(); t.done != nil {
			close(t.done)
		}
		l.first, t.next = t.next, nil
		a.wakeWatchers(t, gave)
	}
	l.last = nil
	a.queues.working = slices.DeleteFunc(a.queues.working, func(other *Queue) bool { return other == q })
	l.cancel(nil)
	close(l.stopped)
	q.unref()
}
