package proof

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestPeerThatHasClosedKeepsNoMemoryBack(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{IdleTimeout: time.Second}}, func(t *testing.T, r *rig.Rig) {
		peer, b := r.Peer(), r.Take(r.Q1, 256*mib)
		r.Sim.FinishAll()
		r.OK(errors.Join(r.Use(peer.Q1, b), peer.Close()))
		r.Drop(b)
		time.Sleep(time.Minute)
		assert.Zero(t, r.Stats().Device.Reserved)
	})
}

func TestPeerThatHoldsWorkBackAfterAFreeKeepsNoMemoryBack(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, line := r.Peer(), r.NewTimeline()
		early, late := r.Buffer(r.Q1, 32*mib), r.Buffer(r.Q1, 32*mib)
		r.OK(errors.Join(peer.Q1.Fill(early, 1), r.Free(early)))
		r.OK(errors.Join(peer.Q1.WaitFor(line.At(1)), peer.Q1.Fill(late, 1), r.Free(late)))
		r.OK(peer.Q1.WaitFor(line.At(2)))
		assert.Len(t, r.TakeAll(r.Q1, 32*mib), 1)
		r.OK(line.Signal(1))
		b, err := r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 32 * mib, Wait: true})
		r.OK(err)
		r.Kernel(r.Q1, b, alloctest.Write, 1)
	})
}

func TestPeerDoesNotHoldARequestOfAStoppedAllocator(t *testing.T) {
	for cause, stop := range map[error]func(*testing.T, *rig.Rig){
		alloc.ErrClosed: func(t *testing.T, r *rig.Rig) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			require.ErrorIs(t, r.Shutdown(ctx), context.DeadlineExceeded)
		},
		alloc.ErrDeviceLost: func(t *testing.T, r *rig.Rig) {
			r.Sim.Lose()
			require.ErrorIs(t, r.Q2.Synchronize(t.Context()), alloc.ErrDeviceLost)
		},
	} {
		rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
			peer, b := r.Peer(), r.Take(r.Q1, 48*mib)
			r.Sim.FinishAll()
			r.OK(r.Use(peer.Q1, b))
			defer peer.Stall(peer.Q1)()
			peer.Kernel(peer.Q1, b, alloctest.Read, 0)
			r.Drop(b)
			result := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q1, 48*mib)) })
			stop(t, r)
			assert.ErrorIs(t, result.Err(), cause)
		})
	}
}

func TestPeerThatIsLostLetsAFailedQueueWorkAgain(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, gate := r.Peer(), r.NewTimeline()
		peer.Drop(peer.Take(peer.Q1, 64*mib))
		r.OK(errors.Join(r.Q1.WaitFor(gate.At(1)), r.Q1.Fill(peer.Buffer(peer.Q1, 64*mib), 1)))
		peer.Sim.Lose()
		r.OK(gate.Signal(1))
		require.ErrorIs(t, r.Q1.Synchronize(t.Context()), alloc.ErrDeviceLost)
		r.OK(r.Q1.Synchronize(t.Context()))
	})
}

func TestPeerThatBeginsABatchAfterAFreeKeepsNoMemoryBack(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		r.OK(errors.Join(peer.Q1.Fill(buf, 1), r.Free(buf), peer.Q1.BeginBatch(nil)))
		r.Take(r.Q1, 64*mib)
		r.OK(peer.Q1.EndBatch())
	})
}

func TestPeerKeepsAFreeInItsBatchUntilThatIsCommitted(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		r.OK(errors.Join(r.Use(peer.Q1, buf), peer.Q1.BeginBatch(nil), r.Free(buf)))
		require.Empty(t, r.TakeAll(r.Q1, 64*mib))
		r.OK(errors.Join(peer.Launch(peer.Q1, buf, alloctest.Write, 1), peer.Q1.EndBatch(), peer.Q1.BeginBatch(nil)))
		r.Take(r.Q1, 64*mib)
		r.OK(peer.Q1.EndBatch())
	})
}

