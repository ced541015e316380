package proof

// What a steady loop keeps must not grow, nor may the cost of one call grow with the number of things.

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// loops each make one round of a program that keeps nothing.
var loops = map[string]func(r, peer *rig.Rig, kept alloc.Buffer) error{
	"synchronized queue": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		q := r.Queue()
		return errors.Join(r.Free(r.Take(q, 4*kib)), q.Synchronize(r.T.Context()), q.Close())
	},
	"queue named in Use": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		q, buf := r.Queue(), r.Buffer(r.Q1, kib)
		return errors.Join(q.Fill(buf, 1), q.Close(), r.Free(buf))
	},
	"peer's queue named in Use": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		q, buf := peer.Queue(), r.Buffer(r.Q1, 256*kib)
		return errors.Join(q.Fill(buf, 1), r.Free(buf), q.Close())
	},
	"peer's queue named in Use of a small buffer": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		q, buf := peer.Queue(), r.Buffer(r.Q1, 256)
		return errors.Join(q.Fill(buf, 1), r.Free(buf), q.Close())
	},
	"peer's queue named in Use of a cancelled buffer": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		q := peer.Queue()
		return errors.Join(cancelOrdered(r, q), q.Close())
	},
	"peer's queue that was to signal the free of a cancelled buffer": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		q, ready, used := peer.Queue(), r.NewTimeline(), r.NewTimeline()
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: kib}, after(ready.At(1)))
		err = errors.Join(err, q.WaitFor(ready.At(2)), q.Signal(used.At(1)), r.FreeOrdered(r.Q2, buf, after(used.At(1))))
		used.Fail(rig.ErrInjected)
		assert.ErrorIs(r.T, r.Q2.Synchronize(r.T.Context()), rig.ErrInjected)
		synctest.Wait()
		ready.Fail(rig.ErrInjected)
		assert.ErrorIs(r.T, r.Q1.Synchronize(r.T.Context()), rig.ErrInjected)
		assert.ErrorIs(r.T, q.Synchronize(r.T.Context()), rig.ErrInjected)
		return errors.Join(err, q.Close())
	},
	"queue that uses a lasting buffer": func(r, _ *rig.Rig, kept alloc.Buffer) error {
		q := r.Queue()
		return errors.Join(r.Use(q, kept), q.Close())
	},
	"peer's queue that uses a lasting buffer": func(r, peer *rig.Rig, kept alloc.Buffer) error {
		q := peer.Queue()
		return errors.Join(r.Use(q, kept), q.Close())
	},
	"event":        func(r, _ *rig.Rig, _ alloc.Buffer) error { return relay(r.Q1, r.Q2) },
	"peer's event": func(r, peer *rig.Rig, _ alloc.Buffer) error { return relay(peer.Q1, r.Q1) },
	"event of a closed queue": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		q := r.Queue()
		return errors.Join(relay(q, r.Q1), q.Close())
	},
	"event for a closed queue": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		q := peer.Queue()
		return errors.Join(relay(r.Q1, q), q.Close())
	},
	"graph": func(r, _ *rig.Rig, kept alloc.Buffer) error {
		g, err := r.Q1.BeginCapture()
		return errors.Join(err, r.Q1.Fill(kept, 1), g.End(), g.Launch(r.Q1), g.Close())
	},
	"graph with scratch": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		g, err := r.Q1.BeginCapture()
		return errors.Join(err, r.Free(r.Take(r.Q1, 256*kib)), g.End(), g.Launch(r.Q2), g.Close())
	},
	"graph that is launched where it was captured": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		g, err := r.Q1.BeginCapture()
		return errors.Join(err, r.Free(r.Take(r.Q1, 256*kib)), g.End(), g.Launch(r.Q1), g.Close())
	},
	"graph that sleeps and never wakes": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		g, err := r.Q1.BeginCapture()
		return errors.Join(err, r.Free(r.Take(r.Q1, 256*kib)), g.End(), r.Sleep(r.T.Context(), alloc.DropContents), g.Close())
	},
	"hold": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		release, err := r.Q1.Hold()
		defer release()
		return errors.Join(err, r.Free(r.Take(r.Q1, 256*kib)))
	},
	"timeline": func(r, peer *rig.Rig, _ alloc.Buffer) error {
		line := r.NewTimeline()
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 256 * kib}, after(line.At(1)))
		return errors.Join(err, r.FreeOrdered(r.Q1, buf, alloc.Order{Signal: []alloc.Point{line.At(2)}}),
			peer.Q1.Signal(line.At(1)), line.Wait(r.T.Context(), 2))
	},
	"pool": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		p := r.Guarantee(4 * mib)
		return errors.Join(rig.ErrOf(p.Alloc(r.Q1, kib)), p.Close())
	},
	"import": func(r, _ *rig.Rig, _ alloc.Buffer) error {
		buf, err := r.Import(r.Q1, make([]byte, 4*kib))
		return errors.Join(err, r.Q1.Fill(buf, 1), r.Free(buf))
	},
	"upload": func(r, _ *rig.Rig, kept alloc.Buffer) error {
		return r.Q1.Upload(r.T.Context(), kept, make([]byte, kib))
	},
}

