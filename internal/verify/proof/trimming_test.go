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

func TestLivenessLoweredLimitWaitsForNoMoreThanItNeeds(t *testing.T) {
	for name, lower := range map[string]func(*rig.Rig, int64) error{
		"TrimTo":        func(r *rig.Rig, bytes int64) error { return r.TrimTo(r.Patient(), bytes) },
		"SetLimit":      func(r *rig.Rig, bytes int64) error { return r.SetLimit(r.Patient(), bytes) },
		"SetTotalLimit": func(r *rig.Rig, bytes int64) error { return r.SetTotalLimit(r.Patient(), bytes) },
		"with a guarantee": func(r *rig.Rig, bytes int64) error {
			r.Guarantee(2 * mib)
			return r.SetLimit(r.Patient(), bytes+2*mib)
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				abandon(r, alloc.Request{Size: kib, Kind: alloc.HostVisible})
				abandon(r, alloc.Request{Size: 8 * mib, Whole: true})
				r.Drop(r.Take(r.Q1, 64*mib))
				r.OK(lower(r, 16*mib))
				assert.LessOrEqual(t, r.Held(), int64(16*mib))
			})
		})
	}
}

func TestLivenessDeviceLimitDoesNotWaitForHostMemory(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		abandon(r, alloc.Request{Size: kib, Kind: alloc.HostVisible})
		r.Take(r.Q1, 64*mib)
		assert.NoError(t, r.SetLimit(r.Patient(), 32*mib))
	})
}

func TestLivenessOverdraftShrinksWithEachFreeThatFinishes(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		whole := alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true}
		buffers := []alloc.Buffer{r.Request(whole), r.Request(whole)}
		r.OK(r.SetLimit(t.Context(), 16*mib))
		var releases []func()
		for _, buf := range buffers {
			producer := r.Queue()
			releases = append(releases, r.Stall(producer))
			r.Kernel(producer, r.Request(alloc.Request{Queue: producer, Size: kib, Kind: alloc.HostVisible}), alloctest.Write, 1)
			produced, err := producer.Record()
			r.OK(errors.Join(err, r.Q1.Wait(produced), r.Q1.Fill(buf, 1), r.Free(buf)))
			synctest.Wait()
		}
		releases[0]()
		r.Sim.FinishAll()
		synctest.Wait()
		assert.EqualValues(t, 32*mib, r.Held())
	})
}

func TestScaleGrowableBuffersGiveTheirAddressesBack(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{MaxAddresses: gib}}, func(t *testing.T, r *rig.Rig) {
		for range 64 {
			g, err := r.NewGrowable(t.Context(), alloc.Request{Queue: r.Q1, Size: 2 * mib}, 256*mib)
			r.OK(err)
			r.Kernel(r.Q1, g.Buffer(), alloctest.Write, 1)
			r.OK(errors.Join(r.Free(g.Buffer()), r.Q1.Synchronize(t.Context())))
		}
	})
}

func TestLivenessTrimStopsWaitingOnceItNeedNot(t *testing.T) {
	for name, lower := range map[string]func(*alloc.Allocator, context.Context, int64) error{
		"TrimTo":        (*alloc.Allocator).TrimTo,
		"SetLimit":      (*alloc.Allocator).SetLimit,
		"SetTotalLimit": (*alloc.Allocator).SetTotalLimit,
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				abandon(r, alloc.Request{Size: 8 * mib, Whole: true})
				buf := r.Take(r.Q1, 64*mib)
				call := rig.Start(func() error { return lower(r.Allocator, r.Patient(), 16*mib) })
				require.True(t, call.Blocked())
				r.Drop(buf)
				r.OK(call.Err())
				assert.LessOrEqual(t, r.Held(), int64(16*mib))
			})
		})
	}
}

func TestLivenessRaisedLimitWaitsForNoQueue(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		abandon(r, alloc.Request{Size: 64 * mib, Pool: r.Guarantee(64 * mib)})
		assert.NoError(t, r.SetLimit(r.Patient(), 96*mib))
	})
}

func TestWaitingInAPoolFailsForWhatALowerLimitRulesOut(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		pool := r.Pool(alloc.PoolOptions{Budget: 64 * mib})
		r.Request(alloc.Request{Size: 8 * mib, Pool: pool, Whole: true})
		large, small := waiter(r, alloc.Request{Size: 64 * mib, Pool: pool}), waiter(r, alloc.Request{Size: mib, Pool: pool})
		r.OK(r.SetLimit(t.Context(), 32*mib))
		assert.ErrorIs(t, large.Err(), alloc.ErrOutOfMemory)
		assert.NoError(t, small.Err())
	})
}

// The moved pages have the first queue's work at their old addresses, and are under a block that waits for two others.
func TestTrimGivesBackPagesThatHaveMovedUnderAWaitingBlock(t *testing.T) {
	rig.InBubble(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		third := r.Queue()
		r.Drop(r.Take(r.Q1, 32*mib))
		buf := r.Take(third, 40*mib)
		r.OK(errors.Join(r.Use(r.Q2, buf), r.Free(buf)))
		r.Drop(r.Take(third, 24*mib))
		assert.Zero(t, r.Trimmed(), "nothing is live or held back")
	})
}

func TestLivenessCallBehindABlockedDriverEndsWithItsContext(t *testing.T) {
	each(t, rig.Setup{}, map[string]func(*rig.Rig) error{
		"Trim":     func(r *rig.Rig) error { return r.Trim(r.Briefly()) },
		"TrimTo":   func(r *rig.Rig) error { return r.TrimTo(r.Briefly(), 0) },
		"SetLimit": func(r *rig.Rig) error { return r.SetLimit(r.Briefly(), 64*mib) },
		"AllocWith": func(r *rig.Rig) error {
			return rig.ErrOf(r.AllocWith(r.Briefly(), alloc.Request{Queue: r.Q2, Size: 256 * mib}))
		},
	}, func(t *testing.T, r *rig.Rig, call func(*rig.Rig) error) {
		buf := r.Buffer(r.Q2, mib)
		r.Drop(r.Buffer(r.Q1, 128*mib))
		proceed := r.BlockNext("Stream.Fill")
		fill := rig.Start(func() error { return r.Q2.Fill(buf, 1) })
		assert.ErrorIs(t, call(r), context.DeadlineExceeded)
		proceed()
		r.OK(fill.Err())
	})
}

func TestLivenessTrimWaitsForNoWorkThatReleasesNothing(t *testing.T) {
	for name, options := range map[string]alloc.Options{
		"beside a live buffer": {}, "in the reserve": {Reserve: 64 * mib}, "in a fixed reserve": {Reserve: 64 * mib, NoGrow: true},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: options}, func(_ *testing.T, r *rig.Rig) {
				r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Kind: alloc.HostVisible})
				r.Stall(r.Q2)
				if options.Reserve == 0 {
					r.Take(r.Q2, kib)
				}
				r.Drop(r.Take(r.Q2, max(kib, options.Reserve/4)))
				r.OK(r.TrimTo(r.Patient(), 0))
				if options.Reserve == 0 || options.NoGrow { // a limit may take from any other reserve
					r.OK(r.SetTotalLimit(r.Patient(), options.Reserve+16*mib))
				}
			})
		})
	}
}
