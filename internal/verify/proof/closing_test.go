package proof

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestCloseReturnsBesideAStoppedPeer(t *testing.T) {
	for name, stop := range stops {
		t.Run(name, func(t *testing.T) {
			each(t, rig.Setup{}, handovers, func(t *testing.T, r *rig.Rig, h handover) {
				peer := r.Peer()
				j := job{r, peer, peer.Queue(), r.Buffer(r.Q1, mib)}
				release := peer.Stall(j.q)
				_ = h(j)()
				stop(peer)
				release()
				assert.NotErrorIs(t, r.Shutdown(r.Patient()), context.DeadlineExceeded)
				assert.NotErrorIs(t, peer.Shutdown(r.Patient()), context.DeadlineExceeded)
			})
		})
	}
}

func TestCloseOfTwoAllocatorsThatUseEachOthersBuffers(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		mine, theirs := r.Buffer(r.Q1, mib), peer.Buffer(peer.Q1, mib)
		release, releasePeer := r.Stall(r.Q1), peer.Stall(peer.Q1)
		r.OK(errors.Join(r.Q1.Fill(theirs, 1), peer.Q1.Fill(mine, 1), r.Free(mine), peer.Free(theirs)))
		first, second := rig.Start(r.Close), rig.Start(peer.Close)
		release()
		assert.True(t, first.Blocked() && second.Blocked())
		releasePeer()
		r.OK(errors.Join(first.Err(), second.Err()))
	})
}

// Whoever sees Close return may destroy what the closed thing used. It needs real
// time, as the second call may block on a mutex.
func TestCloseWaitsForAnEarlierClose(t *testing.T) {
	for name, open := range map[string]func(*rig.Rig) (_ io.Closer, blockedIn string){
		"queue": func(r *rig.Rig) (io.Closer, string) {
			q, err := r.AdoptQueue(r.Sim.NewQueue())
			r.OK(err)
			r.Drop(r.Take(q, mib))
			return q, "Stream.Record"
		},
		"graph": func(r *rig.Rig) (io.Closer, string) {
			g, err := r.Q1.BeginCapture()
			r.OK(err)
			return g, "Stream.EndCapture"
		},
		"allocator": func(r *rig.Rig) (io.Closer, string) { return r.Allocator, "Stream.Close" },
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Simulated(t, rig.Setup{})
			closer, blockedIn := open(r)
			second := make(chan error, 1)
			closeAgain := sync.OnceFunc(func() {
				go func() { second <- closer.Close() }()
				time.Sleep(50 * time.Millisecond)
				assert.Empty(t, second, "it has returned while the first is in the driver")
			})
			r.Sim.SetHook(func(method string) error {
				if method == blockedIn {
					closeAgain()
				}
				return nil
			})
			r.OK(errors.Join(closer.Close(), <-second))
		})
	}
}

func TestCloseOfAnAdoptedQueueLetsGoOfItWhileItsAllocatorCloses(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		q, err := r.AdoptQueue(r.Sim.NewQueue())
		r.OK(err)
		release := r.Stall(r.Q1)
		r.Drop(r.Take(r.Q1, mib), r.Take(q, mib))
		require.ErrorIs(t, r.Shutdown(r.Briefly()), context.DeadlineExceeded)
		r.OK(q.Close())
		r.Sim.DestroyQueue(q.Native())
		release()
		r.OK(r.Close())
	})
}

// A call that was given no context, or a live one, must not report a cancelled one.
func TestCloseEndsABlockedCallWithErrClosed(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Limit: 64 * mib, Debug: alloc.DebugGuards}}
	each(t, s, map[string]func(*rig.Rig, alloc.Buffer) error{
		"Free":        func(r *rig.Rig, buf alloc.Buffer) error { return r.Free(buf) },
		"FreeAddr":    func(r *rig.Rig, buf alloc.Buffer) error { return r.FreeAddr(buf.Addr()) },
		"Synchronize": func(r *rig.Rig, _ alloc.Buffer) error { return r.Q1.Synchronize(r.T.Context()) },
		"Download":    func(r *rig.Rig, buf alloc.Buffer) error { return r.Q1.Download(r.T.Context(), make([]byte, 4), buf) },
		"AllocWith": func(r *rig.Rig, _ alloc.Buffer) error {
			return rig.ErrOf(r.AllocWith(r.T.Context(), alloc.Request{Size: 48 * mib, Wait: true}))
		},
	}, func(t *testing.T, r *rig.Rig, call func(*rig.Rig, alloc.Buffer) error) {
		buf := r.Take(r.Q1, 48*mib)
		release := r.Stall(r.Q1)
		blocked := rig.Start(func() error { return call(r, buf) })
		require.True(t, blocked.Blocked())
		closing := rig.Start(r.Close)
		release()
		if err := blocked.Err(); err != nil {
			assert.ErrorIs(t, err, alloc.ErrClosed)
		}
		assert.NotErrorIs(t, closing.Err(), context.Canceled)
	})
}

