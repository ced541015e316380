package alloc_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/host"
)

func after(p alloc.Point) alloc.Order { return alloc.Order{Wait: []alloc.Point{p}} }

func TestASkippedFreeStillWaitsForItsPoints(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q, unseen, fence := r.queue(), r.sim.NewQueue(), r.NewTimeline()
		defer r.sim.DestroyQueue(unseen)
		buf := r.alloc(q, 4*mib)
		r.ok(r.write(unseen, buf))
		must(r.AllocOrdered(alloc.Request{Queue: q, Size: 1000 * gib}, alloc.Order{}))
		r.ok(r.FreeOrdered(q, buf, after(fence.At(1))))
		assert.ErrorIs(t, q.Synchronize(t.Context()), alloc.ErrOutOfMemory)
		r.ok(r.write(q.Native(), r.alloc(q, 4*mib)))
		assert.Equal(t, 8*mib, r.live())

		r.sim.FinishAll()
		r.ok(fence.Signal(1))
		synctest.Wait()
		assert.Equal(t, 4*mib, r.live())
	})
}

func TestASkippedFreeStillWaitsForItsQueue(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		owner, user, abandoned := r.queue(), r.queue(), r.NewTimeline()
		buf := r.alloc(owner, 4*mib)
		r.ok(r.write(user.Native(), buf))
		r.ok(r.FreeOrdered(user, buf, after(abandoned.At(1))))
		abandoned.Fail(nil)
		synctest.Wait()
		assert.Zero(t, r.live())
		r.ok(r.write(owner.Native(), r.alloc(owner, 4*mib)))
	})
}

func TestAQueuedFreeIsNoLeak(t *testing.T) {
	for _, lost := range []bool{false, true} {
		eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
			r.ok(r.FreeOrdered(r.queue(), r.alloc(nil, mib), after(r.NewTimeline().At(1))))
			if lost {
				r.sim.Lose()
				assert.ErrorIs(t, r.DefaultQueue().Synchronize(t.Context()), alloc.ErrDeviceLost)
			}
			assert.NoError(t, r.Close())
		})
	}
}

func TestAFreeOnItsQueueMakesRoomForAnOrderedAllocation(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		old := r.alloc(nil, 48*mib)
		must(r.AllocOrdered(alloc.Request{Size: 24 * mib, Wait: true}, alloc.Order{}))
		buf := must(r.AllocOrdered(alloc.Request{Size: 24 * mib, Wait: true}, alloc.Order{}))
		synced := begin(func() (struct{}, error) { return struct{}{}, r.DefaultQueue().Synchronize(t.Context()) })
		assert.True(t, synced.blocked())
		r.ok(r.Free(old))
		synced.result(t)
		assert.NotZero(t, buf.Addr())
	})
}

func TestClosingAQueueKeepsWorkThatWaitsForNothing(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q, done := r.queue(), r.NewTimeline()
		buf := must(r.AllocOrdered(alloc.Request{Queue: q, Size: mib}, alloc.Order{}))
		r.ok(errors.Join(q.Fill(buf, 1), q.Signal(done.At(1)), q.Close()))
		r.ok(done.Wait(t.Context(), 1))
		r.holds(r.DefaultQueue(), buf, 1)
	})
}

func TestAFailureDoesNotOvertakeAnEarlierSignal(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q, steps, abandoned := r.queue(), r.NewTimeline(), r.NewTimeline()
		resume := r.sim.Stall(q.Native())
		r.ok(errors.Join(q.Signal(steps.At(1)), q.WaitFor(abandoned.At(1)), q.Signal(steps.At(2))))
		abandoned.Fail(nil)
		synctest.Wait()
		resume()
		assert.ErrorIs(t, steps.Wait(t.Context(), 2), context.Canceled)
		assert.NoError(t, steps.Wait(t.Context(), 1))
	})
}

func TestAFailureDoesNotOvertakeRunningWork(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		owner, user, used := r.queue(), r.queue(), r.NewTimeline()
		buf := r.alloc(owner, 4*mib)
		r.ok(r.write(user.Native(), buf))
		must(r.AllocOrdered(alloc.Request{Queue: user, Size: 1000 * gib}, alloc.Order{}))
		r.ok(errors.Join(user.Signal(used.At(1)), r.FreeOrdered(owner, buf, after(used.At(1)))))
		assert.ErrorIs(t, owner.Synchronize(t.Context()), alloc.ErrOutOfMemory)
		r.ok(r.write(owner.Native(), r.alloc(owner, 4*mib)))
	})
}

func TestAPoolFreesTheBuffersThatItIsOwed(t *testing.T) {
	for _, empty := range []func(*alloc.Pool) error{(*alloc.Pool).FreeAll, (*alloc.Pool).Close} {
		eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
			q, pool, start := r.queue(), r.pool(alloc.PoolOptions{}), r.NewTimeline()
			out := r.alloc(q, mib)
			scratch := must(r.AllocOrdered(alloc.Request{Queue: q, Size: mib, Pool: pool, Wait: true}, after(start.At(1))))
			r.ok(errors.Join(q.Fill(scratch, 7), q.Copy(out, scratch), empty(pool), start.Signal(1)))
			r.holds(q, out, 7)
			assert.Equal(t, out.Size(), r.live())
		})
	}
}

func TestCloseKeepsHostMemoryWhoseFreeWasNotDue(t *testing.T) {
	r := newRig(t, must(host.Open(0)), alloc.Options{})
	buf := r.request(alloc.Request{Size: 4 * mib, Kind: alloc.HostVisible})
	data := must(buf.Bytes())
	data[0] = 7
	r.ok(errors.Join(r.FreeOrdered(nil, buf, after(r.NewTimeline().At(1))), r.Close()))
	assert.EqualValues(t, 7, data[0])
}

func TestACaptureRefusesABufferWithNoStorage(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		buf := must(r.AllocOrdered(alloc.Request{Size: mib}, after(r.NewTimeline().At(1))))
		g := must(q.BeginCapture())
		assert.ErrorIs(t, r.Use(q, buf), alloc.ErrInvalid)
		r.ok(g.Close())
	})
}

func TestOrderedFreesLeaveQuarantine(t *testing.T) {
	eachSim(t, alloc.Options{Debug: alloc.DebugPoison, IdleTimeout: time.Second}, func(t *testing.T, r *rig) {
		for range 10 {
			buf := must(r.AllocOrdered(alloc.Request{Size: gib}, alloc.Order{}))
			r.ok(errors.Join(r.FreeOrdered(nil, buf, alloc.Order{}), r.DefaultQueue().Synchronize(t.Context())))
		}
		assert.Equal(t, gib, r.reserved())
		time.Sleep(time.Minute)
		assert.Zero(t, r.reserved())
	})
}

func TestAnEarlyFreeKeepsItsPlaceInTheQueue(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 128 * mib}, func(t *testing.T, r *rig) {
		q, start := r.queue(), r.NewTimeline()
		r.ok(q.WaitFor(start.At(1)))
		for range 8 {
			buf := must(r.AllocOrdered(alloc.Request{Queue: q, Size: 64 * mib}, alloc.Order{}))
			r.ok(errors.Join(q.Fill(buf, 1), r.Free(buf)))
		}
		r.ok(errors.Join(start.Signal(1), q.Synchronize(t.Context())))
		assert.Equal(t, 64*mib, r.reserved())
	})
}
