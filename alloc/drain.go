package alloc

import (
	"context"
	"errors"
	"slices"
)

// drain waits for all the submitted work that may touch the allocator's memory or marks.
func (a *Allocator) drain(ctx context.Context) error {
	end := &a.ending
	for _, q := range slices.Clone(a.queues.all) { // first, as a capture may bar the default queue
		if q.capture != nil && !end.workEnded() {
			_ = q.capture.end() // it will never run
		}
	}
	for _, q := range slices.Clone(a.queues.all) {
		if end.workEnded() {
			break
		}
		q.batch = batch{} // the program may have committed it
		if err := q.drain(ctx); err != nil {
			return err
		}
	}
	// Before the peers: they may be closing too, and waiting for this.
	end.endWork(nil)
	_ = a.unlocked(func() error {
		a.copiers.Wait()
		return nil
	})
	if err := a.drainGuests(ctx); err != nil {
		return err
	}
	if end.loss != nil {
		if err := a.drainAwaited(ctx); err != nil {
			return err
		}
	}
	return a.drainPeers(ctx)
}

// drainGuests waits for the calls of peers, and for the marks that those have recorded on drained queues.
func (a *Allocator) drainGuests(ctx context.Context) error {
	end := &a.ending
	if end.guests > 0 {
		end.guestsGone = make(chan struct{})
		if err := a.receive(ctx, forever, end.guestsGone); err != nil {
			return err
		}
	}
	for _, q := range slices.Clone(a.queues.all) {
		if marks := q.marks.recorded; len(marks) > 0 && end.loss == nil {
			if err := q.drainTo(ctx, q.at(marks[len(marks)-1].number)); err != nil {
				return err
			}
		}
	}
	return nil
}

// drainAwaited waits for the work of peers that the queues of a lost device were waiting for.
func (a *Allocator) drainAwaited(ctx context.Context) error {
	for _, work := range a.ending.awaited {
		peer := queueOf(work).a
		wait := func(ctx context.Context) error { return peer.awaitForGuest(ctx, nil, work) }
		err := retry(func() error { return a.visit(peer, func() error { return peer.serveGuest(ctx, wait) }) })
		if err != nil && !errors.Is(err, ErrDeviceLost) {
			return err
		}
	}
	return nil
}

// drainPeers waits for the work of peers that may touch the allocator's memory or marks.
func (a *Allocator) drainPeers(ctx context.Context) error {
	for b := range a.blocks() {
		if x := ownerOf(b).extra; x != nil && isLive(b) {
			a.awaitUsers(b)
		}
	}
	for _, track := range slices.Clone(a.book.Pending()) {
		m, ok := track.Source().(*mirror)
		if !ok {
			continue
		}
		if err := retry(func() error { return m.drain(ctx) }); err != nil {
			return err
		}
	}
	return nil
}

// drain returns nil once q does no more work: it has finished, or the device is lost.
func (q *Queue) drain(ctx context.Context) error { return q.drainTo(ctx, q.taker.Now()) }

func (q *Queue) drainTo(ctx context.Context, work ticket) error {
	err := retry(func() error { return await(ctx, work) })
	if q.a.ending.loss != nil || errors.Is(err, ErrDeviceLost) {
		return nil
	}
	return err
}