// The program unmaps its memory as soon as Synchronize returns.
func TestSynchronizeOutlastsAnotherGoroutinesReleaseOfAnImport(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		buf, err := r.Import(r.Q1, make([]byte, mib))
		r.OK(errors.Join(err, r.Free(buf)))
		proceed := r.BlockNext("FreeChunk")
		growth := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q2, mib)) })
		synchronize := rig.Start(func() error { return r.Q1.Synchronize(t.Context()) })
		assert.True(t, synchronize.Blocked(), "the driver still has %d bytes", r.Sim.Stats().HostHeld)
		proceed()
		r.OK(errors.Join(growth.Err(), synchronize.Err()))
	})
}

func TestCloseOfAQueueLeavesNoFailedImportWithTheDriver(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		proceed := r.BlockNext("Import")
		call := rig.Start(func() error { return rig.ErrOf(r.Import(r.Q1, make([]byte, 64*kib))) })
		r.OK(r.Q1.Close())
		proceed()
		require.ErrorIs(t, call.Err(), alloc.ErrClosed)
		assert.Zero(t, r.Stats().Host.Reserved, "the program may unmap the memory now")
	})
}

func TestCloseInsideACallbackThatItWouldWaitFor(t *testing.T) {
	for name, call := range map[string]func(*rig.Rig, alloc.Buffer) error{
		"Upload":   func(r *rig.Rig, buf alloc.Buffer) error { return r.Q1.Upload(r.Patient(), buf, make([]byte, kib)) },
		"Download": func(r *rig.Rig, buf alloc.Buffer) error { return r.Q1.Download(r.Patient(), make([]byte, kib), buf) },
		"AllocOrdered": func(r *rig.Rig, _ alloc.Buffer) error {
			_, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: kib, Kind: alloc.HostVisible}, alloc.Order{})
			return errors.Join(err, r.Q1.Synchronize(r.Patient()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: mib}}, func(t *testing.T, r *rig.Rig) {
				r.Request(alloc.Request{Size: mib, Kind: alloc.HostVisible})
				closed := make(chan error, 1)
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					closed <- r.Shutdown(r.Patient())
					return true
				})
				assert.ErrorIs(t, call(r, r.Take(r.Q1, kib)), alloc.ErrClosed)
				assert.ErrorIs(t, <-closed, alloc.ErrInvalid)
				assert.ErrorAs(t, r.Close(), new(*alloc.LeakError))
			})
		})
	}
}

// A logSink calls itself for each record.
type logSink func()

func (f logSink) Write(record []byte) (int, error) {
	f()
	return len(record), nil
}

func TestCloseInsideALoggerThatItWouldWaitFor(t *testing.T) {
	var onRecord func()
	logger := slog.New(slog.NewTextHandler(logSink(func() { onRecord() }), nil))
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: mib, Logger: logger}}, func(t *testing.T, r *rig.Rig) {
		r.Request(alloc.Request{Size: mib, Kind: alloc.HostVisible})
		onRecord = func() { assert.ErrorIs(t, r.Shutdown(r.Patient()), alloc.ErrInvalid) }
		assert.ErrorIs(t, r.Q1.Upload(t.Context(), r.Take(r.Q1, kib), make([]byte, kib)), alloc.ErrOutOfMemory)
		assert.ErrorAs(t, r.Close(), new(*alloc.LeakError))
	})
}

