package proof

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// forbidEviction fails the test if a request reaches the callbacks.
func forbidEviction(r *rig.Rig) {
	r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
		r.T.Error("the program was asked to evict for a request that nothing can help")
		return false
	})
}

func TestCallbackIsNotAskedForAnExportThatCannotBeOpened(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		other, buf := r.Peer(), r.Request(alloc.Request{Size: 2 * mib, Shareable: true})
		file, err := r.Export(buf)
		r.OK(err)
		defer func() { r.OK(file.Close()) }()
		forbidEviction(other)
		other.FailNext(1, alloc.ErrOutOfMemory, "OpenChunk")
		var oom *alloc.OutOfMemoryError
		require.ErrorAs(t, rig.ErrOf(other.OpenExport(other.Q1, file, buf.Size())), &oom)
		assert.Equal(t, alloc.RefusedByDriver, oom.Refuser)
	})
}

func TestCallbackIsNotAskedForGrowthThatCanNeverFit(t *testing.T) {
	for name, c := range map[string]struct {
		setup  rig.Setup
		budget int64
	}{
		"the limit":       {setup: rig.Limited(64 * mib)},
		"the total limit": {setup: rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}},
		"the device":      {setup: rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib}}},
		"a budget":        {budget: 64 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, c.setup, func(t *testing.T, r *rig.Rig) {
				pool := r.Pool(alloc.PoolOptions{Budget: c.budget})
				g, err := r.NewGrowable(t.Context(), alloc.Request{Size: 32 * mib, Pool: pool}, gib)
				r.OK(err)
				entry, calls := r.Request(alloc.Request{Size: 16 * mib, Pool: pool}), 0
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { calls++; return r.Free(entry) == nil })
				require.ErrorIs(t, g.Grow(t.Context(), 66*mib), alloc.ErrOutOfMemory)
				assert.Zero(t, calls)
				r.OK(g.Grow(t.Context(), 64*mib))
			})
		})
	}
}

func TestLivenessGuaranteeBesideAnotherDoesNotWaitForOtherKinds(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Limit: 64 * mib, TotalLimit: 96 * mib}}
	rig.InBubble(t, s.Paged(false), func(t *testing.T, r *rig.Rig) {
		abandon(r, alloc.Request{Size: 32 * mib, Kind: alloc.HostVisible})
		r.Guarantee(32 * mib)
		req := alloc.Request{Queue: r.Q1, Size: 24 * mib, Pool: r.Guarantee(32 * mib)}
		r.Drop(r.Request(req))
		r.Request(alloc.Request{Queue: r.Q1, Size: 2 * mib, Pool: req.Pool}) // it keeps the chunk reserved
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), req)), alloc.ErrOutOfMemory)
	})
}

func TestLivenessFullUnifiedDeviceWaitsOnlyForWhatItCanRelease(t *testing.T) {
	unified := func(reserve int64) rig.Setup {
		return rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib, Unified: true}, Options: alloc.Options{Reserve: reserve}}
	}
	host := alloc.Request{Size: 24 * mib, Kind: alloc.HostVisible}
	t.Run("a reserve that was rounded up", func(t *testing.T) {
		rig.EachSim(t, unified(47*mib), func(t *testing.T, r *rig.Rig) {
			abandon(r, alloc.Request{Size: 47 * mib})
			assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), host)), alloc.ErrOutOfMemory)
		})
	})
	t.Run("a live growable buffer", func(t *testing.T) {
		rig.InBubble(t, unified(48*mib), func(t *testing.T, r *rig.Rig) {
			r.OK(rig.ErrOf(r.NewGrowable(t.Context(), alloc.Request{Size: 2 * mib}, gib)))
			abandon(r, alloc.Request{Size: 48 * mib})
			assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), host)), alloc.ErrOutOfMemory)
		})
	})
	t.Run("freed memory above the reserve", func(t *testing.T) {
		rig.EachSim(t, unified(16*mib), func(_ *testing.T, r *rig.Rig) {
			r.Take(r.Q1, 16*mib)
			r.Drop(r.Take(r.Q2, 32*mib))
			r.Request(host)
		})
	})
}

