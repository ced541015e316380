package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

var (
	errNoGraph     = fmt.Errorf("%w: no graph", ErrInvalid)
	errGraphFailed = fmt.Errorf("%w: the capture failed", ErrInvalid)
	errGraphClosed = fmt.Errorf("%w: the graph", ErrClosed)
)

// A Graph is captured work, of one queue and of those that it forks to. Whatever
// the capture allocates, frees, uses or retains keeps its address and its pages
// until the graph is closed, and then goes only to work that is ordered after its
// launches.
//
// While any capture is in progress the allocator releases and unmaps nothing.
type Graph struct {
	queue    *Queue      // on which the capture began
	group    *GraphGroup // or nil
	scratch  *scratch
	order    *launchOrder
	capturer Capturer   // nil if the program drives the capture
	runnable Executable // likewise
	captureState

	// track is deferred until Close. Each block that the graph retains has its ticket.
	track progress.Track
	prior progress.Tickets // of the earlier owners of what it retains

	users    []*Queue // on which the program launches it
	launches progress.Watch
	failed   bool // End has reported an error
	closed   bool
}

// enter is [Allocator.enter] for a call on g.
func (g *Graph) enter() error {
	if g == nil || g.queue == nil {
		return errNoGraph
	}
	return g.queue.a.enter()
}

// Retain keeps the memory of buf from being reused or moved until g is closed, even
// if buf is freed. Call it during the capture for each buffer from before the
// capture that only the program's own kernels touch.
func (g *Graph) Retain(buf Buffer) error {
	if err := g.enter(); err != nil {
		return err
	}
	a := g.queue.a
	defer a.leave()
	switch {
	case buf.block == nil:
		return nil
	case buf.allocator() != a:
		return errForeignBuffer
	case g.closed:
		return errGraphClosed
	}
	b, err := a.live(buf)
	switch {
	case b != nil && g.barredFrom(b):
		return errInScratch
	case b != nil:
		g.retain(b)
	case err == nil:
		_, err = buf.stored()
	}
	return err
}

func (g *Graph) retain(b *block) {
	x := g.queue.a.extraOf(b)
	x.escaped = x.escaped || x.capture != g
	x.work.Add(g.track.Deferred())
	if x.capture == g && b.Number != 0 { // its own ticket covers all of its branch's earlier work too
		g.prior.Add(g.scratch.carried())
	} else {
		g.prior.Add(space.PriorWork(b))
	}
}

// Launch queues one run of a graph from [Queue.BeginCapture] on q, after its
// previous launch on any queue. While that one is held back, so is this one.
func (g *Graph) Launch(q *Queue) error {
	return g.enqueue(q, func(q *Queue, t *task) error {
		if g.runnable == nil {
			return fmt.Errorf("%w: a declared capture is the program's own to launch", ErrInvalid)
		}
		g.order.follow(q, t)
		return nil
	}, func(ctx context.Context, q *Queue) error {
		return g.inTurn(ctx, q, func() error {
			return q.call("launching a graph", func() error { return g.runnable.Launch(q.stream) })
		})
	})
}

// Use declares that the program launches g on q itself, until g is closed. Call
// it before the launch. That includes the launch on q of another graph that has captured one of g.
func (g *Graph) Use(q *Queue) error {
	return g.enqueue(q, func(q *Queue, _ *task) error {
		if !slices.Contains(g.users, q) {
			g.users = withUser(g.users, q)
		}
		return nil
	}, func(context.Context, *Queue) error { return nil })
}

// enqueue calls accept, and then run in q's order, after the work of the memory's
// earlier owners. It takes the lock.
func (g *Graph) enqueue(q *Queue, accept func(*Queue, *task) error, run func(context.Context, *Queue) error) error {
	if err := g.enter(); err != nil {
		return err
	}
	a := g.queue.a
	defer a.leave()
	q, err := a.ownQueue(q)
	switch {
	case err != nil:
	case g.closed:
		err = errGraphClosed
	case g.capturing():
		err = fmt.Errorf("%w: end it before the launch", ErrCapturing)
	case g.failed:
		err = errGraphFailed
	case g.asleep():
		err = ErrAsleep
	default:
		err = q.accepts(true)
	}
	if err != nil {
		return err
	}
	g.prior.Prune()
	prior, launch := slices.Clone(g.prior), new(progress.Track)
	t := &task{prior: prior, launchesGraph: true, skip: func(error) { launch.Replace(q.committed()) }}
	t.run = func(ctx context.Context) error {
		defer q.beginSubmission(launch)()
		for _, work := range prior {
			if err := q.orderAfter(ctx, work); err != nil {
				return err
			}
		}
		return run(ctx, q)
	}
	if err := accept(q, t); err != nil {
		return err
	}
	g.launches.Add(launch.Deferred())
	return q.do(t)
}

// Close releases g, ending its capture if need be. It does not wait for launches.
func (g *Graph) Close() error {
	if err := g.enter(); err != nil {
		return unlessClosed(err)
	}
	a := g.queue.a
	defer a.leave()
	// A capture that is abandoned may well have failed; that is no news.
	if g.capturing() {
		if err := g.end(); errors.Is(err, ErrDeviceLost) {
			return err
		}
	}
	if g.closed {
		return nil
	}
	return g.close()
}

func (g *Graph) close() error {
	a := g.queue.a
	g.closed = true
	g.noteLaunches()
	g.track.Replace(g.launches.Append(nil)...)
	g.scratch.drop(g.track.Deferred())
	a.retiring.add(g)
	return a.tidy()
}

// noteLaunches adds those that the program has queued or captured itself. There are no
// new ones while its scratch is asleep, and a ticket for them would have a wake find that room.
func (g *Graph) noteLaunches() {
	if slices.Contains(g.queue.a.sleep.scratches, g.scratch) {
		return
	}
	for _, q := range g.users {
		if q.queued(g.launches.Add); q.capture != nil {
			g.launches.Add(q.capture.track.Deferred())
			q.capture.prior.AddAll(g.prior) // it may be launched on another queue than q
		}
	}
}

func (g *Graph) checkRetired() (bool, error) {
	err := pollEach(g.launches.Append(nil))
	if !g.launches.Empty() {
		return false, err
	}
	return true, cmp.Or(err, g.destroy())
}

func (g *Graph) destroy() error {
	delete(g.queue.a.graphs, g)
	err := g.closeMarks()
	if g.runnable == nil {
		return err
	}
	return errors.Join(err, g.queue.a.call("releasing a graph", g.runnable.Close))
}