// cancelOrdered frees an ordered buffer that user is named for, and that never gets memory.
func cancelOrdered(r *rig.Rig, user *alloc.Queue) error {
	gate := r.NewTimeline()
	buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: kib}, after(gate.At(1)))
	err = errors.Join(err, r.Use(user, buf), r.Free(buf))
	gate.Fail(rig.ErrInjected)
	assert.ErrorIs(r.T, r.Q1.Synchronize(r.T.Context()), rig.ErrInjected)
	return err
}

// relay orders to after from.
func relay(from, to *alloc.Queue) error {
	e, err := from.Record()
	return errors.Join(err, to.Wait(e), e.Close())
}

func TestScaleSteadyLoopsKeepNothing(t *testing.T) {
	for name, round := range loops {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Lag: 2}}, func(t *testing.T, r *rig.Rig) {
				peer := rig.Simulated(t, rig.Setup{Sim: alloctest.SimOptions{Lag: 2, Peer: r.Sim}})
				kept, most := r.Buffer(r.Q1, kib), 0
				bounded(r, sized(600, 1500, 300_000), func(int) {
					check(t, round(r, peer, kept))
					r.Sim.Tick()
					peer.Sim.Tick()
					most = max(most, nativeObjects(r.Sim)+nativeObjects(peer.Sim))
				})
				assert.Less(t, most, 150, "native objects")

				r.Drop(kept)
				peer.Sim.FinishAll()
				r.Sim.FinishAll()
				assert.Zero(t, peer.Trimmed()+r.Trimmed()+peer.Trimmed())
				assert.Equal(t, 6, r.Sim.Stats().Streams+peer.Sim.Stats().Streams, "those of the open queues")
				assert.Zero(t, r.Sim.Stats().Executables)
			})
		})
	}
}

func TestScalePeersWaitsForALastingEventKeepNothing(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		loaded, err := r.Q1.Record()
		r.OK(err)
		r.Sim.FinishAll()
		bounded(peer, sized(1500, 1500, 300_000), func(int) {
			q := peer.Queue()
			check(t, errors.Join(q.Wait(loaded), q.Synchronize(t.Context()), q.Close()))
		})
	})
}

func TestScaleQueuesThatEachWaitForTheLastKeepNothing(t *testing.T) {
	for _, across := range []bool{false, true} {
		rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Lag: 2}}, func(t *testing.T, r *rig.Rig) {
			sides, last := [2]*rig.Rig{r, r}, r.Queue()
			if across {
				sides[0] = rig.Simulated(t, rig.Setup{Sim: alloctest.SimOptions{Lag: 2, Peer: r.Sim}})
			}
			bounded(r, 900, func(i int) { // the simulated device itself keeps a little for each link
				q := sides[i%2].Queue()
				check(t, errors.Join(relay(last, q), last.Close()))
				sides[0].Sim.Tick()
				sides[1].Sim.Tick()
				last = q
			})
			r.OK(last.Close())
		})
	}
}

func TestScaleManyPeerQueuesGiveTheirBuffersBackOnceTheyHaveFinished(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		for i := range 1000 {
			q, buf := peer.Queue(), r.Buffer(r.Q1, 64*kib)
			r.OK(errors.Join(q.Fill(buf, 1), r.Free(buf)))
			if i < 500 {
				r.OK(q.Synchronize(t.Context()))
			} else if i == 500 {
				assert.LessOrEqual(t, r.Reserved(), int64(4*mib))
			}
		}
	})
}

func TestScaleAllocatorsThatEachWaitForTheLastKeepNothing(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(_ *testing.T, r *rig.Rig) {
		last := r.Allocator
		bounded(r, 60, func(int) {
			a, err := alloc.New(r.Sim, alloc.Options{})
			r.OK(err)
			r.OK(relay(last.DefaultQueue(), a.DefaultQueue()))
			if last != r.Allocator {
				r.OK(last.Close())
			}
			last = a
		})
		r.OK(last.Close())
	})
}

