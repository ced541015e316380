package proof

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// evictInTurn has each call for relief free one more of the buffers, and returns how many are left.
func evictInTurn(r *rig.Rig, cache ...alloc.Buffer) (left func() int) {
	r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
		if len(cache) == 0 {
			return false
		}
		r.Drop(cache[0])
		cache = cache[1:]
		return true
	})
	return func() int { return len(cache) }
}

// Two chunks have to go, and each is freed into a new command buffer.
func TestLivenessBatchIsFlushedAgainAfterAnEviction(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib).Paged(false), func(t *testing.T, r *rig.Rig) {
		var cache []alloc.Buffer
		for range 4 {
			r.Drop(r.Take(r.Q1, 32*mib))
			cache = append(cache, r.Take(r.Q1, 20*mib))
		}
		r.OK(r.Q1.BeginBatch(func() error { return nil }))
		left := evictInTurn(r, cache...)
		r.Buffer(r.Q1, 64*mib)
		assert.Equal(t, 2, left())
		r.OK(r.Q1.EndBatch())
	})
}

func TestLivenessOneFailedWaitDoesNotEmptyTheCache(t *testing.T) {
	rig.InBubble(t, rig.Setup{Options: alloc.Options{HostLimit: 16 * mib}}, func(t *testing.T, r *rig.Rig) {
		req := alloc.Request{Queue: r.Q1, Size: 4 * mib, Kind: alloc.HostVisible}
		var cache []alloc.Buffer
		for range 4 {
			cache = append(cache, r.Request(req))
			r.Kernel(r.Q1, cache[len(cache)-1], alloctest.Read, 0)
		}
		left := evictInTurn(r, cache...)
		r.FailNext(1, rig.ErrInjected, "Mark.Wait")
		r.Request(req)
		assert.Equal(t, 2, left())
	})
}

// The first callback to run empties the cache, which makes room for both requests.
func TestCallbackThatAnotherHasForestalledFailsNoRequest(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		cached, both := r.Buffer(r.Q1, 64*mib), make(chan struct{})
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			<-both
			return r.Free(cached) == nil
		})
		request := func() error { return rig.ErrOf(r.Alloc(r.Q1, mib)) }
		first, second := rig.Start(request), rig.Start(request)
		close(both)
		assert.NoError(t, first.Err())
		assert.NoError(t, second.Err())
	})
}

func TestCallbacksOrderedAllocationDoesNotWaitBehindItsCaller(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		cached := r.Request(alloc.Request{Queue: r.Q1, Size: 48 * mib, Whole: true})
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			temporary, err := r.AllocOrdered(alloc.Request{Queue: r.Q2, Size: mib, Wait: true}, alloc.Order{})
			return assert.NoError(t, errors.Join(err, r.Q2.Synchronize(ctx), r.Free(temporary), r.Free(cached)))
		})
		assert.NoError(t, waiter(r, alloc.Request{Queue: r.Q1, Size: 32 * mib}).Err())
	})
}

// As TestCallbackIsAskedAgainAfterAFreeThatItMissed, but a budget is in the way.
func TestCallbackIsAskedAgainAfterAFreeInABudgetThatItMissed(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		pool := r.Pool(alloc.PoolOptions{Budget: 128 * mib})
		entry, scratch := r.Request(alloc.Request{Size: 64 * mib, Pool: pool}), r.Request(alloc.Request{Size: 32 * mib, Pool: pool})
		calls := 0
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			if calls++; calls == 1 {
				assert.NoError(t, r.Free(scratch)) // as another goroutine might
				return false
			}
			return r.Free(entry) == nil
		})
		assert.NoError(t, waiter(r, alloc.Request{Size: 96 * mib, Pool: pool}).Err())
	})
}

// Each call frees a buffer of the pool. Another goroutine allocates once, outside the pool and far below any limit.
func TestCallbackThatMakesRoomInABudgetIsAskedWhileOthersAllocate(t *testing.T) {
	for name, wait := range map[string]bool{"without Wait": false, "with Wait": true} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				pool, other := r.Pool(alloc.PoolOptions{Budget: 16 * mib}), make(chan struct{})
				var cache []alloc.Buffer
				for range 16 {
					cache = append(cache, r.Request(alloc.Request{Queue: r.Q1, Size: mib, Pool: pool}))
				}
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					<-other
					oldest := cache[0]
					cache = cache[1:]
					return r.Free(oldest) == nil
				})
				ctx := r.Patient()
				request := rig.Start(func() error {
					return rig.ErrOf(r.AllocWith(ctx, alloc.Request{Queue: r.Q1, Size: 8 * mib, Pool: pool, Wait: wait}))
				})
				r.Buffer(r.Q2, 32*mib)
				close(other)
				assert.NoError(t, request.Err())
			})
		})
	}
}

