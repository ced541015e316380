package alloc

import (
	"context"
	"errors"
	"slices"
	"sort"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/driver/poll"
)

// errNotSubmitted says that a peer still holds the work back.
var errNotSubmitted = errors.New("the work is not submitted yet")

// A mirror is a track that follows a queue of another allocator, a peer. That queue
// is under another lock, so a free only takes a ticket here, and a stamp of how far the
// queue had got. The ticket is tied to the queue's work when the memory is wanted. It leaves
// out the holds and batches that began after the free, and the work behind a later mark:
// they may be waiting for that memory.
type mirror struct {
	a     *Allocator
	queue *Queue
	track progress.Track
	// heldFrom, if not 0, is the first number that could not be awaited when the
	// peer was last asked.
	heldFrom uint64
	heard    uint64   // the answer that said so
	latest   position // of the queue, at the latest ticket
	unlinked []stamp  // oldest first
	sweeping bool     // a goroutine polls it, to be rid of those

	// The peer's lock guards the rest.
	links    []link // unfinished, oldest first
	linked   uint64 // the highest number that has had a link
	finished uint64
	answers  uint64 // numbers them, as they may come back in another order
}

// A position is how many holds and batches a queue has begun, and its open number.
type position struct{ holds, open uint64 }

// A stamp says where the queue was at the tickets of a number.
type stamp struct {
	number uint64
	position
}

// A link says that the mirror has reached number once the peer's work has finished.
type link struct {
	number uint64
	work   ticket
}

// mirrorOf returns the mirror of q, ready to give a ticket for the work queued so far.
func (a *Allocator) mirrorOf(q *Queue) *mirror { return a.mirrorUpTo(q, q.holdsBegun.Load()) }

// mirrorUpTo is mirrorOf, but leaves out the later holds and batches, unless an earlier ticket has them.
func (a *Allocator) mirrorUpTo(q *Queue, holds uint64) *mirror {
	m := a.mirrors[q]
	if m == nil {
		m = &mirror{a: a, queue: q}
		a.book.Open(&m.track, m)
		a.mirrors[q] = m
	}
	if now := (position{max(holds, m.latest.holds), q.lastCut.Load() + 1}); now != m.latest {
		m.cut()
		m.latest = now
	}
	return m
}

// sweepMirrors keeps the mirrors small, as nothing else looks at them while all requests are warm.
// It has that of user polled if it has many stamps. Each time that there are twice as many mirrors,
// it ends those of queues that are closed and have finished. It keeps the lock.
func (a *Allocator) sweepMirrors(user *Queue) {
	const manyStamps = 1024
	if a.err != nil {
		return
	}
	if m := a.mirrors[user]; m != nil && len(m.unlinked) >= manyStamps && !m.sweeping {
		m.sweeping = true
		a.spawn(func() {
			_ = m.Poll()
			m.sweeping = false
		})
	}
	if len(a.mirrors) < 2*a.mirrorsKept+manyQueues {
		return
	}
	for q, m := range a.mirrors {
		if q.dead.Load() {
			m.cut()
			m.advance(m.track.Named())
		}
	}
	a.mirrorsKept = len(a.mirrors)
}

// mirrored returns a ticket for exactly the given work of a peer, on a mirror of its own.
func (a *Allocator) mirrored(work ticket) ticket {
	m := &mirror{a: a, queue: queueOf(work)}
	a.book.Open(&m.track, m)
	own := m.track.Now()
	m.links, m.linked = []link{{own.Number, work}}, m.track.Cut()
	return own
}

func (m *mirror) cut() {
	if m.track.Named() == m.track.Open() {
		m.unlinked = append(m.unlinked, stamp{m.track.Cut(), m.latest})
	}
}

// Poll implements [progress.Source]. It leaves the peer's failure to those who wait for
// its work, as the caller may not depend on that at all.
func (m *mirror) Poll() error {
	_ = m.ask(forever, func(context.Context) error { return (*queueSource)(m.queue).Poll() })
	return nil
}

// Awaitable implements [progress.Source].
func (m *mirror) Awaitable(number uint64) bool { return m.heldFrom == 0 || number < m.heldFrom }

// Await implements [progress.Source].
func (m *mirror) Await(ctx context.Context, number uint64) error {
	return m.ask(ctx, func(ctx context.Context) error {
		i := slices.IndexFunc(m.links, func(l link) bool { return l.number >= number })
		if number <= m.finished || i < 0 {
			return nil
		}
		for _, l := range slices.Clone(m.links[:i+1]) {
			work, ok := l.submitted()
			if !ok {
				return errNotSubmitted
			} else if err := m.queue.a.awaitForGuest(ctx, m.a, work); err != nil {
				return err
			}
		}
		return nil
	})
}

// submitted returns the ticket on the queue's own track that l waits for, and
// whether the host can wait for that.
func (l link) submitted() (work ticket, ok bool) {
	var one [1]ticket
	resolved := progress.Tickets(one[:0])
	if resolved.Add(l.work); len(resolved) == 0 {
		return ticket{}, true
	}
	return resolved[0], resolved[0].Awaitable()
}

