package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// Contents says what becomes of the bytes of a buffer that falls asleep.
type Contents uint8

const (
	// KeepContents saves them in host-visible memory until the buffer wakes.
	KeepContents Contents = iota
	// DropContents leaves them unspecified.
	DropContents
)

// Sleep gives the memory of all device-local buffers and graphs back to the driver,
// along with idle memory. Their addresses stay, so pointers and graphs work again
// after [Allocator.Wake]. Until then they can be freed, but any other use fails with
// [ErrAsleep]. Buffers that are asleep already stay as they are.
//
// Sleep first waits for the work on them, none of which may be held back. It knows
// only of a buffer's own queue and those named in [Allocator.Use], so finish any other
// work first, even if an [Allocator.FreeOrdered] would cover it. After an
// error some may be asleep, and Sleep or Wake can be called again.
//
// It needs page mapping or a residency set. With a residency set, the memory only
// leaves the set, so that the system may page it out. Shareable buffers stay awake,
// and a buffer in a plain driver allocation, as from [Request.Whole], keeps its
// memory.
func (a *Allocator) Sleep(ctx context.Context, contents Contents) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	return a.fallAsleep(ctx, nil, contents)
}

// Sleep is [Allocator.Sleep] for the buffers that were allocated from p. A page
// that also holds a buffer which is awake stays.
func (p *Pool) Sleep(ctx context.Context, contents Contents) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.a.leave()
	return p.a.fallAsleep(ctx, p, contents)
}

// enter is [Allocator.enter] for a call on p.
func (p *Pool) enter() error {
	if !p.valid() {
		return errNoPool
	}
	return p.a.enter()
}

func (a *Allocator) fallAsleep(ctx context.Context, p *Pool, contents Contents) error {
	c := &a.accounts[deviceAccount]
	switch {
	case contents > DropContents:
		return fmt.Errorf("%w: unknown choice of contents, %d", ErrInvalid, contents)
	case a.resident == nil && (!c.paged || c.Frozen()):
		return fmt.Errorf("gpumem: sleeping needs mapped pages that can be given back: %w", errors.ErrUnsupported)
	}
	s, err := a.beginShift(ctx, p, false)
	if err != nil {
		return err
	}
	if a.resident != nil {
		c = &a.total // idle memory of every kind is wired
	}
	a.space.Clock++
	since, marked := a.space.Clock, len(a.sleep.scratches)
	release := func() error {
		return a.releaseSelected(ctx, c, selection{bytes: maxSize, aboveFloor: p != nil, only: func(m *backing) bool {
			return p == nil || m.IdleSince >= since || m.Forsaken() // by an earlier sleep that failed
		}})
	}
	if err = s.chooseAndDrain(ctx); err == nil {
		err = a.debug.checkSleepers(ctx, s.naps)
	}
	if err == nil {
		s.noteDrained()
		err = s.prepareParts(ctx, contents)
	}
	if err == nil {
		err = s.withdrawAll(ctx, release)
	}
	if err = cmp.Or(s.finishCopies(), err); err != nil {
		if p == nil {
			a.sleep.scratches = a.sleep.scratches[:marked]
		}
		for _, n := range s.naps {
			if n.uncounted && a.err == nil { // all its copies have arrived, and no later sleep takes it up
				a.withdraw(n, n.parts[0])
			}
		}
		return errors.Join(err, s.end(true))
	}
	if p == nil {
		err = cmp.Or(a.awaitFrees(ctx, c), a.releaseScratch(ctx))
	} else { // its pages may hold freed buffers of others
		err = a.pollPending()
		a.flushRecent()
	}
	if err = cmp.Or(err, release()); err == nil && a.captures > 0 {
		err = fmt.Errorf("%w: it began during the sleep, and keeps memory from going back to the driver", ErrCapturing)
	}
	return cmp.Or(err, a.renewResidency(ctx), s.end(false))
}

// chooseAndDrain makes the blocks and graphs refuse new work, and waits for what they have.
func (s *shift) chooseAndDrain(ctx context.Context) error {
	a := s.a
	open := map[*progress.Track]*Graph{}    // by their own tracks and those of their scratch
	retaining := map[*progress.Track]bool{} // those that retain a chosen block
	for g := range a.graphs {
		if !g.closed {
			open[&g.track], open[&g.scratch.track] = g, g
			g.noteLaunches()
		}
	}
	var work progress.Tickets
	for _, b := range s.candidates() {
		var graphs []*progress.Track
		var others progress.Tickets
		keepers := a.extraOf(b).work.Append(nil)
		for _, w := range keepers {
			if g := open[w.Track]; g != nil && w.Track == &g.scratch.track {
				keepers.AddAll(g.scratch.launches) // another graph may have captured one of those
			}
		}
		for _, w := range keepers {
			if open[w.Track] != nil {
				graphs, retaining[w.Track] = append(graphs, w.Track), true
			} else {
				others.Add(w)
			}
		}
		if isLive(b) {
			a.workOn(b, others.Add)
		} else if len(graphs) == 0 {
			continue
		}
		work.AddAll(others)
		work.Add(space.PriorWork(b))
		s.add(a.beginNap(b, graphs))
	}
	if s.pool == nil && a.resident == nil {
		a.markScratch()
	}
	for g := range a.graphs {
		if retaining[&g.track] || retaining[&g.scratch.track] || slices.Contains(a.sleep.scratches, g.scratch) {
			g.addWork(open, work.Add)
		}
	}
	return a.awaitSubmitted(ctx, work)
}

