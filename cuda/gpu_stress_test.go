//go:build gpu

package cuda_test

import (
	"context"
	"errors"
	"flag"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
)

var stressFor = flag.Duration("stress", 10*time.Second, "how long TestStress runs")

// A churn is goroutines that allocate, write, check and free behind slow
// kernels, and one that trims.
type churn struct {
	*rig
	queues  []*alloc.Queue
	maxSize float64
	stop    func()

	checked, bytes, refused, trims atomic.Int64
	behind                         atomic.Int64 // frees that came before the GPU had written the buffer
}

// A tenant is a buffer with a pattern, written by the work before an event.
type tenant struct {
	buf     alloc.Buffer
	queue   *alloc.Queue
	seed    uint64
	written *alloc.Event
}

func startChurn(r *rig, goroutines, queues int, maxSize int64, trimEvery time.Duration) *churn {
	c := &churn{rig: r, maxSize: float64(maxSize)}
	for range queues {
		c.queues = append(c.queues, r.queue())
	}
	ctx, cancel := context.WithCancel(r.t.Context())
	var wg sync.WaitGroup
	c.stop = func() { cancel(); wg.Wait() }
	r.t.Cleanup(c.stop)

	for i := range uint64(goroutines) {
		wg.Go(func() { assert.NoError(r.t, c.work(ctx, rand.New(rand.NewPCG(i, 0)))) })
	}
	wg.Go(func() {
		for ctx.Err() == nil {
			time.Sleep(trimEvery)
			if err := r.Trim(context.WithoutCancel(ctx)); !errors.Is(err, alloc.ErrCapturing) {
				assert.NoError(r.t, err)
				c.trims.Add(1)
			}
		}
	})
	return c
}

func (c *churn) work(ctx context.Context, random *rand.Rand) (err error) {
	const maxHeld = 8
	var held []tenant
	for err == nil && (ctx.Err() == nil || len(held) > 0) {
		if ctx.Err() == nil && len(held) < maxHeld && random.IntN(3) > 0 {
			var t tenant
			if t, err = c.admit(random); err == nil {
				held = append(held, t)
			} else if errors.Is(err, alloc.ErrOutOfMemory) {
				c.refused.Add(1)
				err = nil
			}
		} else if len(held) > 0 {
			i := random.IntN(len(held))
			err = c.evict(random, held[i])
			held = slices.Delete(held, i, i+1)
		}
	}
	return err
}

func (c *churn) dawdle(random *rand.Rand, q *alloc.Queue) error {
	return c.kernels.Spin(q.Native(), time.Duration(random.Int64N(int64(time.Millisecond))))
}

func (c *churn) admit(random *rand.Rand) (t tenant, err error) {
	t = tenant{queue: c.queues[random.IntN(len(c.queues))], seed: random.Uint64()}
	size := int64(256*math.Pow(c.maxSize/256, random.Float64())) &^ 7
	if t.buf, err = c.Alloc(t.queue, size); err != nil {
		return t, err
	}
	if err := errors.Join(c.write(t.queue, t.buf, t.seed), c.dawdle(random, t.queue)); err != nil {
		return t, err
	}
	t.written, err = t.queue.Record()
	return t, err
}

// evict frees a buffer while its check, often on another queue, is still to come.
func (c *churn) evict(random *rand.Rand, t tenant) error {
	q := t.queue
	if random.IntN(2) == 0 {
		q = c.queues[random.IntN(len(c.queues))]
		if err := errors.Join(c.Use(q, t.buf), q.Wait(t.written)); err != nil {
			return err
		}
	}
	c.checked.Add(1)
	c.bytes.Add(t.buf.Size())
	errs := errors.Join(c.dawdle(random, q), c.check(q, t.buf, t.seed), c.Free(t.buf))
	done, err := t.written.Done()
	if !done {
		c.behind.Add(1)
	}
	return errors.Join(errs, err, t.written.Close())
}

func (c *churn) finish() alloc.Stats {
	c.stop()
	stats := c.Stats()
	c.t.Logf("%d buffers (%d GiB) checked, %d freed before the GPU had passed their write; %d refusals, %d trims, %d page moves, peak reserved %d MiB",
		c.checked.Load(), c.bytes.Load()/gib, c.behind.Load(), c.refused.Load(), c.trims.Load(), stats.PageMoves, stats.Device.PeakReserved/mib)
	require.Zero(c.t, c.wrongWords())
	require.Positive(c.t, c.trims.Load())
	return stats
}

func TestStress(t *testing.T) {
	const limit = 3 * gib
	c := startChurn(newRig(t, alloc.Options{Limit: limit}), 16, 8, 512*mib, 500*time.Millisecond)
	time.Sleep(*stressFor)
	stats := c.finish()
	require.LessOrEqual(t, stats.Device.PeakReserved, int64(limit))
	require.Positive(t, stats.PageMoves)
	require.Positive(t, c.refused.Load(), "the limit was not tight")
	require.Positive(t, c.behind.Load(), "the GPU was never behind")
}

func TestGraphsSurviveChurn(t *testing.T) {
	// Each captures body on q, and returns how to launch it.
	for name, capture := range map[string]func(r *rig, q *alloc.Queue, body func(*alloc.Graph)) (launch func() error){
		"we capture": func(r *rig, q *alloc.Queue, body func(*alloc.Graph)) func() error {
			g, err := q.BeginCapture()
			require.NoError(r.t, err)
			body(g)
			require.NoError(r.t, g.End())
			return func() error { return g.Launch(q) }
		},
		"the program captures in global mode": func(r *rig, q *alloc.Queue, body func(*alloc.Graph)) func() error {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			g, err := q.DeclareCapture()
			require.NoError(r.t, err)
			r.call("cuStreamBeginCapture_v2", q.Native(), 0)
			body(g)
			graph := r.call("cuStreamEndCapture", q.Native(), result)
			require.NoError(r.t, g.End())
			executable := r.call("cuGraphInstantiateWithFlags", result, graph, 0)
			r.t.Cleanup(func() { r.call("cuGraphExecDestroy", executable); r.call("cuGraphDestroy", graph) })
			return func() error {
				err := g.Use(q)
				r.call("cuGraphLaunch", executable, q.Native())
				return err
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			const graphs, launches, size = 10, 100, 24 * mib
			r := newRig(t, alloc.Options{})
			q := r.queue()
			out := r.buffer(q, size, alloc.DeviceLocal)
			c := startChurn(r, 4, 2, 64*mib, 5*time.Millisecond)
			for seed := range uint64(graphs) {
				var graph *alloc.Graph
				launch := capture(r, q, func(g *alloc.Graph) {
					graph = g
					scratch, err := r.Alloc(q, size)
					require.NoError(t, errors.Join(
						err,
						g.Retain(out),
						r.write(q, scratch, seed<<32),
						r.kernels.Spin(q.Native(), 500*time.Microsecond),
						q.Copy(out, scratch),
						r.Free(scratch),
					))
					time.Sleep(30 * time.Millisecond) // for the churn to meet the open capture
				})
				for range launches {
					require.NoError(t, errors.Join(q.Fill(out, 0xFF), launch(), r.check(q, out, seed<<32)))
				}
				require.NoError(t, graph.Close()) // with launches still to run
				require.NoError(t, q.Synchronize(t.Context()))
			}
			t.Logf("%d launches of %d graphs", graphs*launches, graphs)
			c.finish()
		})
	}
}
