package proof

// A driver that fails to say whether work has finished has not said that it has.

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

var eventCalls = []string{"Stream.NewMark", "Stream.Record", "Stream.Wait", "Mark.Done", "Mark.Wait"}

// each runs test for each named case, with page mapping and without.
func each[C any](t *testing.T, s rig.Setup, cases map[string]C, test func(*testing.T, *rig.Rig, C)) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) { test(t, r, c) })
		})
	}
}

func after(points ...alloc.Point) alloc.Order { return alloc.Order{Wait: points} }

// A job is a kernel on a stalled queue that writes a buffer of the owner's. The
// queue is the worker's, which is the owner or its peer.
type job struct {
	owner, worker *rig.Rig
	q             *alloc.Queue
	buf           alloc.Buffer
}

func (j job) launch() error { return j.worker.Launch(j.q, j.buf, alloctest.Write, 1) }
func (j job) declare()      { j.owner.OK(j.owner.Use(j.q, j.buf)) }

// A handover starts a job and frees its buffer. It returns what the program does
// next, while the driver is failing; any of that may fail.
type handover func(j job) (next func() error)

var handovers = map[string]handover{
	"Use": func(j job) func() error {
		j.declare()
		j.owner.OK(j.launch())
		return func() error { return j.owner.Free(j.buf) }
	},
	"closed queue": func(j job) func() error {
		j.declare()
		j.owner.OK(errors.Join(j.launch(), j.owner.Free(j.buf)))
		return j.q.Close
	},
	"closed queue, then free": func(j job) func() error {
		j.declare()
		j.owner.OK(j.launch())
		return func() error { return errors.Join(j.q.Close(), j.owner.Free(j.buf)) }
	},
	"hold": func(j job) func() error {
		j.declare()
		release, err := j.q.Hold()
		j.owner.OK(errors.Join(err, j.owner.Free(j.buf), j.launch()))
		return func() error { release(); return nil }
	},
	"held work": func(j job) func() error {
		j.declare()
		gate := j.worker.NewTimeline()
		j.owner.OK(errors.Join(j.q.WaitFor(gate.At(1)), j.q.Submit(j.launch), j.owner.Free(j.buf)))
		return func() error { return gate.Signal(1) }
	},
	"held signal": func(j job) func() error {
		gate, done := j.worker.NewTimeline(), j.worker.NewTimeline()
		j.owner.OK(errors.Join(j.launch(), j.q.WaitFor(gate.At(1)), j.q.Signal(done.At(1))))
		j.owner.OK(j.owner.FreeOrdered(j.owner.Q1, j.buf, after(done.At(1))))
		return func() error { return gate.Signal(1) }
	},
	"signal of a failed timeline": func(j job) func() error {
		done := j.worker.NewTimeline()
		j.owner.OK(errors.Join(j.launch(), j.q.Signal(done.At(1)), j.owner.FreeOrdered(j.owner.Q1, j.buf, after(done.At(1)))))
		return func() error { done.Fail(rig.ErrInjected); return nil }
	},
	"signal that is skipped": func(j job) func() error {
		gate, done := j.worker.NewTimeline(), j.worker.NewTimeline()
		j.owner.OK(errors.Join(j.launch(), j.q.WaitFor(gate.At(1)), j.q.Signal(done.At(1))))
		j.owner.OK(j.owner.FreeOrdered(j.owner.Q1, j.buf, after(done.At(1))))
		return func() error { gate.Fail(rig.ErrInjected); return nil }
	},
	"signal dropped by Close": func(j job) func() error {
		gate, done := j.worker.NewTimeline(), j.worker.NewTimeline()
		j.owner.OK(errors.Join(j.launch(), j.q.WaitFor(gate.At(1)), j.q.Signal(done.At(1))))
		j.owner.OK(j.owner.FreeOrdered(j.owner.Q1, j.buf, after(done.At(1))))
		return j.q.Close
	},
	"held event": func(j job) func() error {
		j.owner.OK(j.launch())
		written, err := j.q.Record()
		gate, q := j.owner.NewTimeline(), j.owner.Q1
		j.owner.OK(errors.Join(err, j.owner.Use(j.q, j.buf), q.WaitFor(gate.At(1)), q.Wait(written), q.Fill(j.buf, 2), j.owner.Free(j.buf)))
		return func() error { return gate.Signal(1) }
	},
	"graph": func(j job) func() error {
		g, err := j.q.BeginCapture()
		j.owner.OK(err)
		if err := j.q.Fill(j.buf, 1); err != nil { // a capture cannot keep a peer's buffer
			require.NotSame(j.owner.T, j.owner, j.worker, err)
			j.owner.OK(g.Close())
			return func() error { return j.owner.Free(j.buf) }
		}
		j.owner.OK(errors.Join(g.End(), g.Launch(j.q), j.owner.Free(j.buf)))
		return g.Close
	},
}

