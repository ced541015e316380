package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

var (
	errNoGraph     = fmt.Errorf("%w: no graph", ErrInvalid)
	errGraphClosed = fmt.Errorf("%w: the graph", ErrClosed)
)

// A Graph is a captured sequence of one queue's work. Whatever the capture
// allocates, frees, uses or retains keeps its address and its pages until the
// graph is closed and its last launch has finished.
//
// While any capture is in progress the allocator releases and unmaps nothing.
type Graph struct {
	queue    *Queue
	capturer Capturer   // nil if the program drives the capture
	runnable Executable // likewise

	retained map[*block]struct{}
	scratch  []*block // allocated and freed by the capture, which may reuse them
	prior    stamp    // of the earlier tenants of what it retains

	users     []*Queue // on which the program launches it
	launching int      // tasks that have yet to add to launched
	launched  stamp
	closed    bool
}

// BeginCapture starts to capture the work queued on q, rather than run it. No
// work may be held back on q. It is supported on CUDA and ROCm, except on the
// default queue.
func (q *Queue) BeginCapture() (*Graph, error) { return q.beginCapture(true) }

// DeclareCapture is [Queue.BeginCapture] for a program that makes the driver's
// capture calls itself. Call it before beginning the native capture, End after
// ending that, and [Graph.Use] before each launch.
func (q *Queue) DeclareCapture() (*Graph, error) { return q.beginCapture(false) }

func (q *Queue) beginCapture(drive bool) (*Graph, error) {
	if err := q.enter(); err != nil {
		return nil, err
	}
	defer q.leave()
	a, g := q.a, &Graph{queue: q, retained: map[*block]struct{}{}}
	if drive {
		if g.capturer, _ = q.stream.(Capturer); g.capturer == nil {
			return nil, fmt.Errorf("gpumem: graph capture on %s: %w", a.info.Backend, errors.ErrUnsupported)
		}
	}
	// No release or unmapping may be under way.
	if err := a.memoryTurn.take(a.ctx, a.ctx); err != nil {
		return nil, err
	}
	defer a.memoryTurn.pass()
	q.calling.Lock()
	defer q.calling.Unlock()
	// Earlier frees need their mark now; during the capture none can be recorded.
	if _, err := q.record(false); err != nil && (drive || !errors.Is(err, ErrCapturing)) {
		return nil, err
	}

	a.mu.Lock()
	err := q.acceptsLocked(true)
	if err == nil && (!q.backlog.empty() || q.backlog.failure != nil) {
		err = fmt.Errorf("%w: synchronize a queue with held work before capturing it", ErrInvalid)
	}
	if err == nil {
		q.setCaptureLocked(g)
		a.graphs = append(a.graphs, g)
	}
	a.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if drive {
		if err := g.capturer.BeginCapture(); err != nil {
			a.mu.Lock()
			q.setCaptureLocked(nil)
			g.closed = true
			a.retireGraphsLocked()
			a.mu.Unlock()
			return nil, a.failed("beginning a capture", err)
		}
	}
	return g, nil
}

func (q *Queue) setCaptureLocked(g *Graph) {
	if q.capture = g; g != nil {
		q.a.captures++
	} else {
		q.a.captures--
		q.a.announceRoomLocked()
	}
	q.replanLocked()
}

func (g *Graph) valid() bool { return g != nil && g.queue != nil }

