package proof

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// waiter starts req with Wait set.
func waiter(r *rig.Rig, req alloc.Request) *rig.Call {
	req.Wait = true
	return rig.Start(func() error { return rig.ErrOf(r.AllocWith(r.Patient(), req)) })
}

func TestWaitingForOneKindsLimitHoldsUpNoOtherKind(t *testing.T) {
	kinds := []alloc.Kind{alloc.DeviceLocal, alloc.HostVisible}
	for i, full := range kinds {
		s := rig.Setup{Options: alloc.Options{Limit: 64 * mib, HostLimit: 64 * mib, TotalLimit: 256 * mib}}
		rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
			buf := r.Request(alloc.Request{Size: 64 * mib, Kind: full})
			first := waiter(r, alloc.Request{Size: 32 * mib, Kind: full})
			second := waiter(r, alloc.Request{Size: mib, Kind: kinds[1-i]})
			assert.False(t, second.Blocked())
			require.True(t, first.Blocked())
			r.Drop(buf)
			r.OK(errors.Join(first.Err(), second.Err()))
		})
	}
}

func TestWaitingInABudgetIsInOrderAcrossKinds(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 8 * mib}}, func(t *testing.T, r *rig.Rig) {
		pool := r.Pool(alloc.PoolOptions{Budget: 64 * mib})
		buf := r.Request(alloc.Request{Size: 8 * mib, Kind: alloc.HostVisible})
		first := waiter(r, alloc.Request{Size: mib, Kind: alloc.HostVisible, Pool: pool})
		second := waiter(r, alloc.Request{Size: mib, Pool: pool})
		assert.True(t, second.Blocked())
		r.Drop(buf)
		r.OK(errors.Join(first.Err(), second.Err()))
	})
}

func TestReserveIsKeptFromARequestThatFitsBesideIt(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Reserve: 64 * mib, TotalLimit: 65 * mib}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		r.Request(alloc.Request{Size: 4096, Kind: alloc.HostVisible})
		assert.EqualValues(t, 64*mib, r.Reserved())
		r.Request(alloc.Request{Size: 2 * mib, Kind: alloc.HostVisible}) // this one has no other room
		assert.Less(t, r.Reserved(), int64(64*mib))
	})
}

func TestWaitingForTheTotalLimitIsInOrderAcrossKinds(t *testing.T) {
	for _, lifted := range []bool{false, true} {
		rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 256 * mib, TotalLimit: 128 * mib}}, func(t *testing.T, r *rig.Rig) {
			buf := r.Take(r.Q1, 96*mib)
			large := waiter(r, alloc.Request{Size: 64 * mib})
			small := waiter(r, alloc.Request{Size: mib, Kind: alloc.HostVisible})
			require.True(t, small.Blocked())
			if lifted { // the first now waits for a limit that is nothing to the second
				r.OK(errors.Join(r.SetLimit(t.Context(), 128*mib), r.SetTotalLimit(t.Context(), 0)))
				assert.False(t, small.Blocked())
			}
			r.Drop(buf)
			r.OK(errors.Join(large.Err(), small.Err()))
		})
	}
}

func TestWaitingFailsForWhatAFixedReserveLeavesNoRoomFor(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		assert.ErrorIs(t, waiter(r, alloc.Request{Size: 32 * mib, Kind: alloc.HostVisible}).Err(), alloc.ErrOutOfMemory)
		r.OK(waiter(r, alloc.Request{Size: 16 * mib, Kind: alloc.HostVisible}).Err())
	})
}

// The total leaves no room for host memory, so the request must not wait. But a chunk still has a hole for it.
func TestWaitingIsNotOvertakenByARequestThatCannotWait(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		pool := r.Pool(alloc.PoolOptions{Budget: mib})
		small := alloc.Request{Size: kib, Kind: alloc.HostVisible, Pool: pool}
		held := r.Request(small)
		r.OK(r.SetTotalLimit(t.Context(), 48*mib))
		first := waiter(r, alloc.Request{Size: mib, Pool: pool})
		assert.ErrorIs(t, waiter(r, small).Err(), alloc.ErrOutOfMemory)
		r.Drop(held)
		r.OK(first.Err())
	})
}

