package space

import (
	"iter"
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/internal/core/fit"
)

const (
	// onePage is the page shift of a segment that is a single page.
	onePage = 62
	// stripeBits gives the number of equal parts, or stripes, that a chunk has at most.
	stripeBits = 6
)

// A Segment is a run of device addresses: a chunk, or a range in which pages are
// mapped. A chunk counts as one page that always has its backing, so that the same
// code tells when either is idle and finished.
type Segment[O any] struct {
	Heap   *Heap[O]
	origin int64 // the heap's offset for the first byte
	Addr   uint64
	pages  []*Page[O] // up to the last that was ever needed

	pageShift, stripeShift uint8
	spent                  bool
	// touched has a bit for each stripe of a chunk in whose free blocks work may be
	// unfinished. A range knows that from the tickets of its pages.
	touched uint64

	Size int64
	// Handle and Bytes are the driver's object and the host's view, of a chunk.
	Handle uintptr
	Bytes  []byte

	blocks fit.Span[Record[O]]
}

// AddChunk makes a chunk a segment of h, and takes a block for n from it.
func (h *Heap[O]) AddChunk(addr uint64, size int64, handle uintptr, bytes []byte, n *Need[O]) *Block[O] {
	s := &Segment[O]{Addr: addr, Size: size, Handle: handle, Bytes: bytes, pageShift: onePage}
	s.stripeShift = uint8(max(bits.Len64(uint64(size-1))-stripeBits, bits.TrailingZeros(Unit)))
	hole := h.addSegment(s)
	s.extend(0)
	m := h.addBacking(&Backing[O]{Size: size, Chunk: s, owner: s.pages[0]})
	m.attach(m.owner)
	return h.Take(Place[O]{hole, s.alignUp(hole.Offset, n.Align)}, n)
}

// AddRange makes addresses with no memory behind them a segment of h.
func (h *Heap[O]) AddRange(addr uint64, size int64) *Segment[O] {
	s := &Segment[O]{Addr: addr, Size: size, pageShift: uint8(bits.TrailingZeros64(uint64(h.PageSize)))}
	h.addSegment(s)
	return s
}

// addSegment makes s part of h as one free block, which it returns.
func (h *Heap[O]) addSegment(s *Segment[O]) *Block[O] {
	if s.Heap == nil {
		s.Heap, s.origin = h, h.end
		// Offsets only break ties, so they may start again rather than overflow.
		h.end = (h.end + RoundUp(s.Size, Unit)) % (1 << 61)
	}
	h.segments[s] = struct{}{}
	b := h.space.arena.Init(&s.blocks, s.origin, s.Size)
	b.Data.Segment = s
	return h.file(b, nil, 0)
}

// removeSegment takes s, which has no taken block, out of h.
func (h *Heap[O]) removeSegment(s *Segment[O]) {
	h.space.arena.Drop(&s.blocks)
	delete(h.segments, s)
}

// IsRange reports whether s is a range rather than a chunk.
func (s *Segment[O]) IsRange() bool { return s.pageShift != onePage }

// IsMapped reports whether any page of s has a backing.
func (s *Segment[O]) IsMapped() bool {
	return slices.ContainsFunc(s.pages, func(p *Page[O]) bool { return p.backing != nil })
}

// Blocks yields the blocks of s in address order.
func (s *Segment[O]) Blocks() iter.Seq[*Block[O]] { return s.blocks.All() }

// First returns the block at the start of s.
func (s *Segment[O]) First() *Block[O] { return s.blocks.First() }

// Pages returns the pages of s, up to the last that was ever needed.
func (s *Segment[O]) Pages() []*Page[O] { return s.pages }

func (s *Segment[O]) addrAt(offset int64) uint64 { return s.Addr + uint64(offset-s.origin) }

func (s *Segment[O]) pageAt(offset int64) int { return int((offset - s.origin) >> (s.pageShift & 63)) }

func (s *Segment[O]) pageStart(i int) int64 { return s.origin + int64(i)<<(s.pageShift&63) }

func (s *Segment[O]) pagesOf(b *Block[O]) []*Page[O] {
	return s.pages[s.pageAt(b.Offset) : s.pageAt(b.End()-1)+1]
}

// alignUp returns the first offset from offset on whose address is aligned.
func (s *Segment[O]) alignUp(offset, align int64) int64 {
	return offset + int64(-s.addrAt(offset)&uint64(align-1))
}

// extend makes sure that page i has a record.
func (s *Segment[O]) extend(i int) {
	for len(s.pages) <= i {
		p := &Page[O]{heap: s.Heap, segment: s, index: int32(len(s.pages))}
		p.tickets = p.fewTickets[:0]
		s.pages = append(s.pages, p)
	}
}

func (s *Segment[O]) stripeAt(offset int64) int64 { return (offset - s.origin) >> (s.stripeShift & 63) }

// stripesOf returns the bits of the stripes that b overlaps.
func (s *Segment[O]) stripesOf(b *Block[O]) uint64 {
	return 2<<(s.stripeAt(b.End()-1)&63) - 1<<(s.stripeAt(b.Offset)&63)
}

// stripesWithin returns the bits of the stripes that b covers wholly.
func (s *Segment[O]) stripesWithin(b *Block[O]) uint64 {
	first, end := s.stripeAt(b.Offset+1<<s.stripeShift-1), s.stripeAt(b.End())
	if b.End() == s.origin+s.Size {
		end = 1 << stripeBits
	}
	return (1<<end - 1) &^ (1<<first - 1)
}

// finishedRun returns the first stretch, within a free one, that no unfinished
// work touches. It is empty if there is none.
func (s *Segment[O]) finishedRun(from, to int64) (start, end int64) {
	if !s.IsRange() {
		first := s.stripeAt(from)
		first += int64(bits.TrailingZeros64(^(s.touched >> first)))
		last := min(first+int64(bits.TrailingZeros64(s.touched>>first)), 1<<stripeBits)
		return max(from, s.origin+first<<s.stripeShift), min(to, s.origin+last<<s.stripeShift)
	}
	first, limit := s.pageAt(from+1<<s.pageShift-1), s.pageAt(to)
	known := min(limit, len(s.pages))
	for first < known && !s.pages[first].tickets.Done() {
		first++
	}
	last := first
	for last < known && s.pages[last].tickets.Done() {
		last++
	}
	if last >= known {
		last = limit
	}
	return s.pageStart(first), s.pageStart(last)
}
