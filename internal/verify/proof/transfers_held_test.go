package proof

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestLivenessOrderedAllocationDoesNotWaitForTheUploadsBehindIt(t *testing.T) {
	type upload struct {
		size                    int64
		otherQueue, otherBuffer bool
		want                    error
	}
	each(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, map[string]upload{
		"that leave room":    {size: 12 * mib},
		"to its buffer":      {size: 26 * mib, otherQueue: true, want: alloc.ErrOutOfMemory},
		"later on its queue": {size: 26 * mib, otherBuffer: true, want: alloc.ErrOutOfMemory},
	}, func(t *testing.T, r *rig.Rig, u upload) {
		inTheWay, stored, q := r.Buffer(nil, 26*mib), r.NewTimeline(), r.Q1
		buf, err := r.AllocOrdered(alloc.Request{Queue: q, Size: 40 * mib, Wait: true}, alloc.Order{Signal: []alloc.Point{stored.At(1)}})
		if r.OK(err); u.otherQueue {
			q = r.Q2
			r.OK(q.WaitFor(stored.At(1)))
		} else if u.otherBuffer {
			peer := r.Peer()
			buf = peer.Buffer(peer.Q1, u.size)
		}
		r.OK(errors.Join(q.Upload(r.Patient(), buf, make([]byte, u.size)), r.Free(inTheWay)))
		assert.ErrorIs(t, stored.Wait(r.Patient(), 1), u.want)
	})
}

func TestLivenessOrderedAllocationEvictsNothingIfTheDownloadBehindItLeavesNoRoom(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		gate, left := r.NewTimeline(), evictInTurn(r, r.Buffer(r.Q2, 8*mib))
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 63 * mib, Wait: true}, after(gate.At(1)))
		r.OK(err)
		download := rig.Start(func() error { return r.Q1.Download(r.Patient(), make([]byte, 8*mib), buf) })
		r.OK(gate.Signal(1))
		require.ErrorIs(t, download.Err(), alloc.ErrOutOfMemory)
		assert.Equal(t, 1, left())
	})
}

func TestLivenessOrderedAllocationIsCrowdedOutWhileAnotherIsFirstInLine(t *testing.T) {
	each(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, map[string]bool{"on its queue": false, "on another": true},
		func(t *testing.T, r *rig.Rig, otherQueue bool) {
			inTheWay, stored, q := r.Buffer(nil, 26*mib), r.NewTimeline(), r.Q1
			first := rig.Begin(func() (alloc.Buffer, error) {
				return r.AllocWith(r.Patient(), alloc.Request{Size: 40 * mib, Wait: true})
			})
			buf, err := r.AllocOrdered(alloc.Request{Queue: q, Size: 40 * mib, Wait: true}, alloc.Order{Signal: []alloc.Point{stored.At(1)}})
			r.OK(err)
			if synctest.Wait(); otherQueue {
				q = r.Q2
				r.OK(q.WaitFor(stored.At(1)))
			}
			r.OK(errors.Join(q.Upload(r.Patient(), buf, make([]byte, 26*mib)), r.Free(inTheWay)))
			assert.ErrorIs(t, stored.Wait(r.Briefly(), 1), alloc.ErrOutOfMemory)
			assert.NoError(t, first.Err(), "no buffer is live")
		})
}

func TestLivenessStagingOfACancelledDownloadWaitsForNoLaterWork(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		src, gate := r.Buffer(r.Q1, 8*mib), r.NewTimeline()
		r.OK(r.Q1.WaitFor(gate.At(1)))
		download := rig.Start(func() error { return r.Q1.Download(r.Briefly(), make([]byte, 8*mib), src) })
		r.Drop(src)
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 63 * mib, Wait: true}, alloc.Order{})
		r.OK(errors.Join(err, r.Q1.Fill(buf, 1)))
		require.ErrorIs(t, download.Err(), context.DeadlineExceeded)
		assert.NoError(t, errors.Join(gate.Signal(1), r.Q1.Synchronize(r.Patient())))
	})
}