// The gate changes while the request is awake. However many frees came before, it must not sleep through the next.
func TestWaitingNoticesAFreeWhileATotalLimitIsSet(t *testing.T) {
	for earlier := range 8 {
		rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
			buf := r.Buffer(r.Q1, kib) // its page is in the way
			for range earlier {
				r.OK(r.Pool(alloc.PoolOptions{}).Close())
			}
			r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
				assert.NoError(t, errors.Join(r.Free(buf), r.SetTotalLimit(ctx, gib))) // as another goroutine might
				return false
			})
			assert.NoError(t, waiter(r, alloc.Request{Queue: r.Q1, Size: 63 * mib, Whole: true}).Err(), "after %d", earlier)
		})
	}
}

func TestWaitingIsNotRefusedForTheHeapsOwnRounding(t *testing.T) {
	rig.InBubble(t, rig.Limited(512*mib), func(t *testing.T, r *rig.Rig) {
		var holes, fences []alloc.Buffer
		for range 8 {
			holes, fences = append(holes, r.Buffer(r.Q1, 3*mib/2)), append(fences, r.Buffer(r.Q1, 5*mib/2))
		}
		r.Drop(holes...)
		r.Drop(append(fences, r.Buffer(r.Q1, 3*mib/2+kib))...) // it has grown past holes that were just too small
		const size = 15*mib + kib
		r.OK(r.SetLimit(t.Context(), size))
		buf := r.Buffer(r.Q1, kib)
		request := waiter(r, alloc.Request{Queue: r.Q1, Size: size})
		r.Drop(buf)
		assert.NoError(t, request.Err())
	})
}

// The first in line needs what the batch has freed, and the batch's goroutine stands behind it.
func TestWaitingInABatchFlushesItForOthers(t *testing.T) {
	for _, freedLate := range []bool{false, true} {
		rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
			r.OK(r.Q1.BeginBatch(func() error { return r.Sim.Commit(r.Q1.Native()) }))
			buf := r.Buffer(r.Q1, 64*mib)
			r.OK(r.Sim.Encode(r.Q1.Native(), rig.Access(buf, alloctest.Write, 1)))
			if !freedLate {
				r.Drop(buf)
			}
			first, encoder := waiter(r, alloc.Request{Queue: r.Q2, Size: 32 * mib}), waiter(r, alloc.Request{Queue: r.Q1, Size: mib})
			if freedLate {
				r.Drop(buf)
			}
			assert.NoError(t, errors.Join(first.Err(), encoder.Err(), r.Sim.Commit(r.Q1.Native()), r.Q1.EndBatch()))
		})
	}
}

func TestLivenessBatchIsFlushedRatherThanWaitForAnotherQueue(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		abandon(r, alloc.Request{Size: 32 * mib, Whole: true})
		r.OK(r.Q1.BeginBatch(func() error { return r.Sim.Commit(r.Q1.Native()) }))
		buf := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true})
		r.OK(errors.Join(r.Sim.Encode(r.Q1.Native(), rig.Access(buf, alloctest.Write, 1)), r.Free(buf)))
		_, err := r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 30 * mib, Whole: true})
		assert.NoError(t, errors.Join(err, r.Sim.Commit(r.Q1.Native()), r.Q1.EndBatch()))
	})
}

func TestWaitingForAFixedReserveHoldsUpNoOtherKind(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		buf := r.Take(r.Q1, 48*mib)
		first, second := waiter(r, alloc.Request{Size: 32 * mib}), waiter(r, alloc.Request{Size: mib, Kind: alloc.HostVisible})
		assert.False(t, second.Blocked())
		r.Drop(buf)
		r.OK(errors.Join(first.Err(), second.Err()))
	})
}

// The reserve serves no other kind, so taking from it costs the first request nothing.
func TestWaitingForTheTotalHoldsUpNoRequestOfAFixedReserve(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		buf := r.Request(alloc.Request{Size: 16 * mib, Kind: alloc.HostVisible})
		first, second := waiter(r, alloc.Request{Size: 8 * mib, Kind: alloc.HostVisible}), waiter(r, alloc.Request{Size: 32 * mib})
		assert.True(t, first.Blocked())
		assert.False(t, second.Blocked())
		r.Drop(buf)
		r.OK(errors.Join(first.Err(), second.Err()))
	})
}