func TestCloseOfAQueueDuringACaptureLeavesNoSharedMemoryWithTheDriver(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		proceed := r.BlockNext("NewSharedChunk")
		asking := rig.Start(func() error {
			return rig.ErrOf(r.AllocWith(t.Context(), alloc.Request{Queue: r.Q2, Size: 32 * mib, Shareable: true}))
		})
		r.OK(r.Q2.Close())
		proceed()
		require.ErrorIs(t, asking.Err(), alloc.ErrClosed)
		r.OK(g.End())
		synctest.Wait()
		require.Zero(t, r.Held())
	})
}

func TestCloseReleasesNothingUnderItsOwnChecks(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{Debug: alloc.DebugGuards}}, func(t *testing.T, r *rig.Rig) {
		r.Buffer(r.Q1, mib)
		checking := false
		r.Sim.SetHook(func(method string) error {
			if checking = checking || method == "Stream.Copy"; checking && method == "Mark.Wait" {
				return rig.ErrInjected
			}
			return nil
		})
		require.ErrorIs(t, r.Close(), rig.ErrInjected)
		r.OK(r.Sim.Err())
		r.Sim.SetHook(nil)
		require.ErrorAs(t, r.Close(), new(*alloc.LeakError))
	})
}

func TestCloseOfAQueueCoversALaunchThatHasBegun(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(_ *testing.T, r *rig.Rig) {
		buf, proceed := r.Buffer(r.Q1, 64*mib), make(chan struct{})
		launch := rig.Start(func() error {
			return r.Q1.Submit(func() error {
				<-proceed
				return r.Launch(r.Q1, buf, alloctest.Write, 1)
			})
		})
		closing := rig.Start(r.Q1.Close)
		close(proceed)
		r.OK(errors.Join(launch.Err(), closing.Err(), r.Free(buf)))
		r.Take(r.Q2, 64*mib)
	})
}

func TestCloseFailsAUseBehindADriverCallWithErrClosed(t *testing.T) {
	ownAndPeer(t, func(t *testing.T, r, user *rig.Rig) {
		other := r.Buffer(r.Q1, 32*mib)
		r.Drop(r.Take(r.Q1, 32*mib))
		buf, proceed := r.Buffer(r.Q1, 32*mib), r.BlockNext("Stream.Fill")
		busy := rig.Start(func() error { return r.Q1.Fill(other, 2) })
		use := rig.Start(func() error { return r.Use(user.Q2, buf) })
		closing := rig.Start(user.Close)
		proceed()
		require.ErrorIs(t, use.Err(), alloc.ErrClosed)
		r.OK(busy.Err())
		require.NotErrorIs(t, closing.Err(), context.Canceled)
	})
}

func TestCloseOfAQueueWaitsForALaunchOnALostDevice(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		q, err := r.AdoptQueue(r.Sim.NewQueue())
		r.OK(err)
		start, proceed := r.NewTimeline(), make(chan struct{})
		r.OK(errors.Join(q.WaitFor(start.At(1)), q.Submit(func() error {
			<-proceed
			return nil
		}), start.Signal(1)))
		synctest.Wait()
		r.Sim.Lose()
		require.ErrorIs(t, r.Q1.Synchronize(t.Context()), alloc.ErrDeviceLost)
		closing := rig.Start(q.Close)
		assert.True(t, closing.Blocked(), "the program may now destroy the native queue under the launch")
		close(proceed)
		require.ErrorIs(t, closing.Err(), alloc.ErrDeviceLost)
	})
}

func TestCloseOfAQueueOnALostDeviceLeavesNoCallOnItsNativeQueue(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		q, err := r.AdoptQueue(r.Sim.NewQueue())
		r.OK(err)
		buf, proceed := r.Buffer(q, kib), make(chan struct{})
		var closed atomic.Bool
		var late atomic.Int32
		r.Sim.SetHook(func(method string) error {
			if method == "Stream.Fill" {
				if closed.Load() {
					late.Add(1)
				}
				<-proceed
			}
			return nil
		})
		fill := func() error { return q.Fill(buf, 1) }
		running, next := rig.Start(fill), rig.Start(fill)
		r.Sim.Lose()
		require.ErrorIs(t, r.Q1.Synchronize(t.Context()), alloc.ErrDeviceLost)
		closing := rig.Start(func() error {
			defer closed.Store(true)
			return q.Close()
		})
		assert.True(t, closing.Blocked(), "the program may now destroy the native queue under the driver call")
		close(proceed)
		require.ErrorIs(t, errors.Join(running.Err(), next.Err(), closing.Err()), alloc.ErrDeviceLost)
		assert.Zero(t, late.Load(), "calls that began after Close had returned")
	})
}

