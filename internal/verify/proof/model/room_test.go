package model

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/alloc"
)

var (
	judgedRefusals   = expected("refusals checked against the free pages")
	judgedChunks     = expected("refusals checked against chunks")
	judgedGuarantees = expected("guarantees checked against the free pages")
	dueRequests      = expected("requests for room that workers were about to make")
	judgedKept       = expected("refusals checked beside what a graph, a hold or a batch keeps")
)

// keptFrees is the freed device memory that a graph or work that is not submitted may keep.
type keptFrees struct {
	extents []extent
	unknown bool // there may be more
}

// keepsFrees reports whether Trim might be unable to wait for a free.
func (m *machine) keepsFrees() bool { return m.parks() || len(m.graphs) > 0 }

// noteKept is for a buffer that is freed or shrinks.
func (m *machine) noteKept(b *buffer) {
	if m.keepsFrees() && b.Kind() == alloc.DeviceLocal {
		m.kept.extents = append(m.kept.extents, b.extents...)
		// A batch may keep the earlier frees next to its own too.
		merges := slices.ContainsFunc(m.queues, func(q *queue) bool { return q.batching() && (q == b.owner || b.copied || slices.Contains(b.users, q)) })
		m.kept.unknown = m.kept.unknown || len(b.extents) == 0 || merges
	}
}

// surelyFits reports whether the memory that nothing keeps has room for r. It goes by
// the device's pages and chunks, and says no when in doubt.
func (m *machine) surelyFits(r alloc.Request) bool {
	local := r.Kind == alloc.DeviceLocal
	captured := func(q *queue) bool { return q.capture != nil }
	switch {
	case m.noteFaults() || m.inspects() || m.sleeping || len(m.held) > 0 || slices.ContainsFunc(m.queues, captured):
		return false
	case m.keepsFrees() && (m.kept.unknown || !local):
		return false
	case local && m.Sim.MaxAddresses != 0:
		return false
	case (local || m.sharesTotal()) && m.Capacity > smallDevice: // occupied does not know of larger pages
		return false
	}
	if m.seen[judgedRefusals]++; m.keepsFrees() {
		m.seen[judgedKept]++
	}
	live := m.liveOf(local)
	taken := extentsOf(live, nil)
	if local {
		taken = extentsOf(live, m.kept.extents)
	}
	return m.fitsInNewMemory(r, m.occupied(taken)) || m.fitsInGap(r, live, taken)
}

// askForTheRest asks for about the most that surely fits. Some of that may have just
// been freed, under unfinished work and in a form that the request cannot reuse, or behind
// work that a worker has yet to submit. Or the pressure callback has to give it up.
func (m *machine) askForTheRest() bool {
	q, other := m.ownQueue(), m.ownQueue()
	if q == nil || other == nil || len(m.waiters) > 0 || m.Capacity > smallDevice {
		return false
	}
	r := m.theRest(q)
	if r.Size <= 0 {
		return false
	}
	if cache, _ := m.cached(); len(cache) == 0 && m.trimFreesAll() && m.oneIn(2) {
		m.fillWithSpares(r.Size)
		defer m.dropSpares()
	} else if buf, err := m.requestInAnyForm(m.ctx, alloc.Request{Queue: other.Queue, Size: m.between(1, r.Size)}); !m.refused(err) {
		m.freeBehindWork(m.receive(buf, other, nil, 0))
	}
	if m.noteFaults() || len(m.held) == 0 {
		m.settle()
	}
	if m.startWorkers(); m.due {
		m.seen[dueRequests]++
	}
	if q.running() {
		m.writeAndFree(m.allocFor(q, r, nil))
	}
	return true
}

// theRest returns a request for about the most that surely fits. Its size need not be positive.
func (m *machine) theRest(q *queue) alloc.Request {
	taken := m.occupied(extentsOf(m.liveOf(true), nil)) + m.guaranteed() + m.hostShare()
	return alloc.Request{Queue: q.Queue, Align: granule << m.IntN(5), Size: m.sure() - taken - m.between(2, 4)*granule}
}

