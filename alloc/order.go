package alloc

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// orderAfter makes the work submitted to q from now on wait for a ticket of any
// queue, of any allocator. It waits on the host only if the device cannot, and
// ctx ends no other wait, so that closing q drops no work for another queue's driver call.
func (q *Queue) orderAfter(ctx context.Context, work ticket) error {
	from := queueOf(work)
	switch {
	case from == nil || from == q:
		return nil
	case from.a != q.a:
		return q.orderAfterPeer(ctx, work)
	}
	err := q.waitOnDevice(q.a.ctx, work)
	if errors.Is(err, errors.ErrUnsupported) {
		return q.a.await(ctx, work)
	}
	return err
}

// waitOnDevice orders q after a ticket of another queue of its allocator.
func (q *Queue) waitOnDevice(ctx context.Context, work ticket) error {
	// A graph may be launched on a queue that is not ordered as q is.
	if q.capture == nil && q.taker.Allows(work) {
		return nil
	}
	from := queueOf(work)
	m, err := from.pinToWait(ctx, work.Number, q.capture != nil)
	if m == nil {
		return err
	}
	defer m.unpin()
	if err := q.waitForMark(m); err != nil {
		return err
	}
	m.waiters.Add(q.taker.Now())
	q.taker.OrderAfter(from.at(m.number))
	return nil
}

// behind returns a number of q that covers work which q allows. A wait for another
// queue is ahead of any batch or capture, but the launches of a scratch may be part of a batch.
func (q *Queue) behind(work ticket) uint64 {
	if queueOf(work) == nil && q.batch.open() {
		return q.taker.Now().Number
	}
	return q.committed().Number
}

// orderAfterPeer is orderAfter for a ticket that another allocator's lock guards.
func (q *Queue) orderAfterPeer(ctx context.Context, work ticket) error {
	if q.capture == nil && (q.peerWait.Track == work.Track && q.peerWait.Number >= work.Number) {
		return nil
	}
	from := queueOf(work)
	peer, captured := from.a, q.capture != nil
	err := q.a.visit(peer, func() error {
		if work.Done() {
			return nil
		}
		return peer.serveGuest(ctx, func(ctx context.Context) error {
			// Nothing else need ever poll it, and it would keep a record of every wait.
			if m := from.marks.covering(work.Number); m != nil && !m.waiters.Empty() {
				_ = from.poll() // the wait does not depend on it
			}
			m, err := from.pinToWait(q.a.ctx, work.Number, captured)
			if m == nil {
				return err
			}
			defer m.unpin()
			err = peer.visit(q.a, func() error { return q.waitForMark(m) })
			if err == nil {
				m.waiters.Add(peer.mirrorUpTo(q, 0).track.Now()) // the wait is submitted
			} else if errors.Is(err, errors.ErrUnsupported) {
				return peer.awaitForGuest(ctx, q.a, work)
			}
			return err
		})
	})
	if err != nil {
		return cmp.Or(q.a.err, err)
	}
	q.peerWait = work
	q.a.ending.noteWait(work)
	return nil
}

// pinToWait is pin for a wait by another queue. One that is captured cannot wait, so it
// is worth asking first whether the work has finished.
func (q *Queue) pinToWait(ctx context.Context, number uint64, captured bool) (*mark, error) {
	if captured && number > q.taker.Reached() {
		if err := q.poll(); err != nil {
			return nil, err
		}
	}
	return q.pin(ctx, number)
}

// waitForMark queues a wait for the pinned mark m.
func (q *Queue) waitForMark(m *mark) error {
	return q.submitting(nil, func() error {
		q.a.counts.EventCalls++
		return q.callAcross(m.queue.a != q.a, "waiting for an event", func() error { return q.stream.Wait(m.native) })
	})
}

// withLatest keeps one ticket for each track. Unlike a ticket set it reads none, as some are a peer's.
func withLatest(kept []ticket, more ...ticket) []ticket {
	for _, work := range more {
		if i := slices.IndexFunc(kept, func(have ticket) bool { return have.Track == work.Track }); i < 0 {
			kept = append(kept, work)
		} else {
			kept[i].Number = max(kept[i].Number, work.Number)
		}
	}
	return kept
}