func TestScaleCancelledBuffersOfALastingPeerQueueKeepNothing(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		bounded(r, sized(3000, 45_000, 300_000), func(int) {
			check(t, errors.Join(cancelOrdered(r, peer.Q1), peer.Q1.Synchronize(t.Context())))
		})
	})
}

func TestScaleRepeatedSleepOfOpenGraphsKeepsNothing(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		for range 20 {
			graphWithScratch(r, 2*mib)
		}
		bounded(r, sized(5000, 5000, 300_000), func(int) { check(t, r.Sleep(t.Context(), alloc.DropContents)) })
	})
}

func TestScaleGrowableThatWaitsDuringACaptureReservesOneRange(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r.OK(rig.ErrOf(r.Q1.BeginCapture()))
		r.Break(alloc.ErrOutOfMemory, "NewPage")
		require.Error(t, rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q2, Size: 2 * mib, Wait: true}, gib)))
		assert.EqualValues(t, gib, r.Sim.Stats().Addresses)
	})
}

func TestScaleOneStalledWaitKeepsOnlyItsOwnEvent(t *testing.T) {
	rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Lag: 2}}, func(t *testing.T, r *rig.Rig) {
		stalled := r.Queue()
		r.Stall(stalled)
		r.OK(relay(r.Q1, stalled))
		for range 500 {
			r.OK(relay(r.Q1, r.Q2))
			r.Sim.Tick()
		}
		assert.Less(t, r.Sim.Stats().Marks, 100)
	})
}

func nativeObjects(sim *alloctest.Sim) int {
	s := sim.Stats()
	return s.Objects + s.Streams + s.Marks + s.Executables
}

// Each buffer stays out of reach, so that each request takes new memory.
func TestScaleDriverCallsAreLinearInWaitingFrees(t *testing.T) {
	for name, stalled := range map[string]func(r, peer *rig.Rig) *alloc.Queue{
		"queue":        func(r, _ *rig.Rig) *alloc.Queue { r.Stall(r.Q2); return r.Q2 },
		"peer's queue": func(_, peer *rig.Rig) *alloc.Queue { peer.Stall(peer.Q1); return peer.Q1 },
		"peer's hold": func(_, peer *rig.Rig) *alloc.Queue {
			release, err := peer.Q1.Hold()
			peer.OK(err)
			peer.T.Cleanup(release)
			return peer.Q1
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, roomy, func(t *testing.T, r *rig.Rig) {
				peer := r.Peer()
				reader := stalled(r, peer)
				callsFor := func(n int) int64 {
					before := r.Sim.Stats().Calls + peer.Sim.Stats().Calls
					for range n {
						buf := r.Buffer(r.Q1, 32*mib)
						r.OK(errors.Join(r.Use(reader, buf), r.Free(buf)))
					}
					return r.Sim.Stats().Calls + peer.Sim.Stats().Calls - before
				}
				first, _, last := callsFor(50), callsFor(400), callsFor(50)
				assert.LessOrEqual(t, last, 2*first)
			})
		})
	}
}

func newAllocator(b *testing.B, opts alloc.Options) *alloc.Allocator {
	a, err := alloc.New(alloctest.NewSim(alloctest.SimOptions{}), opts)
	require.NoError(b, err)
	b.Cleanup(func() { _ = a.Close() }) // it reports what is live
	return a
}

// amongMany runs a benchmark whose time for each operation should not depend on n.
func amongMany(b *testing.B, things string, run func(b *testing.B, n int)) {
	for _, n := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprintf("%s=%d", things, n), func(b *testing.B) { run(b, n) })
	}
}

// BenchmarkIdlePools times a warm Alloc and Free beside guaranteed pools that nobody uses.
func BenchmarkIdlePools(b *testing.B) {
	for _, n := range []int{0, 1, 1000} {
		b.Run(fmt.Sprintf("pools=%d", n), func(b *testing.B) {
			a := newAllocator(b, alloc.Options{Limit: 8 * gib})
			for range n {
				check(b, rig.ErrOf(a.NewPool(b.Context(), alloc.PoolOptions{Budget: 2 * mib, Guaranteed: true})))
			}
			for b.Loop() {
				buf, err := a.Alloc(nil, 4*kib)
				check(b, err)
				check(b, a.Free(buf))
			}
		})
	}
}

