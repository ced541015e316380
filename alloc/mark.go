package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
)

// maxUnpolled is how many marks, or waits on others' marks, a queue gathers
// before it spends driver calls on retiring them rather than on making more.
const maxUnpolled = 16

// A mark is a native event that ends an epoch of its queue.
type mark struct {
	queue  *Queue
	native Mark
	epoch  uint64
	// pins counts the calls on it that are running and the streams that have yet
	// to pass their wait for it. Until there are none, it is not recorded again.
	pins int
	// peerWaiters are those of the streams that belong to other allocators.
	peerWaiters []*Queue
}

// A markSet holds each of a queue's marks in one of three lists.
type markSet struct {
	recorded []*mark // not known to be done, oldest first
	lent     []*mark // done, but pinned
	spare    []*mark

	waits []markWait // of this queue, oldest first
}

// A markWait pins another queue's mark until the waiter has reached epoch.
type markWait struct {
	mark  *mark
	epoch uint64
}

// record ends the open epoch with a mark, and returns that epoch. After the
// last mark no epoch is opened, so that it covers later frees too. It needs
// q.calling and takes the lock.
func (q *Queue) record(last bool) (uint64, error) {
	a, set := q.a, &q.marks
	a.mu.Lock()
	epoch := q.open
	switch {
	case q.sealed:
		a.mu.Unlock()
		return epoch, nil
	case q.capture != nil:
		a.mu.Unlock()
		return 0, fmt.Errorf("%w: an event cannot be recorded", ErrCapturing)
	case last:
		q.sealed = true
	default:
		// First, since work that a later free stamps may be queued behind the mark.
		q.open++
	}
	var m *mark
	if n := len(set.spare); n > 0 {
		m, set.spare = set.spare[n-1], set.spare[:n-1]
	}
	a.mu.Unlock()

	calls, err := int64(0), error(nil)
	if m == nil {
		var native Mark
		calls++
		if native, err = q.stream.NewMark(); err == nil {
			m = &mark{queue: q, native: native}
		}
	}
	if err == nil {
		calls++
		err = q.stream.Record(m.native)
	}

	a.mu.Lock()
	a.counts.EventCalls += calls
	if err == nil {
		m.epoch, set.recorded = epoch, append(set.recorded, m)
	} else if q.sealed = false; m != nil {
		set.spare = append(set.spare, m)
	}
	a.mu.Unlock()
	return epoch, a.failed("recording an event", err)
}

// mark records a mark behind all submitted work. So that a steady loop creates
// none, it first looks for one that is done.
func (q *Queue) mark() (point, error) {
	q.a.mu.Lock()
	exhausted := len(q.marks.spare) == 0 && len(q.marks.recorded) > 0
	q.a.mu.Unlock()
	if exhausted {
		if err := q.poll(false); err != nil {
			return point{}, err
		}
	}
	q.calling.Lock()
	defer q.calling.Unlock()
	epoch, err := q.record(false)
	return point{q, epoch}, err
}

// pin returns the first mark that covers epoch, recording one if need be, or nil
// if epoch is reached.
func (q *Queue) pin(epoch uint64) (*mark, error) {
	var err error
	for {
		q.a.mu.Lock()
		reached, m := epoch <= q.reached, q.marks.covering(epoch)
		if !reached && m != nil {
			m.pinLocked()
		}
		q.a.mu.Unlock()
		switch {
		case reached:
			return nil, nil
		case m != nil:
			return m, nil
		case err != nil:
			return nil, err
		}
		// A capture that has begun meanwhile refuses a mark, but has recorded its own.
		if _, err = q.mark(); err != nil && !errors.Is(err, ErrCapturing) {
			return nil, err
		}
	}
}

func (s *markSet) covering(epoch uint64) *mark {
	i, _ := slices.BinarySearchFunc(s.recorded, epoch, func(m *mark, epoch uint64) int { return cmp.Compare(m.epoch, epoch) })
	if i == len(s.recorded) {
		return nil
	}
	return s.recorded[i]
}

func (m *mark) pinLocked() {
	m.pins++
	m.queue.refs++
}

// unpin takes the lock of the mark's allocator.
func (m *mark) unpin() {
	m.queue.a.mu.Lock()
	defer m.queue.a.mu.Unlock()
	m.unpinLocked()
}

func (m *mark) unpinLocked() {
	set := &m.queue.marks
	if m.pins--; m.pins == 0 {
		m.peerWaiters = nil
		if i := slices.Index(set.lent, m); i >= 0 {
			set.lent, set.spare = slices.Delete(set.lent, i, i+1), append(set.spare, m)
		}
	}
	m.queue.unrefLocked()
}

// answered notes what the driver said of the pinned mark m, and unpins it. It takes the lock.
func (m *mark) answered(done bool) {
	a := m.queue.a
	a.mu.Lock()
	defer a.mu.Unlock()
	a.counts.EventCalls++
	if done {
		m.queue.advanceLocked(m.epoch)
	}
	m.unpinLocked()
}