// Close returns the same error whether or not it has let go of the queue.
func TestCloseOfAnAdoptedQueueOnAStoppedAllocatorSaysThatItHasFailed(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		q, err := r.AdoptQueue(r.Sim.NewQueue())
		r.OK(err)
		done := r.NewTimeline()
		r.Break(rig.ErrInjected, "Mark.Wait")
		r.OK(r.Q1.Signal(done.At(1)))
		require.ErrorIs(t, done.Wait(r.Patient(), 1), alloc.ErrDeviceLost)
		failure := errors.New("no event")
		r.FailNext(1, failure, "Stream.Record")
		if !errors.Is(q.Close(), failure) {
			r.Sim.DestroyQueue(q.Native())
		}
		assert.NoError(t, r.Close())
	})
}

func TestCloseWaitsForAnEventThatIsRecordedOnADrainedQueue(t *testing.T) {
	each(t, rig.Setup{}, map[string]func(r, peer *rig.Rig){
		"by its Close": func(r, _ *rig.Rig) { r.OK(r.Q1.Close()) },
		"by a peer":    func(_, peer *rig.Rig) { rig.Start(peer.Close) },
	}, func(t *testing.T, r *rig.Rig, record func(r, peer *rig.Rig)) {
		peer := r.Peer()
		r.OK(r.Q1.Fill(peer.Buffer(peer.Q1, mib), 1))
		finishQ2 := r.Stall(r.Q2)
		closing := rig.Start(r.Close)
		finishQ1 := r.Stall(r.Q1) // an event takes time, even on an idle queue
		record(r, peer)
		finishQ2()
		synctest.Wait()
		finishQ1()
		assert.NoError(t, closing.Err())
	})
}

func TestCloseOfAnAdoptedQueueLetsNoPeerRecordOnItLater(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer := r.Peer()
		q, err := r.AdoptQueue(r.Sim.NewQueue())
		r.OK(errors.Join(err, r.Sim.Launch(q.Native()), rig.ErrOf(q.Record()))) // a mark to poll, and no spare one
		r.Drop(r.Take(q, mib))
		buf := r.Buffer(q, mib) // its earlier owner's work has no mark yet
		proceed := r.BlockNext("Mark.Done")
		use := rig.Start(func() error { return r.Use(peer.Q1, buf) })
		require.True(t, use.Blocked())
		closing := rig.Start(r.Close)
		r.OK(q.Close())
		r.Sim.DestroyQueue(q.Native())
		proceed()
		r.OK(use.Err())
		assert.ErrorAs(t, closing.Err(), new(*alloc.LeakError))
	})
}

func TestCloseOfAQueueHasAFailedImportSayThatTheDriverKeepsIt(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		proceed := r.BlockNext("Import")
		importing := rig.Start(func() error { return rig.ErrOf(r.Import(r.Q1, make([]byte, 64*kib))) })
		r.OK(r.Q1.Close())
		r.FailNext(1, rig.ErrInjected, "FreeChunk")
		proceed()
		require.ErrorIs(t, importing.Err(), rig.ErrInjected)
		r.OK(r.Q2.Synchronize(r.Patient()))
		assert.Zero(t, r.Stats().Host.Reserved)
	})
}

func TestCloseInsideALoggerThatIsToldOfAnUnsavedRecording(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("GPUMEM_RECORD", filepath.Join(dir, "recording"))
	onRecord := func() {}
	logger := slog.New(slog.NewTextHandler(logSink(func() { onRecord() }), nil))
	rig.InBubble(t, rig.Setup{Options: alloc.Options{Limit: 64 * mib, Logger: logger}}, func(t *testing.T, r *rig.Rig) {
		r.OK(os.Remove(dir))
		onRecord = func() { assert.NotErrorIs(t, r.Shutdown(r.Patient()), context.DeadlineExceeded) }
		assert.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q1, 128*mib)), alloc.ErrOutOfMemory)
	})
}