// grab tries in every way to have freed memory reused or released. The devices judge.
func grab(r *rig.Rig, size int64) {
	synctest.Wait()
	_ = r.Q1.Synchronize(r.Briefly()) // it makes a failed queue work again
	_ = r.Trim(r.Briefly())
	for _, q := range []*alloc.Queue{r.Q2, r.Q1} {
		if buf, err := r.AllocWith(r.Briefly(), alloc.Request{Queue: q, Size: size}); err == nil {
			_ = q.Fill(buf, 3)
			_ = r.Free(buf)
		}
	}
	r.OK(r.Sim.Err())
}

// try hands all the owner's memory over to a job, and calls fail just before or just after the next step.
func (h handover) try(owner, worker *rig.Rig, early bool, fail func()) {
	const size = 64 * mib
	j := job{owner, worker, worker.Queue(), owner.Buffer(owner.Q1, size)}
	release := worker.Stall(j.q)
	next := h(j)
	if early {
		fail()
	}
	_ = next()
	if synctest.Wait(); !early {
		fail()
	}
	grab(owner, size)
	worker.Sim.SetHook(nil)
	grab(owner, size)

	release()
	worker.Sim.FinishAll()
	synctest.Wait()
	if _, err := owner.AllocWith(owner.Patient(), alloc.Request{Queue: owner.Q2, Size: size}); !errors.Is(err, alloc.ErrDeviceLost) {
		assert.NoError(owner.T, err, "the memory comes back once the driver and the queue work again")
	}
}

func TestFailureOfAnEventCallFreesNothingEarly(t *testing.T) {
	for _, broken := range append([]string{"", strings.Join(eventCalls, " ")}, eventCalls...) {
		t.Run("own "+broken, func(t *testing.T) {
			each(t, rig.Limited(64*mib), handovers, func(_ *testing.T, r *rig.Rig, h handover) {
				h.try(r, r, true, func() { r.Break(rig.ErrInjected, strings.Fields(broken)...) })
			})
		})
		t.Run("peer's "+broken, func(t *testing.T) {
			each(t, rig.Limited(64*mib), handovers, func(_ *testing.T, r *rig.Rig, h handover) {
				peer := r.Peer()
				h.try(r, peer, true, func() { peer.Break(rig.ErrInjected, strings.Fields(broken)...) })
			})
		})
	}
}

// stops are the ways in which an allocator ends while its GPU works on.
var stops = map[string]func(*rig.Rig){
	"Shutdown times out": func(r *rig.Rig) { _ = r.Shutdown(r.Briefly()) },
	"Shutdown cannot wait": func(r *rig.Rig) {
		defer r.Break(rig.ErrInjected, "Mark.Wait", "Mark.Done")()
		_ = r.Shutdown(r.Briefly())
	},
	"Shutdown cannot record": func(r *rig.Rig) {
		defer r.Break(rig.ErrInjected, "Stream.Record")()
		_ = r.Shutdown(r.Briefly())
	},
	"a signal cannot be awaited": func(r *rig.Rig) {
		synctest.Wait() // or the watcher of an earlier signal may meet the fault first
		defer r.Break(rig.ErrInjected, "Mark.Wait")()
		r.OK(errors.Join(r.Sim.Launch(r.Q2.Native()), r.Q2.Signal(r.NewTimeline().At(1))))
		synctest.Wait()
	},
}

func TestFailureOfAPeerFreesNothingEarly(t *testing.T) {
	for name, stop := range stops {
		t.Run(name, func(t *testing.T) {
			each(t, rig.Limited(64*mib), handovers, func(_ *testing.T, r *rig.Rig, h handover) {
				peer := r.Peer()
				h.try(r, peer, false, func() { stop(peer) })
			})
		})
	}
}

func TestFailureOfAPeerLetsNoHeldWorkOvertakeIt(t *testing.T) {
	each(t, rig.Limited(64*mib), stops, func(_ *testing.T, r *rig.Rig, stop func(*rig.Rig)) {
		peer := r.Peer()
		handovers["held event"].try(r, peer, true, func() { stop(peer) })
	})
}

func TestFailureOfAWaitLetsNoUseOvertakeEarlierOwners(t *testing.T) {
	for _, broken := range eventCalls {
		rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
			r.Stall(r.Q1)
			r.Drop(r.Take(r.Q1, 64*mib))
			buf, gate := r.Buffer(r.Q1, 64*mib), r.NewTimeline()
			r.OK(r.Q2.WaitFor(gate.At(1)))
			r.Break(rig.ErrInjected, broken)
			_, _ = r.Q2.Fill(buf, 1), gate.Signal(1)
			synctest.Wait()
			r.OK(r.Sim.Err())
		})
	}
}

