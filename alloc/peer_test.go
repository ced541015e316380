package alloc_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

// withPeer runs test on an allocator of 64 MiB, and on one whose GPU can reach it.
func withPeer(t *testing.T, test func(t *testing.T, r, peer *rig)) {
	synctest.Test(t, func(t *testing.T) {
		sim := alloctest.NewSim(alloctest.SimOptions{Manual: true})
		peer := newRig(t, alloctest.NewSim(alloctest.SimOptions{Manual: true, Peer: sim}), alloc.Options{})
		test(t, newRig(t, sim, alloc.Options{Limit: 64 * mib}), peer)
	})
}

func TestCloseWaitsForAPeerThatIsCapturing(t *testing.T) {
	withPeer(t, func(t *testing.T, r, peer *rig) {
		buf, q := r.alloc(nil, 4*mib), peer.queue()
		resume := peer.sim.Stall(q.Native())
		r.ok(errors.Join(q.Fill(buf, 1), r.Free(buf)))
		g := must(q.BeginCapture())
		closing := begin(func() (struct{}, error) { return struct{}{}, r.Close() })
		assert.True(t, closing.blocked())
		resume()
		closing.result(t)
		r.ok(g.Close())
	})
}

func TestEveryRequestWaitsForAPeersWork(t *testing.T) {
	for _, wait := range []bool{false, true} {
		withPeer(t, func(t *testing.T, r, peer *rig) {
			buf, q := r.alloc(nil, 48*mib), peer.queue()
			resume := peer.sim.Stall(q.Native())
			r.ok(errors.Join(q.Fill(buf, 1), r.Free(buf)))
			request := func(ctx context.Context, wait bool) *pending[alloc.Buffer] {
				return begin(func() (alloc.Buffer, error) { return r.AllocWith(ctx, alloc.Request{Size: 48 * mib, Wait: wait}) })
			}
			ctx, cancel := context.WithCancel(t.Context())
			first, second := request(ctx, false), request(t.Context(), wait)
			cancel()
			assert.ErrorIs(t, first.failure(), context.Canceled)
			resume()
			second.result(t)
		})
	}
}

func TestAHoldOnALostPeerKeepsNothing(t *testing.T) {
	withPeer(t, func(t *testing.T, r, peer *rig) {
		buf, q := r.alloc(nil, 48*mib), peer.queue()
		must(q.Hold())
		r.ok(errors.Join(r.Use(q, buf), r.Free(buf)))
		peer.sim.Lose()
		assert.ErrorIs(t, q.Synchronize(t.Context()), alloc.ErrDeviceLost)
		r.alloc(nil, 48*mib)
	})
}

func TestACapturingPeerKeepsNothingThatItHasFinished(t *testing.T) {
	withPeer(t, func(_ *testing.T, r, peer *rig) {
		buf, q := r.alloc(nil, 48*mib), peer.queue()
		r.ok(errors.Join(q.Fill(buf, 1), r.Free(buf)))
		g := must(q.BeginCapture())
		r.alloc(nil, 48*mib)
		r.ok(g.Close())
	})
}

func TestAPeersLaterHoldsKeepNothing(t *testing.T) {
	withPeer(t, func(_ *testing.T, r, peer *rig) {
		buf, q := r.alloc(nil, 48*mib), peer.queue()
		release := must(q.Hold())
		r.ok(errors.Join(r.Use(q, buf), r.Free(buf)))
		r.refuses(alloc.Request{Size: 48 * mib}, alloc.RefusedByLimit)
		defer must(q.Hold())()
		release()
		r.alloc(nil, 48*mib)
	})
}

func TestCloseReportsAPeersOverrun(t *testing.T) {
	t.Setenv("GPUMEM_DEBUG", "guards")
	withPeer(t, func(t *testing.T, r, peer *rig) {
		buf, q := r.alloc(nil, kib), peer.queue()
		r.ok(r.Use(q, buf))
		r.ok(peer.sim.Launch(q.Native(), alloctest.Access{Addr: buf.Addr(), Size: kib + 1, Mode: alloctest.Write}))
		assert.ErrorAs(t, errors.Join(r.Free(buf), r.Close()), new(*alloc.OverrunError))
	})
}
