package proof

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// keepBusy leaves q a backlog of n launches that each take so long, and need nothing more from the program.
func keepBusy(r *rig.Rig, q *alloc.Queue, n int, each time.Duration) {
	line := r.NewTimeline()
	r.OK(q.WaitFor(line.At(1)))
	for range n {
		r.OK(q.Submit(func() error { time.Sleep(each); return nil }))
	}
	r.OK(line.Signal(1))
}

func TestLivenessRequestWaitsForWorkThatIsAboutToBeSubmitted(t *testing.T) {
	for name, free := range map[string]func(*rig.Rig, alloc.Buffer){
		"Free": func(r *rig.Rig, buf alloc.Buffer) {
			keepBusy(r, r.Q1, 1, time.Millisecond)
			r.Drop(buf)
		},
		"FreeOrdered": func(r *rig.Rig, buf alloc.Buffer) {
			keepBusy(r, r.Q1, 1, time.Millisecond)
			r.OK(r.FreeOrdered(r.Q1, buf, alloc.Order{}))
		},
		"retained by a graph": func(r *rig.Rig, buf alloc.Buffer) {
			g, err := r.Q1.BeginCapture()
			r.OK(errors.Join(err, r.Q1.Fill(buf, 1), r.Free(buf), g.End()))
			keepBusy(r, r.Q1, 1, time.Millisecond)
			r.OK(errors.Join(g.Launch(r.Q1), g.Close()))
		},
		"behind another queue's event": func(r *rig.Rig, buf alloc.Buffer) {
			keepBusy(r, r.Q2, 1, time.Millisecond)
			r.OK(relay(r.Q2, r.Q1))
			r.Drop(buf)
		},
		"behind another queue's launch": func(r *rig.Rig, buf alloc.Buffer) {
			g, err := r.Q1.BeginCapture()
			r.OK(errors.Join(err, g.End()))
			keepBusy(r, r.Q2, 1, time.Millisecond)
			r.OK(errors.Join(g.Launch(r.Q2), g.Launch(r.Q1), g.Close()))
			r.Drop(buf)
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				req := alloc.Request{Queue: r.Q1, Size: 64 * mib, Pool: r.Pool(alloc.PoolOptions{Budget: 64 * mib})}
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					return assert.Fail(t, "there is no need to evict")
				})
				for _, req.Wait = range []bool{false, true} {
					buf := r.Request(req)
					start := time.Now()
					free(r, buf)
					r.Drop(r.Request(req))
					assert.Equal(t, time.Millisecond, time.Since(start))
				}
			})
		})
	}
}

func TestLivenessUploadWaitsForPiecesThatAreAboutToBeSubmitted(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: mib}}, func(t *testing.T, r *rig.Rig) {
		keepBusy(r, r.Q1, 1, time.Millisecond)
		assert.NoError(t, r.Q1.Upload(r.Patient(), r.Buffer(r.Q1, 8*mib), make([]byte, 8*mib)))
	})
}

func TestLivenessRequestGivesUpOnWorkThatNeedsTheProgram(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf, line, proceed := r.Buffer(r.Q1, 64*mib), r.NewTimeline(), make(chan struct{})
		defer close(proceed)
		r.OK(errors.Join(r.Q1.WaitFor(line.At(1)), r.Q1.Submit(func() error {
			<-proceed
			return nil
		}), r.Free(buf)))
		refusedAfter := func() time.Duration {
			start := time.Now()
			assert.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q2, 64*mib)), alloc.ErrOutOfMemory)
			return time.Since(start)
		}
		assert.Zero(t, refusedAfter(), "the point is not reached")
		r.OK(line.Signal(1))
		assert.Less(t, refusedAfter(), time.Second)
	})
}

func TestLivenessOrderedAllocationsDoNotWaitForEachOthersWorker(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		line, start := r.NewTimeline(), time.Now()
		for _, q := range []*alloc.Queue{r.Q1, r.Q2} {
			buf := r.Buffer(q, 32*mib)
			r.OK(rig.ErrOf(r.AllocOrdered(alloc.Request{Queue: q, Size: 64 * mib}, after(line.At(1)))))
			r.OK(r.FreeOrdered(q, buf, alloc.Order{}))
		}
		r.OK(line.Signal(1))
		assert.ErrorIs(t, r.Q1.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
		assert.ErrorIs(t, r.Q2.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
		assert.Zero(t, time.Since(start))
	})
}

func TestLivenessRequestWaitsForNoOrderedFreeOfAnotherPool(t *testing.T) {
	rig.EachSim(t, rig.Limited(512*mib), func(t *testing.T, r *rig.Rig) {
		pool, other := r.Pool(alloc.PoolOptions{Budget: 64 * mib}), r.Buffer(r.Q2, mib)
		var cache []alloc.Buffer
		for range 32 {
			cache = append(cache, r.Request(alloc.Request{Queue: r.Q1, Size: 2 * mib, Pool: pool}))
		}
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			oldest := cache[0]
			cache = cache[1:]
			return r.Free(oldest) == nil
		})
		keepBusy(r, r.Q2, 1000, 10*time.Millisecond)
		r.OK(r.FreeOrdered(r.Q2, other, alloc.Order{})) // not of the pool
		start := time.Now()
		r.OK(rig.ErrOf(pool.Alloc(r.Q1, 64*mib)))
		assert.Zero(t, time.Since(start))
	})
}

