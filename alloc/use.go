package alloc

import (
	"context"
	"fmt"
	"slices"
)

// Use declares that q works on buf too, so that a free waits for q as well.
// Call it before queueing that work. q may belong to another allocator.
//
// Use orders q after the work of the memory's earlier owners. It does not order
// q after work on buf itself: that takes an [Event] or a [Timeline]. While q is
// being captured, Use covers the graph alone.
func (a *Allocator) Use(q *Queue, buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	if buf.allocator() != a {
		return fmt.Errorf("%w: the buffer", ErrForeign)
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
	return q.orderAfter(context.Background(), prior)
}

// declareUse adds q to the queues of buf, and returns what q must be ordered
// after. It takes the lock of buf's allocator.
func (q *Queue) declareUse(buf Buffer) (point, error) {
	a := buf.allocator()
	if q.a != a && q.capturing() {
		return point{}, fmt.Errorf("%w: a graph cannot hold the buffers of another allocator", ErrCapturing)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	b, err := a.liveLocked(buf)
	switch {
	case err != nil:
		return point{}, err
	case b == nil && q.a == a && q.capture != nil:
		_, err := buf.storedLocked() // there is nothing yet for the graph to retain
		return point{}, err
	case b == nil:
		p := buf.promise()
		if !slices.Contains(p.users, q) {
			p.users = append(p.users, q)
		}
		return point{}, nil
	}
	a.addUserLocked(b, q)
	if q.a == a && q.capture != nil {
		q.capture.retainLocked(b)
	}
	return q.priorWorkLocked(b), nil
}

func (a *Allocator) addUserLocked(b *block, q *Queue) {
	if q == b.Data.queue || slices.Contains(a.extraLocked(b).users, q) {
		return
	}
	x := b.Data.extra
	x.users = append(x.users, q)
	if q.a == a {
		q.refs++
		a.history.record(ActionUse, b, q)
	}
}

// priorWorkLocked returns what q must wait for before it touches b, if anything.
// The lock is that of b's allocator.
func (q *Queue) priorWorkLocked(b *block) point {
	prior := priorWork(b)
	// A graph waits when it is launched.
	if prior.allows(q) || q.a == prior.queue.a && q.capture != nil {
		return point{}
	}
	return prior
}
