package proof

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// beginSleep returns a Sleep that waits for Q2 until finish is called.
func beginSleep(r *rig.Rig) (finish func() error) {
	r.Take(r.Q2, 256)
	proceed := r.Stall(r.Q2)
	sleeping := rig.Start(func() error { return r.Sleep(r.Patient(), alloc.DropContents) })
	return func() error {
		proceed()
		return sleeping.Err()
	}
}

func TestSleepLeavesNothingToWakeForAFreeInACaptureThatBeganMeanwhile(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(_ *testing.T, r *rig.Rig) {
		buf := r.Take(r.Q1, 64*mib)
		finish := beginSleep(r)
		g, err := r.Q1.BeginCapture()
		r.OK(errors.Join(err, r.Free(buf), g.End(), finish()))
		r.Take(r.Q2, 100*mib)
		r.OK(errors.Join(r.Wake(r.Patient()), g.Launch(r.Q1)))
	})
}

func TestSleepLeavesNothingToWakeForAGraphThatClosesInACapture(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(_ *testing.T, r *rig.Rig) {
		closing, err := r.Q1.DeclareCapture()
		r.OK(err)
		r.Drop(r.Buffer(r.Q1, 64*mib))
		r.OK(errors.Join(closing.End(), closing.Use(r.Q1), r.Sleep(r.Patient(), alloc.DropContents)))
		g, err := r.Q1.BeginCapture()
		r.OK(errors.Join(err, closing.Close(), g.End()))
		r.Take(r.Q2, 100*mib)
		r.OK(errors.Join(r.Wake(r.Patient()), g.Launch(r.Q1)))
	})
}

func TestSleepReportsACaptureThatKeepsItsMemoryFromTheDriver(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 64*mib)
		finish := beginSleep(r)
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		err = finish()
		require.NotZero(t, r.Held())
		require.ErrorIs(t, err, alloc.ErrCapturing)
		r.OK(errors.Join(g.End(), r.Sleep(r.Patient(), alloc.DropContents)))
		require.Zero(t, r.Held())
		r.OK(errors.Join(r.Wake(r.Patient()), g.Launch(r.Q1)))
	})
}

func TestWakeOrdersNoQueueAfterThatOfABufferInScratch(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		first := r.Buffer(r.Q1, 32*mib)
		r.Buffer(r.Q1, 2*mib)
		r.Drop(first)
		result := r.Buffer(r.Q1, 64*mib)
		require.NotZero(t, r.Stats().PageMoves)
		r.OK(errors.Join(g.End(), r.Sleep(r.Patient(), alloc.DropContents), r.Wake(r.Patient())))
		r.Stall(r.Q1)
		r.Kernel(r.Q1, r.Buffer(r.Q1, 256), alloctest.Write, 0)
		r.OK(errors.Join(r.Q2.Fill(result, 1), r.Q2.Synchronize(r.Patient())))
	})
}

func TestSleepOfAPoolThatIsRepeatedGivesBackWhatTheFirstLeft(t *testing.T) {
	for name, fail := range map[string]func(*rig.Rig, *alloc.Pool){
		"the driver fails": func(r *rig.Rig, p *alloc.Pool) {
			defer r.Break(rig.ErrInjected, "FreePage")()
			require.ErrorIs(r.T, p.Sleep(r.Patient(), alloc.DropContents), rig.ErrInjected)
		},
		"a capture begins": func(r *rig.Rig, p *alloc.Pool) {
			proceed := r.Stall(r.Q1)
			sleeping := rig.Start(func() error { return p.Sleep(r.Patient(), alloc.DropContents) })
			g, err := r.Q2.BeginCapture()
			r.OK(err)
			proceed()
			require.ErrorIs(r.T, sleeping.Err(), alloc.ErrCapturing)
			r.OK(errors.Join(g.End(), g.Close()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				p := r.Pool(alloc.PoolOptions{})
				r.OK(r.Q1.Fill(r.Request(alloc.Request{Queue: r.Q1, Size: 64 * mib, Pool: p}), 1))
				fail(r, p)
				r.OK(p.Sleep(r.Patient(), alloc.DropContents))
				assert.Zero(t, r.Held())
			})
		})
	}
}

func TestSleepStopsAGraphThatHasCapturedAClosedGraphOfTheGroup(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		p := r.Pool(alloc.PoolOptions{})
		group, err := r.NewGraphGroup(alloc.GraphGroupOptions{ResultsInScratch: true})
		r.OK(err)
		inner, err := group.DeclareCapture(r.Q1)
		r.OK(err)
		temporary := r.Buffer(r.Q1, 32*mib)
		r.OK(errors.Join(r.Free(temporary), inner.End(), inner.Use(r.Q1)))
		other, err := group.BeginCapture(r.Q1)
		r.OK(err)
		result := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: p})
		r.OK(other.End())
		require.True(t, rig.Overlap(temporary, result))

		outer, err := r.Q1.BeginCapture()
		r.OK(err)
		r.Kernel(r.Q1, temporary, alloctest.Write, 1) // the launch of inner
		r.OK(errors.Join(inner.Close(), outer.End(), outer.Launch(r.Q1)))
		r.OK(p.Sleep(r.Patient(), alloc.DropContents))
		assert.ErrorIs(t, outer.Launch(r.Q1), alloc.ErrAsleep)
	})
}

