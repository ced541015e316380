package proof

// Buffers are freed while a Sleep or a Wake is at work on them.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestCallbackEvictsOnlyAsManyWakingBuffersAsTheWakeLacks(t *testing.T) {
	for name, victim := range map[string]func(n int) int{"oldest": func(int) int { return 0 }, "newest": func(n int) int { return n - 1 }} {
		for _, contents := range []alloc.Contents{alloc.KeepContents, alloc.DropContents} {
			t.Run(fmt.Sprint(name, "/", contents), func(t *testing.T) {
				rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
					cache := r.TakeAll(r.Q1, 4*mib)
					r.OK(r.Sleep(r.Patient(), contents))
					r.Buffer(r.Q2, 16*mib)
					r.Stall(r.Q1) // its work cannot touch what sleeps
					r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
						i := victim(len(cache))
						r.Drop(cache[i])
						cache = slices.Delete(cache, i, i+1)
						return true
					})
					failures := r.Stats().Failures
					r.OK(r.Wake(r.Patient()))
					assert.Len(t, cache, 12)
					assert.Equal(t, failures, r.Stats().Failures)
				})
			})
		}
	}
}

func TestCallbackEvictsOnlyAsManyBuffersAsTheSleepLacksHostMemoryFor(t *testing.T) {
	for name, victim := range map[string]func(n int) int{"oldest": func(int) int { return 0 }, "newest": func(n int) int { return n - 1 }} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, HostLimit: 32 * mib}}, func(t *testing.T, r *rig.Rig) {
				cache := r.TakeAll(r.Q1, 4*mib)
				for _, buf := range cache {
					r.OK(r.Q1.Fill(buf, 7))
				}
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					r.Stall(r.Q1) // its later work cannot touch what sleeps
					i := victim(len(cache))
					r.Drop(cache[i])
					cache = slices.Delete(cache, i, i+1)
					return true
				})
				r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
				assert.Len(t, cache, 8)
				assert.Zero(t, r.Held())
				r.OK(r.Wake(r.Patient()))
				for _, buf := range cache {
					r.Kernel(r.Q2, buf, alloctest.Expect, 7)
				}
			})
		})
	}
}

func TestOrderBufferThatIsFreedDuringASleepIsNotReusedUnderItsCopy(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf := r.Take(r.Q1, 64*mib)
		proceed := r.BlockNext("Stream.Copy")
		sleep := rig.Start(func() error { return r.Sleep(r.Patient(), alloc.KeepContents) })
		r.Drop(buf)
		require.ErrorIs(t, rig.ErrOf(r.Try(r.Q2, 64*mib)), alloc.ErrOutOfMemory)
		proceed()
		r.OK(sleep.Err())
	})
}

func TestSleepLeavesAnotherPoolResidentUntilItsWorkHasFinished(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Residency: true}}, func(t *testing.T, r *rig.Rig) {
		busy, idle := r.Pool(alloc.PoolOptions{}), r.Pool(alloc.PoolOptions{})
		release := r.Stall(r.Q1)
		r.Kernel(r.Q1, r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: busy}), alloctest.Write, 1)
		sleep := rig.Start(func() error { return busy.Sleep(r.Patient(), alloc.KeepContents) })
		r.OK(idle.Sleep(r.Patient(), alloc.KeepContents))
		assert.Equal(t, r.Held(), r.Sim.Stats().Resident)
		release()
		r.OK(sleep.Err())
		assert.Zero(t, r.Sim.Stats().Resident)
	})
}

func TestSleepOfAPoolLeavesAChunkResidentUnderTheWorkOfAFreedBuffer(t *testing.T) {
	wired := rig.Setup{Sim: alloctest.SimOptions{Residency: true}}
	each(t, wired, map[string]bool{"submitted": false, "behind a hold": true}, func(t *testing.T, r *rig.Rig, held bool) {
		p := r.Pool(alloc.PoolOptions{})
		r.Request(alloc.Request{Queue: r.Q1, Size: 8 * mib, Pool: p})
		if r.Stall(r.Q2); held {
			release, err := r.Q2.Hold()
			r.OK(err)
			defer release()
		}
		r.Drop(r.Take(r.Q2, 8*mib))
		r.OK(p.Sleep(r.Patient(), alloc.KeepContents))
		assert.Equal(t, r.Held(), r.Sim.Stats().Resident)
	})
}

