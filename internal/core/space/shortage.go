package space

import (
	"iter"

	"github.com/gpumem/gpumem/internal/core/progress"
)

// Waiting has the tickets of freed blocks that the caller has not put back yet.
type Waiting[O any] map[*Block[O]]*progress.Watch

// An Outlook tells which unfinished work stands between a request and memory that
// could serve it, so that the request depends on no other work.
type Outlook[O any] struct {
	Need *Need[O]
	// Waiting has the blocks that are worth counting on.
	Waiting Waiting[O]
	// Usable says which tickets the request can wait for.
	Usable func(progress.Ticket) bool
	// Obstacle is called for each ticket that is found.
	Obstacle func(progress.Ticket)
	// Stays, if not nil, says which backings the request cannot have even when they are idle.
	Stays func(*Backing[O]) bool
}

// freed reports whether b is free or waiting, and ok holds for all of its tickets
// that the taker does not allow.
func (o *Outlook[O]) freed(b *Block[O], ok func(progress.Ticket) bool) bool {
	passes := func(t progress.Ticket) bool { return o.allowed(b.Data.Segment.Heap, t) || ok(t) }
	if b.Free() {
		return passes(PriorWork(b))
	}
	work := o.Waiting[b]
	return work != nil && work.Every(passes)
}

func (o *Outlook[O]) allowed(h *Heap[O], t progress.Ticket) bool {
	return t.Done() || h.Ordered && o.Need.Taker.track().Allows(t)
}

func (o *Outlook[O]) report(t progress.Ticket) bool {
	if !t.Done() && o.Usable(t) {
		o.Obstacle(t)
	}
	return true
}

// busyBlocks yields the freed blocks of h that have unfinished work, in an order
// that does not depend on chance. waiting yields the caller's.
func (o *Outlook[O]) busyBlocks(h *Heap[O], waiting iter.Seq[*Block[O]]) iter.Seq[*Block[O]] {
	return func(yield func(*Block[O]) bool) {
		for _, t := range h.takers {
			if t == o.Need.Taker && h.PageSize == 0 {
				continue
			}
			for b := range t.listIn(h).From(0) {
				if (t != o.Need.Taker || o.onBusyPage(b)) && !yield(b) {
					return
				}
			}
		}
		if h.PageSize != 0 {
			for b := range h.common.From(0) {
				if o.onBusyPage(b) && !yield(b) {
					return
				}
			}
		}
		waiting(yield)
	}
}

// onBusyPage reports whether the free block b begins or ends on a page that has moved
// with work which the taker does not allow.
func (o *Outlook[O]) onBusyPage(b *Block[O]) bool {
	s := b.Data.Segment
	for _, i := range [...]int{s.pageAt(b.Offset), s.pageAt(b.End() - 1)} {
		if i < len(s.pages) && s.pages[i].blocks > 0 && s.pages[i].backing != nil && !o.allowed(s.Heap, s.pages[i].backing.inherited) {
			return true
		}
	}
	return false
}

// Run looks for adjacent freed blocks of h that would hold the request with no
// driver call. It prefers those of a single queue. It reports their tickets, and
// returns the blocks, or nil.
func (o *Outlook[O]) Run(h *Heap[O], waiting iter.Seq[*Block[O]]) []*Block[O] {
	if h.Layout == Private {
		return nil
	}
	for _, alone := range [...]bool{true, false} {
		seen := map[*Block[O]]bool{}
		for seed := range o.busyBlocks(h, waiting) {
			ok, only := o.Usable, (*progress.Track)(nil)
			if alone {
				ok = func(t progress.Ticket) bool {
					if only == nil {
						only = t.Track
					}
					return t.Track == only && o.Usable(t)
				}
			}
			if seen[seed] || !o.freed(seed, ok) {
				continue
			}
			first, end := o.around(seed, ok, seen)
			if run := o.window(first, end, ok); run != nil {
				return run
			}
		}
	}
	return nil
}

// around returns the stretch of freed blocks that seed is in, and adds the others to seen.
func (o *Outlook[O]) around(seed *Block[O], ok func(progress.Ticket) bool, seen map[*Block[O]]bool) (first *Block[O], end int64) {
	first, last := seed, seed
	for ; o.freed(first.Prev(), ok); seen[first] = true {
		first = first.Prev()
	}
	for ; o.freed(last.Next(), ok); seen[last] = true {
		last = last.Next()
	}
	return first, last.End()
}

// SavesPage reports whether freed blocks of h would let the request begin or end on a
// page that a live block keeps, and so do with a page less.
func (o *Outlook[O]) SavesPage(h *Heap[O], waiting iter.Seq[*Block[O]]) bool {
	if h.Layout != Shared || h.PageSize == 0 || o.Need.Resume != nil {
		return false
	}
	seen := map[*Block[O]]bool{}
	for seed := range o.busyBlocks(h, waiting) {
		s := seed.Data.Segment
		if !s.IsRange() || seen[seed] || !o.freed(seed, o.Usable) {
			continue
		}
		first, end := o.around(seed, o.Usable, seen)
		length := end - first.Offset
		head, tail := s.pageStart(s.pageAt(first.Offset-1)+1)-first.Offset, end-s.pageStart(s.pageAt(end))
		onOtherPages := min(length-head-tail, o.Need.Size-max(head, tail))
		if length >= o.Need.Padded() && onOtherPages <= RoundUp(o.Need.Size, h.PageSize)-h.PageSize {
			return true
		}
	}
	return false
}