func TestPeerKeepsAFreeBehindAHoldThatEndsInALaterBatch(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		peer.Drop(peer.Take(peer.Q1, mib)) // so that Trim waits for all the work before the batch
		release, err := peer.Q1.Hold()
		r.OK(errors.Join(err, r.Use(peer.Q1, buf), r.Free(buf), peer.Q1.BeginBatch(nil), peer.Trim(r.Patient())))
		r.OK(peer.Launch(peer.Q1, buf, alloctest.Write, 1))
		release()
		r.TakeAll(r.Q1, 64*mib)
		r.OK(peer.Q1.EndBatch())
	})
}

func TestPeerKeepsAFreeBehindAHoldAfterManyOthers(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		release, err := peer.Q1.Hold()
		r.OK(errors.Join(err, r.Use(peer.Q1, buf), r.Free(buf), relay(peer.Q1, peer.Q2)))
		r.OK(peer.Launch(peer.Q1, buf, alloctest.Write, 1))
		for range 40 { // each has a number of its own, and none is polled
			release()
			release, err = peer.Q1.Hold()
			r.OK(errors.Join(err, peer.Q1.BeginBatch(nil), peer.Q1.EndBatch()))
		}
		release()
		r.Take(r.Q1, 64*mib)
	})
}

func TestSharedBufferThatAPeerHasUsedGoesBackOnceItIsFreed(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Request(alloc.Request{Queue: r.Q1, Size: 64 * mib, Shareable: true})
		r.OK(errors.Join(peer.Q1.Fill(buf, 1), peer.Q1.Synchronize(r.Patient()), r.Free(buf), r.Q1.Synchronize(r.Patient())))
		time.Sleep(time.Hour)
		assert.Zero(t, r.Held())
	})
}

func TestFailureOfAPeersDriverDoesNotStopTheAllocator(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, start, done := r.Peer(), r.NewTimeline(), r.NewTimeline()
		buf, release := r.Buffer(r.Q1, kib), peer.Stall(peer.Q1)
		for range 20 { // the peer is that many steps behind
			r.OK(r.Q1.Fill(buf, 1))
			e, err := r.Q1.Record()
			r.OK(errors.Join(err, peer.Q1.Wait(e), e.Wait(t.Context()), e.Close()))
		}
		r.OK(errors.Join(r.Q1.WaitFor(start.At(1)), r.Q1.Signal(done.At(1))))
		mend := peer.Break(rig.ErrInjected, "Mark.Done")
		r.OK(start.Signal(1))
		assert.NoError(t, done.Wait(r.Patient(), 1), "Q1 does not depend on the peer")
		mend()
		release()
		assert.NoError(t, rig.ErrOf(r.Alloc(r.Q2, kib)), "no call of its own driver has failed")
	})
}

func TestFailureOfAPeerThatOnlyWaitsForAnEventEndsNoWaitForRoom(t *testing.T) {
	rig.EachSim(t, rig.Setup{Sim: alloctest.SimOptions{Memory: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		peer, other := r.Peer(), r.Over(r.Sim, alloc.Options{})
		full := other.Request(alloc.Request{Queue: other.Q1, Size: 64 * mib, Whole: true})
		r.OK(relay(r.Q1, peer.Q1))
		mend := peer.Break(rig.ErrInjected, "Mark.Done")
		request := waiter(r, alloc.Request{Queue: r.Q1, Size: mib, Whole: true})
		other.Drop(full)
		other.Trimmed()
		assert.NoError(t, request.Err(), "the peer has never touched its memory")
		assert.NoError(t, r.Trim(r.Patient()))
		mend()
	})
}

func TestPeersImportIsReleasedByTrim(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		buf, err := r.Import(r.Q1, make([]byte, mib))
		r.OK(errors.Join(err, r.Use(peer.Q1, buf)))
		peer.Kernel(peer.Q1, buf, alloctest.Read, 0)
		r.Drop(buf)
		r.OK(errors.Join(r.Q1.Synchronize(r.Patient()), peer.Q1.Synchronize(r.Patient()), r.Trim(r.Patient())))
		require.Zero(t, r.Stats().Host.Reserved)
	})
}