func TestLivenessUploadWaitsForWorkersOnlyOnce(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		// Gaps between GPUFirst buffers are no room for staging.
		var first []alloc.Buffer
		for range 64 {
			first = append(first, r.Request(alloc.Request{Queue: r.Q1, Size: mib, Kind: alloc.HostVisible, GPUFirst: true}))
		}
		for i := 0; i < 64; i += 2 {
			r.Drop(first[i])
		}
		dst, other := r.Buffer(r.Q1, 8*mib), r.Buffer(r.Q2, mib)
		keepBusy(r, r.Q2, 300, 10*time.Millisecond)
		r.Drop(other) // device-local, of no use to the upload
		start := time.Now()
		assert.ErrorIs(t, r.Q1.Upload(r.Patient(), dst, make([]byte, 8*mib)), alloc.ErrOutOfMemory)
		assert.LessOrEqual(t, time.Since(start), 250*time.Millisecond)
	})
}

func TestLivenessBudgetThatComesBackEndsTheWaitForWorkers(t *testing.T) {
	rig.EachSim(t, rig.Limited(512*mib), func(t *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q2, Size: 64 * mib, Pool: r.Pool(alloc.PoolOptions{Budget: 64 * mib})}
		buf := r.Request(req)
		keepBusy(r, r.Q1, 1, time.Second) // unrelated
		keepBusy(r, r.Q2, 1, time.Millisecond)
		r.OK(r.FreeOrdered(r.Q2, buf, alloc.Order{}))
		start := time.Now()
		r.Request(req)
		assert.Equal(t, time.Millisecond, time.Since(start))
	})
}

func TestLivenessRequestWaitsForAnOrderedAllocationThatHasJustGotRoom(t *testing.T) {
	rig.EachSim(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		small, large := r.Buffer(r.Q2, 32*mib), r.Buffer(r.Q1, 96*mib)
		r.OK(rig.ErrOf(r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 32 * mib, Wait: true}, alloc.Order{})))
		r.OK(r.FreeOrdered(r.Q1, large, alloc.Order{}))
		synctest.Wait()
		r.Drop(small) // from here on the ordered allocation has room
		assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 96*mib)))
	})
}

func TestLivenessWaitForTheGPULeavesTheWorkersTheirTime(t *testing.T) {
	for name, heldBack := range map[string]bool{"submitted": false, "held back": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				one, two, line := r.Take(r.Q1, 62*mib), r.Buffer(r.Q2, 2*mib), r.NewTimeline()
				time.AfterFunc(300*time.Millisecond, r.Stall(r.Q1))
				if heldBack {
					keepBusy(r, r.Q1, 1, time.Millisecond)
				}
				r.OK(r.Q1.Signal(line.At(1)))
				r.Drop(one)
				r.OK(errors.Join(r.Q2.WaitFor(line.At(1)), r.Q2.Submit(func() error { time.Sleep(time.Millisecond); return nil })))
				r.Drop(two)
				assert.NoError(t, rig.ErrOf(r.Alloc(r.Queue(), 64*mib)))
			})
		})
	}
}

func TestLivenessSlowWorkIsAwaitedOnlyOnce(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf := r.Buffer(r.Q1, 64*mib)
		keepBusy(r, r.Q1, 1, 10*time.Second)
		keepBusy(r, r.Q2, 1, 10*time.Second)
		r.Drop(buf)
		assert.ErrorIs(t, rig.ErrOf(r.Alloc(nil, 64*mib)), alloc.ErrOutOfMemory)
		start := time.Now()
		assert.ErrorIs(t, rig.ErrOf(r.Alloc(nil, 64*mib)), alloc.ErrOutOfMemory)
		assert.Zero(t, time.Since(start))
	})
}

func TestLivenessRequestWaitsForAWorkerWhosePointHasFailed(t *testing.T) {
	for name, points := range map[string]int{"alone": 1, "beside an unreached one": 2} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				buf, one, two := r.Buffer(r.Q1, 64*mib), r.NewTimeline(), r.NewTimeline()
				r.OK(r.Q1.WaitFor([]alloc.Point{one.At(1), two.At(1)}[:points]...))
				r.Drop(buf)
				synctest.Wait()
				one.Fail(nil)
				assert.NoError(t, rig.ErrOf(r.Alloc(r.Q2, 64*mib)))
			})
		})
	}
}

func TestLivenessFreesOfOthersDoNotProlongTheWaitForWorkers(t *testing.T) {
	rig.EachSim(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 256 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Buffer(r.Q2, 256) // keeps the other goroutine's requests warm
		buf := r.Buffer(r.Q1, 192*mib)
		keepBusy(r, r.Q1, 1, 10*time.Second)
		r.Drop(buf)
		r.Sim.SetHook(func(method string) error {
			if method == "NewChunk" || method == "NewPage" {
				time.Sleep(time.Millisecond)
			}
			return nil
		})
		taking := rig.Start(func() error { return rig.ErrOf(r.Alloc(nil, 128*mib)) })
		for start := time.Now(); time.Since(start) < 2*time.Second; time.Sleep(700 * time.Microsecond) {
			r.Drop(r.Buffer(r.Q2, 256))
		}
		assert.False(t, taking.Blocked())
		assert.ErrorIs(t, taking.Err(), alloc.ErrOutOfMemory)
	})
}
