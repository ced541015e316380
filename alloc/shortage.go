package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// maxWaitRounds bounds the waits of one request while other goroutines go on freeing.
const maxWaitRounds = 16

// scavenge calls try, under the memory turn, until it stops running out of
// memory. Each time it first does more to make room: it finds out which frees
// have finished, then has d's queue wait for the others on the device, then waits
// on the host. Moving and releasing idle memory is up to try.
func (a *Allocator) scavenge(ctx context.Context, d *demand, try func() error) error {
	a.mu.Lock()
	err := d.refusal()
	if errors.Is(err, errBehindParked) {
		err = nil // those behind another allocator's queue can be waited for
	}
	if err == nil {
		a.ending.active++
	}
	a.mu.Unlock()
	if err != nil {
		return err
	}
	defer a.leave()
	if err := a.pollFrees(); err != nil {
		return err
	}
	if err := d.queue.checkUndeclaredCapture(); err != nil {
		return err
	}
	if _, err := a.inspectQuarantine(ctx); err != nil {
		return err
	}

	d.polled, d.lastResort = true, false
	settled := func() bool {
		err = a.attempt(ctx, d, try)
		return !errors.Is(err, ErrOutOfMemory)
	}
	if settled() {
		return err
	}
	if err := d.inheritUntil(ctx, settled); err != nil {
		return err
	}
	for round := 0; round < maxWaitRounds && errors.Is(err, ErrOutOfMemory); round++ {
		if waited, err := a.awaitFrees(ctx, settled); err != nil {
			return err
		} else if !waited {
			break
		}
	}
	if errors.Is(err, ErrOutOfMemory) {
		d.lastResort = true
		settled()
	}
	return err
}

// attempt calls try under the memory turn, and waits outside it for the work on
// a mapping or chunk that try has to replace.
func (a *Allocator) attempt(ctx context.Context, d *demand, try func() error) error {
	for {
		if err := a.memoryTurn.take(ctx, a.ctx); err != nil {
			return err
		}
		a.mu.Lock()
		for _, q := range a.queues.all {
			if q.recent.flush(); q != d.queue && q.pendingLocked() {
				d.heap.salvage(q)
			}
		}
		a.mu.Unlock()
		err := try()
		a.memoryTurn.pass()
		if !errors.Is(err, errBlocked) {
			return err
		}
		if err := d.blockedBy.queue.await(ctx, d.blockedBy.epoch); err != nil && !errors.Is(err, ErrCapturing) {
			return err
		}
	}
}

// pendingQueues appends the queues that have work behind a stamp.
func (a *Allocator) pendingQueues(queues []*Queue) []*Queue {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, q := range a.queues.all {
		if q.pendingLocked() {
			queues = append(queues, q)
		}
	}
	return queues
}

// pollFrees learns, without waiting, which frees have finished.
func (a *Allocator) pollFrees() error {
	var few [32]*Queue
	for _, q := range a.pendingQueues(few[:0]) {
		if err := q.poll(true); err != nil {
			return err
		}
	}
	if _, err := a.pollPeers(a.ctx, false); err != nil {
		return err
	}
	return a.reap()
}

// awaitFrees waits for the submitted work behind pending frees, one queue at a
// time, until enough, which may be nil, says to stop. It reports whether there was any.
func (a *Allocator) awaitFrees(ctx context.Context, enough func() bool) (waited bool, err error) {
	var few [16]*Queue
	for _, q := range a.pendingQueues(few[:0]) {
		err := q.await(ctx, q.lastStamp().epoch)
		if errors.Is(err, ErrCapturing) {
			continue
		}
		if waited = true; err != nil || enough != nil && enough() {
			return waited, err
		}
	}
	var freed bool
	if err := within(ctx, a.ctx, func(ctx context.Context) (err error) {
		freed, err = a.pollPeers(ctx, true)
		return err
	}); err != nil {
		return waited, err
	}
	inspected, err := a.inspectQuarantine(ctx)
	if (inspected || freed) && err == nil && enough != nil {
		enough()
	}
	return waited || inspected || freed, err
}

