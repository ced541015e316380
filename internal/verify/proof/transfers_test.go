package proof

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestLivenessTransferIsStagedInTheRoomThatIsLeft(t *testing.T) {
	for _, options := range []alloc.Options{{HostLimit: 16 * mib}, {Reserve: 48 * mib, NoGrow: true, TotalLimit: 64 * mib}} {
		for _, live := range []int64{13 * mib, 15 * mib, 16*mib - 128*kib} {
			rig.EachSim(t, rig.Setup{Options: options}, func(t *testing.T, r *rig.Rig) {
				r.Request(alloc.Request{Size: live, Kind: alloc.HostVisible, Whole: true})
				buf, data := r.Buffer(r.Q1, 8*mib), make([]byte, 8*mib)
				assert.NoError(t, errors.Join(r.Q1.Upload(r.Patient(), buf, data), r.Q1.Download(r.Patient(), data, buf)))
				assert.LessOrEqual(t, r.Stats().Host.PeakLive-live, (16*mib-live)/2, "it leaves half to others")
			})
		}
	}
}

func TestLivenessTransferIsStagedBesideParkedMemory(t *testing.T) {
	for _, options := range []alloc.Options{{HostLimit: 16 * mib}, {TotalLimit: 24 * mib}} {
		rig.EachSim(t, rig.Setup{Options: options}, func(t *testing.T, r *rig.Rig) {
			buf, data := r.Request(alloc.Request{Queue: r.Q1, Size: 8 * mib, Whole: true}), make([]byte, 8*mib)
			release, err := r.Q2.Hold()
			r.OK(err)
			defer release()
			r.Drop(r.Request(alloc.Request{Queue: r.Q2, Size: 15 * mib, Kind: alloc.HostVisible, Whole: true}))
			assert.NoError(t, errors.Join(r.Q1.Upload(r.Patient(), buf, data), r.Q1.Download(r.Patient(), data, buf)))
		})
	}
}

func TestCaptureKeepsAFailedImportUntilTheNextSynchronize(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		proceed := r.BlockNext("Import")
		importing := rig.Start(func() error { return rig.ErrOf(r.Import(r.Q2, make([]byte, mib))) })
		closing := rig.Start(r.Q2.Close)
		proceed()
		assert.ErrorIs(t, importing.Err(), alloc.ErrClosed)
		r.OK(errors.Join(closing.Err(), g.End(), r.Q1.Synchronize(t.Context())))
		assert.Zero(t, r.Sim.Stats().HostHeld)
	})
}

func TestLivenessDownloadFitsBesideAnIdleChunkOfAnAwkwardSize(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 208 * kib}}, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Request(alloc.Request{Size: 52 * kib, Kind: alloc.HostVisible})) // the first piece will keep this chunk
		r.Request(alloc.Request{Size: 144 * kib, Kind: alloc.HostVisible, Whole: true})
		r.Sim.FinishAll()
		assert.NoError(t, r.Q1.Download(r.Patient(), make([]byte, mib), r.Buffer(r.Q1, mib)))
	})
}

// Half of each limit is free, but in holes that no piece of the planned size can use.
func TestLivenessTransferIsStagedInFragmentedRoom(t *testing.T) {
	for name, c := range map[string]struct {
		options     alloc.Options
		kind        alloc.Kind
		hole, spare int64
	}{
		"a total with a few MiB left": {alloc.Options{TotalLimit: 64 * mib}, alloc.DeviceLocal, 256 * kib, 3 * mib},
		"a total with little left":    {alloc.Options{TotalLimit: 64 * mib}, alloc.DeviceLocal, 256 * kib, 64 * kib},
		"holes of another kind":       {alloc.Options{HostLimit: 16 * mib}, alloc.Managed, 256 * kib, 64 * kib},
		"holes of its own kind":       {alloc.Options{HostLimit: 16 * mib}, alloc.HostVisible, 64 * kib, 0},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: c.options}, func(t *testing.T, r *rig.Rig) {
				buf, data := r.Request(alloc.Request{Queue: r.Q1, Size: 8 * mib, Whole: true}), make([]byte, 8*mib-3)
				spare := r.Request(alloc.Request{Size: c.spare, Kind: alloc.HostVisible, Whole: true})
				var holes []alloc.Buffer
				for i := 0; ; i++ {
					b, err := r.AllocWith(t.Context(), alloc.Request{Size: c.hole, Kind: c.kind})
					if err != nil {
						break
					} else if i%4 == 1 || i%4 == 2 {
						holes = append(holes, b)
					}
				}
				r.Drop(append(holes, spare)...)
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { return assert.Fail(t, "there is room") })
				failures, got := r.Stats().Failures, make([]byte, len(data))
				rand.Read(data)
				assert.NoError(t, r.Q1.Upload(r.Patient(), buf, data))
				assert.NoError(t, r.Q1.Download(r.Patient(), got, buf))
				assert.True(t, bytes.Equal(data, got))
				assert.Equal(t, failures, r.Stats().Failures)
			})
		})
	}
}

