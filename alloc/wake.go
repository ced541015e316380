package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// Wake puts memory back under all that is asleep, and restores the contents that
// were kept. When it returns, every queue may use the buffers. The host-visible
// memory that held those contents stays reserved, for the next sleep.
//
// It never waits for room, though like [Allocator.AllocWith] it may wait for the
// work on freed memory until ctx ends. If it fails, all is still asleep and nothing
// is lost, though some memory may stay reserved if ctx has ended. Only a driver that
// keeps failing to wait for the copies stops the allocator, with [ErrDeviceLost]; that
// goes for Sleep too. If ctx ends as the wake succeeds, chunks may rejoin a residency
// set just after it has returned.
func (a *Allocator) Wake(ctx context.Context) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	return a.wake(ctx, nil)
}

// Wake is [Allocator.Wake] for the buffers that were allocated from p. It also
// wakes the scratch of graphs.
func (p *Pool) Wake(ctx context.Context) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.a.leave()
	return p.a.wake(ctx, p)
}

func (a *Allocator) wake(ctx context.Context, p *Pool) error {
	s, err := a.beginShift(ctx, p, true)
	if err != nil {
		return err
	}
	for n := range a.sleep.naps {
		if s.covers(n.block) {
			s.add(n)
		}
	}
	slices.SortFunc(s.naps, inWakingOrder)
	s.cover, s.resumed = newCover(s.naps), map[*nap]part{}
	if err = s.restoreScratch(ctx); err == nil { // first, as blocks may share its pages
		err = s.resumeAll(ctx)
	}
	if err = cmp.Or(s.finishCopies(), err); err == nil {
		// From here on the buffers are awake, so no failure is the wake's.
		a.unmarkScratch()
		if _ = s.end(true); a.renewResidency(ctx) != nil {
			a.rouse()
		}
		return nil
	} else if a.err != nil {
		return errors.Join(err, s.end(false))
	}
	a.space.Clock++
	since := a.space.Clock
	for _, n := range s.naps {
		s.undo(n)
	}
	taken := selection{bytes: maxSize, aboveFloor: true, only: func(m *backing) bool { return m.IdleSince >= since }}
	return errors.Join(err, a.releaseScratch(ctx), a.releaseSelected(ctx, &a.accounts[deviceAccount], taken), s.end(false))
}

// inWakingOrder puts guaranteed pools last. Their room is set aside anyway, and what
// they lose to rounding would otherwise be missing for the rest.
func inWakingOrder(m, n *nap) int {
	switch first, second := poolOf(m.block).share().Guaranteed(), poolOf(n.block).share().Guaranteed(); {
	case first == second:
		return byAddress(m.block, n.block)
	case first:
		return 1
	}
	return -1
}

func (s *shift) resumeAll(ctx context.Context) error {
	for _, n := range s.naps {
		if n.shift == nil {
			continue
		}
		s.current = n
		err := s.resume(ctx, n)
		if errors.Is(err, errUnwanted) {
			if err = s.finishCopies(); err == nil {
				s.undo(n)
			}
		}
		if err != nil {
			return err
		}
		s.current = nil
		s.letGo(n)
	}
	return nil
}

func (s *shift) resume(ctx context.Context, n *nap) error {
	h := s.a.heapOf(n.block)
	for _, p := range n.parts {
		if p.from < h.Held(n.block) {
			continue
		}
		if err := cmp.Or(ctx.Err(), s.openQueue()); err != nil {
			return err
		}
		s.cover.takePart(n.block, p)
		d := demand{heap: h, queue: s.queue, nested: true, shift: s}
		d.need = space.Need[owner]{Size: p.size, Align: unit, Resume: n.block, Own: isScratchWork}
		if _, err := s.a.obtain(ctx, &d, wakeGoal{n}); err != nil {
			return err
		}
		if _, resumed := s.resumed[n]; !resumed {
			s.resumed[n] = p
		}
		if err := s.copy(n, p, false); err != nil {
			return err
		}
	}
	return s.renewGuard(n)
}

// undo takes n off the pages that the wake has given it. Its copies have finished.
func (s *shift) undo(n *nap) {
	if first, resumed := s.resumed[n]; resumed {
		delete(s.resumed, n)
		s.a.withdraw(n, first)
	}
}

func (s *shift) renewGuard(n *nap) error {
	x := ownerOf(n.block).extra
	if !n.losesGuard || x.inspect.guarded {
		return nil
	}
	guard := s.a.guardOf(n.block, x.inspect.size).span()
	if guard.Size == 0 {
		return nil
	}
	err := s.submit("writing a guard", func(on Stream) error { return on.Fill(guard, guardByte) })
	x.inspect.guarded = err == nil
	return err
}

// wakeGoal is the pages of one part. The ledger has to allow the whole block each
// time, and counts it with the last part.
type wakeGoal struct{ nap *nap }

func (g wakeGoal) refresh(t *attempt) error {
	b := g.nap.block
	if !g.nap.wanted() {
		return errUnwanted
	}
	// A freed block counts against no budget, only against a guarantee. Nor does one
	// whose queued free has outlived its pool.
	if t.pool = poolOf(b); t.pool != nil && (t.pool.closed || !isLive(b) && !t.pool.counts.Guaranteed()) {
		t.pool = nil
	}
	if t.requested = g.nap.size; t.pool != nil && !isLive(b) {
		t.requested = min(t.requested, t.pool.counts.Room())
	}
	t.takesBack = g.nap.parked
	return nil
}

func (wakeGoal) supply(t *attempt) (*block, error) { return t.supplyPages() }

// blockedFromResuming says what to do about work of other buffers on the block's pages.
func (t *attempt) blockedFromResuming() error {
	work := t.heap.ResumeAfter(&t.need)
	if t.a.captures > 0 {
		return fmt.Errorf("%w: it began during the wake", ErrCapturing)
	} else if len(work) == 0 || !work[0].Awaitable() {
		return fmt.Errorf("%w: work that is not submitted yet uses it", errPageKept)
	}
	t.busy = work[0]
	return errBusy
}

func (wakeGoal) putBack(t *attempt, b *block) {
	if b != nil {
		t.undoClaim(b)
	}
}

func (g wakeGoal) accept(t *attempt, b *block) {
	if t.heap.Held(b) == b.Size {
		t.a.setUncounted(g.nap, false)
		t.shift.cover.drop(g.nap)
	}
	t.a.parkHeld(g.nap)
	t.a.announce(t.heap.account) // less may be set aside
}
