package model

import (
	"context"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var (
	evictingSleeps = expected("sleeps whose own buffers were evicted")
	evictingWakes  = expected("wakes whose own buffers were evicted")
)

// endWithEvictingShift has the pressure callback of an empty allocator evict the buffers of a sleep or a wake.
func (m *machine) endWithEvictingShift() bool {
	if !m.plainlyPaged() {
		return false
	}
	if m.Options.HostLimit <= m.Capacity/8 && m.Options.Debug == 0 && m.oneIn(2) {
		m.evictForSleep()
	} else {
		m.evictForWake()
	}
	m.checkDevices()
	m.abandon()
	return true
}

// plainlyPaged reports whether nothing but Limit bounds the allocator, whose pages are the device's.
func (m *machine) plainlyPaged() bool {
	return m.paged() && m.Options.Limit == m.Capacity && m.Capacity <= smallDevice && !m.twoBounds() &&
		m.Options.Reserve == 0 && m.Sim.MaxAddresses == 0
}

// evictForSleep gives a sleep more contents than there is host memory for.
func (m *machine) evictForSleep() {
	const fit = 4
	var sleepers []alloc.Buffer
	for range m.between(fit+1, 4*fit) {
		sleepers = append(sleepers, insistOn(m, func() (alloc.Buffer, error) { return m.a.Alloc(m.queues[0].Queue, m.Options.HostLimit/fit) }))
	}
	m.checkEvictions(sleepers, fit, func(ctx context.Context) error { return m.a.Sleep(ctx, alloc.KeepContents) })
	m.seen[evictingSleeps]++
}

// evictForWake fills the allocator, puts it to sleep and takes some of the room.
func (m *machine) evictForWake() {
	q, size := m.queues[0], m.between(1, 3)*granule
	take := func(n int64) (taken []alloc.Buffer) {
		for range n {
			taken = append(taken, insistOn(m, func() (alloc.Buffer, error) {
				return m.askForGrowable(m.ctx, alloc.Request{Queue: q.Queue, Size: size})
			}))
		}
		return taken
	}
	sleepers := take(m.Capacity / size)
	m.must(m.a.Sleep(m.ctx, alloc.DropContents))
	fit := len(sleepers) - len(take(m.between(1, int64(len(sleepers)))))
	m.stallQueue(q)
	m.checkEvictions(sleepers, fit, m.a.Wake)
	m.seen[evictingWakes]++
}

// checkEvictions checks that shift evicts no more sleepers than it lacks room for, and waits for no stalled queue.
func (m *machine) checkEvictions(sleepers []alloc.Buffer, fit int, shift func(context.Context) error) {
	m.a.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
		if len(sleepers) == 0 {
			return false
		}
		i := m.IntN(len(sleepers))
		victim := sleepers[i]
		sleepers = slices.Delete(sleepers, i, i+1)
		return m.a.Free(victim) == nil
	})
	start := time.Now()
	if m.must(shift(m.ctx)); len(sleepers) != fit || time.Since(start) > 0 {
		m.failf("%d sleepers fit, but %d are left after %v", fit, len(sleepers), time.Since(start))
	}
}
