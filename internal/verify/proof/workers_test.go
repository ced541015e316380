package proof

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// slowToSubmit leaves q a backlog that needs nothing more from the program, but takes a while.
func slowToSubmit(r *rig.Rig, q *alloc.Queue) {
	line := r.NewTimeline()
	r.OK(errors.Join(q.WaitFor(line.At(1)), q.Submit(func() error {
		time.Sleep(time.Millisecond)
		return nil
	}), line.Signal(1)))
}

func TestLivenessRequestWaitsForWorkThatIsAboutToBeSubmitted(t *testing.T) {
	for name, free := range map[string]func(*rig.Rig, alloc.Buffer){
		"Free": func(r *rig.Rig, buf alloc.Buffer) {
			slowToSubmit(r, r.Q1)
			r.Drop(buf)
		},
		"FreeOrdered": func(r *rig.Rig, buf alloc.Buffer) {
			slowToSubmit(r, r.Q1)
			r.OK(r.FreeOrdered(r.Q1, buf, alloc.Order{}))
		},
		"retained by a graph": func(r *rig.Rig, buf alloc.Buffer) {
			g, err := r.Q1.BeginCapture()
			r.OK(errors.Join(err, r.Q1.Fill(buf, 1), r.Free(buf), g.End()))
			slowToSubmit(r, r.Q1)
			r.OK(errors.Join(g.Launch(r.Q1), g.Close()))
		},
		"behind another queue's event": func(r *rig.Rig, buf alloc.Buffer) {
			slowToSubmit(r, r.Q2)
			r.OK(relay(r.Q2, r.Q1))
			r.Drop(buf)
		},
		"behind another queue's launch": func(r *rig.Rig, buf alloc.Buffer) {
			g, err := r.Q1.BeginCapture()
			r.OK(errors.Join(err, g.End()))
			slowToSubmit(r, r.Q2)
			r.OK(errors.Join(g.Launch(r.Q2), g.Launch(r.Q1), g.Close()))
			r.Drop(buf)
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
				req := alloc.Request{Queue: r.Q1, Size: 64 * mib, Pool: r.Pool(alloc.PoolOptions{Budget: 64 * mib})}
				r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
					return assert.Fail(t, "there is no need to evict")
				})
				for _, req.Wait = range []bool{false, true} {
					buf := r.Request(req)
					start := time.Now()
					free(r, buf)
					r.Drop(r.Request(req))
					assert.Equal(t, time.Millisecond, time.Since(start))
				}
			})
		})
	}
}

func TestLivenessUploadWaitsForPiecesThatAreAboutToBeSubmitted(t *testing.T) {
	rig.EachSim(t, rig.Setup{Options: alloc.Options{HostLimit: mib}}, func(t *testing.T, r *rig.Rig) {
		slowToSubmit(r, r.Q1)
		assert.NoError(t, r.Q1.Upload(r.Patient(), r.Buffer(r.Q1, 8*mib), make([]byte, 8*mib)))
	})
}

func TestLivenessRequestGivesUpOnWorkThatNeedsTheProgram(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		buf, line, proceed := r.Buffer(r.Q1, 64*mib), r.NewTimeline(), make(chan struct{})
		defer close(proceed)
		r.OK(errors.Join(r.Q1.WaitFor(line.At(1)), r.Q1.Submit(func() error {
			<-proceed
			return nil
		}), r.Free(buf)))
		refusedAfter := func() time.Duration {
			start := time.Now()
			assert.ErrorIs(t, rig.ErrOf(r.Alloc(r.Q2, 64*mib)), alloc.ErrOutOfMemory)
			return time.Since(start)
		}
		assert.Zero(t, refusedAfter(), "the point is not reached")
		r.OK(line.Signal(1))
		assert.Less(t, refusedAfter(), time.Second)
		assert.Zero(t, refusedAfter(), "the function is known to be slow")
	})
}

func TestCallbackEvictsWithFreeOrdered(t *testing.T) {
	rig.EachSim(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
		var cache []alloc.Buffer
		for range 8 {
			cache = append(cache, r.Buffer(r.Q1, 32*mib))
		}
		evicted := 0
		r.OnPressure(func(context.Context, *alloc.OutOfMemoryError) bool {
			evicted++
			return r.FreeOrdered(r.Q1, cache[evicted-1], alloc.Order{}) == nil
		})
		assert.NoError(t, rig.ErrOf(r.Alloc(r.Q1, 32*mib)))
		assert.Equal(t, 1, evicted)
	})
}

func TestLivenessOrderedAllocationsDoNotWaitForEachOthersWorker(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		line, start := r.NewTimeline(), time.Now()
		for _, q := range []*alloc.Queue{r.Q1, r.Q2} {
			buf := r.Buffer(q, 32*mib)
			r.OK(rig.ErrOf(r.AllocOrdered(alloc.Request{Queue: q, Size: 64 * mib}, after(line.At(1)))))
			r.OK(r.FreeOrdered(q, buf, alloc.Order{}))
		}
		r.OK(line.Signal(1))
		assert.ErrorIs(t, r.Q1.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
		assert.ErrorIs(t, r.Q2.Synchronize(r.Patient()), alloc.ErrOutOfMemory)
		assert.Zero(t, time.Since(start))
	})
}