// markStamps records a mark behind q's stamps, unless that would block or
// disturb a capture.
func (q *Queue) markStamps() error {
	if !q.calling.TryLock() {
		return nil
	}
	defer q.calling.Unlock()
	a := q.a
	a.mu.Lock()
	// A call on the default queue may involve every other, a captured one too.
	wanted := q.pendingLocked() && q.marks.covering(q.stamped) == nil &&
		len(q.marks.recorded) < maxUnpolled && (a.captures == 0 || q != a.defaultQueue)
	a.mu.Unlock()
	if !wanted {
		return nil
	}
	if _, err := q.record(false); !errors.Is(err, ErrCapturing) {
		return err
	}
	return nil
}

// poll finds out, without waiting, how far q has got. If stamps is set, it marks them first.
func (q *Queue) poll(stamps bool) error {
	a := q.a
	if stamps {
		if err := q.markStamps(); err != nil {
			return err
		}
	}
	// If the newest is done, all are. Otherwise go through them from the oldest.
	for newest := true; ; newest = false {
		a.mu.Lock()
		recorded := q.marks.recorded
		if len(recorded) == 0 || !newest && len(recorded) == 1 {
			a.mu.Unlock()
			return nil
		}
		m := recorded[0]
		if newest {
			m = recorded[len(recorded)-1]
		}
		m.pinLocked()
		a.mu.Unlock()

		done, err := m.native.Done()
		m.answered(done && err == nil)
		if err != nil || done == newest {
			return a.failed("polling an event", err)
		}
	}
}

// await blocks until q has reached epoch, or until ctx or the allocator ends.
func (q *Queue) await(ctx context.Context, epoch uint64) error {
	return within(ctx, q.a.ctx, func(ctx context.Context) error { return q.awaitWithin(ctx, epoch) })
}

func (q *Queue) awaitWithin(ctx context.Context, epoch uint64) error {
	m, err := q.pin(epoch)
	if m == nil {
		return err
	}
	err = m.native.Wait(ctx)
	m.answered(err == nil)
	return q.a.failed("waiting for a queue", err)
}

// advanceLocked frees all that was waiting for q to reach epoch.
func (q *Queue) advanceLocked(epoch uint64) {
	if epoch <= q.reached {
		return
	}
	a, set := q.a, &q.marks
	q.recent.flush()
	q.reached = epoch

	done := 0
	for ; done < len(set.recorded) && set.recorded[done].epoch <= epoch; done++ {
		if m := set.recorded[done]; m.pins > 0 {
			set.lent = append(set.lent, m)
		} else {
			set.spare = append(set.spare, m)
		}
	}
	set.recorded = slices.Delete(set.recorded, 0, done)

	for done = 0; done < len(set.waits) && set.waits[done].epoch <= epoch; done++ {
		if m := set.waits[done].mark; m.queue.a == a {
			m.unpinLocked()
		} else {
			a.queues.peerPins = append(a.queues.peerPins, m)
		}
	}
	set.waits = slices.Delete(set.waits, 0, done)

	for i := range a.heaps {
		a.heaps[i].restamp(point{q, epoch}, point{})
	}
	q.sweepLimboLocked()
	a.retireGraphsLocked()
	if epoch == q.open { // only the last mark leaves its epoch open
		q.unrefLocked()
	}
	a.checkLocked()
}

// orderAfter makes the work submitted to q from now on wait for p, which may be
// of another allocator. It waits on the host only if the device cannot.
func (q *Queue) orderAfter(ctx context.Context, p point) error {
	if p.queue == nil || p.queue == q {
		return nil
	}
	a, from := q.a, p.queue
	if from.a != a {
		if from.a.enter() != nil {
			_, err := from.finishedForPeer(ctx, p.epoch, true)
			return err
		}
		defer from.a.leave()
	}
	m, err := from.pin(p.epoch)
	if m == nil {
		return err
	}

	kept, crowded := false, false
	err = q.call("waiting for an event", func() error {
		a.mu.Lock()
		waits, capturing := q.marks.waits, q.capture != nil
		repeated := len(waits) > 0 && waits[len(waits)-1].mark == m
		a.mu.Unlock()
		if capturing {
			return ErrCapturing
		} else if repeated {
			return nil
		}
		err := q.stream.Wait(m.native)

		a.mu.Lock()
		defer a.mu.Unlock()
		a.counts.EventCalls++
		if kept = err == nil; kept {
			q.marks.waits = append(q.marks.waits, markWait{m, q.now().epoch})
			crowded = len(q.marks.waits) >= maxUnpolled
		}
		return err
	})
	if !kept {
		m.unpin()
	} else if from.a != a {
		from.a.mu.Lock()
		m.peerWaiters = append(m.peerWaiters, q)
		from.a.mu.Unlock()
	}
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		return from.await(ctx, p.epoch)
	case crowded:
		return q.poll(true)
	}
	return err
}