// The total has even less unreserved room than HostLimit, but only HostLimit stays short.
func TestWaitingForAFragmentedHostLimitHoldsUpNoOtherKind(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 4 * mib, TotalLimit: 72 * mib}}, func(t *testing.T, r *rig.Rig) {
		pin := r.Request(alloc.Request{Size: kib, Kind: alloc.HostVisible})
		var holes, fences []alloc.Buffer
		for range 62 {
			holes, fences = append(holes, r.Buffer(r.Q1, mib/2)), append(fences, r.Buffer(r.Q1, mib/2))
		}
		r.Drop(holes...)
		first := waiter(r, alloc.Request{Size: 4*mib - 2*kib, Kind: alloc.HostVisible})
		second := waiter(r, alloc.Request{Queue: r.Q1, Size: mib / 2})
		assert.True(t, first.Blocked())
		assert.False(t, second.Blocked())
		r.Drop(append(fences, pin)...)
		r.OK(errors.Join(first.Err(), second.Err()))
	})
}

func TestLivenessCallbacksAreAskedWhileAnyKindMakesRoom(t *testing.T) {
	for name, c := range map[string]struct {
		options     alloc.Options
		budget      int64
		wanted      alloc.Kind
		movesToHost bool
	}{
		"the total limit":   {options: alloc.Options{TotalLimit: 64 * mib}, wanted: alloc.HostVisible},
		"a budget":          {budget: 64 * mib, wanted: alloc.HostVisible},
		"moved to the host": {options: alloc.Options{Limit: 64 * mib}, movesToHost: true},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: c.options}, func(t *testing.T, r *rig.Rig) {
				pool := r.Pool(alloc.PoolOptions{Budget: c.budget})
				var cache []alloc.Buffer
				for range 16 {
					cache = append(cache, r.Request(alloc.Request{Size: 4 * mib, Pool: pool, Whole: true}))
				}
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					if c.movesToHost {
						r.Request(alloc.Request{Size: 4 * mib, Kind: alloc.HostVisible})
					}
					r.Drop(cache[0])
					cache = cache[1:]
					return true
				})
				r.Request(alloc.Request{Size: 32 * mib, Kind: c.wanted, Pool: pool})
				assert.Len(t, cache, 8)
			})
		})
	}
}

func TestCountersPageThatTheDriverKeepsDoesNotPassTheLimit(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib+kib), func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Request(alloc.Request{Size: kib, Whole: true}))
		r.Sim.FinishAll()
		calls := map[string]int{}
		r.Sim.SetHook(func(method string) error {
			if calls[method]++; method == "NewPage" && calls[method] == 2 {
				return alloc.ErrOutOfMemory
			} else if method == "FreePage" && calls[method] == 1 {
				return rig.ErrInjected
			}
			return nil
		})
		r.Take(r.Q1, 64*mib)
		assert.LessOrEqual(t, r.Stats().Device.PeakReserved, int64(64*mib+kib))
	})
}

func TestLivenessOtherKindsDoNotWaitForWorkOnAFixedReserve(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Request(alloc.Request{Size: 12 * mib, Kind: alloc.HostVisible, Whole: true})
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 48*mib))
		err := rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Size: 8 * mib, Kind: alloc.HostVisible}))
		assert.ErrorContains(t, err, "trimming would not help")
	})
}

func TestLivenessRequestAtItsOwnLimitDoesNotWaitForOtherKinds(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 16 * mib, TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		buf := r.Request(alloc.Request{Size: 12 * mib, Kind: alloc.HostVisible})
		r.Drop(buf)
		r.Sim.FinishAll()
		r.Request(alloc.Request{Size: 2 * mib, Kind: alloc.HostVisible}) // it keeps the chunk reserved
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 48*mib))
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Size: 12 * mib, Kind: alloc.HostVisible})), alloc.ErrOutOfMemory)
	})
}

func TestLivenessNoWaitForMemoryThatACaptureKeepsReserved(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf := r.Request(alloc.Request{Queue: r.Q2, Size: 48 * mib, Whole: true})
		r.Stall(r.Q2)
		r.Kernel(r.Q2, buf, alloctest.Write, 0)
		r.Drop(buf)
		r.OK(rig.ErrOf(r.Q1.BeginCapture()))
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 32 * mib})), alloc.ErrOutOfMemory)
	})
}

func TestLivenessFullUnifiedDeviceDoesNotWaitForWorkOnTheReserve(t *testing.T) {
	setup := rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib, Unified: true}, Options: alloc.Options{Reserve: 48 * mib}}
	rig.EachSim(t, setup, func(t *testing.T, r *rig.Rig) {
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 48*mib))
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Size: 32 * mib, Kind: alloc.HostVisible})), alloc.ErrOutOfMemory)
	})
}