func TestLivenessDownloadWaitsForNoOtherQueueToGetASecondPiece(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 16 * mib}}, func(t *testing.T, r *rig.Rig) {
		busy := r.Request(alloc.Request{Queue: r.Q2, Size: 15*mib + 256*kib, Kind: alloc.HostVisible, Whole: true})
		r.Stall(r.Q2)
		r.Kernel(r.Q2, busy, alloctest.Write, 1)
		r.Drop(busy) // what is left holds one piece of 512 KiB
		assert.NoError(t, r.Q1.Download(r.Patient(), make([]byte, 2*mib), r.Buffer(r.Q1, 2*mib)))
	})
}

func TestScaleHeldBackUploadTakesNoEventForEachPiece(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 16 * mib}}, func(t *testing.T, r *rig.Rig) {
		buf, gate := r.Buffer(r.Q1, 3*mib), r.NewTimeline()
		r.Request(alloc.Request{Size: 12 * mib, Kind: alloc.HostVisible}) // so that the upload is paced
		r.OK(r.Q1.WaitFor(gate.At(1)))
		r.OK(r.Q1.Upload(t.Context(), buf, make([]byte, 3*mib)))
		calls := r.Watch()
		r.OK(errors.Join(gate.Signal(1), r.Q1.Synchronize(t.Context())))
		assert.Len(t, calls.Of("Stream.Record"), 1, "that of Synchronize")
	})
}

func TestTransferUsesTheRoomThatACallbackHasMade(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		dst, cached := r.Buffer(r.Q1, 32*mib), r.Buffer(r.Q1, 32*mib)
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool { return r.Free(cached) == nil })
		calls := r.Watch()
		r.OK(r.Q1.Upload(t.Context(), dst, make([]byte, mib)))
		assert.LessOrEqual(t, len(calls.Of("Stream.Copy")), 3)
	})
}

func TestRefusedCopyDeclaresNoUse(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		dst, line := r.Buffer(r.Q1, 32*mib), r.NewTimeline()
		r.OK(r.Q1.BeginBatch(nil))
		src := r.Buffer(r.Q1, 32*mib)
		require.ErrorIs(t, r.Q2.Copy(dst, src), alloc.ErrBatchOpen)
		r.OK(errors.Join(r.Q1.EndBatch(), r.Q2.WaitFor(line.At(1))))
		r.Drop(dst)
		require.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 32*mib)), "Q2 has never had work on dst")
	})
}

func TestLivenessUploadWaitsForNoFreesButStaging(t *testing.T) {
	frees := map[string]func(r *rig.Rig) alloc.Buffer{
		"GPUFirst": func(r *rig.Rig) alloc.Buffer {
			b := r.Request(alloc.Request{Queue: r.Q1, Size: 64 * mib, Kind: alloc.HostVisible, GPUFirst: true})
			r.OK(r.Use(r.Q2, b))
			return b
		},
		"pinned": func(r *rig.Rig) alloc.Buffer {
			return r.Request(alloc.Request{Queue: r.Q1, Size: 64 * mib, Kind: alloc.HostVisible})
		},
		"import": func(r *rig.Rig) alloc.Buffer {
			b, err := r.Import(r.Q1, make([]byte, 64*mib))
			r.OK(err)
			return b
		},
	}
	for name, get := range frees {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
				dst, b := r.Buffer(r.Q1, 256), get(r)
				r.Stall(r.Q1)
				r.Stall(r.Q2)
				r.Kernel(r.Q1, b, alloctest.Read, 0)
				r.Drop(b)
				start := time.Now()
				r.OK(r.Q1.Upload(r.Patient(), dst, make([]byte, 256)))
				assert.Zero(t, time.Since(start), "the first upload of all has waited for the GPU")
			})
		})
	}
}

func TestLivenessTransferEndsWithItsContextWhileTheHostWaitsForAPeer(t *testing.T) {
	each(t, rig.Setup{}, map[string]int{"some bytes": 256, "none": 0}, func(t *testing.T, r *rig.Rig, size int) {
		peer := r.Peer()
		peer.Stall(peer.Q1)
		peer.Drop(peer.Take(peer.Q1, mib))
		buf := peer.Buffer(peer.Q1, mib)
		r.Break(errors.ErrUnsupported, "Stream.Wait")
		require.ErrorIs(t, r.Q1.Upload(r.Briefly(), buf, make([]byte, size)), context.DeadlineExceeded)
		assert.ErrorIs(t, r.Q1.Download(r.Briefly(), make([]byte, size), buf), context.DeadlineExceeded)
	})
}

func TestFailureOfAQueueReachesADownloadOfNoBytes(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		buf, gate := r.Take(r.Q1, mib), r.NewTimeline()
		r.OK(r.Q1.Download(r.Patient(), nil, buf))
		assert.Zero(t, r.Sim.Stats().Unfinished)
		r.OK(r.Q1.WaitFor(gate.At(1)))
		gate.Fail(rig.ErrInjected)
		assert.ErrorIs(t, r.Q1.Download(r.Patient(), nil, buf), rig.ErrInjected)
	})
}