func TestLivenessStagingOfAHeldBackUploadWaitsForNoHold(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 16 * mib}}, func(t *testing.T, r *rig.Rig) {
		buf, gate := r.Buffer(r.Q1, 4*mib), r.NewTimeline()
		release, err := r.Q1.Hold()
		r.OK(err)
		defer release()
		for i := uint64(1); i <= 8; i++ {
			r.OK(r.Q1.WaitFor(gate.At(i)))
			require.NoError(t, r.Q1.Upload(r.Patient(), buf, make([]byte, 4*mib)), "upload %d", i)
			r.OK(errors.Join(gate.Signal(i), r.Q1.Synchronize(r.Patient())))
		}
	})
}

func TestLivenessOrderedAllocationIsRefusedIfItsStagingSplitsTheOnlyChunk(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Request(alloc.Request{Queue: r.Q2, Size: 60 * mib, Kind: alloc.HostVisible}))
		r.OK(r.Q2.Synchronize(r.Patient()))
		inTheWay := r.Request(alloc.Request{Queue: r.Q2, Size: 24 * mib, Kind: alloc.HostVisible})
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 40 * mib, Kind: alloc.HostVisible, Wait: true}, alloc.Order{})
		r.OK(errors.Join(err, r.Q1.Upload(r.Patient(), buf, make([]byte, 8*mib)), r.Free(inTheWay)))
		assert.ErrorIs(t, r.Q1.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
	})
}

func TestLivenessOrderedAllocationIsRefusedIfItOvertakesAPieceThatLeavesNoRoom(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		dst, gate := r.Buffer(r.Q1, 4*kib), r.NewTimeline()
		proceed := r.BlockNext("NewChunk")
		upload := rig.Start(func() error { return r.Q1.Upload(r.Patient(), dst, make([]byte, 4*kib)) })
		_, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 63 * mib, Kind: alloc.HostVisible, Wait: true}, after(gate.At(1)))
		proceed()
		r.OK(errors.Join(err, upload.Err(), gate.Signal(1)))
		assert.ErrorIs(t, r.Q1.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
	})
}

func TestLivenessStagingChunkIsASixteenthOfTheLimit(t *testing.T) {
	for _, c := range []struct{ atFirst, limit, upload int64 }{{4 * mib, 4 * mib, 300 * kib}, {0, 128 * mib, 8 * mib}} {
		rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: c.atFirst}}, func(t *testing.T, r *rig.Rig) {
			buf, gate := r.Buffer(r.Q1, c.upload), r.NewTimeline()
			r.OK(errors.Join(r.SetTotalLimit(r.Patient(), c.limit), r.Q1.WaitFor(gate.At(1))))
			r.OK(r.Q1.Upload(r.Patient(), buf, make([]byte, c.upload)))
			assert.LessOrEqual(t, r.Stats().Host.Reserved, c.upload+c.limit/16+256)
			r.OK(errors.Join(gate.Signal(1), r.Q1.Synchronize(r.Patient())))
		})
	}
}

func TestLivenessOrderedAllocationIsRefusedIfALoweredLimitHasNoRoomBesideADownload(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		inTheWay := r.Request(alloc.Request{Queue: r.Q2, Size: 4 * mib, Kind: alloc.HostVisible}) // its chunk has a gap
		r.OK(r.SetTotalLimit(r.Patient(), 16*mib))
		buf, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 15 * mib, Kind: alloc.HostVisible, Wait: true}, alloc.Order{})
		r.OK(err)
		download := rig.Start(func() error { return r.Q1.Download(r.Patient(), make([]byte, 8*mib), buf) })
		r.Drop(inTheWay)
		assert.ErrorIs(t, download.Err(), alloc.ErrOutOfMemory)
	})
}

func TestLivenessOrderedAllocationDoesNotWaitForAnUploadToALaterBufferOfItsQueue(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{TotalLimit: 64 * mib}}, func(t *testing.T, r *rig.Rig) {
		gate, stored := r.NewTimeline(), r.NewTimeline()
		first, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 56 * mib, Wait: true}, after(gate.At(1)))
		r.OK(errors.Join(err, r.FreeOrdered(r.Q1, first, alloc.Order{})))
		second, err := r.AllocOrdered(alloc.Request{Queue: r.Q1, Size: 12 * mib}, alloc.Order{Signal: []alloc.Point{stored.At(1)}})
		r.OK(errors.Join(err, r.Q2.WaitFor(stored.At(1)), r.Q2.Upload(r.Patient(), second, make([]byte, 12*mib)), gate.Signal(1)))
		assert.ErrorIs(t, stored.Wait(r.Patient(), 1), alloc.ErrOutOfMemory)
	})
}
