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

func TestGuaranteeSurvivesALimitWhoseTrimFails(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		job := r.Guarantee(32 * mib)
		r.Drop(r.Take(r.Q1, 96*mib))
		mend := r.Break(rig.ErrInjected, "Unmap")
		require.ErrorIs(t, r.SetLimit(t.Context(), 96*mib), rig.ErrInjected)
		mend()
		require.EqualValues(t, 128*mib, r.Stats().Device.Limit)
		for range 48 { // each pins a page
			_, _ = r.AllocWith(t.Context(), alloc.Request{Queue: r.Q1, Size: mib, Align: 2 * mib})
		}
		assert.NoError(t, rig.ErrOf(r.NewGrowable(t.Context(), alloc.Request{Size: 32 * mib, Pool: job}, 32*mib)))
	})
}

// Another queue's batch sits on the only free memory, since a third queue has taken the pool's.
func TestGuaranteeIsMetWhenABatchEnds(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q2, Size: 32 * mib, Pool: r.Guarantee(32 * mib)}
		own, other := r.Request(req), r.Take(r.Q1, 32*mib)
		r.OK(r.Q1.BeginBatch(nil))
		r.Drop(own, other)
		r.Take(r.Queue(), 32*mib)
		request := waiter(r, req)
		r.OK(errors.Join(r.Q1.EndBatch(), request.Err()))
	})
}

func TestGuaranteeInAFixedReserveSurvivesALowerTotalLimit(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Reserve: 48 * mib, NoGrow: true}}, func(t *testing.T, r *rig.Rig) {
		job := r.Guarantee(32 * mib)
		r.Request(alloc.Request{Size: 32 * mib, Kind: alloc.HostVisible})
		r.OK(r.SetTotalLimit(t.Context(), 48*mib))
		assert.NoError(t, rig.ErrOf(job.Alloc(r.Q1, 32*mib)))
	})
}

func TestLivenessRequestBesideAGuaranteeDoesNotWaitForOtherKinds(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, TotalLimit: 96 * mib}}.Paged(false), func(t *testing.T, r *rig.Rig) {
		r.OK(rig.ErrOf(r.NewPool(r.Patient(), alloc.PoolOptions{Budget: 32 * mib, Guaranteed: true})))
		r.Drop(r.Take(r.Q1, 28*mib))
		r.Sim.FinishAll()
		r.Take(r.Q1, 20*mib) // it keeps the chunk reserved
		buf := r.Request(alloc.Request{Queue: r.Q2, Size: 32 * mib, Kind: alloc.HostVisible})
		r.Stall(r.Q2)
		r.Drop(buf)
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 10 * mib})), alloc.ErrOutOfMemory)
	})
}

func TestGuaranteeKeepsThePagesThatItFreesWhileAnotherBufferGrows(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: r.Guarantee(32 * mib)}
		own, err := r.NewGrowable(t.Context(), req, 32*mib)
		r.OK(err)
		r.Drop(r.Take(r.Q2, 32*mib))
		r.OK(r.Q2.Synchronize(t.Context()))
		proceed := r.BlockNext("NewRange")
		other := rig.Begin(func() (*alloc.Growable, error) {
			return r.NewGrowable(t.Context(), alloc.Request{Queue: r.Q2, Size: 16 * mib}, 16*mib)
		})
		r.Drop(own.Buffer())
		r.OK(r.Q1.Synchronize(t.Context()))
		proceed()
		other.Result(t)
		for range 16 { // each pins a page
			_, _ = r.AllocWith(t.Context(), alloc.Request{Queue: r.Q2, Size: mib, Align: 2 * mib})
		}
		assert.NoError(t, rig.ErrOf(r.NewGrowable(t.Context(), req, 32*mib)))
	})
}

// fullGrowable allocates a growable buffer of its largest size in p, which may be nil.
func fullGrowable(r *rig.Rig, p *alloc.Pool, size int64) (alloc.Buffer, error) {
	g, err := r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q1, Size: size, Pool: p}, size)
	return g.Buffer(), err
}

func TestGuaranteeIsNotLostToAGrowableThatWakesOnItsPages(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		sleeper := r.Pool(alloc.PoolOptions{})
		r.OK(errors.Join(rig.ErrOf(fullGrowable(r, sleeper, 28*mib)), sleeper.Sleep(r.Patient(), alloc.DropContents)))
		r.Buffer(r.Q1, 256) // these two lose 3 MiB to rounding
		r.Buffer(r.Q1, 3*mib)
		p := r.Guarantee(32 * mib)
		own, err := fullGrowable(r, p, 32*mib)
		r.OK(errors.Join(err, r.Free(own), r.Q1.Synchronize(r.Patient())))
		if err := sleeper.Wake(r.Patient()); err != nil {
			require.ErrorIs(t, err, alloc.ErrOutOfMemory)
		}
		r.OK(rig.ErrOf(fullGrowable(r, p, 32*mib)))
	})
}

