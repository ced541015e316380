package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
)

var errCaptureEnded = fmt.Errorf("%w: the capture has ended", ErrInvalid)

// captureState is what a [Graph] needs only until its capture ends.
type captureState struct {
	// turn is held to fork, join or end the capture, before any queue's calling lock.
	turn     fairLock
	queues   []*Queue         // its branches, the first of which began it
	declared []*Queue         // those whose events the program records itself
	marks    []CaptureMark    // of its events
	start    progress.Tickets // what every branch is ordered after
	early    []earlyUse

	unfreed  int      // buffers from the scratch
	crossing []*block // freed, but no one branch is ordered after all their work yet
}

// BeginCapture starts to capture the work queued on q, rather than run it. No
// work may be held back on q. It is supported on CUDA and ROCm, except on the
// default queue.
func (q *Queue) BeginCapture() (*Graph, error) { return q.beginCapture(nil, true) }

// DeclareCapture is [Queue.BeginCapture] for a program that makes the driver's
// capture calls itself. Call it before beginning the native capture, End after
// ending that, and [Graph.Use] before each launch. Until End, all work on q counts
// as captured, so launch none that is not.
func (q *Queue) DeclareCapture() (*Graph, error) { return q.beginCapture(nil, false) }

// beginCapture takes the lock.
func (q *Queue) beginCapture(group *GraphGroup, drive bool) (*Graph, error) {
	if err := q.enter(); err != nil {
		return nil, err
	}
	defer q.leave()
	a, g := q.a, &Graph{queue: q, group: group, captureState: captureState{turn: newFairLock()}}
	var enter func() error
	if drive {
		if g.capturer, _ = q.stream.(Capturer); g.capturer == nil {
			return nil, fmt.Errorf("gpumem: graph capture on %s: %w", a.info.Backend, errors.ErrUnsupported)
		}
		enter = func() error { return a.call("beginning a capture", g.capturer.BeginCapture) }
	}
	if err := g.joinScratch(); err != nil {
		return nil, err
	}
	a.graphs[g] = struct{}{}
	if err := g.begin(enter); err != nil {
		g.scratch.capturing = false
		return nil, errors.Join(err, g.close())
	}
	return g, nil
}

