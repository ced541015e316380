package alloc

import (
	"maps"

	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A cover keeps a wake from counting a page twice: once as reserved, and once in what
// is set aside for the buffers and the scratch of guaranteed pools that are about to wake on it.
type cover struct {
	// ahead has their bytes on the pages that the wake has yet to take, by address.
	ahead map[uint64][]napBytes
	// taken has those on the other pages, and byNap the same for each buffer that has yet to wake.
	taken map[*ledger.Pool]int64
	byNap map[*nap]int64
	// scratch is that on the page which the wake is finding room for.
	scratch shares
}

type napBytes struct {
	nap   *nap
	bytes int64
}

func newCover(naps []*nap) *cover {
	c := &cover{ahead: map[uint64][]napBytes{}, taken: map[*ledger.Pool]int64{}, byNap: map[*nap]int64{}}
	for _, n := range naps {
		p, s := poolOf(n.block), n.block.Data.Segment
		if !n.uncounted || !p.share().Guaranteed() {
			continue
		}
		c.byNap[n] = 0
		size, start := s.Heap.PageSize, int64(space.Addr(n.block)-s.Addr)
		for i := start / size; i*size < start+n.size; i++ {
			page, bytes := s.Pages()[i], min((i+1)*size, start+n.size)-max(i*size, start)
			if page.InUse() || page.Counts() && isKept(page.Backing()) {
				c.credit(n, bytes)
			} else {
				c.ahead[page.Addr()] = append(c.ahead[page.Addr()], napBytes{n, bytes})
			}
		}
	}
	return c
}

// isKept reports whether work that is not submitted keeps the idle backing m where it is.
func isKept(m *backing) bool {
	for work := range m.Work() {
		if !work.Done() && !work.Awaitable() {
			return true
		}
	}
	return false
}

// take notes that the wake takes the page at addr.
func (c *cover) take(addr uint64) {
	for _, on := range c.ahead[addr] {
		c.credit(on.nap, on.bytes)
	}
	delete(c.ahead, addr)
}

// takePart is take for the pages of a part of b.
func (c *cover) takePart(b *block, p part) {
	s, from := b.Data.Segment, space.Addr(b)+uint64(p.from)
	size := uint64(s.Heap.PageSize)
	for addr := from - (from-s.Addr)%size; addr < from+uint64(p.size); addr += size {
		c.take(addr)
	}
}

func (c *cover) credit(n *nap, bytes int64) {
	if _, asleep := c.byNap[n]; asleep {
		c.byNap[n] += bytes
		c.taken[poolOf(n.block).share()] += bytes
	}
}

// drop notes that the ledger counts n again, or that it will never wake.
func (c *cover) drop(n *nap) {
	c.credit(n, -c.byNap[n])
	delete(c.byNap, n)
}

// forOthers returns the bytes that a request in own, which may be nil, need not leave to other pools.
func (c *cover) forOthers(own *ledger.Pool) (bytes int64) {
	covered := maps.Clone(c.taken)
	for k, share := range c.scratch {
		covered[k.guarantee] += min(share, bytesOf(k.asleep))
	}
	for p, taken := range covered {
		if p != own && p != nil {
			bytes += min(taken, p.Owed())
		}
	}
	return bytes
}