func TestSleepLeavesTheStagingOfAnUploadToAPeerAwake(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Residency: true}}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		peer.Drop(peer.Take(peer.Q1, kib))
		buf := peer.Buffer(peer.Q1, kib)
		proceed := r.BlockNext("Stream.Wait") // for the earlier owner, with the piece staged
		upload := rig.Start(func() error { return r.Q1.Upload(r.Patient(), buf, make([]byte, kib)) })
		sleep := rig.Start(func() error { return r.Sleep(r.Patient(), alloc.KeepContents) })
		proceed()
		assert.NoError(t, errors.Join(upload.Err(), sleep.Err()))
	})
}

func TestGuaranteeKeepsTheRoomOfABufferThatIsFreedWhileItWakes(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		req, fragmented := alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: r.Guarantee(32 * mib)}, r.Guarantee(16*mib)
		g, err := r.NewGrowable(r.Patient(), req, req.Size)
		r.OK(err)
		var gaps []alloc.Buffer
		for range 16 { // half a page each
			r.Request(alloc.Request{Queue: r.Q1, Size: mib, Pool: fragmented})
			gaps = append(gaps, r.Buffer(r.Q1, mib))
		}
		r.Drop(gaps...)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Request(alloc.Request{Queue: r.Q2, Size: 80 * mib, Whole: true})
		proceed := r.BlockNext("Map")
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		r.Drop(g.Buffer())
		proceed()
		require.ErrorIs(t, wake.Err(), alloc.ErrOutOfMemory)
		assert.NoError(t, rig.ErrOf(r.NewGrowable(r.Patient(), req, req.Size)))
	})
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

func TestOrderBufferThatIsFreedDuringAWakeIsNotReusedUnderItsCopy(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		buf := r.Take(r.Q1, 64*mib)
		r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
		proceed := r.BlockNext("Mark.Wait")
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		r.Drop(buf)
		r.Take(r.Q2, 64*mib)
		proceed()
		r.OK(wake.Err())
	})
}

func TestLivenessWakeWaitsForNoQueueOnceAFreeOfItsOwnMakesRoom(t *testing.T) {
	for name, victim := range map[string]int{"woken": 0, "waking": 1} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				bufs := r.TakeAll(r.Q1, 32*mib)
				r.OK(r.Sleep(r.Patient(), alloc.DropContents))
				r.Stall(r.Q2)
				r.Drop(r.Take(r.Q2, 32*mib))
				wake := rig.Start(func() error { return r.Wake(r.Patient()) })
				require.True(t, wake.Blocked())
				r.Drop(bufs[victim])
				assert.NoError(t, wake.Err())
			})
		})
	}
}

func TestLivenessWakeStopsWaitingForThePageOfABufferThatIsFreed(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		sleeper, gap := r.Take(r.Q1, 3*mib), r.Take(r.Q1, 7*mib)
		r.Take(r.Q1, 2*mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Stall(r.Q2)
		x, _, y, _ := r.Take(r.Q2, 4*mib), r.Take(r.Q2, 2*mib), r.Take(r.Q2, 4*mib), r.Take(r.Q2, 2*mib)
		r.Drop(x, y, gap)
		r.Take(r.Q2, 7*mib) // moves a page with the work of Q2 under the end of the sleeper
		wake := rig.Start(func() error { return r.Wake(r.Patient()) })
		require.True(t, wake.Blocked())
		r.Drop(sleeper)
		assert.NoError(t, wake.Err())
	})
}

func TestLivenessWakeKeepsNoChunkThatWasFreedBeforeIt(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		r.Take(r.Q1, 32*mib)
		whole := r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true})
		r.OK(errors.Join(r.Use(r.Peer().Q1, whole), r.Sleep(r.Patient(), alloc.KeepContents)))
		r.Take(r.Q1, 32*mib)
		r.OK(errors.Join(r.Free(whole), r.Wake(r.Patient())))
	})
}

