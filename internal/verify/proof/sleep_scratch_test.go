package proof

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func graphWithScratch(r *rig.Rig, size int64) { graphWithScratchOf(r, nil, size) }

// graphWithScratchOf captures a graph whose scratch is a buffer of each size, from p.
func graphWithScratchOf(r *rig.Rig, p *alloc.Pool, sizes ...int64) {
	g, err := r.Q1.BeginCapture()
	r.OK(err)
	var buffers []alloc.Buffer
	for _, size := range sizes {
		buffers = append(buffers, r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: size}))
	}
	r.Drop(buffers...)
	r.OK(g.End())
}

// offerIdleBudget leaves the budget of p idle, and lets others take all that they are allowed.
func offerIdleBudget(r *rig.Rig, p *alloc.Pool, budget int64) {
	r.Drop(r.Request(alloc.Request{Queue: r.Q2, Pool: p, Size: budget}))
	r.TakeAll(r.Q2, 8*mib)
}

// checkGuaranteeDuringWake checks that others cannot take the idle budget of a guarantee while a wake copies.
func checkGuaranteeDuringWake(t *testing.T, r *rig.Rig) {
	p := r.Guarantee(64 * mib)
	r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
	proceed := r.BlockNext("Stream.Copy")
	wake := rig.Start(func() error { return r.Wake(r.Patient()) })
	offerIdleBudget(r, p, 64*mib)
	proceed()
	assert.NoError(t, errors.Join(wake.Err(), rig.ErrOf(p.Alloc(r.Q2, 64*mib))))
}

func TestGuaranteeIsNotLostToScratchThatAWakeHasRestored(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		graphWithScratch(r, 32*mib)
		r.Take(r.Q1, 8*mib)
		checkGuaranteeDuringWake(t, r)
	})
}

func TestGuaranteeIsNotLostToScratchThatSleepsInAChunk(t *testing.T) {
	rig.InBubble(t, rig.Limited(129*mib), func(t *testing.T, r *rig.Rig) {
		big := r.Take(r.Q2, 96*mib)
		graphWithScratch(r, 33*mib) // whole pages would not fit
		r.Drop(big)
		p := r.Guarantee(64 * mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		offerIdleBudget(r, p, 64*mib)
		assert.NoError(t, rig.ErrOf(p.Alloc(r.Q2, 64*mib)))
	})
}

func TestFailedWakeCountsOnlyTheScratchThatItKeeps(t *testing.T) {
	for name, failToWake := range map[string]func(*testing.T, *rig.Rig){
		"a page is not released": func(t *testing.T, r *rig.Rig) {
			inTheWay := r.Take(r.Q2, 96*mib)
			r.FailNext(1, rig.ErrInjected, "FreePage")
			require.ErrorIs(t, r.Wake(r.Patient()), alloc.ErrOutOfMemory)
			r.Drop(inTheWay)
		},
		"a capture begins": func(t *testing.T, r *rig.Rig) {
			release := r.Stall(r.Q2)
			r.Drop(r.Take(r.Q2, 128*mib))
			wake := rig.Start(func() error { return r.Wake(r.Patient()) })
			g, err := r.Q1.BeginCapture()
			r.OK(err)
			release()
			require.Error(t, wake.Err())
			r.OK(errors.Join(g.End(), g.Close()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
				graphWithScratch(r, 48*mib)
				r.OK(r.Sleep(r.Patient(), alloc.DropContents))
				failToWake(t, r)
				_, err := r.NewPool(r.Patient(), alloc.PoolOptions{Budget: 128*mib - r.Trimmed(), Guaranteed: true})
				assert.NoError(t, err)
			})
		})
	}
}

