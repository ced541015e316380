package proof

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// midway begins a Sleep or a Wake of p, which is between two parts until proceed is called.
// It runs the preparations just before that call.
func midway(r *rig.Rig, p *alloc.Pool, wakes bool, preparations ...func()) (call *rig.Call, proceed func()) {
	if wakes {
		r.OK(p.Sleep(r.Patient(), alloc.KeepContents))
	}
	for _, prepare := range preparations {
		prepare()
	}
	if wakes {
		proceed = r.BlockNext("Stream.Copy", "Copy")
		return rig.Start(func() error { return p.Wake(r.Patient()) }), proceed
	}
	release := r.BlockNext("FreePage")
	call = rig.Start(func() error { return p.Sleep(r.Patient(), alloc.KeepContents) })
	proceed = r.BlockNext("Mark.Wait", "Mark.Done") // the copy of the second part takes a while
	release()
	require.True(r.T, call.Blocked())
	return call, proceed
}

func TestGuaranteeHoldsWhileAnotherPoolSleepsOrWakes(t *testing.T) {
	for name, wakes := range map[string]bool{"sleeps": false, "wakes": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
				shifting, other := r.Guarantee(128*mib), r.Guarantee(128*mib)
				r.OK(rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: shifting}, gib)))
				cache, err := r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q2, Size: 2 * mib, Pool: other}, gib)
				r.OK(err)
				call, proceed := midway(r, shifting, wakes)
				growing := rig.Start(func() error { return cache.Grow(r.Patient(), 128*mib) })
				proceed()
				r.OK(call.Err())
				assert.NoError(t, growing.Err())
			})
		})
	}
}

func TestGuaranteeKeepsItsIdlePagesWhileAPoolWithoutOneSleepsOrWakes(t *testing.T) {
	for name, wakes := range map[string]bool{"sleeps": false, "wakes": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
				job, model := r.Guarantee(128*mib), r.Pool(alloc.PoolOptions{})
				r.Request(alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: model})
				call, proceed := midway(r, model, wakes, func() {
					r.Drop(r.Request(alloc.Request{Queue: r.Q2, Size: 128 * mib, Pool: job}))
					r.OK(r.Q2.Synchronize(r.Patient()))
				})
				rival := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q2, 128*mib)) })
				owed := rig.Start(func() error { return rig.ErrOf(job.Alloc(r.Q2, 128*mib)) })
				proceed()
				r.OK(call.Err())
				assert.NoError(t, owed.Err(), "the rival got %v", rival.Err())
			})
		})
	}
}

func TestGuaranteesWakeTogether(t *testing.T) {
	rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
		pools := []*alloc.Pool{r.Guarantee(128 * mib), r.Guarantee(128 * mib)}
		for _, p := range pools {
			r.OK(rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Size: 128 * mib, Pool: p}, gib)))
			r.OK(p.Sleep(r.Patient(), alloc.DropContents))
		}
		proceed := r.BlockNext("NewPage")
		first := rig.Start(func() error { return pools[0].Wake(r.Patient()) })
		second := rig.Start(func() error { return pools[1].Wake(r.Patient()) })
		proceed()
		assert.NoError(t, errors.Join(first.Err(), second.Err()))
	})
}

func TestLivenessRequestWithRoomIsServedWhileAGuaranteeSleepsOrWakes(t *testing.T) {
	for name, wakes := range map[string]bool{"sleeps": false, "wakes": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
				p := r.Guarantee(128 * mib)
				r.Request(alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: p})
				call, proceed := midway(r, p, wakes)
				taking := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q2, 100*mib)) })
				proceed()
				r.OK(call.Err())
				assert.NoError(t, taking.Err())
			})
		})
	}
}

func TestCallbacksOfTwoRequestsPutOnePoolToSleep(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		cache := r.Pool(alloc.PoolOptions{})
		proceed := r.Stall(r.Q1)
		r.OK(r.Q1.Fill(r.Request(alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: cache}), 1))
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			err := cache.Sleep(ctx, alloc.DropContents)
			assert.NoError(t, err)
			return true
		})
		take := func() error { return rig.ErrOf(r.Alloc(r.Q2, 32*mib)) }
		first, second := rig.Start(take), rig.Start(take)
		proceed()
		assert.NoError(t, errors.Join(first.Err(), second.Err()))
	})
}

// The callback guards its cache with a lock, and puts a pool to sleep under it.
func TestCallbackWithALockSleepsAPoolThatIsWaking(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		model := r.Pool(alloc.PoolOptions{})
		r.Request(alloc.Request{Queue: r.Q1, Size: 64 * mib, Pool: model})
		r.OK(model.Sleep(r.Patient(), alloc.DropContents))
		r.Buffer(r.Q1, 128*mib)
		lock := make(chan struct{}, 1) // a sync.Mutex, but one that the bubble can see
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			lock <- struct{}{}
			defer func() { <-lock }()
			time.Sleep(time.Millisecond) // choosing a victim
			assert.ErrorIs(t, model.Sleep(ctx, alloc.DropContents), alloc.ErrInvalid)
			return false
		})
		taking := rig.Start(func() error { return rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 32 * mib})) })
		waking := rig.Start(func() error { return model.Wake(r.Patient()) })
		assert.ErrorIs(t, taking.Err(), alloc.ErrOutOfMemory)
		assert.ErrorIs(t, waking.Err(), alloc.ErrOutOfMemory)
	})
}