// The limit has room for the pages, but not for a chunk of the exact size, which is tried last.
func TestLivenessWaiterNearTheLimitNoticesThatTheDriverHasRoom(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		r.Take(r.Q1, mib)
		mend := r.Break(alloc.ErrOutOfMemory, "NewPage", "NewChunk")
		req := alloc.Request{Queue: r.Q1, Size: 63 * mib}
		r.Refuses(req, alloc.RefusedByDriver)
		request := waiter(r, req)
		require.True(t, request.Blocked())
		mend()
		assert.NoError(t, request.Err())
	})
}

// One more page is to be had. It is enough together with the half of one that Q2 is still using.
func TestLivenessRequestWaitsForThePartOfAPageThatItLacks(t *testing.T) {
	for name, s := range map[string]rig.Setup{
		"the limit":  rig.Limited(64 * mib),
		"the driver": {Sim: alloctest.SimOptions{Memory: 64 * mib}},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, s, func(_ *testing.T, r *rig.Rig) {
				r.Take(r.Q1, 61*mib)
				finish := abandon(r, alloc.Request{Size: mib})
				request := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q1, 3*mib)) })
				finish()
				r.OK(request.Err())
			})
		})
	}
}

func TestLivenessFullDeviceDoesNotWaitForAPartOfAPageThatSavesNone(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 65 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 61*mib)
		abandon(r, alloc.Request{Size: mib})
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 4 * mib})), alloc.ErrOutOfMemory)
	})
}

func TestLivenessRequestNearTheTotalLimitWaitsForNoKindThatCannotHelp(t *testing.T) {
	refused := func(r *rig.Rig, size int64) {
		assert.ErrorIs(r.T, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: size})), alloc.ErrOutOfMemory)
	}
	host := alloc.Request{Size: 32 * mib, Kind: alloc.HostVisible}
	t.Run("the driver is full", func(t *testing.T) {
		rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, func(_ *testing.T, r *rig.Rig) {
			abandon(r, host)
			r.Break(alloc.ErrOutOfMemory, "NewPage", "NewChunk")
			refused(r, 32*mib)
		})
	})
	t.Run("its own limit is reached", func(t *testing.T) {
		rig.EachSim(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, TotalLimit: 96 * mib}}, func(_ *testing.T, r *rig.Rig) {
			buffers := r.TakeAll(r.Q1, mib)
			for i := 0; i < len(buffers); i += 2 {
				r.Drop(buffers[i])
			}
			r.OK(r.Q1.Synchronize(r.Patient()))
			abandon(r, host)
			refused(r, 3*mib)
		})
	})
}

// Only the driver can tell whether the reserve is what it lacks.
func TestReserveIsGivenUpForALargerRequest(t *testing.T) {
	s := rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib}, Options: alloc.Options{Reserve: 48 * mib}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		r.Over(r.Sim, alloc.Options{}).Request(alloc.Request{Size: 7 * mib, Whole: true})
		r.Drop(r.Take(r.Q1, 57*mib))
		assert.EqualValues(t, 57*mib, r.Trimmed())
	})
}

// The total has room for the four pages that are lacking, and the driver only for one chunk.
func TestLivenessRequestWaitsForAnotherKindThatKeepsItFromAChunk(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{MaxObjects: 5}, Options: alloc.Options{TotalLimit: 64 * mib}}, func(_ *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 3*mib)
		host := r.Request(alloc.Request{Queue: r.Q2, Size: 52 * mib, Kind: alloc.HostVisible, Whole: true})
		r.Kernel(r.Q2, host, alloctest.Read, 0)
		r.Drop(host)
		r.Take(r.Q1, 9*mib)
	})
}

// The limit is above the size of the device, so the ledger does not refuse the request.
func TestWaitingForMoreThanTheDeviceHasWaitsForNoWork(t *testing.T) {
	rig.EachSim(t, rig.Limited(2*gib), func(t *testing.T, r *rig.Rig) {
		r.Stall(r.Q1)
		r.Drop(r.Take(r.Q1, 64*mib))
		_, err := r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: gib + gib/2, Wait: true})
		assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	})
}

