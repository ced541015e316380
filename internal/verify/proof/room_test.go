package proof

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestGuaranteeIsNotGivenOutOfAGraphsMemory(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Reserve: 64 * mib, NoGrow: true}}, func(t *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		r.Drop(r.Take(r.Q1, 48*mib))
		r.OK(g.End())
		result := rig.Start(func() error {
			return rig.ErrOf(r.NewPool(t.Context(), alloc.PoolOptions{Budget: 32 * mib, Guaranteed: true}))
		})
		require.True(t, result.Blocked())
		r.OK(errors.Join(rig.ErrOf(r.NewPool(t.Context(), alloc.PoolOptions{Name: "no guarantee"})), g.Close()))
		r.OK(result.Err())
	})
}

func TestGuaranteeKeepsWhatItFreedInACapture(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		p := r.Guarantee(32 * mib)
		r.Take(r.Q2, 32*mib)
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		own := alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: p}
		r.OK(r.Free(r.Request(own)))
		assert.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q1, 32*mib)), alloc.ErrOutOfMemory)
		r.Request(own)
		r.OK(p.Close())
		r.OK(errors.Join(r.Free(r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib})), g.Close()))
	})
}

func TestGuaranteeIsNotLostToScratchThatNoBufferHas(t *testing.T) {
	for name, capture := range map[string]func(*rig.Rig){
		"frees of two branches": func(r *rig.Rig) {
			r.OK(relay(r.Q1, r.Q2))
			r.Drop(r.Take(r.Q1, 32*mib))
			r.Drop(r.Take(r.Q2, 32*mib))
			r.OK(relay(r.Q2, r.Q1))
		},
		"a request that has failed": func(r *rig.Rig) {
			r.FailNext(1, rig.ErrInjected, "Map")
			require.ErrorIs(r.T, rig.ErrOf(r.Alloc(r.Q1, 64*mib)), rig.ErrInjected)
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Options: alloc.Options{Reserve: 128 * mib, NoGrow: true}}, func(t *testing.T, r *rig.Rig) {
				first, between, second := r.Take(r.Q1, 48*mib), r.Take(r.Q1, 4*mib), r.Take(r.Q1, 48*mib)
				r.Take(r.Q1, 28*mib)
				r.Drop(first, second)
				p := r.Guarantee(16 * mib)
				g, err := r.Q1.BeginCapture()
				r.OK(err)
				capture(r)
				r.OK(errors.Join(g.End(), r.Free(between)))
				assert.Len(t, r.TakeAll(r.Q1, 4*mib), 5)
				r.Request(alloc.Request{Queue: r.Q1, Size: 16 * mib, Pool: p})
			})
		})
	}
}

func TestGuaranteeCoversGrowingBackUnderAHold(t *testing.T) {
	for _, size := range []int64{8 * mib, 16 * mib, 32 * mib} {
		rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
			r.Guarantee(32 * mib)
			g, err := r.NewGrowable(t.Context(), alloc.Request{Queue: r.Q1, Size: 16 * mib, Pool: r.Guarantee(32 * mib)}, gib)
			r.OK(err)
			release, err := r.Q1.Hold()
			defer release()
			r.OK(errors.Join(err, g.Shrink(t.Context(), 2*mib), g.Grow(t.Context(), size), g.Grow(t.Context(), 32*mib)))
		})
	}
}

func TestWaitingEndsWhenAGuaranteeFillsItsOwnPage(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		small := alloc.Request{Queue: r.Q1, Size: 512 * kib, Pool: r.Guarantee(32 * mib)}
		r.Request(small)
		result := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(t.Context(), alloc.Request{Queue: r.Q2, Size: 32 * mib, Wait: true}))
		})
		require.True(t, result.Blocked())
		for range 3 {
			r.Request(small)
		}
		r.OK(result.Err())
	})
}

func TestWaitingRequestReusesItsCapturesMemoryOutOfTurn(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		p, err := r.NewPool(t.Context(), alloc.PoolOptions{Budget: kib})
		r.OK(err)
		budgeted := alloc.Request{Queue: r.Q2, Size: kib, Pool: p, Wait: true}
		r.Request(budgeted)
		earlier := rig.Start(func() error { return rig.ErrOf(r.AllocWith(t.Context(), budgeted)) })
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		for range 2 {
			r.OK(r.Free(r.Request(alloc.Request{Queue: r.Q1, Size: 40 * mib, Wait: true})))
		}
		assert.True(t, earlier.Blocked())
		r.OK(g.Close())
	})
}

func TestCallbackIsNotAskedAgainForItsOwnFrees(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		b, calls := r.Take(r.Q1, 48*mib), 0
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			if calls++; calls < 100 {
				assert.NoError(t, r.Q1.Download(ctx, make([]byte, 8), b))
			}
			return false
		})
		result := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(t.Context(), alloc.Request{Queue: r.Q2, Size: 32 * mib, Wait: true}))
		})
		assert.Equal(t, 1, calls)
		r.OK(r.Free(b))
		r.OK(result.Err())
	})
}

func TestCallbackIsAskedAgainAfterAFreeThatItMissed(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 128 * mib}}, func(t *testing.T, r *rig.Rig) {
		entry, scratch := r.Take(r.Q1, 64*mib), r.Take(r.Q1, 32*mib)
		calls := 0
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			if calls++; calls == 1 {
				assert.NoError(t, r.Free(scratch)) // as another goroutine might
				return false
			}
			return r.Free(entry) == nil
		})
		r.Request(alloc.Request{Queue: r.Q2, Size: 96 * mib, Wait: true})
		assert.Equal(t, 2, calls)
	})
}

