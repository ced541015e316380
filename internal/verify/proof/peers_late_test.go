package proof

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// crowdMirror frees enough buffers that user is named for to have its mirror polled at the next chance.
func crowdMirror(r *rig.Rig, user *alloc.Queue) {
	buffers := make([]alloc.Buffer, 1100)
	for i := range buffers {
		buffers[i] = r.Buffer(r.Q2, 256)
		r.OK(r.Use(user, buffers[i]))
	}
	for _, buf := range buffers { // each free leaves a stamp
		e, err := user.Record()
		r.OK(errors.Join(err, e.Close(), r.Free(buf)))
	}
}

func TestFailureSkipsAllHeldBackWorkWhileAFreeHasAPeerPolled(t *testing.T) {
	rig.InBubble(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		peer, tmp := r.Peer(), r.Buffer(r.Q1, kib)
		crowdMirror(r, peer.Q1)
		gate, never, read, done := r.NewTimeline(), r.NewTimeline(), r.NewTimeline(), r.NewTimeline()
		r.OK(errors.Join(peer.Q1.WaitFor(never.At(1)), peer.Q1.Signal(read.At(1)), r.Q1.WaitFor(gate.At(1))))
		synchronize := rig.Start(func() error { return r.Q1.Synchronize(t.Context()) })
		r.OK(errors.Join(r.FreeOrdered(r.Q1, tmp, after(read.At(1))), r.Q1.Signal(done.At(1))))
		proceed := peer.BlockNext("Mark.Done")
		read.Fail(rig.ErrInjected)
		gate.Fail(rig.ErrInjected)
		require.ErrorIs(t, synchronize.Err(), rig.ErrInjected)
		proceed()
		assert.ErrorIs(t, done.Wait(t.Context(), 1), rig.ErrInjected)
	})
}

// A pausingContext stops its caller while that has the allocator's mutex.
type pausingContext struct {
	context.Context
	pause func()
}

func (c pausingContext) Done() <-chan struct{} {
	c.pause()
	return c.Context.Done()
}

func TestLivenessLatePollOfAPeerDoesNotHideThatAHoldHasEnded(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		peer, big, kept := r.Peer(), r.Buffer(r.Q1, 40*mib), r.Buffer(r.Q1, kib)
		r.OK(r.Use(peer.Q1, big))
		crowdMirror(r, peer.Q1)
		other := peer.Buffer(peer.Q1, kib)
		release, err := peer.Q1.Hold()
		r.OK(errors.Join(err, r.Free(big)))

		proceed := peer.BlockNext("Mark.Done")
		r.OK(r.Use(peer.Q1, kept))
		synctest.Wait()
		answer := sync.OnceFunc(func() { proceed(); synctest.Wait() }) // the poll sees the hold, and finds the mutex taken
		r.OK(r.Q2.Synchronize(pausingContext{t.Context(), answer}))

		peer.Kernel(peer.Q1, other, alloctest.Read, 0)
		release()
		r.Sim.SetHook(func(string) error { synctest.Wait(); return nil })
		defer r.Sim.SetHook(nil)
		assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 40*mib)))
	})
}