func TestLivenessPeerThatWasSynchronizedAfterAFreeKeepsNoMemoryBack(t *testing.T) {
	for name, around := range map[string]func(user *rig.Rig, launch func() error){
		"own queue": func(user *rig.Rig, launch func() error) { user.OK(launch()) },
		"peer":      func(user *rig.Rig, launch func() error) { user.OK(launch()) },
		"peer's hold": func(user *rig.Rig, launch func() error) {
			release, err := user.Q2.Hold()
			user.OK(errors.Join(err, launch()))
			release()
		},
		"peer's held work": func(user *rig.Rig, launch func() error) {
			gate := user.NewTimeline()
			user.OK(errors.Join(user.Q2.WaitFor(gate.At(1)), user.Q2.Submit(launch), gate.Signal(1)))
			synctest.Wait()
		},
	} {
		for call, do := range map[string]func(*rig.Rig) error{
			"Alloc": func(r *rig.Rig) error {
				return rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 64 * mib}))
			},
			"Trim":     func(r *rig.Rig) error { return r.Trim(r.Patient()) },
			"Shutdown": func(r *rig.Rig) error { return r.Shutdown(r.Patient()) },
		} {
			if name == "own queue" && call == "Shutdown" { // it has to wait for that
				continue
			}
			t.Run(name+"/"+call, func(t *testing.T) {
				rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
					user := r
					if name != "own queue" {
						user = r.Peer()
					}
					buf := r.Buffer(r.Q1, 64*mib)
					r.OK(user.Q2.Fill(buf, 1))
					r.Drop(buf)
					r.OK(errors.Join(user.Q2.Synchronize(r.Patient()), r.Q1.Synchronize(r.Patient())))
					defer user.Stall(user.Q2)()
					around(user, func() error { return user.Sim.Launch(user.Q2.Native()) }) // it touches no buffer
					assert.NoError(t, do(r))
				})
			})
		}
	}
}

func TestCloseDoesNotWaitForAPeerThatHasFinishedWithIt(t *testing.T) {
	for name, meet := range map[string]func(r, peer *rig.Rig){
		"freed buffer": func(r, peer *rig.Rig) {
			buf := r.Buffer(r.Q1, 64*mib)
			r.OK(peer.Q2.Fill(buf, 1))
			r.Drop(buf)
		},
		"only an event": func(r, peer *rig.Rig) {
			r.OK(r.Sim.Launch(r.Q1.Native()))
			e, err := r.Q1.Record()
			r.OK(errors.Join(err, peer.Q2.Wait(e), e.Close()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				peer := r.Peer()
				meet(r, peer)
				r.OK(errors.Join(peer.Q2.Synchronize(r.Patient()), r.Q1.Synchronize(r.Patient())))
				defer peer.Stall(peer.Q2)()
				r.OK(peer.Sim.Launch(peer.Q2.Native())) // it touches no buffer
				assert.NoError(t, r.Shutdown(r.Patient()))
			})
		})
	}
}

// A deviceBesideLoss works, but its driver reports the loss of a peer from the calls that can name one.
type deviceBesideLoss struct{ *alloctest.Sim }

type streamBesideLoss struct{ alloc.Stream }

func (d deviceBesideLoss) NewStream(config alloc.StreamConfig) (alloc.Stream, error) {
	s, err := d.Sim.NewStream(config)
	return streamBesideLoss{s}, err
}

func (streamBesideLoss) Wait(alloc.Mark) error       { return alloc.ErrDeviceLost }
func (streamBesideLoss) Fill(alloc.Span, byte) error { return alloc.ErrDeviceLost }
func (streamBesideLoss) Copy(_, _ alloc.Span) error  { return alloc.ErrDeviceLost }

func TestFailureThatNamesALostPeerEndsNoWorkOfOurOwn(t *testing.T) {
	each(t, rig.Setup{}, map[string]func(r, peer *rig.Rig) error{
		"Wait": func(r, peer *rig.Rig) error { return relay(peer.Q1, r.Q2) },
		"Fill": func(r, peer *rig.Rig) error { return r.Q2.Fill(peer.Buffer(peer.Q2, kib), 1) },
		"Copy": func(r, peer *rig.Rig) error { return r.Q2.Copy(r.Buffer(r.Q2, kib), peer.Buffer(peer.Q2, kib)) },
	}, func(t *testing.T, r *rig.Rig, reach func(r, peer *rig.Rig) error) {
		r, peer := r.Over(deviceBesideLoss{r.Sim}, alloc.Options{}), r.Peer()
		peer.Take(peer.Q1, mib)
		r.Drop(r.Take(r.Q1, 32*mib))
		require.ErrorIs(t, reach(r, peer), alloc.ErrDeviceLost)
		assert.NotErrorIs(t, r.Close(), alloc.ErrDeviceLost)
		assert.NoError(t, r.Sim.Err())
	})
}