func TestCallbackHasTheRequestsValuesAndEndsWithTheAllocator(t *testing.T) {
	type tenant struct{}
	for _, wait := range []bool{false, true} {
		rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
			r.Take(r.Q1, 48*mib)
			r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
				assert.Equal(t, "seven", ctx.Value(tenant{}))
				<-ctx.Done()
				return true
			})
			ctx := context.WithValue(context.Background(), tenant{}, "seven")
			result := rig.Start(func() error { return rig.ErrOf(r.AllocWith(ctx, alloc.Request{Size: 32 * mib, Wait: wait})) })
			_ = r.Close() // it reports the live buffer
			assert.ErrorIs(t, result.Err(), alloc.ErrClosed)
		})
	}
}

func TestCallbackIsNotReenteredByItsOwnTransfer(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, HostLimit: 32 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Kind: alloc.HostVisible})
		cached := r.Take(r.Q1, 48*mib)
		var calls atomic.Int32
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			if calls.Add(1) == 1 {
				assert.ErrorIs(t, r.Q1.Download(ctx, make([]byte, 8*mib), cached), alloc.ErrOutOfMemory)
			}
			return false
		})
		require.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q1, 32*mib)), alloc.ErrOutOfMemory)
		assert.EqualValues(t, 1, calls.Load())
	})
}

func TestCallbackEndsWithTheRequestsContext(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 48*mib)
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool { <-ctx.Done(); return false })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(ctx, alloc.Request{Size: 32 * mib, Wait: true})), context.DeadlineExceeded)
	})
}

func TestUploadUnderAHoldReusesItsStaging(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 32 * mib}}, func(t *testing.T, r *rig.Rig) {
		release, err := r.Q1.Hold()
		r.OK(err)
		defer release()
		r.OK(r.Q1.Upload(t.Context(), r.Take(r.Q1, 64*mib), make([]byte, 64*mib)))
	})
}

// A block that finishes does not merge with the unfinished frees beside it.
func TestLivenessQueueJoinsItsFreesWithNeighboursThatFinishedLater(t *testing.T) {
	for name, options := range map[string]alloc.Options{
		"fixed": {Reserve: 64 * mib, NoGrow: true},
		"limit": {Reserve: 64 * mib, Limit: 64 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: options}, func(t *testing.T, r *rig.Rig) {
				r.Buffer(r.Q1, 256)
				own, other := r.Take(r.Q1, 32*mib), r.Take(r.Q2, 32*mib-512)
				r.Buffer(r.Q1, 256)
				r.Stall(r.Q1)
				r.Drop(own, other)
				r.OK(r.Q2.Synchronize(t.Context()))
				r.Take(r.Q1, 64*mib-512)
			})
		})
	}
}

// The joined hole lacks some pages, but fewer than any other place.
func TestLivenessQueueJoinsItsFreesWithNeighboursThatWereTrimmed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		r.Buffer(r.Q1, 3*mib)
		own, other := r.Take(r.Q1, 28*mib), r.Take(r.Q2, 30*mib)
		r.Buffer(r.Q1, 3*mib)
		r.Stall(r.Q1)
		r.Drop(own, other)
		r.OK(r.Q2.Synchronize(t.Context()))
		r.OK(r.TrimTo(t.Context(), 48*mib))
		r.Take(r.Q1, 58*mib)
	})
}

// One free gives the first request its budget and its room, while the second is behind a driver call.
func TestWaitingForABudgetIsNotOvertakenBehindADriverCall(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: r.Pool(alloc.PoolOptions{Budget: 32 * mib})}
		own := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: req.Pool, Whole: true})
		r.Request(alloc.Request{Size: 16 * mib, Whole: true})
		release, err := r.Q2.Hold()
		r.OK(err)
		defer release()
		r.Drop(r.Request(alloc.Request{Queue: r.Q2, Size: 16 * mib, Whole: true}))
		first := waiter(r, req)

		proceed := r.BlockNext("NewChunk")
		bystander := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(t.Context(), alloc.Request{Size: mib, Kind: alloc.HostVisible}))
		})
		req.Size, req.Pool = 16*mib, nil
		second := waiter(r, req)
		r.Drop(own)
		require.True(t, first.Blocked())
		proceed()
		r.OK(bystander.Err())
		assert.True(t, second.Blocked(), "it has overtaken the first")
		assert.NoError(t, first.Err())
	})
}

func TestLivenessGrowWithATailMissesNoRoom(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		g, err := r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q1, Size: 16 * mib}, 64*mib)
		r.OK(err)
		busy, other := r.Take(r.Q2, 24*mib), r.Buffer(nil, 24*mib)
		r.Kernel(r.Q1, g.Buffer(), alloctest.Write, 1)
		r.Stall(r.Q1)
		r.Stall(r.Q2)
		r.OK(errors.Join(r.Free(busy), g.Shrink(r.Patient(), 8*mib)))
		growing := rig.Start(func() error { return g.Grow(r.Patient(), 32*mib) })
		assert.True(t, growing.Blocked())
		start := time.Now()
		r.Drop(other)
		assert.NoError(t, growing.Err())
		assert.Zero(t, time.Since(start))
	})
}