// inheritUntil takes over the frees of one queue after another, until enough says to stop.
func (d *demand) inheritUntil(ctx context.Context, enough func() bool) error {
	a := d.heap.a
	try := func(other *Queue) (stop bool, err error) {
		inherited, err := d.inherit(ctx, other)
		return err != nil || inherited && enough(), err
	}
	var few [16]*Queue
	for _, other := range a.pendingQueues(few[:0]) {
		if stop, err := try(other); stop {
			return err
		}
	}
	if d.heap.pageSize != 0 || !d.heap.ordered {
		return nil
	}
	// Each free renews the stamp of all that it merges with, and chunks cannot be
	// salvaged, so a busy queue has to be kept from merging for a moment. Its own
	// requests take this turn too before they fail.
	if err := a.holdTurn.take(ctx, a.ctx); err != nil {
		return err
	}
	defer a.holdTurn.pass()
	for _, other := range a.pendingQueues(few[:0]) {
		if other == d.queue {
			continue
		}
		var frees hold
		a.mu.Lock()
		frees.begin(other)
		a.mu.Unlock()
		stop, err := try(other)
		a.mu.Lock()
		frees.end()
		a.mu.Unlock()
		if stop {
			return err
		}
	}
	return nil
}

// inherit has d's queue wait, on the device, for the frees of other, and makes
// them its own. It does nothing if that cannot help.
func (d *demand) inherit(ctx context.Context, other *Queue) (bool, error) {
	a, q, h := d.heap.a, d.queue, d.heap
	a.mu.Lock()
	lane := other.lanes[h.id]
	useful := d.padded()
	if h.pageSize != 0 {
		useful = min(useful, h.pageSize)
	}
	helps := other != q && h.ordered && h.role != singleUse && a.captures == 0 &&
		(len(other.limbo) > 0 || lane != nil && lane.Ceiling(useful, 0) != nil)
	upTo := point{other, other.stamped}
	a.mu.Unlock()
	if !helps {
		return false, nil
	}
	if err := q.orderAfter(ctx, upTo); errors.Is(err, ErrCapturing) {
		return false, nil
	} else if err != nil {
		return false, err
	}

	a.mu.Lock()
	defer a.mu.Unlock()
	if upTo.reached() {
		return true, nil
	}
	by := q.now()
	other.recent.flush()
	h.restamp(upTo, by)
	h.restampFrames(upTo, by)
	for _, waiter := range a.queues.all {
		for _, b := range waiter.limbo {
			if b.Data.segment.heap == h {
				b.Data.extra.waits.replace(upTo, by)
			}
		}
		waiter.sweepLimboLocked()
	}
	return true, nil
}

func (h *heap) restampFrames(upTo, by point) {
	restamp := func(f *frame) {
		if upTo.covers(f.inherited) {
			f.inherited = by
		}
	}
	for _, s := range h.ranges {
		for _, p := range s.pages {
			if p.frame != nil {
				restamp(p.frame)
			}
		}
	}
	for f := range h.idle.all() {
		if restamp(f); f.owner != nil && !f.isChunk() {
			f.owner.stamp.replace(upTo, by)
		}
	}
}

// checkUndeclaredCapture refuses to make driver calls for a queue that the
// program is capturing without having said so.
func (q *Queue) checkUndeclaredCapture() error {
	capturer, ok := q.stream.(Capturer)
	if !ok || q.explainsCapture() {
		return nil
	}
	var capturing bool
	err := q.call("asking for a capture", func() (err error) {
		capturing, err = capturer.Capturing()
		capturing = capturing && !q.explainsCapture()
		return err
	})
	if capturing {
		return fmt.Errorf("%w: call DeclareCapture first, or reserve memory ahead", ErrCapturing)
	}
	return err
}

// explainsCapture reports whether a declared capture would make the driver say
// that q is being captured. Stream 0 takes part in those of other streams.
func (q *Queue) explainsCapture() bool {
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	return q.capture != nil || q == q.a.defaultQueue && q.a.captures > 0
}

// anyCapture reports whether any queue is being captured, declared or not.
func (a *Allocator) anyCapture() (bool, error) {
	a.mu.Lock()
	declared, queues := a.captures > 0, slices.Clone(a.queues.all)
	a.mu.Unlock()
	for _, q := range queues {
		if err := q.checkUndeclaredCapture(); errors.Is(err, ErrCapturing) {
			return true, nil
		} else if err != nil && !errors.Is(err, errQueueClosed) {
			return false, err
		}
	}
	return declared, nil
}