// BenchmarkTimelineWaiters times a signal that releases one of many waiters.
func BenchmarkTimelineWaiters(b *testing.B) {
	var waiters sync.WaitGroup
	defer waiters.Wait()
	amongMany(b, "waiters", func(b *testing.B, n int) {
		line, released := newAllocator(b, alloc.Options{}).NewTimeline(), make(chan struct{}, 1)
		for first := range uint64(n) {
			waiters.Go(func() {
				for value := first + 1; line.Wait(b.Context(), value) == nil; value += uint64(n) {
					released <- struct{}{}
				}
			})
		}
		for value := uint64(1); b.Loop(); value++ {
			check(b, line.Signal(value))
			<-released
		}
	})
}

// BenchmarkWaitingPools times a free that serves the waiter of one of many full pools.
func BenchmarkWaitingPools(b *testing.B) {
	var waiters sync.WaitGroup
	defer waiters.Wait()
	amongMany(b, "pools", func(b *testing.B, n int) {
		a, served := newAllocator(b, alloc.Options{}), make(chan alloc.Buffer, n)
		for range n {
			p, err := a.NewPool(b.Context(), alloc.PoolOptions{Budget: 4 * kib})
			check(b, err)
			waiters.Go(func() {
				for {
					buf, err := a.AllocWith(b.Context(), alloc.Request{Size: 4 * kib, Pool: p, Wait: true})
					if err != nil {
						return
					}
					served <- buf
				}
			})
		}
		live := make([]alloc.Buffer, n)
		for i := range live {
			live[i] = <-served
		}
		for i := 0; b.Loop(); i++ {
			check(b, a.Free(live[i%n]))
			live[i%n] = <-served
		}
	})
}

// BenchmarkIdleWholeBuffers times a Whole request that has to release one of many idle ones.
func BenchmarkIdleWholeBuffers(b *testing.B) {
	amongMany(b, "idle", func(b *testing.B, n int) {
		a, live := newAllocator(b, alloc.Options{}), make([]alloc.Buffer, 0, n)
		for i := 0; b.Loop(); i++ {
			buf, err := a.AllocWith(b.Context(), alloc.Request{Size: int64(64+i/n%16) * kib, Whole: true})
			check(b, err)
			if live = append(live, buf); len(live) == n {
				for _, buf := range live {
					check(b, a.Free(buf))
				}
				live = live[:0]
			}
		}
	})
}

// BenchmarkSleepingGraphs times the Close of one of many graphs that each retain a sleeping buffer.
func BenchmarkSleepingGraphs(b *testing.B) {
	amongMany(b, "graphs", func(b *testing.B, n int) {
		var closing time.Duration
		for b.Loop() {
			a, graphs := newAllocator(b, alloc.Options{}), make([]*alloc.Graph, n)
			q, err := a.NewQueue()
			check(b, err)
			for i := range graphs {
				buf, err := a.Alloc(q, kib)
				check(b, err)
				graphs[i], err = q.DeclareCapture()
				check(b, errors.Join(err, a.Free(buf), graphs[i].End()))
			}
			check(b, a.Sleep(b.Context(), alloc.DropContents))
			start := time.Now()
			for _, g := range graphs {
				check(b, g.Close())
			}
			closing += time.Since(start)
		}
		b.ReportMetric(float64(closing.Nanoseconds())/float64(b.N*n), "ns/close")
	})
}

// BenchmarkFreesBehindAPeer times a free and a request behind many that wait for a
// stalled peer, whose events keep each of them apart.
func BenchmarkFreesBehindAPeer(b *testing.B) {
	amongMany(b, "frees", func(b *testing.B, n int) {
		for b.Loop() {
			sim := alloctest.NewSim(alloctest.SimOptions{})
			far := alloctest.NewSim(alloctest.SimOptions{Peer: sim})
			a, err := alloc.New(sim, alloc.Options{})
			check(b, err)
			peer, err := alloc.New(far, alloc.Options{})
			check(b, err)
			q, release := peer.DefaultQueue(), far.Stall(0)
			for range n {
				buf, err := a.AllocWith(b.Context(), alloc.Request{Size: kib, Whole: true})
				check(b, err)
				e, err := q.Record()
				check(b, errors.Join(err, a.Use(q, buf), a.Free(buf), e.Close()))
			}
			release()
			check(b, errors.Join(a.Close(), peer.Close()))
		}
		b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*n), "ns/free")
	})
}
