package alloc_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

func TestPressureCallbackEvictsUntilThereIsRoom(t *testing.T) {
	eachDevice(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		var cache []alloc.Buffer
		for range 8 {
			cache = append(cache, r.alloc(nil, 8*mib))
		}
		r.OnPressure(func(_ context.Context, oom *alloc.OutOfMemoryError) bool {
			assert.Equal(t, 48*mib, oom.Requested)
			assert.Equal(t, r.live(), oom.Live)
			r.ok(r.Free(cache[0]))
			cache = cache[1:]
			return true
		})
		r.alloc(nil, 48*mib)
		assert.Len(t, cache, 2)
		assert.Zero(t, r.Stats().Failures)
	})
}

func TestPressureCallbacksRunInTurnUntilRemoved(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		r.alloc(nil, 64*mib)
		calls := ""
		remove := r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { calls += "a"; return false })
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { calls += "b"; return false })
		r.refuses(alloc.Request{Size: mib}, alloc.RefusedByLimit)
		remove()
		r.refuses(alloc.Request{Size: mib}, alloc.RefusedByLimit)
		assert.Equal(t, "abb", calls)
	})
}

func TestPressureCallbackIsTheLastResort(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { return assert.Fail(t, "the callback ran") })
		busy := r.queue()
		buf := r.alloc(busy, 64*mib)
		r.ok(busy.Fill(buf, 1))
		r.ok(r.Free(buf))
		r.alloc(nil, 64*mib)
		r.refuses(alloc.Request{Size: gib}, alloc.RefusedByLimit) // no eviction could help
	})
}

func TestPressureCallbackThatMisbehaves(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		all := r.alloc(nil, 64*mib)
		depth := 0
		remove := r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			depth++
			require.Equal(t, 1, depth)
			r.refuses(alloc.Request{Size: mib}, alloc.RefusedByLimit)
			depth--
			return true // having freed nothing
		})
		r.refuses(alloc.Request{Size: mib}, alloc.RefusedByLimit)
		remove()

		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { panic("in the callback") })
		_, err := r.Alloc(nil, mib)
		assert.ErrorIs(t, err, alloc.ErrPanic)
		r.ok(r.Free(all))
		r.alloc(nil, mib)
	})
}

func TestPressureCallbackRunsBeforeAWait(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		p := r.pool(alloc.PoolOptions{Budget: mib})
		r.request(alloc.Request{Size: mib, Pool: p})
		r.OnPressure(func(_ context.Context, oom *alloc.OutOfMemoryError) bool {
			return oom.Refuser == alloc.RefusedByBudget && p.FreeAll() == nil
		})
		assert.False(t, r.await(t.Context(), p, mib).blocked())
	})
}

func TestPressureWaitForTheDeviceCanBeCancelled(t *testing.T) {
	eachSim(t, alloc.Options{HostLimit: 8 * mib}, func(t *testing.T, r *rig) {
		req := alloc.Request{Queue: r.queue(), Size: 8 * mib, Kind: alloc.HostVisible}
		buf := r.request(req)
		release := r.sim.Stall(req.Queue.Native())
		defer release()
		r.ok(req.Queue.Fill(buf, 1))
		r.ok(r.Free(buf))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := r.AllocWith(ctx, req)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		release()
		r.ok(r.Free(r.request(req)))
	})
}

func TestReserveIsTakenAtOnceAndSurvivesTrim(t *testing.T) {
	eachDevice(t, alloc.Options{Reserve: 64 * mib}, func(t *testing.T, r *rig) {
		assert.Equal(t, 64*mib, r.reserved())
		calls := r.Stats().MemoryCalls
		r.ok(r.Free(r.alloc(nil, 64*mib)))
		assert.Equal(t, calls, r.Stats().MemoryCalls)

		r.ok(r.Free(r.alloc(nil, 256*mib)))
		r.ok(r.Trim(t.Context()))
		assert.Equal(t, 64*mib, r.reserved())
	})
}

func TestReserveThatCannotBeHad(t *testing.T) {
	sim := alloctest.NewSim(alloctest.SimOptions{Memory: gib})
	_, err := alloc.New(sim, alloc.Options{Reserve: 2 * gib})
	assert.Error(t, err)
	_, err = alloc.New(sim, alloc.Options{Reserve: 64 * mib, Limit: 32 * mib})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	require.NoError(t, sim.Close())
	assert.NoError(t, sim.Err())
}

func TestNoGrowNeverAsksTheDriverForMemory(t *testing.T) {
	eachDevice(t, alloc.Options{Reserve: 64 * mib, NoGrow: true}, func(t *testing.T, r *rig) {
		calls := r.Stats().MemoryCalls
		for _, q := range []*alloc.Queue{r.queue(), r.queue()} {
			bufs := []alloc.Buffer{r.alloc(q, 48), r.alloc(q, 60*mib), r.alloc(q, 100*kib)}
			r.refuses(alloc.Request{Queue: q, Size: 8 * mib}, alloc.RefusedByLimit)
			for _, buf := range bufs {
				r.ok(q.Fill(buf, 1))
				r.ok(r.Free(buf))
			}
		}
		r.refuses(alloc.Request{Size: 65 * mib, Wait: true}, alloc.RefusedByLimit)
		r.ok(r.Trim(t.Context()))
		assert.Equal(t, calls, r.Stats().MemoryCalls)
		assert.Equal(t, 64*mib, r.reserved())
	})
}