func TestCallbackOfAWakeHasTheRoomOfScratchThatIsStillAsleep(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 128 * mib, TotalLimit: 240 * mib}}, func(t *testing.T, r *rig.Rig) {
		first, second := r.Pool(alloc.PoolOptions{}), r.Pool(alloc.PoolOptions{})
		graphWithScratch(r, 48*mib)
		r.Guarantee(16 * mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Request(alloc.Request{Queue: r.Q2, Pool: second, Size: 96 * mib})
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			return assert.NoError(t, second.Sleep(ctx, alloc.KeepContents))
		})
		assert.NoError(t, first.Wake(r.Patient()))
	})
}

func TestGuaranteeIsNotLostWhileItsOwnScratchWakes(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		p := r.Guarantee(64 * mib)
		graphWithScratchOf(r, p, 64*mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.TakeAll(r.Q2, 8*mib)
		release := r.Stall(r.Q1)
		r.Drop(r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: 64 * mib}))
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		require.True(t, wake.Blocked())
		assert.Empty(t, r.TakeAll(r.Q1, 8*mib))
		release()
		assert.NoError(t, wake.Err())
	})
}

func TestGuaranteeIsNotLostToScratchOnSharedPagesAfterAFailedSleep(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		for range 64 {
			graphWithScratch(r, mib/2)
		}
		p, mend := r.Guarantee(64*mib), r.Break(rig.ErrInjected, "FreePage")
		require.ErrorIs(t, r.Sleep(r.Patient(), alloc.DropContents), rig.ErrInjected)
		mend()
		offerIdleBudget(r, p, 64*mib)
		assert.NoError(t, rig.ErrOf(p.Alloc(r.Q2, 64*mib)))
	})
}

func TestLivenessWakeOfScratchIsServedAsSoonAsItHasRoom(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		graphWithScratch(r, 48*mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		inTheWay := r.Buffer(r.Q1, 64*mib)
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 64*mib))
		wake, start := rig.Start(func() error { return r.Wake(r.Patient()) }), time.Now()
		r.OK(errors.Join(r.Free(inTheWay), wake.Err()))
		assert.Zero(t, time.Since(start))
	})
}

func TestLimitHoldsWhenTheScratchAndTheBuffersOfAGuaranteeWakeOnOnePage(t *testing.T) {
	rig.InBubble(t, rig.Limited(129*mib), func(t *testing.T, r *rig.Rig) {
		p := r.Guarantee(16 * mib)
		for range 3 {
			r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: mib})
			graphWithScratchOf(r, p, mib)
		}
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: 12 * mib})
		r.TakeAll(r.Q2, 2*mib)
		require.ErrorIs(t, r.Wake(r.Patient()), alloc.ErrOutOfMemory)
		assert.LessOrEqual(t, r.Stats().Device.PeakReserved, int64(129*mib))
	})
}

func TestGuaranteeIsNotLostWhileAPageOfScratchIsCreated(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		graphWithScratch(r, 2*mib)
		all := alloc.Request{Queue: r.Q2, Pool: r.Guarantee(64 * mib), Size: 64 * mib}
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Take(r.Q2, 62*mib)
		own, proceed := r.Request(all), r.BlockNext("NewPage")
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		r.Drop(own)
		other := rig.Begin(func() (alloc.Buffer, error) { return r.Alloc(r.Q2, 2*mib) })
		proceed()
		assert.ErrorIs(t, other.Err(), alloc.ErrOutOfMemory)
		assert.NoError(t, errors.Join(wake.Err(), rig.ErrOf(r.AllocWith(r.Patient(), all))))
	})
}

func TestLivenessPageThatSleepingGraphsShareCountsOnce(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		neighbour := r.Buffer(r.Q2, 256)
		for range 32 {
			graphWithScratchOf(r, nil, 256, 2*mib)
		}
		r.OK(errors.Join(r.Q2.BeginBatch(nil), r.Free(neighbour), r.Sleep(r.Patient(), alloc.DropContents), r.Q2.EndBatch()))
		r.Guarantee(16 * mib)
		assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 110*mib)))
	})
}