func TestLivenessExportThatCannotBeOpenedWaitsForNoWork(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		other, buf := r.Peer(), r.Request(alloc.Request{Size: 2 * mib, Shareable: true})
		open := func(q *alloc.Queue) (alloc.Buffer, error) {
			file, err := r.Export(buf)
			r.OK(err)
			defer func() { r.OK(file.Close()) }()
			return other.OpenExport(q, file, buf.Size())
		}
		opened, err := open(other.Q2)
		r.OK(err)
		finish := other.Stall(other.Q2)
		defer finish()
		other.Drop(opened)
		other.Sim.SetHook(func(method string) error { return map[string]error{"OpenChunk": alloc.ErrOutOfMemory}[method] })
		returned := make(chan error, 1)
		go func() { returned <- rig.ErrOf(open(other.Q1)) }()
		synctest.Wait()
		require.Len(t, returned, 1)
		assert.ErrorIs(t, <-returned, alloc.ErrOutOfMemory)
	})
}

func TestFixedReserveKeepsToALoweredLimit(t *testing.T) {
	rig.EachSim(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 128 * gib}, Options: alloc.Options{Reserve: 20 * mib, NoGrow: true}}, func(t *testing.T, r *rig.Rig) {
		r.OK(r.SetLimit(t.Context(), 20*mib))
		assert.EqualValues(t, 20*mib, r.Reserved())
	})
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Reserve: 21 * mib, NoGrow: true}}, func(t *testing.T, r *rig.Rig) {
		require.EqualValues(t, 22*mib, r.Reserved())
		assert.ErrorIs(t, r.SetLimit(t.Context(), 21*mib), alloc.ErrInvalid)
		assert.ErrorIs(t, r.SetTotalLimit(t.Context(), 21*mib), alloc.ErrInvalid)
	})
}

func TestLimitIsSetAlthoughTheContextEndsBehindADriverCall(t *testing.T) {
	rig.EachSim(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		proceed := r.BlockNext("NewChunk", "NewPage")
		growing := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q1, 16*mib)) })
		if err := r.SetLimit(r.Briefly(), 64*mib); err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		proceed()
		r.OK(growing.Err())
		assert.EqualValues(t, 64*mib, r.Stats().Device.Limit)
		assert.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q1, 96*mib)), alloc.ErrOutOfMemory)
	})
}

// The request releases more than it then takes, and the limit is lowered in between.
func TestLimitThatIsSetBehindADriverCallIsMetAfterIt(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Request(alloc.Request{Queue: r.Q1, Size: 48 * mib, Whole: true}))
		r.OK(r.Q1.Synchronize(t.Context()))
		proceed := r.BlockNext("NewChunk")
		request := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(t.Context(), alloc.Request{Queue: r.Q1, Size: 40 * mib, Whole: true}))
		})
		require.ErrorIs(t, r.SetLimit(r.Briefly(), 16*mib), context.DeadlineExceeded)
		require.EqualValues(t, 16*mib, r.Stats().Device.Limit)
		proceed()
		require.ErrorIs(t, request.Err(), alloc.ErrOutOfMemory)
		<-r.Patient().Done()
		assert.LessOrEqual(t, r.Held(), int64(16*mib))
	})
}

// Without the free, the limit is accepted.
func TestLimitIsLoweredBesideThePagesThatAGuaranteeHasFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf, err := fullGrowable(r, r.Guarantee(32*mib), 32*mib)
		r.OK(errors.Join(err, r.Q1.BeginBatch(nil)))
		r.Drop(buf)
		assert.NoError(t, r.SetLimit(r.Patient(), 48*mib))
		r.OK(r.Q1.EndBatch())
	})
}

func TestRequestThatIsTakingMemoryMayPassALimitWhoseContextHasEnded(t *testing.T) {
	rig.InBubble(t, rig.Limited(gib).Paged(false), func(t *testing.T, r *rig.Rig) {
		proceed := r.BlockNext("NewChunk")
		request := rig.Begin(func() (alloc.Buffer, error) { return r.Alloc(r.Q1, 4*mib) })
		require.ErrorIs(t, r.SetLimit(r.Briefly(), 16*mib), context.DeadlineExceeded)
		proceed()
		r.OK(request.Err())
		assert.Greater(t, r.Reserved(), r.Stats().Device.Limit)
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Size: mib, Whole: true})), alloc.ErrOutOfMemory)
	})
}