// ask ties the mirror's tickets to the peer's work, runs f under the peer's lock,
// and then advances the mirror as far as that work has finished.
func (m *mirror) ask(ctx context.Context, f func(context.Context) error) error {
	m.cut()
	a, q, named, stamps := m.a, m.queue, m.track.Named(), m.unlinked
	var finished, heldFrom, answer uint64
	err := a.visit(q.a, func() error {
		m.link(stamps)
		err := q.a.serveGuest(ctx, f)
		if q.a.ending.workEnded() {
			m.links, m.finished, err = nil, m.linked, nil
		}
		for len(m.links) > 0 && m.links[0].work.Done() {
			m.finished, m.links = m.links[0].number, m.links[1:]
		}
		m.answers++
		finished, heldFrom, answer = m.finished, m.firstHeld(), m.answers
		return err
	})
	for len(m.unlinked) > 0 && m.unlinked[0].number <= named {
		m.unlinked = m.unlinked[1:]
	}
	if answer > m.heard {
		m.heldFrom, m.heard = heldFrom, answer
	}
	m.advance(finished)
	return err
}

// firstHeld returns the first number whose work is not submitted, or 0. It needs the peer's lock.
func (m *mirror) firstHeld() uint64 {
	// A queue submits its work in order.
	switch i := sort.Search(len(m.links), func(i int) bool { _, ok := m.links[i].submitted(); return !ok }); i {
	case len(m.links):
		return 0
	case 0:
		return m.finished + 1
	default:
		return m.links[i-1].number + 1
	}
}

// link needs the peer's lock.
func (m *mirror) link(stamps []stamp) {
	q := m.queue
	held, later := q.lastHold, (*hold)(nil) // on either side of a stamp
	var committed ticket                    // taken once, as a batch has only so many numbers
	for _, s := range stamps {
		if s.number <= m.linked {
			continue
		}
		for held != nil && held.number > s.holds {
			held, later = held.prev, held
		}
		for later != nil && later.number <= s.holds {
			held, later = later, later.next
		}
		var work ticket
		switch inBatch := q.batch.open() && q.batch.place <= s.holds; {
		case held != nil && inBatch:
			both := new(progress.Track)
			both.Replace(held.track.Deferred(), q.batchAt(s.holds))
			work = both.Deferred()
		case held != nil:
			work = held.track.Deferred()
		case inBatch:
			work = q.batchAt(s.holds)
		default:
			if committed.Track == nil {
				committed = q.committed()
			}
			work = q.at(min(committed.Number, max(s.open, q.releasedBy(s.holds))))
		}
		if last := len(m.links) - 1; last >= 0 && m.links[last].work == work {
			m.links = m.links[:last]
		}
		m.links, m.linked = append(m.links, link{s.number, work}), s.number
	}
}

func (m *mirror) advance(number uint64) {
	m.track.Advance(number)
	if m.track.Named() <= m.track.Reached() && m.a.mirrors[m.queue] == m {
		delete(m.a.mirrors, m.queue)
	}
}

// submittedWork returns a ticket for as much of the linked work as is submitted. It needs the peer's lock.
func (m *mirror) submittedWork() (all ticket) {
	for _, l := range m.links {
		if work, ok := l.submitted(); !ok {
			return m.queue.committed()
		} else if work.Number > all.Number {
			all = work
		}
	}
	return all
}

// drain waits for the peer's submitted work. What it holds back will find m's
// allocator closed.
func (m *mirror) drain(ctx context.Context) error {
	m.cut()
	q, named, stamps := m.queue, m.track.Named(), m.unlinked
	err := m.a.unlocked(func() error {
		// It takes more than one try only if a capture keeps q from recording a mark.
		return poll.Until(ctx, func() (bool, error) {
			q.a.mu.Lock()
			defer q.a.mu.Unlock()
			m.link(stamps)
			err := q.a.serveGuest(ctx, func(ctx context.Context) error { return q.a.awaitForGuest(ctx, nil, m.submittedWork()) })
			if q.a.ending.workEnded() || errors.Is(err, ErrCapturing) {
				return q.a.ending.workEnded(), nil
			}
			return err == nil, err
		})
	})
	if err == nil {
		m.advance(named)
	}
	return err
}

// callAcross is [Allocator.call] for one on the stream of q that may name the event or the memory
// of a peer. A lost device may then be the peer's, while the work of q goes on. It needs q.calling.
func (q *Queue) callAcross(namesPeer bool, doing string, f func() error) error {
	if !namesPeer {
		return q.a.call(doing, f)
	}
	err := q.a.callNamed(doing, f)
	if errors.Is(err, ErrDeviceLost) {
		q.committed() // so that there is a number to mark, even during a batch
		// Either stops the allocator if the loss is its own.
		_, _ = q.poll(), q.record(false)
	}
	return err
}

// serveGuest runs f, which may make driver calls on a's queues, for a peer. A
// stopped allocator still answers, as its work may be running. Once that work has
// ended there is nothing to ask, and the result is the loss of the device, or nil.
func (a *Allocator) serveGuest(ctx context.Context, f func(context.Context) error) error {
	end := &a.ending
	if !end.workEnded() {
		end.guests++
		defer end.oneLessGuest()
		if err := f(ctx); !end.workEnded() {
			return err
		}
	}
	return end.loss
}

// awaitForGuest waits for work until ctx ends, a's work has ended, or guest, which
// may be nil, stops.
func (a *Allocator) awaitForGuest(ctx context.Context, guest *Allocator, work ticket) error {
	wait := func(ctx context.Context) error {
		return within(ctx, a.ending.working, func(ctx context.Context) error { return await(ctx, work) })
	}
	if guest == nil {
		return wait(ctx)
	}
	return within(ctx, guest.ctx, wait)
}