// beginSubmission says that the work of a deferred track is not held back, but on its
// way to q. Call end even after a failure, which may have queued a part of it.
func (q *Queue) beginSubmission(deferred *progress.Track) (end func()) {
	s, ended := &q.a.sleep, make(chan struct{})
	if s.submissions == nil {
		s.submissions = map[*progress.Track]chan struct{}{}
	}
	s.submissions[deferred] = ended
	return func() {
		deferred.Replace(q.committed())
		delete(s.submissions, deferred)
		close(ended)
	}
}

func (a *Allocator) awaitSubmitted(ctx context.Context, work progress.Tickets) error {
	errHeldBack := fmt.Errorf("%w: work that is held back has to be submitted before its buffers sleep", ErrInvalid)
	if slices.ContainsFunc(work, func(w ticket) bool { return w.Track.Source() == nil && a.sleep.submissions[w.Track] == nil }) {
		return errHeldBack
	}
	var submitted progress.Tickets
	for _, w := range work {
		if ended := a.sleep.submissions[w.Track]; ended != nil {
			if err := a.receive(ctx, a.ctx, ended); err != nil {
				return err
			}
		}
		submitted.Add(w)
	}
	for _, w := range submitted {
		if err := a.await(ctx, w); errors.Is(err, errNotSubmitted) || errors.Is(err, ErrBatchOpen) {
			return errHeldBack
		} else if err != nil {
			return err
		}
	}
	return nil
}

// candidates returns the buffers and the waiting blocks that the shift may put to sleep.
func (s *shift) candidates() (blocks []*block) {
	a := s.a
	for b := range a.blocks() {
		if (isLive(b) || ownerOf(b).extra != nil) && napOf(b) == nil && !isDoomed(b) && !isStaging(b) && !a.isShared(b) &&
			(a.heapOf(b).kind == DeviceLocal || a.resident != nil) && s.covers(b) {
			blocks = append(blocks, b)
		}
	}
	slices.SortFunc(blocks, byAddress)
	return blocks
}

func byAddress(b, c *block) int { return cmp.Compare(space.Addr(b), space.Addr(c)) }

// noteDrained also lets go of the blocks that have been freed meanwhile.
func (s *shift) noteDrained() {
	for _, n := range slices.Clone(s.naps) {
		n.drained = true
		ownerOf(n.block).extra.TicketEnded()
	}
}

// prepareParts takes all the host memory first, so that a lack of it changes nothing.
func (s *shift) prepareParts(ctx context.Context, contents Contents) error {
	for _, n := range s.naps {
		if n.shift == nil || !n.block.Data.Segment.IsRange() {
			continue
		}
		n.parts, n.losesGuard = s.a.partsOf(n.block), contents == DropContents && ownerOf(n.block).extra.inspect.guarded
		for i := 0; i < len(n.parts) && contents == KeepContents && n.shift != nil; i++ {
			size := n.parts[i].size
			d := demand{queue: s.a.defaultQueue, requested: size, nested: true, shift: s}
			d.aim(s.a.sharedHeap(HostVisible, size), size, unit)
			if _, err := s.a.obtain(ctx, &d, saveGoal{nap: n, part: i}); err != nil && !errors.Is(err, errUnwanted) {
				return err
			}
		}
	}
	s.naps, s.copying = slices.DeleteFunc(s.naps, func(n *nap) bool { return n.shift == nil }), true
	return nil
}

func (a *Allocator) partsOf(b *block) (parts []part) {
	step := max(a.heapOf(b).PageSize, min(partSize, int64(1)<<bits.Len64(uint64(a.largest))>>1))
	start := int64(space.Addr(b) - b.Data.Segment.Addr)
	for from := int64(0); from < b.Size; {
		p := part{from: from, size: min(b.Size-from, step-(start+from)%step)}
		parts, from = append(parts, p), from+p.size
	}
	return parts
}

// saveGoal is the host memory for the contents of one part.
type saveGoal struct {
	bufferGoal
	nap  *nap
	part int
}

func (g saveGoal) refresh(*attempt) error {
	if g.nap.shift == nil {
		return errUnwanted
	}
	return nil
}

func (g saveGoal) accept(t *attempt, b *block) { g.nap.parts[g.part].saved = t.a.admit(b, &t.demand) }

// A delivery is some parts whose copies end together.
type delivery struct {
	naps   []*nap
	parts  []part
	copied ticket
}

// withdrawAll queues all the copies, and calls release as each delivery has arrived.
func (s *shift) withdrawAll(ctx context.Context, release func() error) error {
	deliveries, bytes := []delivery{{}}, int64(0)
	closeDelivery := func() (err error) {
		if s.queue != nil {
			deliveries[len(deliveries)-1].copied, err = s.queue.mark(ctx)
		}
		deliveries, bytes = append(deliveries, delivery{}), 0
		return err
	}
	for _, n := range s.naps {
		for _, p := range slices.Backward(n.parts) {
			if err := s.copy(n, p, true); err != nil {
				return err
			}
			last := &deliveries[len(deliveries)-1]
			last.naps, last.parts = append(last.naps, n), append(last.parts, p)
			if bytes += p.size; bytes >= partSize {
				if err := closeDelivery(); err != nil {
					return err
				}
			}
		}
	}
	if err := closeDelivery(); err != nil {
		return err
	}
	for _, b := range deliveries {
		if err := cmp.Or(s.a.await(ctx, b.copied), s.a.err); err != nil {
			return err
		}
		for i, n := range b.naps {
			s.a.withdraw(n, b.parts[i])
		}
		_ = release() // what fails is tried again at the end
	}
	return nil
}

// releaseSelected gives back a selection of c's idle memory.
func (a *Allocator) releaseSelected(ctx context.Context, c *account, s selection) error {
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	victims := c.pick(s)
	if len(victims) > 0 {
		defer c.ForgetRecent()
	}
	return a.release(victims)
}