func TestLivenessEveryKindOfWaiterFlushesItsBatch(t *testing.T) {
	asks := map[string]func(r *rig.Rig, req alloc.Request) error{
		"ordinary": func(r *rig.Rig, req alloc.Request) error { return rig.ErrOf(r.AllocWith(r.Patient(), req)) },
		"whole": func(r *rig.Rig, req alloc.Request) error {
			req.Whole = true
			return rig.ErrOf(r.AllocWith(r.Patient(), req))
		},
		"shareable": func(r *rig.Rig, req alloc.Request) error {
			req.Shareable = true
			return rig.ErrOf(r.AllocWith(r.Patient(), req))
		},
		"growable": func(r *rig.Rig, req alloc.Request) error { return rig.ErrOf(r.NewGrowable(r.Patient(), req, gib)) },
	}
	for name, ask := range asks {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				flushes := 0
				r.OK(r.Q1.BeginBatch(func() error { flushes++; return nil }))
				r.Drop(r.Buffer(r.Q1, 48*mib))
				err := ask(r, alloc.Request{Queue: r.Q1, Size: 56 * mib, Wait: true})
				assert.NoError(t, err, "nothing else is live; the batch was flushed %d times", flushes)
				r.OK(r.Q1.EndBatch())
			})
		})
	}
}

func TestCallbackIsAskedAgainWhileItClosesGraphsOrGuarantees(t *testing.T) {
	caches := map[string]func(r *rig.Rig) func() error{
		"graphs": func(r *rig.Rig) func() error {
			g, err := r.Q1.BeginCapture()
			r.OK(err)
			r.Drop(r.Take(r.Q1, 32*mib))
			r.OK(g.End())
			return g.Close
		},
		"guarantees": func(r *rig.Rig) func() error { return r.Guarantee(32 * mib).Close },
	}
	for name, entry := range caches {
		for mode, wait := range map[string]bool{"wait": true, "nowait": false} {
			t.Run(name+"/"+mode, func(t *testing.T) {
				rig.EachSim(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
					var cache []func() error
					for range 8 {
						cache = append(cache, entry(r))
					}
					r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
						if len(cache) == 0 {
							return false
						}
						assert.NoError(t, cache[0]())
						cache = cache[1:]
						return true
					})
					_, err := r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q2, Size: 128 * mib, Wait: wait})
					assert.NoError(t, err, "%d entries are left to evict", len(cache))
				})
			})
		}
	}
}

func TestCallbackEvictsOftenWithFreeOrderedBesideABusyWorker(t *testing.T) {
	for name, each := range map[string]time.Duration{"plain": 0, "written back": 100 * time.Microsecond} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				var cache []alloc.Buffer
				for range 32 {
					cache = append(cache, r.Buffer(r.Q1, 2*mib))
				}
				evicted := 0
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					if evicted == len(cache) {
						return false
					}
					if evicted++; each > 0 {
						keepBusy(r, r.Q1, 1, each)
					}
					return r.FreeOrdered(r.Q1, cache[evicted-1], alloc.Order{}) == nil
				})
				keepBusy(r, r.Q2, 1000, time.Millisecond) // unrelated: it frees nothing
				start := time.Now()
				assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 64*mib)))
				assert.Less(t, time.Since(start), 20*time.Millisecond, "evicted %d", evicted)
			})
		})
	}
}

// The first four evictions satisfy the ledger but empty only one chunk, and the fifth empties another.
func TestCallbackEvictsWithFreeOrderedBesideASlowDriver(t *testing.T) {
	for name, delay := range map[string]func(*rig.Rig){
		"no delay": func(*rig.Rig) {},
		"slow release": func(r *rig.Rig) { // on CUDA and HIP it waits for the whole device
			r.Sim.SetHook(func(method string) error {
				if method == "FreeChunk" {
					time.Sleep(250 * time.Millisecond)
				}
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 1025 * mib}}.Paged(false), func(t *testing.T, r *rig.Rig) {
				var cache []alloc.Buffer
				for range 64 {
					cache = append(cache, r.Take(r.Q1, 16*mib))
				}
				cache[3], cache[4] = cache[4], cache[3]
				evicted := 0
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					if evicted == len(cache) {
						return false
					}
					evicted++
					keepBusy(r, r.Q1, 1, time.Millisecond)
					return r.FreeOrdered(r.Q1, cache[evicted-1], alloc.Order{}) == nil
				})
				delay(r)
				assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 64*mib)))
				assert.Equal(t, 5, evicted)
			})
		})
	}
}

func TestCallbackIsAskedAgainWhileItClosesTheGraphsOfAGroup(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		group, err := r.NewGraphGroup(alloc.GraphGroupOptions{})
		r.OK(err)
		var graphs []*alloc.Graph
		for range 5 {
			g, err := group.BeginCapture(r.Q1)
			r.OK(err)
			r.Drop(r.Take(r.Q1, 48*mib))
			r.OK(g.End())
			graphs = append(graphs, g)
		}
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			oldest := graphs[0]
			graphs = graphs[1:]
			return oldest.Close() == nil
		})
		r.Take(r.Q2, 48*mib)
	})
}
