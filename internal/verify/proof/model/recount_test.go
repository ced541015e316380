package model

import (
	"cmp"

	"github.com/gpumem/gpumem/alloc"
)

// A tally is the program's own count for an account or a pool.
type tally struct {
	live, allocs, frees int64
	// The peak lies between these. They differ only if the order of allocations
	// and frees within an operation is the allocator's to choose.
	lowPeak, highPeak int64
	freedNow          int64 // in this operation
	freed             int64 // ever
}

func (t *tally) grow(bytes int64) {
	t.live += bytes
	t.highPeak = max(t.highPeak, t.live+t.freedNow)
}

func (t *tally) add(bytes int64) {
	t.allocs++
	t.grow(bytes)
}

func (t *tally) remove(bytes int64) {
	t.frees++
	t.lose(bytes)
}

func (t *tally) resetPeak() { t.lowPeak, t.highPeak = t.live, t.live }

// agrees compares t with the allocator's figures, at the end of an operation.
func (t *tally) agrees(live, buffers, peak int64) bool {
	if live != t.live || buffers != t.allocs-t.frees || peak < max(t.lowPeak, live) || peak > t.highPeak {
		return false
	}
	t.lowPeak, t.highPeak, t.freedNow = peak, peak, 0
	return true
}

func (m *machine) account(kind alloc.Kind) *tally {
	if kind == alloc.DeviceLocal {
		return &m.local
	}
	return &m.host
}

// count applies change to each tally that b counts towards.
func (m *machine) count(b *buffer, change func(*tally, int64), bytes int64) {
	change(m.account(b.Kind()), bytes)
	if b.pool != nil {
		change(&b.pool.tally, bytes)
	}
}

// recount checks the counters against the program's and the device's.
func (m *machine) recount() {
	stats, held := m.a.Stats(), m.dev.Stats()
	// A request whose context ends while its buffer is being poisoned has had that buffer.
	m.faulted = m.faulted || m.inspects() && stats.Failures < m.failures && stats.Total.Allocs > m.local.allocs+m.host.allocs
	if m.faulted || m.passed {
		m.allowForPassing(stats)
	}
	if m.faulted || m.interrupted { // a call may fail before or after its request
		m.failures = stats.Failures
	}
	m.recountSleepers(stats)
	m.recountUsage("device", &m.local, stats.Device, held.Held, m.Options.Limit)
	m.recountUsage("host", &m.host, stats.Host, held.HostHeld-m.uncounted, m.Options.HostLimit)
	if calls := m.dev.memoryCalls.Load(); stats.MemoryCalls != calls || stats.Failures != m.failures {
		m.failf("%d memory calls and %d failures, but the counters say %d and %d", calls, m.failures, stats.MemoryCalls, stats.Failures)
	}
	if stats.Queues != int64(held.Streams) {
		m.failf("the device has %d streams, but the counters say %d", held.Streams, stats.Queues)
	}
	if m.Options.Limit != 0 && held.PeakHeld > m.Options.Limit {
		m.failf("the device once held %d bytes, over the limit of %d", held.PeakHeld, m.Options.Limit)
	}
	m.recountTotal(stats, held.Resident)

	for _, p := range m.pools {
		s := p.Stats()
		if !p.agrees(s.Live, s.Buffers, s.PeakLive) || p.Budget != 0 && s.PeakLive > p.Budget {
			m.failf("a pool has %+v, but its counters say %+v", p.tally, s)
		}
	}
	m.checkOverdraft()
	m.checkGuaranteedRoom()
	if m.guaranteed() > 0 && m.local.live+m.guaranteed() > m.Capacity {
		m.failf("%d live bytes leave no room for the %d that are guaranteed", m.local.live, m.guaranteed())
	}
}

func (m *machine) recountTotal(stats alloc.Stats, resident int64) {
	total, limit := stats.Total, m.Options.TotalLimit
	if total.Live != m.local.live+m.host.live || total.Reserved != stats.Device.Reserved+stats.Host.Reserved || total.Buffers != m.liveBuffers() {
		m.failf("the total is not the sum of the kinds: %+v", stats)
	}
	if limit != 0 && (total.PeakReserved > limit || total.Live+m.guaranteed() > limit) {
		m.failf("the total is %+v, with %d bytes guaranteed", total, m.guaranteed())
	}
	most := cmp.Or(m.Options.Residency.Cap, total.Reserved)
	if m.Sim.Residency && !m.residencyFailed && !m.sleeping && (resident > most || total.Reserved <= most && resident != total.Reserved) {
		m.failf("%d bytes are resident, but %d are reserved", resident, total.Reserved)
	}
}

// allowForPassing counts the buffers that a call had for a moment: the
// staging memory of a transfer, or one whose guard could not be written.
func (m *machine) allowForPassing(stats alloc.Stats) {
	allow := func(t *tally, u alloc.Usage) {
		if extra := u.Allocs - t.allocs; extra > 0 {
			t.allocs, t.frees, t.highPeak = u.Allocs, t.frees+extra, max(t.highPeak, u.PeakLive)
		}
	}
	if allow(&m.host, stats.Host); m.inspects() {
		allow(&m.local, stats.Device)
		for _, p := range m.pools {
			p.highPeak = max(p.highPeak, p.Stats().PeakLive)
		}
	}
}

// guaranteed returns what pools have been promised and have yet to use.
func (m *machine) guaranteed() (bytes int64) {
	for _, p := range m.pools {
		if p.Guaranteed {
			bytes += p.Budget - p.live
		}
	}
	return bytes
}

func (m *machine) recountUsage(name string, t *tally, u alloc.Usage, held, limit int64) {
	if !t.agrees(u.Live, u.Buffers, u.PeakLive) || u.Allocs != t.allocs || u.Frees != t.frees {
		m.failf("%s memory has %+v, but the counters say %+v", name, *t, u)
	}
	if u.Reserved != held || u.Live > u.Reserved || u.Reserved > u.PeakReserved || limit != 0 && u.PeakReserved > limit {
		m.failf("%d bytes of %s memory are held under a limit of %d, but the counters say %+v", held, name, limit, u)
	}
}

// snapshot checks that a snapshot lists just the live buffers.
func (m *machine) snapshot() bool {
	listed := map[uint64]int64{}
	for _, s := range m.a.Snapshot().Segments {
		for _, b := range s.Blocks {
			if b.State == alloc.BlockLive {
				listed[b.Addr] = b.Requested
			}
		}
	}
	for _, b := range m.buffers {
		if b.stored && listed[b.Addr()] != b.Size() {
			m.failf("the snapshot lacks buffer %d", b.id)
		}
	}
	if live := m.liveBuffers(); int64(len(listed)) != live {
		m.failf("the snapshot has %d live blocks, not %d", len(listed), live)
	}
	return true
}

func (m *machine) liveBuffers() int64 {
	return m.local.allocs - m.local.frees + m.host.allocs - m.host.frees
}

func (m *machine) resetPeak() bool {
	m.a.ResetPeak()
	m.local.resetPeak()
	m.host.resetPeak()
	for _, p := range m.pools {
		p.resetPeak()
	}
	return true
}