// Retain ties buf to g. The capture needs it for each buffer from before the
// capture that only the program's own kernels touch.
func (g *Graph) Retain(buf Buffer) error {
	if !g.valid() {
		return errNoGraph
	}
	a := g.queue.a
	if buf.block == nil {
		return nil
	} else if buf.allocator() != a {
		return fmt.Errorf("%w: the buffer", ErrForeign)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if g.closed {
		return errGraphClosed
	}
	b, err := a.liveLocked(buf)
	if b != nil {
		g.retainLocked(b)
	} else if err == nil {
		_, err = buf.storedLocked()
	}
	return err
}

// End ends the capture. After an error the graph cannot run, but must still be closed.
func (g *Graph) End() error {
	if !g.valid() {
		return errNoGraph
	}
	q, a := g.queue, g.queue.a
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	q.calling.Lock()
	defer q.calling.Unlock()
	a.mu.Lock()
	capturing := q.capture == g
	a.mu.Unlock()
	if !capturing {
		return fmt.Errorf("%w: the capture has ended", ErrInvalid)
	}
	return g.end()
}

// end needs the queue's calling lock, and takes the allocator's.
func (g *Graph) end() (err error) {
	a := g.queue.a
	var runnable Executable
	if g.capturer != nil {
		runnable, err = g.capturer.EndCapture()
	}
	a.mu.Lock()
	if err == nil {
		g.runnable = runnable
	}
	g.scratch = nil
	g.queue.setCaptureLocked(nil)
	a.mu.Unlock()
	return a.failed("ending a capture", err)
}

// Launch queues one run of a graph from [Queue.BeginCapture] on q.
func (g *Graph) Launch(q *Queue) error {
	return g.enqueue(q, func(*Queue) error {
		if g.runnable == nil {
			return fmt.Errorf("%w: the capture failed, or is the program's own to launch", ErrInvalid)
		}
		return nil
	}, func(q *Queue) error {
		return q.call("launching a graph", func() error { return g.runnable.Launch(q.stream) })
	})
}

// Use declares that the program launches g on q itself, until g is closed. Call
// it before the launch.
func (g *Graph) Use(q *Queue) error {
	return g.enqueue(q, func(q *Queue) error {
		if !slices.Contains(g.users, q) {
			g.users = append(g.users, q)
		}
		return nil
	}, func(*Queue) error { return nil })
}

// enqueue calls accept under the lock, and then run in q's order, after the work
// of the memory's earlier tenants.
func (g *Graph) enqueue(q *Queue, accept, run func(*Queue) error) error {
	if !g.valid() {
		return errNoGraph
	}
	a := g.queue.a
	q, err := a.ownQueue(q)
	if err != nil {
		return err
	}
	a.mu.Lock()
	switch {
	case g.closed:
		err = errGraphClosed
	case g.queue.capture == g:
		err = fmt.Errorf("%w: end it before the launch", ErrCapturing)
	default:
		err = accept(q)
	}
	if err != nil {
		a.mu.Unlock()
		return err
	}
	g.launching++
	g.prior.dropReached()
	prior := slices.Clone(g.prior)
	a.mu.Unlock()

	held := false
	t := &task{marks: true, held: func(*task) { held = true }, skip: func(error) { g.submitted(q) }}
	t.run = func(ctx context.Context) error {
		for _, p := range prior {
			if err := q.orderAfter(ctx, p); err != nil {
				return err
			}
		}
		err := run(q)
		if err == nil {
			g.submitted(q)
		}
		return err
	}
	if err = q.do(t); err != nil && !held {
		g.submitted(q)
	}
	return err
}

// submitted notes that a task's part of g, if any, is now in q's native queue.
func (g *Graph) submitted(q *Queue) {
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	g.launching--
	g.launched.add(q.now())
	if g.closed {
		g.windDownLocked()
	}
}

// windDownLocked lets the requests that wait for room wait for the launches of
// the closed graph g, if it cannot be retired yet.
func (g *Graph) windDownLocked() {
	g.queue.a.retireGraphsLocked()
	g.queue.a.announceRoomLocked()
}

// Close releases g, ending its capture if need be. It does not wait for launches.
func (g *Graph) Close() error {
	if !g.valid() {
		return errNoGraph
	}
	a := g.queue.a
	if err := a.enter(); err != nil {
		return unlessClosed(err)
	}
	defer a.leave()
	// A capture that is abandoned may well have failed; that is no news.
	if err := g.End(); errors.Is(err, ErrDeviceLost) {
		return err
	}

	a.mu.Lock()
	if g.closed {
		a.mu.Unlock()
		return nil
	}
	g.closed = true
	for b := range g.retained {
		for _, q := range g.users {
			if b.Data.requested != 0 {
				a.addUserLocked(b, q)
			} else {
				a.awaitQueueLocked(b, q)
			}
		}
	}
	g.windDownLocked()
	a.mu.Unlock()
	return a.reap()
}

// retireGraphsLocked lets go of what closed graphs retain, once they have run.
func (a *Allocator) retireGraphsLocked() {
	a.graphs = slices.DeleteFunc(a.graphs, func(g *Graph) bool {
		if !g.closed || g.launching > 0 || !g.launched.reached() {
			return false
		}
		for b := range g.retained {
			a.unparkLocked(b)
		}
		if g.retained = nil; g.runnable != nil {
			a.queues.graphs = append(a.queues.graphs, g.runnable)
		}
		return true
	})
}

func (g *Graph) retainLocked(b *block) {
	if _, ok := g.retained[b]; !ok {
		g.retained[b] = struct{}{}
		g.queue.a.extraLocked(b).parked++
		g.prior.add(priorWork(b))
	}
}

// recycleLocked lets the capture reuse b, which it allocated and is now freeing,
// if nothing but this graph and that free has a claim on it.
func (g *Graph) recycleLocked(b *block) {
	x, h := b.Data.extra, b.Data.segment.heap
	if g.queue.capture == g && x.parked == 2 && len(x.users) == 0 && h.ordered && h.role <= largeBlocks {
		g.scratch = append(g.scratch, b)
	}
}

// reuseLocked returns the smallest scratch block that serves d. It is not split,
// so one that is mostly too large is left for a larger request.
func (g *Graph) reuseLocked(d *demand) *block {
	best := -1
	for i, b := range g.scratch {
		fits := b.Data.segment.heap == d.heap && d.size <= b.Size && b.Size <= 4*d.size && addrOf(b)%uint64(d.align) == 0
		from := b.Data.extra.freedFrom
		setAside := from != nil && from != d.pool && from.opts.Guaranteed && !from.closed
		if fits && !setAside && (best < 0 || b.Size < g.scratch[best].Size) {
			best = i
		}
	}
	if best < 0 {
		return nil
	}
	b := g.scratch[best]
	g.scratch = slices.Delete(g.scratch, best, best+1)
	countParked(b, -1)
	return b
}