func TestLivenessWholeBufferWaitsForNoPagesDuringACapture(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		release := r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 48*mib))
		g, err := r.Queue().BeginCapture()
		r.OK(err)
		call := rig.Begin(func() (alloc.Buffer, error) {
			return r.AllocWith(t.Context(), alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true})
		})
		require.False(t, call.Blocked(), "it waits for pages that it can neither map nor release")
		release()
		require.ErrorIs(t, call.Err(), alloc.ErrOutOfMemory)
		r.OK(g.End())
		r.OK(g.Close())
	})
}

func TestLivenessWholeBufferWaitsForNoParkedPagesDuringACapture(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, old := r.Peer(), r.Buffer(r.Q2, 32*mib)
		r.Guarantee(16 * mib)
		release := peer.Stall(peer.Q1)
		r.OK(errors.Join(peer.Q1.Fill(old, 1), r.Free(old)))
		g, err := r.Queue().BeginCapture()
		r.OK(err)
		call := rig.Begin(func() (alloc.Buffer, error) {
			return r.AllocWith(t.Context(), alloc.Request{Queue: r.Q1, Size: 40 * mib, Whole: true})
		})
		assert.False(t, call.Blocked(), "it waits for pages that it can neither map nor release")
		release()
		require.ErrorIs(t, call.Err(), alloc.ErrOutOfMemory)
		r.OK(errors.Join(g.End(), g.Close()))
	})
}

func TestReserveMayEqualAnyLimit(t *testing.T) {
	rig.Modes(t, func(t *testing.T, paged bool) {
		const bytes = gib * 9 / 10
		sim := alloctest.NewSim(alloctest.SimOptions{Memory: gib, NoPageMapping: !paged})
		a, err := alloc.New(sim, alloc.Options{Limit: bytes, Reserve: bytes})
		require.NoError(t, err)
		require.NoError(t, errors.Join(a.Close(), sim.Close()))
	})
}

// servedOnceWorkEnds checks that req, with and without Wait, waits for the work on what free has freed.
func servedOnceWorkEnds(t *testing.T, req alloc.Request, free func(*rig.Rig)) {
	t.Helper()
	for _, req.Wait = range []bool{false, true} {
		rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
			free(r)
			req.Queue = r.Q1
			call := rig.Begin(func() (alloc.Buffer, error) { return r.AllocWith(r.Patient(), req) })
			r.Sim.FinishAll()
			require.NoError(t, call.Err(), "Wait: %t", req.Wait)
		})
	}
}

func TestLivenessAlignedRequestWaitsForFreedMemory(t *testing.T) {
	servedOnceWorkEnds(t, alloc.Request{Size: 56 * mib, Align: 16 * mib}, func(r *rig.Rig) {
		old := r.Request(alloc.Request{Queue: r.Q2, Size: 64 * mib, Whole: true})
		r.Kernel(r.Q2, old, alloctest.Write, 0)
		r.Drop(old)
	})
}

func TestLivenessRequestBesideAFragmentedGuaranteeWaitsForPagesToMove(t *testing.T) {
	servedOnceWorkEnds(t, alloc.Request{Size: 6 * mib}, func(r *rig.Rig) {
		p := r.Guarantee(24 * mib)
		var own []alloc.Buffer
		for range 24 {
			own = append(own, r.Request(alloc.Request{Queue: r.Q1, Size: mib, Pool: p}))
		}
		others := r.TakeAll(r.Q2, 2*mib)
		for i := 0; i < len(own); i += 2 {
			r.Drop(own[i]) // half of each page
		}
		r.Drop(others[1], others[3], others[5])
	})
}

func TestLivenessFullDeviceWaitsForTheWorkThatAMovedPageCarries(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		all := r.TakeAll(r.Q2, 2*mib)
		r.Drop(all[1], all[3])
		r.Take(r.Q2, 3*mib) // both pages move, and half of one stays free
		require.NoError(t, rig.ErrOf(r.Alloc(r.Q1, mib)))
	})
}

