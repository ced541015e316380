package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
)

// maxUnpolled is how many marks a queue gathers before it spends driver calls on
// getting them back rather than on making more.
const maxUnpolled = 16

// A mark is a native event that closes a number of its queue's track.
type mark struct {
	queue  *Queue
	native Mark
	number uint64

	// A mark is busy, and is not recorded again, while a call on it is running or
	// a stream has yet to pass its wait for it.
	calls   int
	waiters progress.Watch
	busy    bool
}

// A markSet holds each of a queue's marks in one of three lists.
type markSet struct {
	recorded []*mark // not known to be done, oldest first
	lent     []*mark // done, but busy
	spare    []*mark
	// recording says that a number has been closed for a mark that is in none of them yet.
	recording bool
}

// A queueSource is a Queue as a [progress.Source], which keeps those methods out of its API.
type queueSource Queue

// queueOf returns the queue that a ticket is on, or nil if it is on another kind
// of track. It needs no lock.
func queueOf(t ticket) *Queue {
	if t.Track == nil {
		return nil
	}
	q, _ := t.Track.Source().(*queueSource)
	return (*Queue)(q)
}

// Poll implements [progress.Source].
func (s *queueSource) Poll() error {
	q := (*Queue)(s)
	return cmp.Or(q.markTickets(), q.poll())
}

// Awaitable implements [progress.Source].
func (s *queueSource) Awaitable(number uint64) bool {
	return s.capture == nil && !s.batch.holds(number) || number <= s.taker.Reached() || s.marks.covering(number) != nil
}

// Await implements [progress.Source].
func (s *queueSource) Await(ctx context.Context, number uint64) error {
	q := (*Queue)(s)
	m, err := q.pin(ctx, number)
	if m == nil {
		return err
	}
	defer m.unpin()
	if err := q.a.eventCall("waiting for a queue", func() error { return m.native.Wait(ctx) }); err != nil {
		return err
	}
	q.advance(m.number)
	return nil
}

// record closes the open number with a mark. After the last mark the number stays
// open, so that the mark covers later frees too. During a batch the mark stands for
// the number before it. It needs q.calling.
func (q *Queue) record(last bool) error {
	a, set, number := q.a, &q.marks, q.lastSubmitted()
	switch {
	case q.sealed:
		return a.ending.loss // it then has no last mark
	case a.ending.workEnded() && q != a.debug.queue: // the program may have destroyed an adopted queue
		return cmp.Or(a.ending.loss, ErrClosed)
	case q.capture != nil:
		return fmt.Errorf("%w: an event cannot be recorded", ErrCapturing)
	case q.batch.open():
		if number <= q.taker.Reached() || set.covering(number) != nil {
			return nil
		}
	case last:
		q.sealed = true
	default:
		// First, since the work before a later free may be queued behind the mark.
		q.cut(0)
	}
	set.recording = true
	defer func() { set.recording = false }()
	if err := q.provideMark(); err != nil {
		q.sealed = false
		return err
	}
	m := takeSpare(&set.spare)
	if err := a.eventCall("recording an event", func() error { return q.stream.Record(m.native) }); err != nil {
		q.sealed, set.spare = false, append(set.spare, m)
		return err
	}
	m.number, set.recorded = number, append(set.recorded, m)
	return nil
}

// provideMark makes sure that q has a spare mark. It needs q.calling.
func (q *Queue) provideMark() error {
	if len(q.marks.spare) > 0 {
		return nil
	}
	m := &mark{queue: q}
	m.waiters.Listener = m
	err := q.a.eventCall("creating an event", func() (err error) {
		m.native, err = q.stream.NewMark()
		return err
	})
	if err == nil {
		q.marks.spare = append(q.marks.spare, m)
	}
	return err
}

// recycleMarks looks for a mark that can be used again, so that a steady loop creates none.
func (q *Queue) recycleMarks() (err error) {
	if len(q.marks.spare) == 0 {
		err = q.poll()
	}
	if err == nil && len(q.marks.spare) == 0 && len(q.marks.lent) >= maxUnpolled {
		q.pollBorrowers()
	}
	return err
}

// mark records a mark behind all submitted work, and returns its ticket.
func (q *Queue) mark(ctx context.Context) (at ticket, err error) {
	if err := q.recycleMarks(); err != nil {
		return ticket{}, err
	}
	err = q.exclusively(ctx, func() error {
		at = q.at(q.lastSubmitted())
		return q.record(false)
	})
	return at, err
}

