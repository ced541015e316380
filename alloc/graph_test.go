package alloc_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/host"
)

// captureCopy captures a copy of value to dst through scratch memory that the
// capture allocates and frees.
func (r *rig) captureCopy(q *alloc.Queue, dst alloc.Buffer, value byte) (g *alloc.Graph, scratch alloc.Buffer) {
	r.t.Helper()
	g, err := q.BeginCapture()
	r.ok(err)
	scratch = r.alloc(q, dst.Size())
	r.ok(errors.Join(q.Fill(scratch, value), q.Copy(dst, scratch), r.Free(scratch), g.End()))
	return g, scratch
}

func overlapping(a, b alloc.Buffer) bool {
	return a.Addr() < b.Addr()+uint64(b.Size()) && b.Addr() < a.Addr()+uint64(a.Size())
}

func TestGraphReplaysWhileOthersAllocateFreeAndTrim(t *testing.T) {
	for _, chunks := range []bool{false, true} {
		r := newRig(t, alloctest.NewSim(alloctest.SimOptions{Manual: true, NoPageMapping: chunks}), alloc.Options{})
		var others sync.WaitGroup
		for range 3 {
			q := r.queue()
			others.Go(func() {
				for i := range int64(100) {
					buf, err := r.Alloc(q, (1+i%7)*mib)
					assert.NoError(t, errors.Join(err, q.Fill(buf, 0xff), r.Free(buf), r.Trim(t.Context())))
				}
			})
		}
		q := r.queue()
		dst := r.alloc(q, mib)
		for value := byte(1); value <= 5; value++ {
			g, _ := r.captureCopy(q, dst, value)
			for range 4 {
				r.ok(errors.Join(q.Fill(dst, 0), g.Launch(q)))
				r.holds(q, dst, value)
			}
			r.ok(g.Close())
		}
		others.Wait()
	}
}

func TestGraphKeepsItsMemoryUntilClosedAndFinished(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q, launcher := r.queue(), r.queue()
		dst, retained := r.alloc(q, 32*mib), r.alloc(q, 32*mib)
		g, scratch := r.captureCopy(q, dst, 1)
		r.ok(errors.Join(g.Retain(retained), r.Free(retained), r.Free(dst), r.Trim(t.Context())))
		assert.Zero(t, r.live())
		requireKept := func() {
			next := r.alloc(q, 32*mib)
			for _, kept := range []alloc.Buffer{dst, retained, scratch} {
				require.False(t, overlapping(next, kept))
			}
			r.ok(errors.Join(q.Fill(next, 2), r.Free(next)))
		}
		requireKept()

		r.ok(errors.Join(g.Launch(launcher), g.Close()))
		requireKept()
		r.ok(r.Trim(t.Context()))
		assert.Zero(t, r.sim.Stats().Held)
		assert.Zero(t, r.sim.Stats().Executables)
	})
}

func TestGraphReusesItsOwnScratchMemory(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		q := r.queue()
		g := must(q.BeginCapture())
		for range 10 {
			buf := r.alloc(q, 32*mib)
			r.ok(errors.Join(q.Fill(buf, 1), r.Free(buf)))
		}
		assert.NoError(t, errors.Join(g.End(), g.Launch(q), g.Close()))
	})
}

func TestGraphCaptureReleasesNothing(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		r.ok(r.Free(r.alloc(nil, 64*mib)))
		g := must(r.queue().BeginCapture())
		r.ok(r.Trim(t.Context()))
		assert.Equal(t, 64*mib, r.reserved())
		r.ok(errors.Join(g.Close(), r.Trim(t.Context())))
		assert.Zero(t, r.reserved())
	})
}

func TestGraphCaptureRefusesWhatWouldBreakIt(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		buf := r.alloc(q, kib)
		g := must(q.BeginCapture())
		_, recordErr := q.Record()
		_, againErr := q.BeginCapture()
		for i, err := range []error{
			recordErr, againErr, g.Launch(nil), q.Synchronize(t.Context()), q.WaitFor(r.NewTimeline().At(1)),
			q.Upload(t.Context(), buf, []byte{1}), q.Download(t.Context(), []byte{0}, buf),
		} {
			assert.ErrorIs(t, err, alloc.ErrCapturing, i)
		}
		r.ok(errors.Join(q.Fill(buf, 3), g.End(), g.Launch(q)))
		r.holds(q, buf, 3)

		assert.ErrorIs(t, g.End(), alloc.ErrInvalid)
		r.ok(g.Close())
		for _, err := range []error{g.Launch(q), g.Retain(buf)} {
			assert.ErrorIs(t, err, alloc.ErrClosed)
		}
		r.ok(g.Close())
	})
}