func TestLivenessRequestBesideAFragmentedGuaranteeWaitsForAGapThatSavesAPage(t *testing.T) {
	servedOnceWorkEnds(t, alloc.Request{Size: 5 * mib}, func(r *rig.Rig) {
		p := r.Guarantee(24 * mib)
		var own, idle []alloc.Buffer
		for range 24 {
			own = append(own, r.Request(alloc.Request{Queue: r.Q1, Size: mib, Pool: p}))
		}
		for range 3 {
			idle = append(idle, r.Buffer(r.Q1, 2*mib))
		}
		others := r.TakeAll(r.Q2, mib)
		for i := 0; i < len(own); i += 2 {
			r.Drop(own[i]) // half of each page
		}
		r.Drop(idle[0], idle[2], others[len(others)-1])
	})
}

func TestLivenessRequestWhosePageIsKeptNeitherEvictsNorWaits(t *testing.T) {
	for name, prepare := range map[string]func(*rig.Rig) (ask func() error){
		"Grow during a capture": func(r *rig.Rig) func() error {
			req := alloc.Request{Queue: r.Q1, Size: 4 * mib}
			g, err := r.NewGrowable(r.Patient(), req, gib)
			r.OK(errors.Join(err, g.Shrink(r.Patient(), 2*mib), r.Q1.Synchronize(r.Patient())))
			r.OK(errors.Join(rig.ErrOf(r.NewGrowable(r.Patient(), req, gib)), rig.ErrOf(r.Q1.BeginCapture())))
			return func() error { return g.Grow(r.Patient(), 4*mib) }
		},
		"Wake during a batch": func(r *rig.Rig) func() error {
			var scraps []alloc.Buffer
			for range 2 {
				scraps = append(scraps, r.Buffer(r.Q1, 2*mib))
				r.Buffer(r.Q1, 2*mib)
			}
			model := r.Pool(alloc.PoolOptions{})
			r.Request(alloc.Request{Queue: r.Q1, Size: mib, Pool: model})
			r.OK(errors.Join(model.Sleep(r.Patient(), alloc.DropContents), r.Q1.BeginBatch(nil)))
			r.Drop(scraps...)
			r.Buffer(r.Q1, 3*mib) // moves a page that the batch has freed under the sleeper
			return func() error { return model.Wake(r.Patient()) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(gib), func(t *testing.T, r *rig.Rig) {
				other := r.Take(r.Q2, 8*mib)
				ask := prepare(r)
				r.Stall(r.Q2)
				r.Kernel(r.Q2, other, alloctest.Write, 0)
				r.Drop(other)
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { return assert.Fail(t, "evicting cannot help") })
				assert.ErrorIs(t, ask(), alloc.ErrOutOfMemory)
			})
		})
	}
}

// The reserve is one chunk, as the limit is no whole number of pages.
func TestWaitingForAnAlignmentThatAFixedReserveLacksFailsAtOnce(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Limit: 63 * mib, Reserve: 63 * mib, NoGrow: true}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		_, err := r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 62 * mib, Align: 2 * mib, Wait: true})
		assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	})
}

func TestWaitingForAnAlignmentThatCostsAPageFailsAtOnce(t *testing.T) {
	s := rig.Setup{Sim: alloctest.SimOptions{Memory: 80 * gib}, Options: alloc.Options{Limit: 16 * gib}}
	rig.InBubble(t, s, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Buffer(r.Q1, 256)) // so that the next range is not aligned
		_, err := r.AllocWith(r.Patient(), alloc.Request{Size: 16 * gib, Align: 16 * mib, Wait: true})
		assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
	})
}

func TestLivenessRequestInABatchWaitsForThePagesThatItLacks(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		own := r.Buffer(r.Q1, 40*mib)
		r.Drop(r.Take(r.Q2, 12*mib))
		r.OK(r.Q1.BeginBatch(nil))
		r.Drop(own)
		r.Take(r.Q1, 60*mib)
		r.OK(r.Q1.EndBatch())
	})
}

func TestLivenessSmallRequestWaitsForNoFreeOnAPageThatStays(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		r.Buffer(r.Q2, 256)
		for i, buf := range r.TakeAll(r.Q1, mib) {
			if i%2 == 0 && i < 8 {
				r.Drop(buf)
			}
		}
		r.OK(r.Q1.Synchronize(r.Patient()))
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 256))
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 3 * mib})), alloc.ErrOutOfMemory)
	})
}
