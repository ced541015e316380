package proof

// Buffers are freed while a Wake is at work on them.

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestCallbackEvictsOnlyAsManyWakingBuffersAsTheWakeLacks(t *testing.T) {
	for name, victim := range map[string]func(n int) int{"oldest": func(int) int { return 0 }, "newest": func(n int) int { return n - 1 }} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				cache := r.TakeAll(r.Q1, 4*mib)
				r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
				r.Buffer(r.Q1, 8*mib)
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					i := victim(len(cache))
					r.Drop(cache[i])
					cache = slices.Delete(cache, i, i+1)
					return true
				})
				failures := r.Stats().Failures
				r.OK(r.Wake(r.Patient()))
				assert.Len(t, cache, 14)
				assert.Equal(t, failures, r.Stats().Failures)
			})
		})
	}
}

func TestCallbackMakesRoomForAWakeWithASleepingWholeBuffer(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 32*mib)
		victim := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true})
		r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
		r.Take(r.Q1, 32*mib)
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { return r.Free(victim) == nil })
		r.OK(r.Wake(r.Patient()))
	})
}

func TestLivenessWakeStopsWaitingForABufferThatIsFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		p := r.Pool(alloc.PoolOptions{})
		large := r.Request(alloc.Request{Queue: r.Q1, Size: 48 * mib, Pool: p})
		r.Request(alloc.Request{Queue: r.Q1, Size: 8 * mib, Pool: p})
		r.OK(p.Sleep(r.Patient(), alloc.DropContents))
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 48*mib))
		wake := rig.Start(func() error { return p.Wake(r.Patient()) })
		require.True(t, wake.Blocked())
		r.Drop(large)
		assert.NoError(t, wake.Err())
	})
}
