package alloc

import (
	"cmp"
	"context"
	"iter"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// The scratch of a graph is free blocks on idle pages, which may be mapped at several
// addresses. So it sleeps page by page, and wakes with the very same mappings. It
// has no contents to keep.

type absence struct {
	*space.Absence[owner]
	shares shares
}

// scratchOf returns the scratch that work is a ticket of, or nil.
func scratchOf(work ticket) *scratch {
	if work.Track == nil {
		return nil
	}
	if k, ok := work.Track.Source().(*stock); ok {
		return k.scratch
	}
	return nil
}

func isScratchWork(work ticket) bool { return scratchOf(work) != nil }

// markScratch makes all graphs refuse to run. Closed ones count, as an open graph
// keeps the scratch of those that it may have captured.
func (a *Allocator) markScratch() {
	for g := range a.graphs {
		if !slices.Contains(a.sleep.scratches, g.scratch) {
			a.sleep.scratches = append(a.sleep.scratches, g.scratch)
		}
	}
}

// releaseScratch gives back the pages that only marked scratch keeps. Its launches have finished.
func (a *Allocator) releaseScratch(ctx context.Context) error {
	defer a.recountScratch()
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	if a.captures > 0 {
		return nil
	}
	s, shares := &a.sleep, a.scratchShares()
	for m := range a.idleLocal() {
		asleep := m.Chunk == nil && !m.Finished()
		for work := range m.Work() {
			// A group that is asleep may have captured again, and taken pages from unfinished work.
			asleep = asleep && (work.Done() || slices.Contains(s.scratches, scratchOf(work)) && scratchOf(work).carried().Done())
		}
		if asleep {
			s.absences = append(s.absences, &absence{m.BeginAbsence(), shares[m]})
		}
	}
	err := a.releaseAbsent(func(*absence) bool { return true })
	if err == nil {
		s.forgetClosed()
	}
	return err
}

func (a *Allocator) idleLocal() iter.Seq[*backing] {
	return space.Idle(&a.heap(DeviceLocal, smallBlocks).Heap, &a.heap(DeviceLocal, largeBlocks).Heap)
}

// forgetClosed drops the scratch that no graph needs, as a program need never wake it. The
// driver has all the absent pages. It needs the memory turn.
func (s *sleepState) forgetClosed() {
	s.scratches = slices.DeleteFunc(s.scratches, func(k *scratch) bool { return k.graphs == 0 && k.remaining.Empty() })
	s.absences = slices.DeleteFunc(s.absences, func(absent *absence) bool {
		if absent.Needed() {
			return false
		}
		absent.End()
		return true
	})
}

// releaseAbsent gives the chosen pages of sleeping scratch back, unless the driver has
// them already. It needs the memory turn.
func (a *Allocator) releaseAbsent(chosen func(*absence) bool) (err error) {
	for _, absent := range a.sleep.absences {
		if !absent.Released && chosen(absent) {
			failure := a.destroy(absent.Backing)
			absent.Released, err = failure == nil, cmp.Or(err, failure)
		}
	}
	return err
}

// releaseClosedScratch gives back the pages that a sleep failed to, once no graph needs
// them. They are on no idle list. It needs the memory turn.
func (a *Allocator) releaseClosedScratch() error {
	return a.releaseAbsent(func(absent *absence) bool { return a.captures == 0 && !absent.Needed() })
}

// unmarkScratch lets all graphs run again. Their pages are back.
func (a *Allocator) unmarkScratch() {
	for k := range a.sleep.stocks {
		k.parkUpTo(maxSize)
	}
	a.sleep.scratches = nil
}

// scratchGoal is the memory behind all the scratch that is asleep.
type scratchGoal struct{ bufferGoal }

// refresh aims at the next page. It requests no bytes, as scratch is not live.
func (scratchGoal) refresh(t *attempt) error {
	if absences := t.a.sleep.absences; len(absences) > 0 {
		t.need.Size = absences[0].Backing.Size
	}
	return nil
}

func (scratchGoal) accept(*attempt, *block) {}

func (scratchGoal) supply(t *attempt) (*block, error) {
	a, s := t.a, &t.a.sleep
	for len(s.absences) > 0 {
		absent := s.absences[0]
		if absent.Needed() {
			for _, p := range absent.Pages {
				t.shift.cover.take(p.Addr())
			}
			if err := t.restore(absent); err != nil {
				return nil, err
			}
		}
		absent.End()
		s.absences = s.absences[1:]
		a.announce(t.heap.account)
	}
	return nil, nil
}

// restore goes on from where an earlier call has failed. It needs the memory turn.
func (t *attempt) restore(absent *absence) error {
	a, m := t.a, absent.Backing
	if absent.Released {
		t.shift.cover.scratch = absent.shares
		if err := t.grow(m.Size, anyBacking, func() error { return t.replace(absent) }); err != nil {
			return err
		}
	}
	for _, p := range absent.Pages {
		if p.Backing() != nil {
			continue
		}
		addr, pages := p.Addr(), []Page{pageOf(m)}
		if err := a.memoryCall("mapping pages", func() error { return a.mapper.Map(addr, pages) }); err != nil {
			return err
		}
		absent.Mapped(p)
	}
	return nil
}

// replace takes a new page for absent. It parks the scratch first, as others look for room meanwhile.
func (t *attempt) replace(absent *absence) error {
	a, c, size := t.a, t.shift.cover, absent.Backing.Size
	if size > t.room() { // a guarantee may have freed something while the headroom was read
		return errOverLimit
	}
	undo := absent.shares.park()
	c.scratch = nil
	var page Page
	err := a.memoryCall("creating a page", func() (err error) {
		page, err = a.mapper.NewPage(size)
		return err
	})
	if err != nil {
		undo()
		c.scratch = absent.shares
		a.announce(t.heap.account)
		t.seen++ // that is no news to this request
		return err
	}
	t.heap.account.Reserve(size)
	absent.Replace(page.Handle)
	return nil
}

func (s *shift) restoreScratch(ctx context.Context) error {
	a := s.a
	if len(a.sleep.absences) == 0 {
		return nil
	}
	if err := s.openQueue(); err != nil {
		return err
	}
	d := demand{queue: s.queue, nested: true, shift: s}
	d.aim(a.heap(DeviceLocal, private), 0, unit)
	_, err := a.obtain(ctx, &d, scratchGoal{})
	s.cover.scratch = nil // if that page was no longer needed
	return err
}

// asleep reports whether g needs memory that is asleep.
func (g *Graph) asleep() bool {
	s := &g.queue.a.sleep
	return s.graphs[&g.track] > 0 || s.graphs[&g.scratch.track] > 0 || slices.Contains(s.scratches, g.scratch)
}

// addWork adds the launches of g so far. If g was closed during a capture that may
// have launched it, they include those of that graph, which open has by its track.
func (g *Graph) addWork(open map[*progress.Track]*Graph, add func(ticket)) {
	for work := range g.launches.All() {
		if outer := open[work.Track]; outer != nil {
			outer.addWork(open, add)
		} else {
			add(work)
		}
	}
	for _, work := range g.prior {
		add(work)
	}
	add(g.scratch.carried())
}

// abandonSleep leaves Close nothing that is asleep but the blocks themselves.
func (a *Allocator) abandonSleep() {
	for n := range a.sleep.naps {
		a.dropSaved(n)
	}
	for _, absent := range a.sleep.absences {
		absent.End()
	}
	a.sleep.absences = nil
}