func TestGuaranteeIsNotLostToAGrowableBesideAFreedSharedBufferInACapture(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		p := r.Guarantee(32 * mib)
		shared := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Shareable: true})
		own, err := fullGrowable(r, p, 32*mib)
		r.OK(err)
		g, err := r.Q2.BeginCapture()
		r.OK(errors.Join(err, r.Free(own), r.Free(shared), r.Q1.Synchronize(r.Patient())))
		if _, err := fullGrowable(r, nil, 32*mib); err != nil {
			require.ErrorIs(t, err, alloc.ErrOutOfMemory)
		}
		r.OK(errors.Join(rig.ErrOf(fullGrowable(r, p, 32*mib)), g.End()))
	})
}

func TestGuaranteeIsNotGivenOutOfWhatACaptureTookOver(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Reserve: 64 * mib, NoGrow: true}}.Paged(false), func(t *testing.T, r *rig.Rig) {
		earlier, _ := r.Take(r.Q1, 24*mib), r.Buffer(r.Q1, 2*mib)
		r.Drop(earlier)
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		r.Drop(r.Take(r.Q1, 36*mib))
		r.Drop(r.Take(r.Q1, 24*mib))
		r.OK(g.End())
		r.Sim.FinishAll()
		_, err = r.NewPool(r.Briefly(), alloc.PoolOptions{Budget: 24 * mib, Guaranteed: true})
		assert.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

// twoGuarantees splits the limit between two pools. The first has a growable buffer, with work on Q1.
func twoGuarantees(r *rig.Rig) (first alloc.Buffer, second alloc.Request) {
	p, other := r.Guarantee(32*mib), r.Guarantee(32*mib)
	first, err := fullGrowable(r, p, 32*mib)
	r.OK(err)
	r.Kernel(r.Q1, first, alloctest.Write, 0)
	return first, alloc.Request{Queue: r.Q2, Size: 32 * mib, Pool: other}
}

func TestGuaranteeIsNotLostToWhatAnotherHasFreedInABatch(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf, req := twoGuarantees(r)
		r.OK(r.Q1.BeginBatch(nil))
		r.Drop(buf)
		assert.NoError(t, rig.ErrOf(r.NewGrowable(r.Patient(), req, 32*mib)))
		r.OK(r.Q1.EndBatch())
	})
}

func TestGuaranteeWaitsForNoWorkOnWhatAnotherHasFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf, req := twoGuarantees(r)
		r.Stall(r.Q1)
		r.Drop(buf)
		assert.NoError(t, rig.ErrOf(r.NewGrowable(r.Patient(), req, 32*mib)))
	})
}

// Without the free, the second guarantee is given at once.
func TestGuaranteeIsGivenBesideThePagesThatAnotherHasFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		freeInAGuarantee(r, 32*mib)
		assert.NoError(t, rig.ErrOf(r.NewPool(r.Patient(), alloc.PoolOptions{Budget: 32 * mib, Guaranteed: true})))
	})
}

// freeInAGuarantee leaves all the pages of a guaranteed pool freed under a kernel that does not finish.
func freeInAGuarantee(r *rig.Rig, budget int64) {
	buf, err := fullGrowable(r, r.Guarantee(budget), budget)
	r.OK(err)
	r.Stall(r.Q1)
	r.Kernel(r.Q1, buf, alloctest.Write, 0)
	r.Drop(buf)
}

// The freed pages stay set aside for their pool when their work has finished, so they cannot help.
func TestLivenessRequestDoesNotWaitForThePagesThatAGuaranteeHasFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		leaveGaps(r, 32*mib)
		freeInAGuarantee(r, 32*mib)
		assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 8 * mib})), alloc.ErrOutOfMemory)
	})
}

func TestLimitIsRefusedWithoutWaitingForThePagesThatAGuaranteeHasFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		leaveGaps(r, 32*mib)
		freeInAGuarantee(r, 32*mib)
		assert.ErrorIs(t, r.SetLimit(r.Patient(), 56*mib), alloc.ErrOutOfMemory)
	})
}

// What the hold keeps uses up the first guarantee, so its next buffer has no claim on any room.
func TestGuaranteeIsNotLostToAGrowableBeyondAnother(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		leaveGaps(r, 64*mib)
		growing, ordinary := r.Guarantee(32*mib), r.Guarantee(32*mib)
		r.Request(alloc.Request{Queue: r.Q2, Size: mib, Pool: ordinary})
		g, err := r.NewGrowable(t.Context(), alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: growing}, 32*mib)
		r.OK(err)
		defer hold(r)()
		r.Drop(g.Buffer())
		_, _ = r.NewGrowable(t.Context(), alloc.Request{Queue: r.Q1, Size: 30 * mib, Pool: growing}, 32*mib) // it may fail
		assert.NoError(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 8 * mib, Pool: ordinary})))
	})
}