func TestFailureInATransferLeavesItsStagingMemoryAlone(t *testing.T) {
	for _, broken := range eventCalls {
		rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: mib}}, func(t *testing.T, r *rig.Rig) {
			first, second := r.Buffer(r.Q1, mib), r.Buffer(r.Q2, mib)
			release := r.Stall(r.Q1)
			mend := r.Break(rig.ErrInjected, broken)
			err := r.Q1.Upload(r.Briefly(), first, []byte(strings.Repeat("\x01", mib)))
			_ = r.Q2.Upload(r.Briefly(), second, make([]byte, mib))
			mend()
			if release(); err == nil {
				r.Holds(r.Q1, first, 1)
			} else {
				assert.True(t, errors.Is(err, rig.ErrInjected) || errors.Is(err, context.DeadlineExceeded), err)
			}
		})
	}
}

func TestFailureOfOneStepDoesNotStopTrim(t *testing.T) {
	for _, broken := range []string{"Stream.NewMark", "Stream.Record", "Mark.Wait"} {
		rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
			busy := r.Take(r.Q2, kib)
			r.Drop(r.Take(r.Q1, 256*mib))
			r.OK(r.Q1.Synchronize(t.Context()))
			r.Drop(busy)
			r.Break(rig.ErrInjected, broken)
			assert.ErrorIs(t, r.Trim(t.Context()), rig.ErrInjected)
			assert.LessOrEqual(t, r.Held(), int64(2*mib), broken)
		})
	}
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.TakeAll(r.Q1, 64*mib)...)
		r.Drop(r.Request(alloc.Request{Size: mib, Kind: alloc.HostVisible}))
		r.FailNext(1, rig.ErrInjected, "FreeChunk", "Unmap")
		assert.ErrorIs(t, r.Trim(t.Context()), rig.ErrInjected)
		assert.LessOrEqual(t, r.Held(), int64(64*mib), "all but the one that the driver kept")
		assert.Zero(t, r.Trimmed())
	})
}

// Nothing can be released during a capture, so what a failed request took has to serve the next.
func TestFailureInACaptureLeavesTheRoomThatThereWas(t *testing.T) {
	type asker func(r *rig.Rig, g *alloc.Growable, size int64) error
	askers := map[string]asker{
		"Alloc": func(r *rig.Rig, _ *alloc.Growable, size int64) error { return rig.ErrOf(r.Alloc(r.Q2, size)) },
		"Grow":  func(r *rig.Rig, g *alloc.Growable, size int64) error { return g.Grow(r.Patient(), size) },
		"NewGrowable": func(r *rig.Rig, _ *alloc.Growable, size int64) error {
			return rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Size: size}, size))
		},
	}
	for tooMuch, first := range askers {
		for enough, second := range askers {
			t.Run(tooMuch+" then "+enough, func(t *testing.T) {
				rig.InBubble(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 128 * mib}}, func(t *testing.T, r *rig.Rig) {
					r.Over(r.Sim, alloc.Options{}).Buffer(nil, 64*mib) // another program's
					g, err := r.NewGrowable(t.Context(), alloc.Request{Size: 2 * mib}, gib)
					capture, captureErr := r.Q1.BeginCapture()
					r.OK(errors.Join(err, captureErr))
					defer capture.Close()
					require.ErrorIs(t, first(r, g, 100*mib), alloc.ErrOutOfMemory)
					assert.NoError(t, second(r, g, 48*mib))
				})
			})
		}
	}
}

func TestFailureOfAQueueLosesNoOrderThatItHasDeclared(t *testing.T) {
	declarations := map[string]func(*rig.Rig, alloc.Buffer) error{
		"a fill": func(r *rig.Rig, buf alloc.Buffer) error { return r.Q2.Fill(buf, 1) },
		"a graph": func(r *rig.Rig, buf alloc.Buffer) error {
			g, err := r.Queue().DeclareCapture()
			return errors.Join(err, g.Retain(buf), g.End(), g.Use(r.Q2))
		},
	}
	each(t, rig.Setup{}, declarations, func(t *testing.T, r *rig.Rig, declare func(*rig.Rig, alloc.Buffer) error) {
		r.Stall(r.Q1)
		r.Drop(r.Take(r.Q1, 64*mib))
		buf, gate := r.Buffer(r.Q1, 64*mib), r.NewTimeline()
		r.OK(errors.Join(r.Q2.WaitFor(gate.At(1)), declare(r, buf)))
		gate.Fail(rig.ErrInjected)
		require.ErrorIs(t, r.Q2.Synchronize(r.Patient()), rig.ErrInjected)
		r.Kernel(r.Q2, buf, alloctest.Write, 1)
	})
}