func TestFailureOfASleepLosesNoScratch(t *testing.T) {
	req := alloc.Request{Size: 64 * mib}
	for name, takeRoom := range map[string]func(*rig.Rig) error{
		"Alloc":       func(r *rig.Rig) error { return rig.ErrOf(r.AllocWith(r.Patient(), req)) },
		"NewGrowable": func(r *rig.Rig) error { return rig.ErrOf(r.NewGrowable(r.Patient(), req, gib)) },
		"NewPool": func(r *rig.Rig) error {
			return rig.ErrOf(r.NewPool(r.Patient(), alloc.PoolOptions{Budget: req.Size, Guaranteed: true}))
		},
		"Trim":     func(r *rig.Rig) error { return r.Trim(r.Patient()) },
		"TrimTo":   func(r *rig.Rig) error { return r.TrimTo(r.Patient(), req.Size) },
		"SetLimit": func(r *rig.Rig) error { return r.SetLimit(r.Patient(), req.Size) },
		"SetLimit beside a guarantee": func(r *rig.Rig) error {
			r.Guarantee(16 * mib) // small enough to leave the scratch where it is
			return r.SetLimit(r.Patient(), req.Size)
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
				g, err := r.Q1.BeginCapture()
				r.OK(err)
				r.Drop(r.Take(r.Q1, 100*mib))
				r.OK(g.End())
				mend := r.Break(rig.ErrInjected, "FreePage")
				require.ErrorIs(t, r.Sleep(r.Patient(), alloc.DropContents), rig.ErrInjected)
				mend()
				r.OK(errors.Join(g.Close(), takeRoom(r)))
				require.LessOrEqual(t, r.Held(), req.Size)
			})
		})
	}
}

func TestWakeThatNeedsNoMemoryIsNotRefused(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		r.Drop(r.Take(r.Q1, 16*mib))
		r.OK(errors.Join(g.End(), r.Sleep(r.Patient(), alloc.DropContents), g.Close()))
		r.Take(r.Q1, 64*mib)
		r.OK(r.SetLimit(r.Patient(), 32*mib))
		assert.NoError(t, r.Wake(r.Patient()))
	})
}

func TestOrderDeclaredGraphBesideASleepingPoolKeepsItsScratchForItsLaunch(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(_ *testing.T, r *rig.Rig) {
		p := r.Pool(alloc.PoolOptions{})
		untouched := r.Request(alloc.Request{Queue: r.Q1, Pool: p, Size: 2 * mib})
		g, err := r.Q1.DeclareCapture()
		r.OK(err)
		scratch := r.Buffer(r.Q1, 100*mib)
		r.Drop(scratch)
		r.OK(errors.Join(g.Retain(untouched), g.End(), g.Use(r.Q1), p.Sleep(r.Patient(), alloc.DropContents)))
		r.Kernel(r.Q1, scratch, alloctest.Write, 1) // the program's own launch
		r.OK(g.Close())
		r.Take(r.Q2, 100*mib)
	})
}

func TestLivenessGraphThatIsClosedTiesNoSleeperToLaterWork(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		p := r.Pool(alloc.PoolOptions{})
		buf := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: p})
		g, err := r.Q1.DeclareCapture()
		r.OK(errors.Join(err, g.Retain(buf), g.End(), g.Use(r.Q2), p.Sleep(r.Patient(), alloc.DropContents)))
		r.Stall(r.Q2)
		r.OK(errors.Join(r.Sim.Launch(r.Q2.Native()), g.Close(), p.Wake(r.Patient()), r.Free(buf)))
		r.OK(errors.Join(rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 64 * mib})), r.Q1.Synchronize(r.Patient())))
	})
}

func TestWakeNeedsNoRoomForAFreedBufferOfAGraphThatClosedWhileItSlept(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		p := r.Pool(alloc.PoolOptions{})
		r.Request(alloc.Request{Queue: r.Q1, Size: 16 * mib, Pool: p})
		g, err := r.Q1.DeclareCapture()
		r.OK(err)
		buf := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: p})
		r.OK(errors.Join(g.End(), g.Use(r.Q2), p.Sleep(r.Patient(), alloc.KeepContents)))
		next, err := r.Q2.BeginCapture()
		r.OK(errors.Join(err, g.Close(), next.End(), r.Free(buf)))
		r.Buffer(r.Q1, 32*mib)
		r.OK(p.Wake(r.Patient()))
	})
}

func TestSleepBesideACaptureWaitsForACheckThatHasFailed(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Debug: alloc.DebugGuards}}, func(t *testing.T, r *rig.Rig) {
		buf := r.Buffer(r.Q1, 4*mib)
		r.OK(r.Q1.Synchronize(r.Patient()))
		copied := r.BlockNext("Stream.Copy")
		first := rig.Start(func() error { return r.Sleep(r.Patient(), alloc.DropContents) })
		r.FailNext(1, rig.ErrInjected, "Mark.Wait")
		copied()
		require.ErrorIs(t, first.Err(), rig.ErrInjected)
		r.Kernel(r.Q1, buf, alloctest.Write, 1)
		release := r.Stall(r.Q1)
		second := rig.Start(func() error { return r.Sleep(r.Patient(), alloc.DropContents) })
		g, err := r.Q2.BeginCapture()
		r.OK(err)
		release()
		require.ErrorIs(t, second.Err(), alloc.ErrCapturing)
		r.OK(g.Close())
		assert.Zero(t, r.Trimmed())
	})
}