func sleepInBubble(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestIdleTimeoutGivesBackOnlyWhatStayedIdle(t *testing.T) {
	eachSim(t, alloc.Options{IdleTimeout: time.Minute}, func(t *testing.T, r *rig) {
		kept := r.alloc(nil, 64*mib)
		r.ok(r.Free(r.alloc(nil, 128*mib)))
		calls := r.Stats().MemoryCalls
		for range 5 {
			sleepInBubble(59 * time.Second)
			r.ok(r.Free(r.alloc(nil, 128*mib)))
		}
		assert.Equal(t, calls, r.Stats().MemoryCalls, "memory in regular use stays")

		sleepInBubble(90 * time.Second)
		assert.Equal(t, 64*mib, r.sim.Stats().Held)
		r.ok(r.Free(kept))
		sleepInBubble(90 * time.Second)
		assert.Zero(t, r.sim.Stats().Held)
	})
}

func TestIdleTimeoutSparesUnfinishedWorkAndTheReserve(t *testing.T) {
	eachSim(t, alloc.Options{IdleTimeout: time.Minute, Reserve: 32 * mib}, func(t *testing.T, r *rig) {
		buf := r.alloc(nil, 128*mib)
		r.ok(r.DefaultQueue().Fill(buf, 1))
		r.ok(r.Free(buf))
		sleepInBubble(time.Hour)
		assert.GreaterOrEqual(t, r.sim.Stats().Held, 128*mib)
		r.sim.FinishAll()
		sleepInBubble(2 * time.Minute)
		assert.Equal(t, 32*mib, r.sim.Stats().Held)
	})
}

func TestHeadroomCountsFromWhatIsFree(t *testing.T) {
	sim := alloctest.NewSim(alloctest.SimOptions{Memory: gib})
	neighbour := newRig(t, sim, alloc.Options{})
	neighbour.alloc(nil, 256*mib)

	for limit, want := range map[int64]int64{0: 640 * mib, gib: 640 * mib, 64 * mib: 64 * mib} {
		a := must(alloc.New(sim, alloc.Options{Headroom: 128 * mib, Limit: limit}))
		assert.Equal(t, want, a.Stats().Device.Limit)
		assert.NoError(t, a.Close())
	}
	_, err := alloc.New(sim, alloc.Options{Headroom: 768 * mib})
	assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	_, err = alloc.New(sim, alloc.Options{Headroom: -1})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestAFreedGrowableTakesNothingOfTheReserve(t *testing.T) {
	inBubble(t, alloctest.SimOptions{}, alloc.Options{Reserve: 256 * mib}, func(t *testing.T, r *rig) {
		g := must(r.NewGrowable(t.Context(), alloc.Request{Size: 128 * mib}, gib))
		r.ok(r.Trim(t.Context()))
		r.ok(r.Free(g.Buffer()))
		r.ok(r.Trim(t.Context()))
		assert.Equal(t, 256*mib, r.reserved())
	})
}

func TestARefusalNamesWhatIsSetAside(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 256 * mib}, func(t *testing.T, r *rig) {
		r.pool(alloc.PoolOptions{Name: "job", Budget: 192 * mib, Guaranteed: true})
		oom := r.refused(alloc.Request{Size: 128 * mib}, alloc.RefusedByLimit)
		assert.Equal(t, []alloc.PoolStats{{Name: "job", Budget: 192 * mib, Guaranteed: true}}, oom.Pools)
		assert.ErrorContains(t, oom, "192 MiB is set aside")
		assert.ErrorContains(t, oom, "trimming would not help")
	})
}

func TestACallbacksRequestDoesNotWaitBehindItsCaller(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		cached := r.alloc(nil, 48*mib)
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			r.ok(r.Free(cached))
			r.request(alloc.Request{Size: mib, Wait: true})
			return true
		})
		r.request(alloc.Request{Size: 32 * mib, Wait: true})
		assert.Equal(t, 33*mib, r.live())
	})
}

func TestARequestThatCanNeverFitDoesNotWait(t *testing.T) {
	eachSim(t, alloc.Options{Reserve: 64 * mib, NoGrow: true}, func(_ *testing.T, r *rig) {
		r.refuses(alloc.Request{Size: mib, Whole: true, Wait: true}, alloc.RefusedByLimit)
	})
	inBubble(t, alloctest.SimOptions{NoPageMapping: true}, alloc.Options{Limit: 64 * mib}, func(_ *testing.T, r *rig) {
		r.refuses(alloc.Request{Size: 64 * mib, Align: 4096, Wait: true}, alloc.RefusedByLimit)
	})
}

func TestABusyQueueDoesNotKeepAWholeChunk(t *testing.T) {
	eachSim(t, alloc.Options{Reserve: 256 * mib, NoGrow: true}, func(_ *testing.T, r *rig) {
		busy, newcomer := r.queue(), r.queue()
		step := func() {
			buf := r.alloc(busy, mib)
			r.ok(r.write(busy.Native(), buf))
			r.ok(r.Free(buf))
		}
		step()
		r.sim.SetHook(func(method string) error {
			if method == "Stream.Wait" || method == "Mark.Wait" {
				step()
			}
			return nil
		})
		r.ok(r.write(newcomer.Native(), r.alloc(newcomer, 32*mib)))
		r.sim.SetHook(nil)
	})
}