// Two allocators share a GPU, and each one's callback puts the other to sleep. No lock is involved.
func TestCallbacksOfTwoWakesSleepEachOthersAllocator(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		both := []*rig.Rig{r, r.Over(r.Sim, alloc.Options{})}
		for _, x := range both {
			x.Buffer(x.Q1, 512*mib)
			x.OK(x.Sleep(x.Patient(), alloc.DropContents))
		}
		for _, x := range both {
			x.Request(alloc.Request{Queue: x.Q1, Size: 384 * mib})
		}
		var slept [2]error
		var wakes []*rig.Call
		for i, x := range both {
			x.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
				time.Sleep(time.Millisecond)
				slept[i] = both[1-i].Sleep(ctx, alloc.DropContents)
				return slept[i] == nil
			})
			wakes = append(wakes, rig.Start(func() error { return x.Wake(x.Patient()) }))
		}
		woke := errors.Join(wakes[0].Err(), wakes[1].Err())
		assert.NotErrorIs(t, woke, context.DeadlineExceeded)
		assert.ErrorIs(t, errors.Join(slept[:]...), alloc.ErrInvalid)
	})
}

func TestWakeFitsWhileABatchKeepsAPageOfAGuarantee(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		neighbour := r.Buffer(r.Q1, mib)
		r.Request(alloc.Request{Queue: r.Q2, Size: 3 * mib, Pool: r.Guarantee(3 * mib)})
		r.Buffer(r.Q2, 60*mib)
		r.OK(r.Q1.BeginBatch(nil))
		r.Drop(neighbour)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		assert.NoError(t, r.Wake(r.Patient()))
		r.OK(r.Q1.EndBatch())
	})
}

func TestLimitIsRefusedWhileAWakeMapsAFreedBuffer(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		buf := r.Buffer(r.Q1, 32*mib)
		r.Guarantee(32 * mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		proceed := r.BlockNext("Map")
		waking := rig.Start(func() error { return r.Wake(r.Patient()) })
		r.Drop(buf)
		assert.ErrorIs(t, r.SetLimit(r.Briefly(), 48*mib), context.DeadlineExceeded)
		proceed()
		r.OK(waking.Err())
	})
}

func TestFailureToCreateEventsInASleepOrAWakeStopsNothing(t *testing.T) {
	for name, contents := range map[string]alloc.Contents{"kept": alloc.KeepContents, "dropped": alloc.DropContents} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				buf, streams := r.Buffer(r.Q1, 8*mib), r.Sim.Stats().Streams
				r.OK(errors.Join(r.Q1.Fill(buf, 7), r.Q1.Synchronize(r.Patient())))
				for _, shift := range []func() error{
					func() error { return r.Sleep(r.Patient(), contents) },
					func() error { return r.Wake(r.Patient()) },
				} {
					mend := r.Break(alloc.ErrOutOfMemory, "Stream.NewMark")
					require.NotErrorIs(t, shift(), alloc.ErrDeviceLost)
					mend()
					r.OK(shift())
				}
				if contents == alloc.KeepContents {
					r.Holds(r.Q1, buf, 7)
				}
				r.Trimmed()
				r.Sim.FinishAll()
				r.Trimmed()
				assert.Equal(t, streams, r.Sim.Stats().Streams)
			})
		})
	}
}

func TestCallbackPutsAPoolToSleepWhoseWakeHasASlowLogger(t *testing.T) {
	logger := slog.New(slog.NewTextHandler(io.Discard, &slog.HandlerOptions{Level: slowLevel{}}))
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, Logger: logger}}, func(t *testing.T, r *rig.Rig) {
		model := r.Pool(alloc.PoolOptions{})
		r.Request(alloc.Request{Size: 48 * mib, Pool: model})
		r.OK(model.Sleep(r.Patient(), alloc.DropContents))
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			return assert.NoError(t, model.Sleep(ctx, alloc.DropContents))
		})
		waking := rig.Start(func() error { return model.Wake(r.Patient()) })
		r.Buffer(r.Q1, 48*mib)
		r.OK(waking.Err())
	})
}

// A slowLevel makes each call of a logger take a while.
type slowLevel struct{}

func (slowLevel) Level() slog.Level {
	time.Sleep(time.Millisecond)
	return slog.LevelError
}

func TestCloseBesideAFailedWakeReportsNoOverrun(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Debug: alloc.DebugGuards}}, func(t *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 3*mib)
		r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
		proceed := r.BlockNext("Stream.NewMark") // just before its copy
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		closing := rig.Start(r.Close)
		r.FailNext(1, rig.ErrInjected, "Stream.Copy")
		proceed()
		require.Error(t, wake.Err())
		assert.NotErrorAs(t, closing.Err(), new(*alloc.OverrunError))
	})
}