func (g *Graph) begin(enter func() error) error {
	q, a := g.queue, g.queue.a
	g.turn.try()
	defer g.turn.release()
	if err := q.prepareCapture(g.scratch); err != nil {
		return err
	}
	// No release or unmapping may be under way.
	if err := a.acquire(a.ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	return q.exclusively(a.ctx, func() error {
		marked, err := g.include(q, enter)
		if err != nil {
			return err
		}
		if marked {
			g.scratch.inherit(q)
		}
		g.start = g.scratch.cut(0)
		return nil
	})
}

// prepareCapture finds a mark for q, and orders q after the real work that the
// scratch may carry: a buffer may be used on its own queue outside the graph.
func (q *Queue) prepareCapture(s *scratch) error {
	if err := q.recycleMarks(); err != nil || q.taker.Allows(s.earlier) {
		return err
	}
	err := q.checkUndeclaredCapture(q.a.ctx)
	if errors.Is(err, ErrCapturing) { // it is declared late, so the device can no longer wait
		return q.a.await(q.a.ctx, s.earlier)
	} else if err != nil {
		return err
	}
	return q.orderAfter(q.a.ctx, s.earlier)
}

// include makes q a branch of the capture. enter makes the driver's call for that,
// or is nil if the program does, in which case it may be too late to mark the work
// that q has so far. It needs the queue's calling lock.
func (g *Graph) include(q *Queue, enter func() error) (marked bool, err error) {
	held := q.holdsBack() // that work could be submitted behind the mark
	// Earlier frees need their mark now; during the capture none can be recorded.
	err = q.record(false)
	for try := 1; try < maxTries && err == nil && q.taker.Named() == q.taker.Open(); try++ {
		err = q.record(false) // for a free that came meanwhile
	}
	if marked = err == nil; !marked && (enter != nil || !errors.Is(err, ErrCapturing)) {
		return false, err
	}
	if err := q.accepts(true); err != nil {
		return false, err
	} else if held || q.holdsBack() {
		return false, fmt.Errorf("%w: the queue has work that is held back; synchronize it before capturing it", ErrInvalid)
	}
	q.setCapture(g)
	if enter != nil {
		if err := enter(); err != nil {
			q.setCapture(nil)
			return false, err
		}
	}
	g.queues = append(g.queues, q)
	return marked, nil
}

func (q *Queue) setCapture(g *Graph) {
	a := q.a
	if q.capture = g; g != nil {
		a.captures++
	} else {
		a.captures--
		a.announceAll()
	}
	for i := range a.accounts {
		a.accounts[i].pinned = a.captures > 0
	}
	q.replan()
}

// settledCapture returns the capture of q, or nil, once the driver has said whether q is part of it.
func (q *Queue) settledCapture() *Graph {
	for q.capture != nil && q.capture.branchOf(q) < 0 {
		_ = q.exclusively(forever, func() error { return nil })
	}
	return q.capture
}

func (g *Graph) capturing() bool { return g.queue.capture == g }

// End ends the capture on all its queues. It fails with [ErrCapturing] if one of
// them has work that was not joined to the first. After an error the graph cannot
// run, but must still be closed.
func (g *Graph) End() error {
	if err := g.enter(); err != nil {
		return err
	}
	defer g.queue.a.leave()
	return g.end()
}

func (g *Graph) end() error {
	return g.whileCapturing(func() error {
		for _, q := range g.queues { // the driver ends it on all at once
			_ = q.a.acquire(forever, forever, q.calling)
			defer q.calling.release()
		}
		err := errors.Join(g.endNative(), g.closeMarks())
		err = cmp.Or(err, g.checkResults())
		g.joinBranches()
		for _, q := range g.queues {
			q.setCapture(nil)
		}
		g.queues, g.declared, g.start, g.early, g.scratch.capturing, g.failed = nil, nil, nil, nil, false, err != nil
		return err
	})
}

func (g *Graph) endNative() error {
	if g.capturer == nil {
		return nil
	}
	var runnable Executable
	err := g.queue.a.call("ending a capture", func() (err error) {
		runnable, err = g.capturer.EndCapture()
		return err
	})
	if err == nil {
		g.runnable = runnable
	}
	return err
}

// admit ties b, which the capture has allocated for d, to g.
func (g *Graph) admit(b *block, d *demand) {
	if d.stock != nil {
		d.stock.lend(b, d)
		g.unfreed++
	}
	g.retain(b)
}

// noteRealUse keeps b from becoming scratch again, as q touches it outside a capture. q may
// yet join the capture that has allocated b.
func noteRealUse(q *Queue, b *block) {
	x := ownerOf(b).extra
	if x == nil {
		return
	}
	x.escaped = true
	if g, u := x.capture, (earlyUse{q, bufferOf(b)}); g != nil && g.capturing() && !slices.Contains(g.early, u) {
		g.early = append(g.early, u)
	}
}

// recycle takes charge of the waiting block b, which the capture had from its
// scratch, if no work but the capture's own may touch it.
func (g *Graph) recycle(b *block) bool {
	o, x := ownerOf(b), ownerOf(b).extra
	g.unfreed--
	var branches progress.Tickets
	own := func(work ticket) bool {
		branch := g.branchOf(queueOf(work))
		if branch >= 0 {
			branches.Add(x.stock.taker(branch).Now())
		}
		return branch >= 0 || work.Track == &g.track || work.Track == &g.scratch.track
	}
	if !g.capturing() || x.escaped || !x.work.Every(own) {
		return false
	}
	o.serial = 0
	x.work.Clear()
	for _, work := range branches {
		x.work.Add(work)
	}
	if !takeBack(b, g.branchOf(ownQueueOf(b))) {
		o.a.setParked(b, true)
		g.crossing = append(g.crossing, b)
	}
	return true
}

// checkUndeclaredCapture refuses to make driver calls for a queue that the
// program is capturing without having said so.
func (q *Queue) checkUndeclaredCapture(ctx context.Context) error {
	capturer, ok := q.stream.(Capturer)
	if !ok || q.explainsCapture() {
		return nil
	}
	return q.exclusively(ctx, func() error {
		if q.sealed {
			return nil
		}
		var capturing bool
		err := q.a.call("asking for a capture", func() (err error) {
			capturing, err = capturer.Capturing()
			return err
		})
		if capturing && !q.explainsCapture() {
			return fmt.Errorf("%w: call DeclareCapture first, or reserve memory ahead", ErrCapturing)
		}
		return err
	})
}

// explainsCapture reports whether a declared capture would make the driver say
// that q is being captured. Stream 0 takes part in those of other streams.
func (q *Queue) explainsCapture() bool {
	return q.capture != nil || q == q.a.defaultQueue && q.a.captures > 0
}

// anyCapture reports whether any queue is being captured, declared or not.
func (a *Allocator) anyCapture(ctx context.Context) (bool, error) {
	for _, q := range slices.Clone(a.queues.all) {
		if err := q.checkUndeclaredCapture(ctx); errors.Is(err, ErrCapturing) {
			return true, nil
		} else if err != nil {
			return false, err
		}
	}
	return a.captures > 0, nil
}