// freeBehindWork writes b and frees it. Either may be held back.
func (m *machine) freeBehindWork(b *buffer) {
	q := m.ownQueue()
	if q == nil || !slices.Contains(m.buffers, b) || m.oneIn(3) {
		m.writeAndFree(b)
		return
	}
	m.waitFor(q, m.nextGate())
	if m.touch(b, q, true); m.oneIn(2) {
		m.freeInOrder(b, b.owner)
	} else {
		m.writeAndFree(b)
	}
}

// liveOf returns the device-local buffers, or all the others.
func (m *machine) liveOf(local bool) []*buffer {
	cache, _ := m.cached()
	return slices.DeleteFunc(slices.Concat(m.buffers, cache), func(b *buffer) bool { return (b.Kind() == alloc.DeviceLocal) != local })
}

// extentsOf returns those of the buffers and the others, sorted.
func extentsOf(buffers []*buffer, others []extent) []extent {
	all := slices.Clone(others)
	for _, b := range buffers {
		all = append(all, b.extents...)
	}
	slices.SortFunc(all, func(e, f extent) int { return cmp.Compare(e.from, f.from) })
	return all
}

// checkGuaranteedRoom checks that live buffers leave the exact guarantees their pages,
// whether or not those pools go on to ask for them.
func (m *machine) checkGuaranteedRoom() {
	owed, _ := m.owedInPages()
	if owed == 0 || m.sleeping || !m.alone() {
		return
	}
	m.seen[judgedGuarantees]++
	if occupied := m.occupied(extentsOf(m.liveOf(true), nil)); occupied+owed > m.Capacity {
		m.failf("live buffers keep %d bytes, which leaves no room for the %d that are guaranteed", occupied, owed)
	}
}

// occupied returns the size of the pages and chunks that the sorted extents touch.
func (m *machine) occupied(taken []extent) (bytes int64) {
	var last extent
	for _, e := range taken {
		if whole := m.dev.backingOf(e); whole != last {
			bytes, last = bytes+whole.size(), whole
		}
	}
	return bytes
}

func (m *machine) fitsInNewMemory(r alloc.Request, occupied int64) bool {
	if r.Kind != alloc.DeviceLocal {
		room := m.left(r.Kind) + m.host.live
		if m.sharesTotal() {
			room = min(room, m.Capacity-m.occupied(extentsOf(m.liveOf(true), nil))-m.guaranteed())
		}
		return !m.mixesKinds() && occupied+r.Size+r.Align+unit <= room
	}
	size := r.Size
	if !m.paged() || r.Whole {
		size += r.Align // a chunk cannot start where it likes
	}
	// One page more for rounding up, and one for starting within a page.
	return !m.Options.NoGrow && occupied+2*granule+size+m.guaranteed()+m.hostShare() <= m.sure()
}

// paged reports whether ordinary device-local buffers lie on pages, for which a limit needs 16 of them.
func (m *machine) paged() bool {
	return m.a.Info().PageSize != 0 && !m.Sim.Unordered && m.ownLimit(alloc.DeviceLocal) >= 16*granule
}

// fitsInGap reports whether a chunk that holds a buffer like r has room for r too.
func (m *machine) fitsInGap(r alloc.Request, live []*buffer, taken []extent) bool {
	if r.Whole || r.Queue == nil || m.Options.Debug != 0 || r.Size > m.left(r.Kind) || m.guaranteed() > 0 {
		return false
	}
	for _, b := range live {
		if b.Kind() != r.Kind || b.gpuFirst != r.GPUFirst || b.shareable || len(b.extents) == 0 || b.hasPages() {
			continue
		}
		m.seen[judgedChunks]++
		chunk, rounding := m.dev.backingOf(b.extents[0]), int64(2*unit) // of the block before the gap, and of r
		if r.Kind == alloc.DeviceLocal && m.paged() {                   // such a heap may round up to eight pages by 1/32
			rounding += min(chunk.size(), 8*granule) / 32
		}
		if largestGap(chunk, taken) >= r.Size+r.Align+rounding {
			return true
		}
	}
	return false
}

// largestGap returns the most bytes in a row of chunk that none of the sorted extents touches.
func largestGap(chunk extent, taken []extent) (bytes int64) {
	from := chunk.from
	for _, e := range taken {
		if e.overlaps(chunk) {
			bytes, from = max(bytes, extent{from, e.from}.size()), max(from, e.to)
		}
	}
	return max(bytes, extent{from, chunk.to}.size())
}
