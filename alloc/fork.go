package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
)

var errCapturedEvent = fmt.Errorf("%w: only a queue can wait for an event that was recorded in a capture", ErrCapturing)

// A junction is an event that was recorded in a capture.
type junction struct {
	graph  *Graph
	native CaptureMark
	work   progress.Tickets // on the takers of the graph's scratch
}

// branchOf numbers the queues of the capture g, which may be nil, from 0. For any other it returns -1.
func (g *Graph) branchOf(q *Queue) int {
	if g == nil {
		return -1
	}
	return slices.Index(g.queues, q)
}

// whileCapturing runs f while the capture of g cannot end.
func (g *Graph) whileCapturing(f func() error) error {
	_ = g.queue.a.acquire(forever, forever, g.turn)
	defer g.turn.release()
	if !g.capturing() {
		return errCaptureEnded
	}
	return f()
}

// record returns an event behind the work captured on q so far.
func (g *Graph) record(q *Queue) (*Event, error) {
	forker, ok := q.stream.(Forker)
	if !ok {
		return nil, fmt.Errorf("%w: a capture on %s cannot hold events", ErrCapturing, q.a.info.Backend)
	}
	j := &junction{graph: g}
	if err := g.whileCapturing(func() error {
		if q.capture != g { // its fork has failed meanwhile
			return errCaptureEnded
		}
		// First, since the work before a later free may be captured behind the mark.
		j.work = g.scratch.cut(g.branchOf(q))
		err := q.submitting(g, func() error {
			return q.a.call("recording an event in a capture", func() (err error) {
				j.native, err = forker.RecordInCapture()
				return err
			})
		})
		if err == nil {
			g.marks = append(g.marks, j.native)
		}
		return err
	}); err != nil {
		return nil, err
	}
	return &Event{queue: q, junction: j, err: errCapturedEvent}, nil
}

// orderAfterJunction forks the capture to q, or joins another branch to q.
func (q *Queue) orderAfterJunction(j *junction) error {
	g := j.graph
	forker, ok := q.stream.(Forker)
	if !ok || q.a != g.queue.a {
		return fmt.Errorf("%w: it cannot fork to a queue of another allocator", ErrCapturing)
	}
	wait := func() error {
		return q.a.call("waiting for an event in a capture", func() error { return forker.WaitInCapture(j.native) })
	}
	return g.whileCapturing(func() (err error) {
		if q.capture == g {
			err = q.exclusively(forever, wait)
		} else {
			err = g.addBranch(q, wait)
		}
		if err == nil {
			g.scratch.orderAllAfter(g.branchOf(q), j.work)
			g.takeBackCrossing(q)
		}
		return err
	})
}

// An earlyUse is that of a capture's buffer by a queue that was no branch at the time.
type earlyUse struct {
	queue *Queue
	buf   Buffer
}

// followEarlyUses gives the branch q the order that it would have had from a later Use.
func (g *Graph) followEarlyUses(q *Queue) error {
	for _, u := range slices.Clone(g.early) {
		if u.queue != q {
			continue
		}
		if b, _ := u.buf.liveBlock(); b != nil {
			if err := g.followEarlierOwners(q, b); err != nil {
				return err
			}
		}
		g.early = slices.DeleteFunc(g.early, func(other earlyUse) bool { return other == u })
	}
	return nil
}

// followEarlierOwners orders the branch q, which is about to use b, after the
// captured work of those who had its memory before.
func (g *Graph) followEarlierOwners(q *Queue, b *block) error {
	x, from, branch := ownerOf(b).extra, ownQueueOf(b), g.branchOf(q)
	if x.capture != g || branch < 0 || x.stock.taker(branch).Allows(x.earlier) ||
		slices.Contains(g.declared, q) || slices.Contains(g.declared, from) {
		return nil
	}
	e, err := g.record(from)
	if err != nil {
		return err
	}
	return q.orderAfterJunction(e.junction)
}

// DeclareBranch declares that the program forks the capture to q with native events
// of its own. Call it before q waits for the first of them. Declaring it again does
// nothing. Such a branch reuses only its own frees, and the scratch of its group's
// earlier graphs.
//
// [Allocator.Use] adds no waits to or from such a branch. So a buffer that the
// capture allocates may pass to another branch only by an event recorded after its
// allocation.
func (g *Graph) DeclareBranch(q *Queue) error {
	if err := g.enter(); err != nil {
		return err
	}
	a := g.queue.a
	defer a.leave()
	q, err := a.ownQueue(q)
	if err != nil {
		return err
	}
	return g.whileCapturing(func() error {
		if q.capture == g {
			return nil
		}
		err := g.addBranch(q, nil)
		if err == nil {
			g.declared = append(g.declared, q)
		}
		return err
	})
}

// addBranch makes q part of the capture. enter makes the driver's call for that,
// or is nil if the program does. It needs g.turn.
func (g *Graph) addBranch(q *Queue, enter func() error) error {
	if err := q.accepts(false); err != nil {
		return err
	} else if q.capture != nil {
		return fmt.Errorf("%w: the queue is in another capture", ErrCapturing)
	}
	q.refs++
	defer q.unref()
	if err := q.prepareCapture(g.scratch); err != nil {
		return err
	}
	return q.exclusively(forever, func() error {
		if _, err := g.include(q, enter); err != nil {
			return err
		}
		g.scratch.orderAllAfter(g.branchOf(q), g.start)
		return nil
	})
}

// takeBackCrossing gives q's branch the freed blocks of several branches, if it is
// ordered after them all.
func (g *Graph) takeBackCrossing(q *Queue) {
	g.crossing = slices.DeleteFunc(g.crossing, func(b *block) bool { return takeBack(b, g.branchOf(q)) })
}

// joinBranches gives the first branch all the scratch: a graph has finished only
// when all its branches have.
func (g *Graph) joinBranches() {
	for branch := 1; branch < len(g.queues); branch++ {
		g.scratch.orderAllAfter(0, g.scratch.cut(branch))
		for _, k := range g.scratch.stocks {
			k.a.space.HandOver(k.taker(branch), k.taker(0))
		}
	}
	g.takeBackCrossing(g.queue)
}

func (g *Graph) closeMarks() (err error) {
	for len(g.marks) > 0 {
		m := g.marks[0]
		g.marks = g.marks[1:]
		err = errors.Join(err, g.queue.a.call("closing an event of a capture", m.Close))
	}
	return err
}
