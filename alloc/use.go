package alloc

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// Use declares that q works on buf too, so that a free waits for q as well.
// Call it before queueing that work. q may belong to another allocator.
//
// Use orders q after the work of the memory's earlier owners, and with it any work
// that q is holding back. It does not order q after work on buf itself: that takes an
// [Event] or a [Timeline]. While q is being captured, Use orders only the graph; see
// [Graph.DeclareBranch] too. Even then q stays named, so a later free waits for q, or
// for the graph that q is capturing by then.
func (a *Allocator) Use(q *Queue, buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	if buf.allocator() != a {
		return errForeignBuffer
	}
	if q == nil {
		q = a.defaultQueue
	}
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	prior, err := q.declareUse(buf)
	if err != nil {
		return err
	}
	return q.orderAfter(forever, prior)
}

// declareUse adds q to the queues of buf, and returns what q must be ordered after.
func (q *Queue) declareUse(buf Buffer) (prior ticket, err error) {
	if buf.block == nil {
		return prior, nil
	}
	a, capture := buf.allocator(), q.settledCapture()
	err = q.a.visit(a, func() error {
		if q.a != a {
			a.sweepMirrors(q)
		}
		b, err := q.checkUse(buf, capture)
		switch {
		case err != nil:
		case b == nil:
			if p := buf.promise(); !slices.Contains(p.users, q) {
				p.users = append(p.users, q)
			}
		case capture != nil:
			a.addUser(b, q)
			capture.retain(b) // it waits for the earlier owners when it is launched
			err = capture.followEarlierOwners(q, b)
		default:
			a.addUser(b, q)
			noteRealUse(q, b)
			prior = space.PriorWork(b)
		}
		return err
	})
	return prior, err
}

// checkUse returns the block of buf, or nil if it has none yet, unless q may not use it
// in capture, which may be nil. It needs the lock of the buffer's allocator.
func (q *Queue) checkUse(buf Buffer, capture *Graph) (*block, error) {
	a := buf.allocator()
	if q.a != a && capture != nil {
		return nil, fmt.Errorf("%w: a graph cannot hold the buffers of another allocator", ErrCapturing)
	}
	b, err := a.live(buf)
	switch {
	case err != nil:
	case b == nil && capture != nil:
		_, err = buf.stored() // there is nothing yet for the graph to retain
	case b == nil:
	case q != ownQueueOf(b) && a.confinedToBatch(b):
		err = fmt.Errorf("%w that allocated the buffer", ErrBatchOpen)
	case capture.barredFrom(b):
		err = errInScratch
	}
	return b, err
}

func (a *Allocator) addUser(b *block, q *Queue) {
	if q == ownQueueOf(b) || slices.Contains(a.extraOf(b).users, q) {
		return
	}
	x := a.extraOf(b)
	if x.users = withUser(x.users, q); q.a == a {
		a.history.record(ActionUse, b, q)
	}
}

// withUser adds q to users, and drops those that are closed and have finished: a
// buffer or a graph may outlive any number of queues.
func withUser(users []*Queue, q *Queue) []*Queue {
	return append(slices.DeleteFunc(users, func(user *Queue) bool { return user.dead.Load() }), q)
}