// The pool of growable buffers should wait for its own pages, and not take the other's room.
func TestGuaranteeWaitsForNoWorkOnPagesThatAnotherHasReplaced(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		growing, ordinary := r.Guarantee(30*mib), r.Guarantee(34*mib)
		r.Request(alloc.Request{Queue: r.Q2, Size: 4 * mib, Pool: ordinary})
		req := alloc.Request{Queue: r.Q1, Size: 30 * mib, Pool: growing}
		g, err := r.NewGrowable(t.Context(), req, 32*mib)
		r.OK(err)
		r.Stall(r.Q1)
		r.OK(r.Q1.Fill(g.Buffer(), 1))
		r.Drop(g.Buffer())
		rig.Start(func() error { return rig.ErrOf(r.NewGrowable(t.Context(), req, 32*mib)) })
		assert.NoError(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 8 * mib, Pool: ordinary})))
	})
}

// What the hold keeps uses up the first guarantee. Its next buffer takes the idle pages of the second,
// which then takes the room of the third.
func TestGuaranteeIsNotLostToAGrowableBeyondAnotherOnIdlePages(t *testing.T) {
	rig.InBubble(t, rig.Limited(160*mib), func(t *testing.T, r *rig.Rig) {
		leaveGaps(r, 64*mib)
		spent, growing, ordinary := r.Guarantee(32*mib), r.Guarantee(32*mib), r.Guarantee(32*mib)
		r.Request(alloc.Request{Queue: r.Q2, Size: 2 * mib, Pool: ordinary})
		kept, err := fullGrowable(r, spent, 32*mib)
		r.OK(err)
		idle, err := fullGrowable(r, growing, 32*mib)
		r.OK(errors.Join(err, r.Free(idle), r.Q1.Synchronize(r.Patient())))
		defer hold(r)()
		r.Drop(kept)
		_, _ = fullGrowable(r, spent, 30*mib) // it may fail
		r.OK(rig.ErrOf(fullGrowable(r, growing, 32*mib)))
		assert.NoError(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 8 * mib, Pool: ordinary})))
	})
}

func TestGuaranteeOfAnExactPoolWaitsForItsOwnPagesBesideOneThatRounds(t *testing.T) {
	for name, wait := range map[string]bool{"plain": false, "wait": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				req := alloc.Request{Queue: r.Q1, Size: 16 * mib, Pool: r.Guarantee(32 * mib), Wait: wait}
				r.Request(alloc.Request{Queue: r.Q2, Size: 256, Pool: r.Guarantee(32 * mib)})
				first, err := r.NewGrowable(r.Patient(), req, 32*mib)
				r.OK(err)
				r.Kernel(r.Q1, first.Buffer(), alloctest.Write, 1)
				r.Drop(first.Buffer())
				req.Size = 32 * mib
				assert.NoError(t, rig.ErrOf(r.NewGrowable(r.Patient(), req, 32*mib)), "the pool is empty")
			})
		})
	}
}

func TestGuaranteeLetsTheLimitFallDuringARelease(t *testing.T) {
	for name, release := range map[string]func(*rig.Rig, alloc.Buffer) error{
		"TrimTo": func(r *rig.Rig, buf alloc.Buffer) error {
			return errors.Join(r.Free(buf), r.TrimTo(r.Patient(), 32*mib))
		},
		"a shared buffer": func(r *rig.Rig, buf alloc.Buffer) error { return r.Free(buf) },
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
				r.Guarantee(32 * mib)
				buf := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Shareable: name != "TrimTo"})
				r.Drop(r.Take(r.Q1, 32*mib))
				r.OK(r.Q1.Synchronize(r.Patient()))
				proceed := r.BlockNext("FreePage", "FreeChunk")
				releasing := rig.Start(func() error { return release(r, buf) })
				lowering := rig.Start(func() error { return r.SetLimit(r.Patient(), 48*mib) })
				proceed()
				r.OK(releasing.Err())
				assert.NoError(t, lowering.Err())
			})
		})
	}
}

func TestGuaranteeLetsTheLimitFallAfterAnotherQueuesUse(t *testing.T) {
	type use struct{ byPeer, inPool bool }
	each(t, rig.Limited(128*mib), map[string]use{
		"own queue": {}, "peer": {byPeer: true}, "own queue, in the pool": {inPool: true}, "peer, in the pool": {true, true},
	}, func(t *testing.T, r *rig.Rig, c use) {
		user, req, pool := r, alloc.Request{Queue: r.Q1, Size: 64 * mib}, r.Guarantee(32*mib)
		if c.byPeer {
			user = r.Peer()
		}
		if c.inPool {
			req.Size, req.Pool = 32*mib, pool
		}
		buf := r.Request(req)
		r.OK(user.Q2.Fill(buf, 1))
		if r.Drop(buf); c.inPool { // once it is replaced, its bytes are not set aside again
			r.Request(req)
		}
		assert.NoError(t, r.SetLimit(r.Patient(), 48*mib))
	})
}
