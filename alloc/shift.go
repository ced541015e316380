package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
)

// A shift is a Sleep or a Wake in progress.
type shift struct {
	a      *Allocator
	pool   *Pool  // nil for all
	queue  *Queue // of its copies; nil until the first
	queued ticket // the last of those
	naps   []*nap
	caller string        // its goroutine
	news   chan struct{} // closed when it calls the program, or ends
	logs   []func()      // called when it ends

	copying bool // it is a sleep that has all its host memory

	// The rest is for a wake.
	waking  bool
	cover   *cover
	current *nap          // for which it is finding pages
	resumed map[*nap]part // the first part of each that it has put back on pages
}

// beginShift waits for the shifts that may be at work on the same blocks or scratch.
func (a *Allocator) beginShift(ctx context.Context, p *Pool, waking bool) (*shift, error) {
	overlaps := func(s *shift) bool {
		return s.pool == nil || p == nil || s.pool == p || waking && s.waking && len(a.sleep.scratches) > 0
	}
	for self := goroutineID(); ; {
		i := slices.IndexFunc(a.sleep.shifts, overlaps)
		mayWaitForUs := func(s *shift) bool {
			return s.caller == self || overlaps(s) && callers.has(func(c caller) bool { return c.shift == s }) &&
				callers.has(func(c caller) bool { return c.goroutine == self })
		}
		switch {
		case a.err != nil:
			return nil, a.err
		case p != nil && p.closed:
			return nil, errPoolClosed
		case a.captures > 0:
			return nil, fmt.Errorf("%w: end it before a sleep or a wake", ErrCapturing)
		case i < 0:
			s := &shift{a: a, pool: p, waking: waking, caller: self, news: make(chan struct{})}
			a.sleep.shifts = append(a.sleep.shifts, s)
			return s, nil
		case slices.ContainsFunc(a.sleep.shifts, mayWaitForUs):
			return nil, fmt.Errorf("%w: a callback cannot wait for a sleep or a wake that may be waiting for it", ErrInvalid)
		}
		if err := a.receive(ctx, a.ctx, a.sleep.shifts[i].news); err != nil {
			return nil, err
		}
	}
}

// tell has those who wait for s, which may be nil, look again at whether they may.
func (s *shift) tell() {
	if s != nil {
		close(s.news)
		s.news = make(chan struct{})
	}
}

func (s *shift) covers(b *block) bool { return s.pool == nil || poolOf(b) == s.pool }

func (s *shift) add(n *nap) {
	s.naps = append(s.naps, n)
	if n.shift, n.pin = s, new(progress.Track); !s.a.heapOf(n.block).hasImports() { // the program may free and unmap an import meanwhile
		ownerOf(n.block).extra.work.Add(n.pin.Deferred())
	}
}

// unpin takes n out of its shift, which leaves the given work on its block.
func (n *nap) unpin(work ticket) {
	n.shift = nil
	n.pin.Replace(work)
}

// errUnwanted ends the request for a block that has been freed during its shift.
var errUnwanted = errors.New("the block is no longer wanted")

// letGo has s, which may be nil, give up the block of n if that is no longer wanted, so that its
// memory can make room for the others. It reports whether it has.
func (s *shift) letGo(n *nap) bool {
	if s == nil || s.copying || n == s.current || n.wanted() {
		return false
	}
	a, copies := s.a, ticket{}
	_, onPages := s.resumed[n]
	if s.waking {
		s.cover.drop(n)
	} else {
		onPages = n.block.Data.Segment.IsRange()
		a.announceAll() // its request for host memory may be waiting
	}
	if onPages { // it is now freed like any buffer
		delete(s.resumed, n)
		a.endNap(n)
		a.dropSaved(n, s.queued)
		copies = s.queued
	}
	n.unpin(copies)
	return true
}

func (s *shift) openQueue() (err error) {
	if s.queue == nil {
		s.queue, err = s.a.openQueue(StreamConfig{})
	}
	return err
}

// copy queues a copy of p to the host, or back, if its contents are kept.
func (s *shift) copy(n *nap, p part, toHost bool) error {
	if p.saved.block == nil {
		return nil
	}
	dst, src := bufferOf(n.block).view(p.from, p.size).span(), p.saved.span()
	if toHost {
		dst, src = src, dst
	}
	return s.submit("copying", func(on Stream) error { return on.Copy(dst, src) })
}

// submit queues work. It makes sure of a mark first, as the wait for that work must not fail for want of one.
func (s *shift) submit(doing string, work func(Stream) error) error {
	if err := s.openQueue(); err != nil {
		return err
	}
	q := s.queue
	return q.submitting(nil, func() error {
		if err := q.provideMark(); err != nil {
			return err
		}
		s.queued = q.taker.Now()
		return q.a.call(doing, func() error { return work(q.stream) })
	})
}

// finishCopies waits whatever the caller's context, as the memory on both sides is
// about to be reused. If even that fails, nothing is safe and the allocator stops.
func (s *shift) finishCopies() error {
	a := s.a
	if a.err != nil {
		return a.err
	}
	if err := retry(func() error { return a.await(forever, s.queued) }); err != nil {
		a.loseTrack("waiting for the copies of a sleep or a wake", err)
	}
	return a.err
}

// end wakes the blocks that have all their pages, if awaken is set. Its copies have finished.
func (s *shift) end(awaken bool) error {
	a := s.a
	defer func() {
		a.sleep.shifts = slices.DeleteFunc(a.sleep.shifts, func(other *shift) bool { return other == s })
		close(s.news)
		for _, log := range s.logs {
			log()
		}
	}()
	if a.err != nil {
		return nil // what is left is for Close
	}
	for _, n := range slices.Clone(s.naps) {
		if n.shift != s {
			continue
		}
		if awaken && !n.uncounted {
			a.endNap(n)
			a.dropSaved(n)
		}
		n.unpin(ticket{})
	}
	a.check()
	if s.queue == nil {
		return nil
	} else if s.queue.seal() != nil {
		a.retiring.add(unsealed{s.queue})
	}
	return a.tidyAll()
}

// An unsealed is the queue of a shift whose last mark the driver has failed to record.
type unsealed struct{ queue *Queue }

func (u unsealed) checkRetired() (bool, error) {
	err := u.queue.seal()
	return err == nil, err
}
