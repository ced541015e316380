package model

import (
	"context"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var evictingWakes = expected("wakes whose own buffers were evicted")

// endWithEvictingWake fills an empty allocator, puts it to sleep and takes some of the room. The
// wake must then evict no more sleepers than it lacks room for, and wait for no stalled queue.
func (m *machine) endWithEvictingWake() bool {
	if !m.paged() || m.Options.Limit != m.Capacity || m.Capacity > smallDevice || m.twoBounds() || m.Options.Reserve != 0 || m.Sim.MaxAddresses != 0 {
		return false
	}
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
	m.a.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
		if len(sleepers) == 0 {
			return false
		}
		i := m.IntN(len(sleepers))
		victim := sleepers[i]
		sleepers = slices.Delete(sleepers, i, i+1)
		return m.a.Free(victim) == nil
	})
	m.stallQueue(q)
	start := time.Now()
	m.must(m.a.Wake(m.ctx))
	if m.seen[evictingWakes]++; len(sleepers) != fit || time.Since(start) > 0 {
		m.failf("%d sleepers fit, but a wake has left %d after %v", fit, len(sleepers), time.Since(start))
	}
	m.checkDevices()
	m.abandon()
	return true
}