func TestDeviceLossInACallThatNamesAPeerReleasesThoseWhoWait(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, line := r.Peer(), r.NewTimeline()
		theirs := peer.Buffer(peer.Q1, kib)
		waiting := rig.Start(func() error { return line.Wait(r.Patient(), 1) })
		r.Sim.Lose()
		require.ErrorIs(t, r.Q2.Fill(theirs, 1), alloc.ErrDeviceLost)
		assert.ErrorIs(t, waiting.Err(), alloc.ErrDeviceLost)
	})
}

func TestLivenessFreeWaitsForNoLaterWorkOfAPeersPipeline(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		q, gate := peer.Q1, peer.NewTimeline()
		r.OK(errors.Join(q.WaitFor(gate.At(1)), q.Fill(buf, 1), r.Free(buf)))
		filled, err := q.Record()
		r.OK(err)
		for range 40 { // they touch no buffer
			r.OK(errors.Join(q.Submit(func() error { return peer.Sim.Launch(q.Native()) }), rig.ErrOf(q.Record())))
		}
		r.OK(gate.Signal(1))
		synctest.Wait()
		r.OK(filled.Wait(r.Patient()))
		defer peer.Stall(q)()
		assert.NoError(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 64 * mib})))
	})
}

func TestLivenessFreeWaitsForNoHoldThatEndsDuringAPeersSynchronize(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Buffer(r.Q1, 64*mib)
		q := peer.Q1
		release, err := q.Hold()
		r.OK(errors.Join(err, q.Fill(buf, 1), r.Free(buf)))
		release()
		proceed := peer.BlockNext("Stream.Record")
		synchronizing := rig.Start(func() error { return q.Synchronize(r.Patient()) })
		for range 2 {
			release, err = q.Hold()
			r.OK(err)
			release()
		}
		proceed()
		r.OK(synchronizing.Err())
		defer peer.Stall(q)()
		r.OK(peer.Sim.Launch(q.Native()))
		assert.NoError(t, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: 64 * mib})))
	})
}

func TestCloseWaitsForNoWorkThatWasHeldBehindAPeersWait(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		q, gate := peer.Q1, peer.NewTimeline()
		r.OK(errors.Join(q.WaitFor(gate.At(1)), r.Sim.Launch(r.Q1.Native()), relay(r.Q1, q)))
		passed, err := q.Record()
		r.OK(errors.Join(err, q.Submit(func() error { return peer.Sim.Launch(q.Native()) }), gate.Signal(1)))
		synctest.Wait()
		r.OK(passed.Wait(r.Patient()))
		defer peer.Stall(q)()
		assert.NoError(t, r.Shutdown(r.Patient()))
	})
}

func TestCloseOnALostDeviceWaitsForThePeerThatItsQueueHasWaitedFor(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, buf := r.Peer(), r.Request(alloc.Request{Queue: r.Q1, Size: mib, Kind: alloc.HostVisible})
		finish := peer.Stall(peer.Q1)
		r.OK(errors.Join(peer.Q1.Fill(buf, 1), relay(peer.Q1, r.Q1), r.FreeOrdered(r.Q1, buf, alloc.Order{})))
		synctest.Wait()
		r.Sim.Lose()
		closing := rig.Start(r.Close)
		assert.True(t, closing.Blocked(), "the peer's fill is still running")
		finish()
		assert.NoError(t, closing.Err())
	})
}

func TestShutdownGivesUpOnAPeerThatIsBlockedInItsDriver(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		r.OK(r.Sim.Launch(r.Q1.Native()))
		proceed := peer.BlockNext("Stream.Wait")
		wait := rig.Start(func() error { return relay(r.Q1, peer.Q1) })
		require.ErrorIs(t, r.Shutdown(r.Briefly()), context.DeadlineExceeded)
		proceed()
		assert.NoError(t, errors.Join(wait.Err(), r.Close()))
	})
}