// window finds room for the request from first to end, on pages that own their
// backings. It reports the tickets there, and returns the blocks.
func (o *Outlook[O]) window(first *Block[O], end int64, ok func(progress.Ticket) bool) (run []*Block[O]) {
	s, n := first.Data.Segment, o.Need
	if end-first.Offset < n.Padded() || s.Heap.Layout == Whole && s.Size != n.Size {
		return nil
	}
	at := s.alignUp(first.Offset, n.Align)
	for i := s.pageAt(at); i <= s.pageAt(at+n.Size-1); i++ {
		if i >= len(s.pages) || at+n.Size > end {
			return nil
		}
		if m := s.pages[i].backing; m == nil || m.owner != s.pages[i] || !o.allowed(s.Heap, m.inherited) && !ok(m.inherited) {
			at = s.alignUp(s.pageStart(i+1), n.Align)
			i = s.pageAt(at) - 1
		}
	}
	report := func(t progress.Ticket) bool { return o.allowed(s.Heap, t) || o.report(t) }
	for _, p := range s.pages[s.pageAt(at) : s.pageAt(at+n.Size-1)+1] {
		report(p.backing.inherited)
	}
	for b := first; b.Size > 0 && b.Offset < max(at+n.Size, first.Offset+n.Padded()); b = b.Next() {
		if b.End() > at || n.Align > Unit {
			o.freed(b, report)
			run = append(run, b)
		}
	}
	return run
}

// Backings adds up the backings of h that have no live block, but unfinished work
// that the request can wait for. It stops at enough bytes, and reports the tickets
// of those that it has counted. If moving is set, it counts only physical pages,
// and only the work that keeps the taker from mapping them elsewhere.
func (o *Outlook[O]) Backings(h *Heap[O], waiting iter.Seq[*Block[O]], enough int64, moving bool) (bytes int64) {
	passes := func(t progress.Ticket) bool { return t.Done() || moving && o.allowed(h, t) }
	count := func(m *Backing[O], work progress.Tickets) {
		if o.Stays != nil && o.Stays(m) {
			return
		}
		busy := false
		for _, t := range work {
			if !passes(t) && !o.Usable(t) || moving && m.Chunk != nil {
				return
			}
			busy = busy || !passes(t)
		}
		for _, t := range work {
			_ = passes(t) || o.report(t)
		}
		if busy {
			bytes += m.Size
		}
	}
	var work progress.Tickets
	for m := h.idle.edge.next; m != &h.idle.edge && bytes < enough; m = m.next {
		if work = work[:0]; !moving {
			for t := range m.Work() {
				work.Add(t)
			}
		} else if work.Add(m.inherited); m.owner != nil {
			work.AddAll(m.owner.tickets)
		}
		count(m, work)
	}
	waitingOn := map[*Page[O]]int32{}
	for b := range waiting {
		if o.Waiting[b] == nil {
			continue
		}
		for _, p := range b.Data.Segment.heldPages(b) {
			// A block that is waking has its pages before the driver has mapped them.
			if waitingOn[p]++; waitingOn[p] == p.blocks && p.backing != nil && bytes < enough {
				count(p.backing, o.workOn(p, b, work[:0]))
			}
		}
	}
	return bytes
}

// workOn appends the tickets of all blocks on p, of which b is one.
func (o *Outlook[O]) workOn(p *Page[O], b *Block[O], work progress.Tickets) progress.Tickets {
	start, end := p.start(), p.end()
	for b.Offset > start {
		b = b.Prev()
	}
	for ; b.Size > 0 && b.Offset < end; b = b.Next() {
		if b.Free() {
			work.Add(PriorWork(b))
			continue
		}
		if waiting := o.Waiting[b]; waiting != nil { // or else it has left the page
			for t := range waiting.All() {
				work.Add(t)
			}
		}
	}
	work.Add(p.backing.inherited)
	return work
}

// Everything reports all the work on freed memory of h.
func (o *Outlook[O]) Everything(h *Heap[O], waiting iter.Seq[*Block[O]]) {
	for _, t := range h.takers {
		for b := range t.listIn(h).From(0) {
			o.report(PriorWork(b))
		}
	}
	for b := range waiting {
		if work := o.Waiting[b]; work != nil {
			work.Every(o.report)
		}
	}
	for m := h.idle.edge.next; m != &h.idle.edge; m = m.next {
		for t := range m.Work() {
			o.report(t)
		}
	}
	if h.PageSize == 0 {
		return
	}
	for s := range h.segments {
		for _, p := range s.pages {
			if m := p.backing; m != nil && m.owner == p {
				o.report(m.inherited)
			} else if m != nil { // that ticket implies these, but only a poll of their own tracks ends them
				for _, t := range p.tickets {
					o.report(t)
				}
			}
		}
	}
}