// pin returns the first mark that covers number, recording one if need be, or nil
// if number is reached. The caller unpins it.
func (q *Queue) pin(ctx context.Context, number uint64) (*mark, error) {
	for err := error(nil); number > q.taker.Reached(); _, err = q.mark(ctx) {
		// A capture that has begun meanwhile refuses a mark, but has recorded its own.
		if m := q.marks.covering(number); m != nil && (err == nil || errors.Is(err, ErrCapturing)) {
			m.pin()
			return m, nil
		} else if err != nil {
			return nil, err
		} else if q.batch.holds(number) {
			return nil, ErrBatchOpen
		}
	}
	return nil, nil
}

func (s *markSet) covering(number uint64) *mark {
	i, _ := slices.BinarySearchFunc(s.recorded, number, func(m *mark, number uint64) int { return cmp.Compare(m.number, number) })
	if i == len(s.recorded) {
		return nil
	}
	return s.recorded[i]
}

func (m *mark) pin() {
	if m.calls++; !m.busy {
		m.busy = true
		m.queue.refs++
	}
}

func (m *mark) unpin() {
	m.calls--
	m.TicketEnded()
}

// TicketEnded implements [progress.Listener].
func (m *mark) TicketEnded() {
	if m.calls > 0 || !m.waiters.Empty() {
		return
	}
	set := &m.queue.marks
	if i := slices.Index(set.lent, m); i >= 0 {
		set.lent, set.spare = slices.Delete(set.lent, i, i+1), append(set.spare, m)
	}
	m.busy = false
	m.queue.unref()
}

// pollBorrowers polls the queues that wait for one lent mark. The marks take turns,
// so that a stalled queue keeps only its own. A failure, which may be a peer's, only costs a mark.
func (q *Queue) pollBorrowers() {
	set := &q.marks
	if len(set.lent) == 0 {
		return
	}
	m := set.lent[0]
	set.lent = append(slices.Delete(set.lent, 0, 1), m)
	var few [4]ticket
	_ = pollEach(m.waiters.Append(few[:0]))
}

// markTickets records a mark behind all of q's tickets, unless that would block or
// disturb a capture.
func (q *Queue) markTickets() error {
	a, named := q.a, min(q.taker.Named(), q.lastSubmitted())
	// A call on the default queue may involve every other, a captured one too.
	wanted := named > q.taker.Reached() && q.marks.covering(named) == nil &&
		len(q.marks.recorded) < maxUnpolled && (a.captures == 0 || q != a.defaultQueue)
	if !wanted || !q.calling.try() {
		return nil
	}
	defer q.calling.release()
	if err := q.record(false); !errors.Is(err, ErrCapturing) {
		return err
	}
	return nil
}

// poll finds out, without waiting, which of the recorded marks are done.
func (q *Queue) poll() error {
	// If the newest is done, all are. Otherwise go through them from the oldest.
	for newest := true; ; newest = false {
		recorded := q.marks.recorded
		if len(recorded) == 0 || !newest && len(recorded) == 1 {
			return nil
		}
		m := recorded[0]
		if newest {
			m = recorded[len(recorded)-1]
		}
		if done, err := m.check(); err != nil || done == newest {
			return err
		}
	}
}

func (m *mark) check() (done bool, err error) {
	m.pin()
	defer m.unpin()
	err = m.queue.a.eventCall("polling an event", func() (err error) {
		done, err = m.native.Done()
		return err
	})
	if done && err == nil {
		m.queue.advance(m.number)
	}
	return done, err
}

// advance records that the work up to number has finished. Only a mark that is
// done may say so.
func (q *Queue) advance(number uint64) {
	if number <= q.taker.Reached() {
		return
	}
	a, set := q.a, &q.marks
	done := 0
	for ; done < len(set.recorded) && set.recorded[done].number <= number; done++ {
		if m := set.recorded[done]; m.busy {
			set.lent = append(set.lent, m)
		} else {
			set.spare = append(set.spare, m)
		}
	}
	set.recorded = slices.Delete(set.recorded, 0, done)

	if q.taker.Named() > q.taker.Reached() {
		a.announceAll()
	}
	a.space.Advance(&q.taker, number)
	q.deliverSignals()
	if number == q.taker.Open() { // only the last mark leaves its number open
		q.unref()
	}
	a.check()
}
