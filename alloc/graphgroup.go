package alloc

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

var (
	errNoGraphGroup = fmt.Errorf("%w: no graph group", ErrInvalid)
	errInScratch    = fmt.Errorf("%w: only its own capture may use a buffer in a group's scratch: allocate it with Request.Result", ErrInvalid)
)

// GraphGroupOptions configure a [GraphGroup]. The zero value is the default.
type GraphGroupOptions struct {
	_ extensible

	// ResultsInScratch is for code that cannot set [Request.Result]. It lets any
	// buffer outlive its capture, as in PyTorch's shared pools. Launching a graph
	// that was captured earlier may then overwrite such a buffer.
	ResultsInScratch bool
}

// A GraphGroup is a set of graphs that never run at the same time, and so share
// their scratch: the memory that their captures allocate and free. A buffer that
// is to outlive its capture, or that anything outside it uses, is allocated
// beforehand or with [Request.Result].
//
// The scratch is kept until all the graphs are closed. A group needs no closing.
type GraphGroup struct {
	a       *Allocator
	opts    GraphGroupOptions
	scratch *scratch // a new one after all its graphs have been closed
	order   *launchOrder
}

// A launchOrder keeps the launches that use one scratch from overlapping. CUDA does that
// for a single graph, but HIP does not, and neither guards a graph against two threads.
type launchOrder struct {
	turn fairLock // held from a launch's wait for the last one until it is queued
	last ticket
	// held has, for each queue, the latest launch that it has held back. Some may have left its backlog.
	held map[*Queue]chan struct{}
}

func newLaunchOrder() *launchOrder {
	return &launchOrder{turn: newFairLock(), held: map[*Queue]chan struct{}{}}
}

// NewGraphGroup creates a group with no graphs.
func (a *Allocator) NewGraphGroup(opts GraphGroupOptions) (*GraphGroup, error) {
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.leave()
	return &GraphGroup{a: a, opts: opts, order: newLaunchOrder()}, nil
}

// BeginCapture is [Queue.BeginCapture] for a graph of the group, which captures one
// at a time. [Graph.Launch] orders each launch after the group's previous one.
func (group *GraphGroup) BeginCapture(q *Queue) (*Graph, error) { return group.beginCapture(q, true) }

// DeclareCapture is [Queue.DeclareCapture] for a graph of the group. The program
// must itself keep its launches from overlapping any other of the group.
func (group *GraphGroup) DeclareCapture(q *Queue) (*Graph, error) {
	return group.beginCapture(q, false)
}

// beginCapture takes the lock.
func (group *GraphGroup) beginCapture(q *Queue, drive bool) (*Graph, error) {
	if group == nil || group.a == nil {
		return nil, errNoGraphGroup
	}
	q, err := group.a.ownQueue(q)
	if err != nil {
		return nil, err
	}
	return q.beginCapture(group, drive)
}

// joinScratch gives g the scratch and the order of its group, or else ones of its own.
func (g *Graph) joinScratch() error {
	switch group := g.group; {
	case group == nil:
		g.scratch = g.queue.a.newScratch()
	case group.scratch == nil || group.scratch.graphs == 0:
		group.scratch = group.a.newScratch()
		g.scratch = group.scratch
	case group.scratch.capturing:
		return fmt.Errorf("%w: a group captures one graph at a time", ErrCapturing)
	default:
		g.scratch = group.scratch
	}
	if g.group != nil {
		g.order = g.group.order
	} else {
		g.order = newLaunchOrder()
	}
	g.scratch.graphs++
	g.scratch.capturing = true
	return nil
}

// confinesScratch reports whether the buffers that g has from its scratch are for its capture alone.
func (g *Graph) confinesScratch() bool { return g.group != nil && !g.group.opts.ResultsInScratch }

// barredFrom reports whether b is confined to another capture than g, which may be
// nil. Any launch of that group may write to its memory.
func (g *Graph) barredFrom(b *block) bool {
	x := ownerOf(b).extra
	return x != nil && x.capture != nil && x.capture != g && x.capture.confinesScratch()
}

// checkResults refuses a graph that leaves a buffer where others may overwrite it.
// It does not ask whether they would, which depends on the order of capture.
func (g *Graph) checkResults() error {
	if g.unfreed == 0 || !g.confinesScratch() {
		return nil
	}
	return fmt.Errorf("%w: the capture has not freed %d of its buffers in the group's scratch: allocate a result with Request.Result",
		ErrInvalid, g.unfreed)
}

// follow holds t, which launches on q, back until the launches before it are submitted or skipped.
func (o *launchOrder) follow(q *Queue, t *task) {
	maps.DeleteFunc(o.held, func(_ *Queue, done chan struct{}) bool { return isClosed(done) })
	if len(o.held) == 0 && !q.holdsBack() {
		return
	}
	earlier, run := slices.Collect(maps.Values(o.held)), t.run
	t.blocks, t.follows, t.done = true, earlier, make(chan struct{})
	t.run = func(ctx context.Context) error {
		for _, done := range earlier {
			if err := q.a.receive(ctx, forever, done); err != nil {
				return err
			}
		}
		return run(ctx)
	}
	o.held[q] = t.done
}

// inTurn calls launch, which queues g on q, after the previous launch of g or its group.
func (g *Graph) inTurn(ctx context.Context, q *Queue, launch func() error) error {
	if err := q.a.acquire(q.a.ctx, forever, g.order.turn); err != nil {
		return err
	}
	defer g.order.turn.release()
	if err := q.orderAfter(ctx, g.order.last); err != nil {
		return err
	}
	err := launch()
	g.order.last = q.committed()
	return err
}