func TestFailureIsNotEndedByASynchronizeThatReportsAnEarlierOne(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		fail := func(cause error) {
			gate := r.NewTimeline()
			gate.Fail(cause)
			r.OK(r.Q1.WaitFor(gate.At(1)))
			synctest.Wait()
		}
		earlier, later := errors.New("earlier"), errors.New("later")
		fail(earlier)
		proceed := r.BlockNext("Mark.Wait")
		slow := rig.Start(func() error { return r.Q1.Synchronize(t.Context()) })
		require.True(t, slow.Blocked())
		require.ErrorIs(t, r.Q1.Synchronize(t.Context()), earlier)
		fail(later)
		proceed()
		require.ErrorIs(t, slow.Err(), earlier)
		require.ErrorIs(t, r.Q1.Synchronize(t.Context()), later)
		r.OK(r.Q1.Synchronize(t.Context()))
	})
}

func TestFailureOfATimelineEndsAWaitForSeveralPoints(t *testing.T) {
	for name, wait := range map[string]func(*rig.Rig, []alloc.Point) error{
		"WaitFor": func(r *rig.Rig, points []alloc.Point) error { return r.Q1.WaitFor(points...) },
		"AllocOrdered": func(r *rig.Rig, points []alloc.Point) error {
			return rig.ErrOf(r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: kib}, alloc.Order{Wait: points}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				slow, failing, done := r.NewTimeline(), r.NewTimeline(), r.NewTimeline()
				r.OK(errors.Join(wait(r, []alloc.Point{slow.At(1), failing.At(1)}), r.Q1.Signal(done.At(1))))
				failing.Fail(rig.ErrInjected)
				assert.ErrorIs(t, done.Wait(r.Patient(), 1), rig.ErrInjected)
			})
		})
	}
}

func TestFailureThatSynchronizeReportsLeavesNoImportWithTheDriver(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		file, err := r.Import(r.Q1, make([]byte, mib))
		line := r.NewTimeline()
		r.OK(errors.Join(err, r.Q1.WaitFor(line.At(1)), r.Q1.Copy(r.Buffer(r.Q1, mib), file), r.Free(file)))
		line.Fail(rig.ErrInjected)
		require.ErrorIs(t, r.Q1.Synchronize(r.Patient()), rig.ErrInjected)
		assert.Zero(t, r.Stats().Host.Reserved)
	})
}

func TestFailureOfAQueueLosesNoWaitThatAnOrderedFreeCountsOn(t *testing.T) {
	type variant struct{ recovers, byPeer bool }
	each(t, rig.Limited(64*mib), map[string]variant{
		"skipped": {}, "skipped, by a peer": {byPeer: true}, "after a recovery": {recovers: true},
	}, func(t *testing.T, r *rig.Rig, v variant) {
		buf, gate, user := r.Buffer(r.Q1, 64*mib), r.NewTimeline(), r
		if v.byPeer {
			user = r.Peer()
		}
		r.OK(errors.Join(user.Launch(user.Q2, buf, alloctest.Write, 1), r.Q1.WaitFor(gate.At(1)), relay(user.Q2, r.Q1)))
		if gate.Fail(rig.ErrInjected); v.recovers { // another goroutine may take the failure
			require.ErrorIs(t, r.Q1.Synchronize(r.Patient()), rig.ErrInjected)
		}
		r.OK(r.FreeOrdered(r.Q1, buf, alloc.Order{}))
		synctest.Wait()
		r.Take(r.Queue(), 64*mib)
	})
}

func TestFailureOfAQueueTiesAnOrderedFreeToNothingButTheSkippedEvent(t *testing.T) {
	each(t, rig.Limited(128*mib), map[string]bool{"own queue": false, "peer": true}, func(t *testing.T, r *rig.Rig, byPeer bool) {
		buf, gate, user := r.Buffer(r.Q1, 64*mib), r.NewTimeline(), r
		if byPeer {
			user = r.Peer()
		}
		r.OK(errors.Join(user.Sim.Launch(user.Q2.Native()), r.Q1.WaitFor(gate.At(1)), relay(user.Q2, r.Q1), r.FreeOrdered(r.Q1, buf, alloc.Order{})))
		gate.Fail(rig.ErrInjected)
		synctest.Wait()
		user.Sim.FinishAll()
		r.Sim.FinishAll()
		defer user.Stall(user.Q2)()
		r.OK(user.Sim.Launch(user.Q2.Native()))
		r.Take(r.Q1, 64*mib)
		assert.EqualValues(t, 64*mib, r.Reserved())
	})
}