func TestCallbackMakesRoomForAWakeByClosingSleepingGraphs(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		var graphs []*alloc.Graph
		for range 8 {
			g, err := r.Q1.BeginCapture()
			r.OK(err)
			r.Drop(r.Take(r.Q1, 16*mib))
			r.OK(g.End())
			graphs = append(graphs, g)
		}
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		r.Buffer(r.Q2, 80*mib)
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			oldest := graphs[0]
			graphs = graphs[1:]
			return oldest.Close() == nil
		})
		r.OK(r.Wake(r.Patient()))
		assert.Len(t, graphs, 3)
	})
}

func TestLivenessWakeWaitsForNoUserOfTheGraphsThatAreEvicted(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q1, Size: 32 * mib, Pool: r.Pool(alloc.PoolOptions{})}
		producer, err := r.Q1.BeginCapture()
		r.OK(err)
		first := r.Request(req)
		r.OK(errors.Join(producer.End(), producer.Use(r.Q2)))
		r.Request(req)
		consumer, err := r.Q1.BeginCapture()
		r.OK(errors.Join(err, consumer.Retain(first), consumer.End(), req.Pool.Sleep(r.Patient(), alloc.DropContents)))
		r.Buffer(r.Q1, 32*mib)
		r.Stall(r.Q2)
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			return errors.Join(producer.Close(), consumer.Close(), r.Free(first)) == nil
		})
		r.OK(req.Pool.Wake(r.Patient()))
	})
}

func TestOrderedFreeOfASleeperDropsItsContentsBehindNoHold(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		buf := r.Take(r.Q1, 8*mib)
		r.OK(r.Sleep(r.Patient(), alloc.KeepContents))
		release, err := r.Q1.Hold()
		r.OK(errors.Join(err, r.FreeOrdered(r.Q1, buf, alloc.Order{})))
		defer release()
		synctest.Wait()
		assert.Zero(t, r.Stats().Host.Live)
	})
}

func TestCloseWaitsForNoPeerBehindTheSkippedFreeOfASleeper(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, buf, gate := r.Peer(), r.Take(r.Q1, 8*mib), r.NewTimeline()
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		peer.Stall(peer.Q1)
		r.OK(errors.Join(r.Q1.WaitFor(gate.At(1)), relay(peer.Q1, r.Q1), r.FreeOrdered(r.Q1, buf, alloc.Order{})))
		gate.Fail(rig.ErrInjected)
		synctest.Wait()
		assert.NoError(t, r.Shutdown(r.Patient()))
	})
}

func TestCallbackMayEvictSleepersBeforeTheBufferThatMakesRoom(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		cache := r.TakeAll(r.Q1, 8*mib)
		r.OK(r.Sleep(r.Patient(), alloc.DropContents))
		evictInTurn(r, append(cache, r.Take(r.Q1, 64*mib))...)
		r.Take(r.Q1, 8*mib)
	})
}

func TestLivenessWakeEndsWithItsContextBehindARelease(t *testing.T) {
	for name, wired := range map[string]bool{"pages": false, "residency set": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Residency: wired}}, func(t *testing.T, r *rig.Rig) {
				r.Take(r.Q1, 8*mib)
				r.OK(r.Sleep(r.Patient(), alloc.DropContents))
				r.Drop(r.Request(alloc.Request{Queue: r.Q2, Size: 8 * mib, Whole: true}))
				proceed := r.BlockNext("FreeChunk")
				trim := rig.Start(func() error { return r.Trim(r.Patient()) })
				err := r.Wake(r.Briefly())
				proceed()
				if r.OK(trim.Err()); wired { // the buffers are awake, and their chunks follow
					r.OK(err)
					synctest.Wait()
					assert.Equal(t, r.Held(), r.Sim.Stats().Resident)
				} else {
					require.ErrorIs(t, err, context.DeadlineExceeded)
					assert.NoError(t, r.Wake(r.Patient()))
				}
			})
		})
	}
}
