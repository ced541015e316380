package alloc

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sort"
	"sync"
)

// A Timeline is a value that only rises. The host and any queue, of any
// allocator, can signal it and wait for it, also before the signal is queued.
// It needs no closing, and fails when its allocator is closed.
type Timeline struct {
	life context.Context // the allocator's

	// mu may be taken under the mutex of any allocator. Methods that need it are
	// named ...Locked.
	mu    sync.Mutex
	value uint64
	err   error
	// Behind a pointer, as the type has always been comparable.
	*timelineUsers
}

type timelineUsers struct {
	waiters []timelineWaiter // by rising value
	// signallers counts, for each queue, its signals that may still be behind work.
	signallers map[*Queue]int
}

type timelineWaiter struct {
	value uint64
	over  chan struct{}
}

// A Point is a value of a timeline. It is reached when the timeline has that
// value or a higher one.
type Point struct {
	Timeline *Timeline
	Value    uint64
}

var errNoTimeline = fmt.Errorf("%w: no timeline", ErrInvalid)

// NewTimeline returns a timeline at 0.
func (a *Allocator) NewTimeline() *Timeline {
	if !a.valid() {
		return nil
	}
	return &Timeline{life: a.ctx, timelineUsers: &timelineUsers{signallers: map[*Queue]int{}}}
}

// At returns the point of t with the given value.
func (t *Timeline) At(value uint64) Point { return Point{t, value} }

// Value returns the current value and, if t has failed, the cause.
func (t *Timeline) Value() (uint64, error) {
	if !t.valid() {
		return 0, errNoTimeline
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.value, t.failureLocked()
}

// Signal raises t to value, from the host. A lower value is an error.
func (t *Timeline) Signal(value uint64) error {
	if !t.valid() {
		return errNoTimeline
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.failureLocked(); err != nil {
		return err
	}
	if value < t.value {
		return fmt.Errorf("%w: a timeline at %d cannot fall to %d", ErrInvalid, t.value, value)
	}
	t.value = value
	t.wakeLocked()
	return nil
}

// Fail stops t for good. Every wait for a value that it has not reached, now or
// later, ends with an error that wraps cause. Only the first failure counts.
func (t *Timeline) Fail(cause error) {
	if !t.valid() {
		return
	}
	if cause == nil {
		cause = context.Canceled
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failureLocked() == nil {
		t.err = fmt.Errorf("timeline failed: %w", cause)
		t.wakeLocked()
	}
}

// Wait blocks until t has reached value or has failed, or until ctx ends.
func (t *Timeline) Wait(ctx context.Context, value uint64) error {
	if !t.valid() {
		return errNoTimeline
	}
	w := timelineWaiter{value: value}
	t.mu.Lock()
	defer t.mu.Unlock()
	if value > t.value && t.failureLocked() == nil {
		w.over = make(chan struct{})
		i := sort.Search(len(t.waiters), func(i int) bool { return t.waiters[i].value > value })
		t.waiters = slices.Insert(t.waiters, i, w)
		t.mu.Unlock()
		select {
		case <-w.over:
		case <-ctx.Done():
		case <-t.life.Done():
		}
		if t.mu.Lock(); !isClosed(w.over) {
			t.waiters = slices.DeleteFunc(t.waiters, func(other timelineWaiter) bool { return other == w })
		}
	}
	if value <= t.value {
		return nil
	}
	return cmp.Or(t.failureLocked(), ctx.Err())
}

func (t *Timeline) valid() bool { return t != nil && t.life != nil }

func (t *Timeline) failureLocked() error {
	if t.err != nil {
		return t.err
	}
	return context.Cause(t.life)
}

func (t *Timeline) wakeLocked() {
	for len(t.waiters) > 0 && (t.err != nil || t.waiters[0].value <= t.value) {
		close(t.waiters[0].over)
		t.waiters = t.waiters[1:]
	}
}

func (t *Timeline) countSignaller(q *Queue, change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.signallers[q] += change; t.signallers[q] == 0 {
		delete(t.signallers, q)
	}
}

// unfinishedSignallers returns the queues whose work p may stand for, if it is not reached.
func (p Point) unfinishedSignallers() []*Queue {
	t := p.Timeline
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.Value <= t.value {
		return nil
	}
	return slices.Collect(maps.Keys(t.signallers))
}

func (p Point) unreached() bool {
	value, _ := p.Timeline.Value()
	return value < p.Value
}

// awaited reports whether p is neither reached nor failed.
func (p Point) awaited() bool {
	value, err := p.Timeline.Value()
	return value < p.Value && err == nil
}

// failed reports whether p will never be reached.
func (p Point) failed() bool {
	value, err := p.Timeline.Value()
	return value < p.Value && err != nil
}

func anyAwaited(points []Point) bool { return slices.ContainsFunc(points, Point.awaited) }

func checkPoints(points []Point) error {
	if slices.ContainsFunc(points, func(p Point) bool { return !p.Timeline.valid() }) {
		return errNoTimeline
	}
	return nil
}