func TestGuaranteeIsNotLostToScratchOnPagesThatStayInUse(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		q := r.Queue()
		var neighbours []alloc.Buffer
		for range 16 {
			neighbours = append(neighbours, r.Buffer(q, mib))
			graphWithScratch(r, mib)
		}
		p := r.Guarantee(64 * mib)
		release, err := q.Hold()
		defer release()
		r.Drop(neighbours...)
		r.OK(errors.Join(err, r.Sleep(r.Patient(), alloc.DropContents)))
		offerIdleBudget(r, p, 64*mib)
		assert.NoError(t, rig.ErrOf(p.Alloc(r.Q2, 64*mib)))
	})
}

func TestLivenessWakeOfScratchWaitsForTheFreesOfAnotherKind(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 128 * mib, TotalLimit: 159 * mib}}, func(t *testing.T, r *rig.Rig) {
		graphWithScratchOf(r, r.Guarantee(mib), mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Take(r.Q1, 126*mib)
		host := r.Request(alloc.Request{Queue: r.Q2, Kind: alloc.HostVisible, Whole: true, Size: 32 * mib})
		r.Kernel(r.Q2, host, alloctest.Write, 0)
		r.Drop(host)
		assert.NoError(t, r.Wake(r.Patient()))
	})
}

func TestLimitHoldsWhenTheScratchOfAnExactPoolWakesBesideItsFreedPages(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		p := r.Guarantee(64 * mib)
		r.Drop(r.Take(r.Q1, 16*mib))
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		r.FailNext(1, rig.ErrInjected, "Map") // so that p has scratch, but has never had an ordinary buffer
		require.ErrorIs(t, rig.ErrOf(p.Alloc(r.Q1, 32*mib)), rig.ErrInjected)
		r.OK(errors.Join(g.End(), r.Sleep(r.Patient(), alloc.DropContents)))
		r.Take(r.Q1, 64*mib)
		cache, err := r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q2, Pool: p, Size: 64 * mib}, 64*mib)
		r.OK(err)
		r.Kernel(r.Q2, cache.Buffer(), alloctest.Write, 0)
		r.Stall(r.Q2)
		r.Drop(cache.Buffer())
		require.ErrorIs(t, r.Wake(r.Briefly()), alloc.ErrOutOfMemory)
		assert.LessOrEqual(t, r.Stats().Device.PeakReserved, int64(128*mib))
	})
}

func TestGuaranteeIsNotLostToWakingScratchThatAClosedPoolHasLeft(t *testing.T) {
	rig.InBubble(t, rig.Limited(176*mib), func(t *testing.T, r *rig.Rig) {
		group, err := r.NewGraphGroup(alloc.GraphGroupOptions{})
		r.OK(err)
		capture := func(p *alloc.Pool, size int64) {
			g, err := group.BeginCapture(r.Q1)
			r.OK(errors.Join(err, r.Free(r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: size})), g.End()))
		}
		old := r.Guarantee(48 * mib)
		capture(nil, 32*mib)
		r.Take(r.Q1, 8*mib)
		capture(old, 48*mib)
		r.OK(old.Close())
		capture(nil, 48*mib)
		checkGuaranteeDuringWake(t, r)
	})
}

func TestWaitingRequestLearnsThatAPageOfScratchWasRefused(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		graphWithScratch(r, 2*mib)
		p := r.Guarantee(64 * mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Take(r.Q2, 62*mib)
		own, refuse := r.Request(alloc.Request{Queue: r.Q2, Pool: p, Size: 64 * mib}), make(chan struct{})
		release := r.Stall(r.Q2)
		r.Kernel(r.Q2, own, alloctest.Write, 0)
		r.Sim.SetHook(func(method string) error {
			if method != "NewPage" {
				return nil
			}
			<-refuse
			return alloc.ErrOutOfMemory
		})
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		r.Drop(own)
		waiter := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 2 * mib, Wait: true}))
		})
		close(refuse)
		assert.False(t, waiter.Blocked())
		release()
		assert.ErrorIs(t, wake.Err(), alloc.ErrOutOfMemory)
	})
}