func TestGraphCaptureThatFailsLosesNothing(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		g := must(q.BeginCapture())
		r.ok(r.Free(r.alloc(q, 64*mib)))
		r.failCalls("Stream.EndCapture")
		assert.ErrorIs(t, g.End(), assert.AnError)
		assert.ErrorIs(t, g.Launch(q), alloc.ErrInvalid)
		r.ok(errors.Join(g.Close(), r.Trim(t.Context())))
		assert.Zero(t, r.sim.Stats().Held)
	})
}

func TestGraphThatTheProgramCapturesItself(t *testing.T) {
	eachSim(t, alloc.Options{}, func(t *testing.T, r *rig) {
		native := must(r.sim.NewStream(alloc.StreamConfig{}))
		defer native.Close()
		capturer, q := native.(alloc.Capturer), must(r.AdoptQueue(native.Native()))

		r.ok(capturer.BeginCapture())
		_, err := r.Alloc(q, mib)
		assert.ErrorIs(t, err, alloc.ErrCapturing, "it was not declared")
		r.ok(must(capturer.EndCapture()).Close())

		g := must(q.DeclareCapture())
		r.ok(capturer.BeginCapture())
		scratch := r.alloc(q, 32*mib)
		r.ok(r.sim.Launch(q.Native(), alloctest.Access{Addr: scratch.Addr(), Size: scratch.Size(), Mode: alloctest.Write}))
		r.ok(r.Free(scratch))
		graph := must(capturer.EndCapture())
		r.ok(errors.Join(g.End(), r.Trim(t.Context()), g.Use(q), graph.Launch(native), g.Close()))

		assert.False(t, overlapping(scratch, r.alloc(nil, 32*mib)))
		r.ok(errors.Join(q.Synchronize(t.Context()), graph.Close(), q.Close()))
	})
}

func TestGraphCaptureNeedsSupportAndAnEmptyBacklog(t *testing.T) {
	_, err := newRig(t, must(host.Open(0)), alloc.Options{}).queue().BeginCapture()
	assert.ErrorIs(t, err, errors.ErrUnsupported)

	inBubble(t, alloctest.SimOptions{}, alloc.Options{}, func(t *testing.T, r *rig) {
		q := r.queue()
		r.ok(q.WaitFor(r.NewTimeline().At(1)))
		_, err := q.BeginCapture()
		assert.ErrorIs(t, err, alloc.ErrInvalid)
	})
}

func TestClosingALaunchedGraphWakesThoseWhoWaitForItsMemory(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 64 * mib}, func(t *testing.T, r *rig) {
		q := r.queue()
		g := must(q.BeginCapture())
		scratch := r.alloc(q, 48*mib)
		r.ok(errors.Join(q.Fill(scratch, 1), r.Free(scratch), g.End()))
		waiter := begin(func() (alloc.Buffer, error) {
			return r.AllocWith(t.Context(), alloc.Request{Size: 48 * mib, Wait: true})
		})
		assert.True(t, waiter.blocked())
		r.ok(errors.Join(g.Launch(q), g.Close()))
		waiter.result(t)
	})
}

func TestACaptureReusesItsScratchBesideAGuarantee(t *testing.T) {
	eachSim(t, alloc.Options{Limit: 256 * mib}, func(t *testing.T, r *rig) {
		r.pool(alloc.PoolOptions{Budget: 128 * mib, Guaranteed: true})
		q := r.queue()
		g := must(q.BeginCapture())
		first := r.alloc(q, 96*mib)
		r.ok(r.Free(first))
		assert.Equal(t, first.Addr(), r.alloc(q, 96*mib).Addr())
		r.ok(g.Close())
	})
}
