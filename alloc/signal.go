package alloc

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// WaitFor makes the work queued on q from now on wait until all the points are
// reached. It returns at once: that work is held back on the host. If a timeline
// fails, q skips its work and fails its signals until [Queue.Synchronize] has
// reported the cause. A wait that fails, is skipped or is dropped orders nothing:
// see [Allocator.FreeOrdered].
func (q *Queue) WaitFor(points ...Point) error {
	if err := checkPoints(points); err != nil {
		return err
	}
	if err := q.enterToSubmit(); err != nil {
		return err
	}
	defer q.leave()
	points = slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return !p.unreached() })
	return q.do(&task{
		blocks: len(points) > 0,
		points: points,
		run:    func(ctx context.Context) error { return q.a.awaitPoints(ctx, points) },
	})
}

// awaitPoints waits until all the points are reached, or one has failed.
func (a *Allocator) awaitPoints(ctx context.Context, points []Point) error {
	switch len(points) {
	case 0:
		return nil
	case 1:
		return a.unlocked(func() error { return points[0].Timeline.Wait(ctx, points[0].Value) })
	}
	return a.unlocked(func() (first error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		results := make(chan error, len(points))
		for _, p := range points {
			go func() { results <- p.Timeline.Wait(ctx, p.Value) }()
		}
		for range points {
			if first = cmp.Or(first, <-results); first != nil {
				cancel()
			}
		}
		return first
	})
}

// Signal raises the timelines to the points once the work queued so far on q
// has finished. One that is higher by then stays as it is.
func (q *Queue) Signal(points ...Point) error {
	if err := checkPoints(points); err != nil {
		return err
	}
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	if err := q.accepts(true); err != nil {
		return err
	}
	err := q.do(q.signalTask(points))
	if err != nil {
		q.countSignals(points, -1)
	}
	return err
}

// A signal is due when its work has finished.
type signal struct {
	work    ticket
	points  []Point
	failure error // if not nil, the timelines fail instead
}

func (q *Queue) signalTask(points []Point) *task {
	points = slices.Clone(points)
	q.countSignals(points, +1)
	return &task{
		run: func(context.Context) error {
			if len(points) == 0 {
				return nil
			}
			work, err := q.mark(forever)
			if err == nil {
				q.submitSignal(signal{work, points, nil})
			}
			return err
		},
		// A failure waits for the work before it too, since those whom it releases
		// may free what that work uses.
		skip:  func(cause error) { q.submitSignal(signal{q.taker.Now(), points, cause}) },
		marks: true, passive: true,
	}
}

func (q *Queue) countSignals(points []Point, change int) {
	for _, p := range points {
		p.Timeline.countSignaller(q, change)
	}
}

func (q *Queue) submitSignal(s signal) {
	if len(s.points) == 0 {
		return
	}
	if q.signals = append(q.signals, s); !q.signalling {
		q.signalling = true
		q.refs++
		q.a.spawn(q.watchSignals)
	}
}

// watchSignals waits for the work of each signal. If the driver will not say when that
// has finished, the allocator stops, and the timelines fail with q still among their signallers.
func (q *Queue) watchSignals() {
	a := q.a
	defer q.unref()
	for q.deliverSignals(); len(q.signals) > 0; q.deliverSignals() {
		work := q.signals[0].work
		err := retry(func() error {
			if a.err != nil {
				return a.err
			}
			return a.await(forever, work)
		})
		switch {
		case work.Done():
		case errors.Is(err, ErrCapturing) && a.err == nil: // the capture of another queue bars the default one
			_ = a.errand(a.ctx).sleep(nil, wakeOn{timer: true})
		default:
			a.loseTrack("signalling a timeline", err)
			q.deliverFirst(a.err)
		}
	}
	q.signalling = false
}

// deliverSignals delivers those whose work has finished, so that whoever has seen
// that work finish sees its signals too.
func (q *Queue) deliverSignals() {
	for len(q.signals) > 0 && q.signals[0].work.Done() {
		q.countSignals(q.signals[0].points, -1)
		q.deliverFirst(nil)
	}
}

func (q *Queue) deliverFirst(failure error) {
	s := q.signals[0]
	q.signals[0], q.signals = signal{}, q.signals[1:]
	for _, p := range s.points {
		if cause := cmp.Or(s.failure, failure); cause != nil {
			p.Timeline.Fail(cause)
		} else {
			_ = p.Timeline.Signal(p.Value) // it may have failed or risen further
		}
	}
}
