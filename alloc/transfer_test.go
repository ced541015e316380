package alloc_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/host"
)

func TestTransferRoundTrip(t *testing.T) {
	devices := map[string]alloc.Device{
		"host":    must(host.Open(0)),
		"sim":     alloctest.NewSim(alloctest.SimOptions{Manual: true}),
		"aligned": alloctest.NewSim(alloctest.SimOptions{Manual: true, NoPageMapping: true, TransferAlign: 4}),
	}
	for name, dev := range devices {
		t.Run(name, func(t *testing.T) {
			// Staging has to reuse its pieces to stay under this.
			r := newRig(t, dev, alloc.Options{HostLimit: 2 * mib})
			q := r.queue()
			for _, size := range []int64{0, 1, 255, 256*kib + 1, 5*mib + 3} {
				src, got, buf := make([]byte, size), make([]byte, size), r.alloc(q, size)
				rand.Read(src)
				want := bytes.Clone(src)
				r.ok(q.Upload(t.Context(), buf, src))
				clear(src)
				r.ok(q.Download(t.Context(), got, buf))
				assert.True(t, bytes.Equal(want, got), "%d bytes", size)
			}
			assert.Zero(t, r.Stats().Host.Live)
			assert.LessOrEqual(t, r.Stats().Host.PeakReserved, 2*mib)
		})
	}
}

func TestTransferUploadDoesNotWaitForEarlierWork(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		first, second := r.alloc(q, kib), r.alloc(q, kib)
		release := r.sim.Stall(q.Native())
		r.ok(q.Upload(t.Context(), first, bytes.Repeat([]byte{1}, int(kib))))
		r.ok(q.Upload(t.Context(), second, bytes.Repeat([]byte{2}, int(kib))))
		release()
		r.holds(q, first, 1)
		r.holds(q, second, 2)
	})
}

func TestTransferThatIsCancelledLeavesTheSliceAlone(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		buf, data := r.alloc(q, 24*mib), make([]byte, 24*mib)
		r.ok(q.Fill(buf, 1))
		release := r.sim.Stall(q.Native())
		for _, transfer := range []func(context.Context) error{
			func(ctx context.Context) error { return q.Download(ctx, data, buf) },
			func(ctx context.Context) error { return q.Upload(ctx, buf, data) },
		} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			assert.ErrorIs(t, transfer(ctx), context.DeadlineExceeded)
			cancel()
		}
		release()
		r.ok(q.Synchronize(t.Context()))
		assert.Equal(t, len(data), bytes.Count(data, []byte{0}))
		assert.Zero(t, r.Stats().Host.Live)
	})
}

func TestTransferBadInput(t *testing.T) {
	inBubble(t, alloctest.SimOptions{TransferAlign: 4}, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		buf, freed := r.alloc(q, 64), r.alloc(q, 64)
		r.ok(r.Free(freed))
		part := func(offset, size int64) alloc.Buffer { return must(buf.Slice(offset, size)) }
		assert.ErrorIs(t, q.Upload(t.Context(), buf, make([]byte, 65)), alloc.ErrSize)
		assert.ErrorIs(t, q.Download(t.Context(), make([]byte, 65), buf), alloc.ErrSize)
		assert.ErrorIs(t, q.Copy(part(0, 4), part(8, 8)), alloc.ErrSize)
		assert.ErrorIs(t, q.Copy(part(0, 8), part(4, 8)), alloc.ErrInvalid)
		assert.ErrorIs(t, q.Fill(part(1, 4), 0), alloc.ErrAlignment)
		assert.ErrorIs(t, q.Upload(t.Context(), buf, make([]byte, 3)), alloc.ErrAlignment)
		assert.ErrorIs(t, q.Copy(buf, freed), alloc.ErrFreed)
		assert.ErrorIs(t, q.Upload(t.Context(), freed, make([]byte, 4)), alloc.ErrFreed)
		assert.Zero(t, r.sim.Stats().Unfinished)
	})
}

func TestHostMemoryHasBytesAndCountersOfItsOwn(t *testing.T) {
	eachDevice(t, alloc.Options{Limit: 64 * mib, HostLimit: 8 * mib}, func(t *testing.T, r *rig) {
		q, device := r.queue(), r.alloc(nil, kib)
		_, err := device.Bytes()
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		for _, kind := range []alloc.Kind{alloc.HostVisible, alloc.Managed} {
			buf := r.request(alloc.Request{Queue: q, Size: kib, Kind: kind})
			copy(must(buf.Bytes()), bytes.Repeat([]byte{byte(kind)}, int(kib)))
			r.ok(q.Copy(device, buf))
			assert.Equal(t, kib, r.Stats().Host.Live)
			assert.Equal(t, kib, r.live())
			r.ok(r.Free(buf))
			r.holds(q, device, byte(kind))
			_, err = buf.Bytes()
			assert.ErrorIs(t, err, alloc.ErrFreed)
		}
		oom := r.refused(alloc.Request{Size: 9 * mib, Kind: alloc.HostVisible}, alloc.RefusedByLimit)
		assert.Equal(t, 8*mib, oom.Limit)
	})
}

func TestHostMemoryIsNotReusedUnderWorkOfItsOwnQueue(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		req := alloc.Request{Queue: r.queue(), Size: kib, Kind: alloc.HostVisible}
		first := r.request(req)
		r.ok(errors.Join(req.Queue.Fill(first, 1), r.Free(first)))
		second := r.request(req)
		clear(must(second.Bytes()))
		r.sim.FinishAll()
		assert.Equal(t, make([]byte, kib), must(second.Bytes()))
		r.ok(r.Free(second))
	})
}

func TestTransferBetweenTwoGPUs(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, first *rig) {
		second := newRig(t, alloctest.NewSim(alloctest.SimOptions{Manual: true, Peer: first.sim}), alloc.Options{})
		q1, q2 := first.queue(), second.queue()
		src, dst := first.alloc(q1, 4*mib), second.alloc(q2, 4*mib)
		first.ok(q1.Fill(src, 1))
		filled := must(q1.Record())
		first.ok(errors.Join(q2.Wait(filled), filled.Close(), q2.Copy(dst, src), first.Free(src)))

		// The other GPU has yet to read src.
		first.ok(q1.Fill(first.alloc(q1, 4*mib), 2))
		first.ok(q1.Synchronize(t.Context()))
		second.holds(q2, dst, 1)
		assert.ErrorIs(t, first.Free(dst), alloc.ErrForeign)
		assert.ErrorIs(t, newRig(t, must(host.Open(0)), alloc.Options{}).queue().Fill(dst, 0), alloc.ErrForeign)
	})
}

// Another goroutine's Synchronize may clear the failure between the copy and its event.
func TestADownloadThatWasSkippedFails(t *testing.T) {
	r := newRig(t, alloctest.NewSim(alloctest.SimOptions{}), alloc.Options{})
	q, failed := r.queue(), r.NewTimeline()
	failed.Fail(nil)
	buf, got := r.alloc(q, 256), make([]byte, 256)
	for round := range 5000 {
		r.ok(errors.Join(q.Fill(buf, byte(round)), q.WaitFor(failed.At(1))))
		var other sync.WaitGroup
		other.Go(func() { assert.Error(t, q.Synchronize(t.Context())) })
		for range round % 7 * 5 {
			r.ok(q.Submit(func() error { return nil }))
		}
		if q.Download(t.Context(), got, buf) == nil {
			require.Equal(t, byte(round), got[0])
		}
		other.Wait()
	}
}
