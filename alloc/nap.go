package alloc

import (
	"context"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// partSize is the step in which a block sleeps and wakes. The driver releases or
// maps one part while the GPU copies another.
const partSize = 64 << 20

// A nap is the state of a block that is asleep: a live one, or a freed one that a
// graph retains. A block in a chunk sleeps in place, and has no parts.
type nap struct {
	block *block
	size  int64 // what the ledger counts for it while it is awake
	// drained says that its sleep has waited for all the work on it.
	drained bool
	// uncounted says that it has left some of its pages, and with them the ledger.
	uncounted bool
	// parked is the bytes of the pages that it still has meanwhile. They are reserved,
	// so they are no room for others, and must not be set aside as well.
	parked int64
	// losesGuard says that the debug checks' guard is dropped with its contents.
	losesGuard bool
	parts      []part
	graphs     []*progress.Track // of those that retain it

	shift *shift          // that is at work on it, or nil
	pin   *progress.Track // deferred meanwhile, so that the block is not reused
}

// A part is a stretch of a sleeping block that shares no page with its other parts.
type part struct {
	from, size int64
	saved      Buffer // its contents, if they are kept
}

type sleepState struct {
	naps   map[*nap]struct{}
	bytes  int64                   // of the live buffers that are uncounted
	graphs map[*progress.Track]int // how many sleeping blocks each retains
	shifts []*shift
	// submissions has the deferred tracks whose work a call is queueing now, and a channel that closes when it has.
	submissions map[*progress.Track]chan struct{}
	// scratches are those of the graphs that sleep with the whole allocator.
	scratches []*scratch
	absences  []*absence
	// dormant has the chunks that have left the residency set.
	dormant map[*segment]struct{}
	rousing bool
}

func napOf(b *block) *nap {
	if x := ownerOf(b).extra; x != nil {
		return x.nap
	}
	return nil
}

// isUncounted reports whether the ledger leaves b out because it is asleep.
func isUncounted(b *block) bool { return napOf(b) != nil && napOf(b).uncounted }

// hasNoWork reports whether n, which may be nil, is drained.
func (n *nap) hasNoWork() bool { return n != nil && n.drained }

// forgetLaterWork must follow any new ticket that x may have got while it is asleep. Only its shift can
// touch a block that is drained, or a graph that retained it when it fell asleep and is still open.
func (x *extra) forgetLaterWork() {
	if n := x.nap; n.hasNoWork() {
		x.work.Keep(func(work ticket) bool { return work.Track == n.pin || slices.Contains(n.graphs, work.Track) })
	}
}

// wanted reports whether the drained block of n is worth its memory. A freed one is only if a graph can touch it again.
func (n *nap) wanted() bool {
	return isLive(n.block) || !ownerOf(n.block).extra.work.Every(func(work ticket) bool { return work.Track == n.pin })
}

// counted returns what the ledger counts as live for b.
func counted(b *block) int64 {
	if isUncounted(b) {
		return 0
	}
	return ownerOf(b).requested
}

// poolOf returns the pool that b is in, or was freed from.
func poolOf(b *block) *Pool {
	if !isLive(b) {
		return ownerOf(b).extra.freedFrom
	}
	return ownerOf(b).pool
}

func (a *Allocator) beginNap(b *block, graphs []*progress.Track) *nap {
	s, x := &a.sleep, a.extraOf(b)
	if s.naps == nil {
		s.naps, s.graphs = map[*nap]struct{}{}, map[*progress.Track]int{}
	}
	x.nap = &nap{block: b, size: ownerOf(b).requested, graphs: graphs}
	if !isLive(b) {
		x.nap.size = x.freedSize
	}
	s.naps[x.nap] = struct{}{}
	for _, g := range graphs {
		s.graphs[g]++
	}
	return x.nap
}

func (a *Allocator) endNap(n *nap) {
	s := &a.sleep
	ownerOf(n.block).extra.nap = nil
	delete(s.naps, n)
	for _, g := range n.graphs {
		if s.graphs[g]--; s.graphs[g] == 0 {
			delete(s.graphs, g)
		}
	}
}

// dropSaved frees the contents of n, behind any copies of them.
func (a *Allocator) dropSaved(n *nap, copies ...ticket) {
	for i, p := range n.parts {
		if n.parts[i].saved = (Buffer{}); p.saved.block != nil {
			a.freeBehind(p.saved.block, copies...)
		}
	}
}

// putAsleep moves a freed block that is asleep, and so has no work, to a free list.
func (a *Allocator) putAsleep(b *block) {
	h, n := a.heapOf(b), napOf(b)
	defer a.dropSaved(n)
	if a.endNap(n); h.hasImports() {
		for _, s := range a.sleep.shifts {
			s.naps = slices.DeleteFunc(s.naps, func(other *nap) bool { return other == n })
		}
	}
	h.waiting.Remove(b)
	a.dropExtra(b)
	if b.Data.Segment.IsRange() {
		h.PutWithdrawn(b)
		return
	}
	h.Put(b, nil, 0)
	a.rouse()
}

// rouse has a goroutine put back in the residency set what is no longer asleep.
func (a *Allocator) rouse() {
	if len(a.sleep.dormant) > 0 && !a.sleep.rousing && a.err == nil {
		a.sleep.rousing = true
		a.spawn(func() {
			a.sleep.rousing = false
			_ = a.renewResidency(a.ctx) // the set counts its failures
		})
	}
}

// withdraw takes the block of n off the pages of p and of the later parts.
func (a *Allocator) withdraw(n *nap, p part) {
	if a.setUncounted(n, true); n.losesGuard {
		ownerOf(n.block).extra.inspect.guarded = false
	}
	h := a.heapOf(n.block)
	h.Withdraw(n.block, p.from)
	a.parkHeld(n)
	a.announce(h.account)
}

// parkHeld must follow any change to the pages of n.
func (a *Allocator) parkHeld(n *nap) {
	h, share, before := a.heapOf(n.block), poolOf(n.block).share(), n.parked
	if n.parked = 0; n.uncounted {
		n.parked = min(n.size, h.Held(n.block))
	}
	h.account.Park(n.parked-before, share)
}

// setUncounted takes the block of n out of the ledger, or puts it back.
func (a *Allocator) setUncounted(n *nap, uncounted bool) {
	if n.uncounted == uncounted {
		return
	}
	b, o := n.block, ownerOf(n.block)
	change, action := n.size, ActionAlloc
	if n.uncounted = uncounted; uncounted {
		change, action = -n.size, ActionFree
	}
	if !isLive(b) {
		a.setParked(b, false)
		o.extra.freedSize += change
		a.setParked(b, true)
		return
	}
	a.sleep.bytes -= change
	a.history.record(action, b, ownQueueOf(b))
	a.recount(b, change)
}

// renewResidency takes the chunks in which every buffer is asleep out of the
// residency set, and puts those back of which that is no longer true.
func (a *Allocator) renewResidency(ctx context.Context) error {
	if a.resident == nil {
		return nil
	}
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	var leaving []*backing
	was, is := a.sleep.dormant, map[*segment]struct{}{}
	for n := range a.sleep.naps {
		is[n.block.Data.Segment] = struct{}{}
	}
	for s := range is {
		if isAwake(s) {
			delete(is, s)
		} else {
			leaving = append(leaving, s.Pages()[0].Backing())
		}
	}
	a.sleep.dormant = is
	for s := range was {
		if _, still := is[s]; !still && s.First().Size > 0 && a.err == nil { // or else it has been released
			a.makeResident(a.chunkOf(s))
		}
	}
	if len(leaving) == 0 || a.err != nil {
		return a.err
	}
	return a.endResidency(leaving)
}

// isAwake reports whether the chunk s has a buffer that is awake, or a freed one whose work may be running.
func isAwake(s *segment) bool {
	// The scratch of an open graph never finishes.
	atRest := func(work ticket) bool { return work.Done() || isScratchWork(work) && !work.Awaitable() }
	for b := range s.Blocks() {
		switch x := ownerOf(b).extra; {
		case napOf(b).hasNoWork():
		case isLive(b) || napOf(b) != nil || !atRest(space.PriorWork(b)) || x != nil && !x.work.Every(atRest):
			return true
		}
	}
	return false
}
