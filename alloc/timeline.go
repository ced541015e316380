package alloc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
)

// A Timeline is a value that only rises. The host and any queue, of any
// allocator, can signal it and wait for it, also before the signal is queued.
// It needs no closing, and fails when its allocator is closed.
type Timeline struct {
	life context.Context // the allocator's

	mu      sync.Mutex
	value   uint64
	err     error
	changed chan struct{} // closed by the next change; nil if nobody waits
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
	return &Timeline{life: a.ctx}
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
	for {
		changed, err := t.watch(value)
		if changed == nil {
			return err
		}
		if err := receive(ctx, t.life, changed); err != nil {
			return err
		}
	}
}

// watch returns what to wait on, or nil if the wait for value is over.
func (t *Timeline) watch(value uint64) (<-chan struct{}, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if value <= t.value {
		return nil, nil
	}
	if err := t.failureLocked(); err != nil {
		return nil, err
	}
	if t.changed == nil {
		t.changed = make(chan struct{})
	}
	return t.changed, nil
}

func (t *Timeline) valid() bool { return t != nil && t.life != nil }

func (t *Timeline) failureLocked() error {
	if t.err != nil {
		return t.err
	}
	return context.Cause(t.life)
}

func (t *Timeline) wakeLocked() {
	if t.changed != nil {
		close(t.changed)
		t.changed = nil
	}
}

// WaitFor holds the work queued on q from now on back, on the host, until all
// the points are reached. It returns at once. If a timeline fails, q skips its
// work and fails its signals until [Queue.Synchronize] has reported the cause.
func (q *Queue) WaitFor(points ...Point) error {
	if err := checkPoints(points); err != nil {
		return err
	}
	points = slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return !p.unreached() })
	return q.do(&task{blocks: len(points) > 0, run: func(ctx context.Context) error { return awaitPoints(ctx, points) }})
}

// Signal raises the timelines to the points once the work queued so far on q
// has finished. One that is higher by then stays as it is.
func (q *Queue) Signal(points ...Point) error {
	if err := checkPoints(points); err != nil {
		return err
	}
	return q.do(q.signalTask(points))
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

func checkPoints(points []Point) error {
	if slices.ContainsFunc(points, func(p Point) bool { return !p.Timeline.valid() }) {
		return errNoTimeline
	}
	return nil
}

func awaitPoints(ctx context.Context, points []Point) error {
	for _, p := range points {
		if err := p.Timeline.Wait(ctx, p.Value); err != nil {
			return err
		}
	}
	return nil
}

// A signal is due when its queue reaches epoch.
type signal struct {
	epoch   uint64
	points  []Point
	failure error // if not nil, the timelines fail instead
}

// A signalList holds a queue's submitted signals. A goroutine watches the first.
type signalList []signal

func (q *Queue) signalTask(points []Point) *task {
	points = slices.Clone(points)
	return &task{
		run: func(context.Context) error { return q.submitSignal(points, nil) },
		skip: func(cause error) {
			if q.submitSignal(points, cause) != nil {
				deliver(points, cause)
			}
		},
		marks: true, passive: true,
	}
}

// submitSignal delivers the points behind q's submitted work. A failure waits for
// that too, since those whom it releases may free what the work uses.
func (q *Queue) submitSignal(points []Point, failure error) error {
	if len(points) == 0 {
		return nil
	}
	at, err := q.mark()
	if err != nil {
		return err
	}
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	if q.signals = append(q.signals, signal{at.epoch, points, failure}); len(q.signals) == 1 {
		q.enterLocked()
		go q.deliverSignals(q.signals[0])
	}
	return nil
}

func (q *Queue) deliverSignals(s signal) {
	defer q.leave()
	for more := true; more; {
		deliver(s.points, cmp.Or(s.failure, q.awaitForSignal(s.epoch)))
		q.a.mu.Lock()
		q.signals[0], q.signals = signal{}, q.signals[1:]
		if more = len(q.signals) > 0; more {
			s = q.signals[0]
		}
		q.a.mu.Unlock()
	}
}

// awaitForSignal fails only if the allocator has stopped, since those whom a failed
// signal releases may free what the work before it uses.
func (q *Queue) awaitForSignal(epoch uint64) error {
	a := q.a
	err := retry(func() error { return q.await(a.ctx, epoch) })
	if err != nil && a.ctx.Err() == nil {
		// The work may well be running, so Close still has to wait for it.
		err = fmt.Errorf("signalling a timeline: %w: %w", ErrDeviceLost, err)
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.err == nil {
			a.stopLocked(err)
		}
	}
	return err
}

// deliver signals the points or, if err is not nil, fails their timelines.
func deliver(points []Point, err error) {
	for _, p := range points {
		if err != nil {
			p.Timeline.Fail(err)
		} else {
			_ = p.Timeline.Signal(p.Value) // it may have failed or risen further
		}
	}
}
