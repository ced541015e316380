package space

import (
	"iter"

	"github.com/gpumem/gpumem/internal/core/progress"
)

// A taken block of a range can give up its pages, from the last one back, and keep
// its addresses. It does not count on the pages that it has left, so their memory
// is idle like any other. A [Need] with Resume set takes pages again.
//
// It must be able to do so soon, so lasting takers are kept from moving memory to
// or from those pages.

// Held returns how many of the first bytes of the taken block b have pages.
func (h *Heap[O]) Held(b *Block[O]) int64 {
	if held, away := h.held[b]; away {
		return held
	}
	return b.Size
}

// heldPages is pagesOf for a block that may have left some.
func (s *Segment[O]) heldPages(b *Block[O]) []*Page[O] {
	return s.pagesBetween(b.Offset, b.Offset+s.Heap.Held(b))
}

func (s *Segment[O]) pagesBetween(from, to int64) []*Page[O] {
	if from == to {
		return nil
	}
	return s.pages[s.pageAt(from) : s.pageAt(to-1)+1]
}

// BytesByPage yields the pages that b overlaps, each with the bytes that b has on it.
func BytesByPage[O any](b *Block[O]) iter.Seq2[*Page[O], int64] {
	return func(yield func(*Page[O], int64) bool) {
		for _, p := range b.Data.Segment.pagesOf(b) {
			if !yield(p, min(p.end(), b.Offset+b.Size)-max(p.start(), b.Offset)) {
				return
			}
		}
	}
}

// Withdraw takes b off its pages from held bytes on, which is 0 or the edge of a
// page. All work on those bytes has finished.
func (h *Heap[O]) Withdraw(b *Block[O], held int64) {
	for _, p := range b.Data.Segment.pagesBetween(b.Offset+held, b.Offset+h.Held(b)) {
		p.away++
		if p.blocks--; p.blocks == 0 {
			p.vacate(b)
		}
	}
	h.held[b] = held
}

// Forsaken reports whether a block has left the idle backing m, or no page owns it.
func (m *Backing[O]) Forsaken() bool { return m.owner == nil || m.owner.away > 0 }

// PutWithdrawn is Put for a block of a range that may have left pages, and has no work.
func (h *Heap[O]) PutWithdrawn(b *Block[O]) {
	h.Withdraw(b, 0)
	for _, p := range b.Data.Segment.pagesOf(b) {
		p.away--
	}
	delete(h.held, b)
	if s := b.Data.Segment; h.file(b, nil, 0).Size == s.Size && h.Layout == Private {
		h.Abandon(s)
	}
}

// ready is [Page.ready] for the taker of n.
func (n *Need[O]) ready(p *Page[O]) bool {
	m := p.backing
	return p.ready(n.Taker.track()) || n.Resume != nil && m != nil && m.owner == p && n.Own(m.inherited)
}

func (h *Heap[O]) findResumed(n *Need[O], e Effort) (Place[O], bool) {
	at, s := Place[O]{n.Resume, n.Resume.Offset + h.Held(n.Resume)}, n.Resume.Data.Segment
	return at, s.lastObstacle(s.pageAt(at.offset), s.pageAt(at.offset+n.Size-1), n, e) < 0
}

// resume is Take for a block that has kept its addresses.
func (h *Heap[O]) resume(at Place[O], n *Need[O]) *Block[O] {
	b, number := at.hole, at.hole.Number
	if h.held[b] += n.Size; h.held[b] == b.Size {
		delete(h.held, b)
	}
	for _, p := range b.Data.Segment.pagesBetween(at.offset, at.offset+n.Size) {
		p.away--
		if p.blocks++; p.backing != nil {
			p.backing.serve(p, b)
		}
	}
	b.Number = number // its own work on the backings is no earlier owner's
	return b
}

// ResumeAfter returns the unfinished work that keeps n.Resume from its next pages.
func (h *Heap[O]) ResumeAfter(n *Need[O]) (work progress.Tickets) {
	from := n.Resume.Offset + h.Held(n.Resume)
	for _, p := range n.Resume.Data.Segment.pagesBetween(from, from+n.Size) {
		switch m := p.backing; {
		case m == nil || n.ready(p):
		case m.owner == p:
			work.Add(m.inherited)
		default:
			work.AddAll(p.tickets)
		}
	}
	return work
}

// An Absence is an idle physical page that only lasting takers keep, while the
// driver may have it back. Nobody else gets it, or the addresses that they use it at.
type Absence[O any] struct {
	Backing *Backing[O]
	// Pages are those at which it has to be mapped again.
	Pages []*Page[O]
	// Released says that the driver has it back.
	Released bool
	owner    *Page[O]
}

// BeginAbsence evicts the idle physical page m.
func (m *Backing[O]) BeginAbsence() *Absence[O] {
	a := &Absence[O]{Backing: m, owner: m.owner}
	for p := m.mappings; p != nil; p = p.nextMapping {
		if p == m.owner || !p.tickets.Done() {
			p.fenced, a.Pages = true, append(a.Pages, p)
		}
	}
	m.Evict()
	return a
}

// Replace records that a new physical page stands in for the one that was released.
func (a *Absence[O]) Replace(handle uintptr) {
	m := a.Backing
	m.Handle, a.Released = handle, false
	m.Heap.reserved += m.Size
}

// Mapped records that the page is mapped at p again.
func (a *Absence[O]) Mapped(p *Page[O]) { a.Backing.attach(p) }

// Needed reports whether the work of those takers is still unfinished.
func (a *Absence[O]) Needed() bool {
	for _, p := range a.Pages {
		if !p.tickets.Done() {
			return true
		}
	}
	return !a.Backing.inherited.Done()
}

// End makes the page idle again, unless it is released. If it is needed, it must
// be mapped at all of a.Pages.
func (a *Absence[O]) End() {
	for _, p := range a.Pages {
		p.fenced = false
	}
	if m := a.Backing; !a.Released {
		if m.Restore(); a.owner != nil && a.owner.backing == m {
			m.owner = a.owner
		}
	}
}
