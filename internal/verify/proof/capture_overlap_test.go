package proof

// Other goroutines, and the default queue, meet a capture without taking part in it.

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

func TestCaptureThatBeginsDuringACallTakesNoneOfItsWork(t *testing.T) {
	type operands struct {
		buf   alloc.Buffer
		graph *alloc.Graph
	}
	each(t, rig.Setup{}, map[string]func(*rig.Rig, operands) error{
		"Fill":     func(r *rig.Rig, o operands) error { return r.Q1.Fill(o.buf, 1) },
		"Upload":   func(r *rig.Rig, o operands) error { return r.Q1.Upload(r.Patient(), o.buf, make([]byte, kib)) },
		"Download": func(r *rig.Rig, o operands) error { return r.Q1.Download(r.Patient(), make([]byte, kib), o.buf) },
		"Launch":   func(r *rig.Rig, o operands) error { return o.graph.Launch(r.Q1) },
	}, func(t *testing.T, r *rig.Rig, call func(*rig.Rig, operands) error) {
		earlier, err := r.Q2.BeginCapture()
		r.OK(errors.Join(err, earlier.End()))
		o := operands{r.Buffer(r.Q1, kib), earlier}
		r.OK(errors.Join(call(r, o), r.Q1.Synchronize(r.Patient()))) // so that staging needs no driver call
		proceed := r.BlockNext("Stream.Record")
		begin := rig.Begin(r.Q1.BeginCapture)
		late := rig.Start(func() error { return call(r, o) })
		proceed()
		require.ErrorIs(t, late.Err(), alloc.ErrCapturing)
		r.OK(errors.Join(begin.Result(t).End(), r.Trim(r.Patient())))
		assert.Zero(t, r.Stats().Host.Reserved, "the graph keeps no staging")
	})
}

func TestCaptureThatEndsDuringAFillLetsItOvertakeNoEarlierOwner(t *testing.T) {
	each(t, rig.Limited(64*mib), map[string]bool{"first queue": false, "branch": true}, func(t *testing.T, r *rig.Rig, onBranch bool) {
		owner, q := r.Queue(), r.Q1
		r.Drop(r.Take(owner, 64*mib))
		buf := r.Buffer(owner, 64*mib)
		g, err := r.Q1.BeginCapture()
		r.OK(errors.Join(err, relay(r.Q1, r.Q2)))
		if onBranch {
			q = r.Q2
		}
		proceed := r.BlockNext("CaptureMark.Close") // the driver has ended the capture by then
		end := rig.Start(g.End)
		fill := rig.Start(func() error { return q.Fill(buf, 1) })
		proceed()
		r.OK(end.Err())
		assert.ErrorIs(t, fill.Err(), alloc.ErrCapturing)
	})
}

func TestCaptureThatBeginsBetweenTwoPiecesKeepsNoStaging(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		buf, release := r.Buffer(r.Q1, 32*mib), r.Stall(r.Q1)
		upload := rig.Start(func() error { return r.Q1.Upload(r.Patient(), buf, make([]byte, 32*mib)) })
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		release()
		require.ErrorIs(t, upload.Err(), alloc.ErrCapturing)
		r.OK(errors.Join(g.End(), r.Trim(r.Patient())))
		assert.Zero(t, r.Stats().Host.Reserved)
	})
}

func TestCaptureThatRefusesALaunchKeepsNoMemoryOfThatGraph(t *testing.T) {
	rig.EachSim(t, rig.Limited(64*mib), func(t *testing.T, r *rig.Rig) {
		g, err := r.Q2.BeginCapture()
		r.OK(err)
		r.Drop(r.Take(r.Q2, 64*mib))
		r.OK(g.End())
		proceed := r.BlockNext("Stream.Record")
		begin := rig.Begin(r.Q1.BeginCapture)
		late := rig.Start(func() error { return g.Launch(r.Q1) })
		proceed()
		require.ErrorIs(t, late.Err(), alloc.ErrCapturing)
		r.OK(errors.Join(begin.Err(), g.Close()))
		r.Take(r.Q2, 64*mib)
	})
}

func TestCaptureThatBeginsAndEndsDuringAFrugalRequestKeepsItsScratch(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Frugal: true, TrackHeadroom: true, Headroom: mib}}
	rig.InBubble(t, s.Paged(false), func(t *testing.T, r *rig.Rig) {
		spare := r.Buffer(r.Q2, 8*mib)
		r.Buffer(r.Q2, 24*mib)
		answer := r.BlockNext("Stream.Capturing")
		request := rig.Begin(func() (alloc.Buffer, error) { return r.Alloc(r.Q1, 8*mib) })
		begin, read := rig.Begin(r.Q1.BeginCapture), r.BlockNext("FreeMemory")
		answer()
		g := begin.Result(t)
		require.True(t, request.Blocked())
		r.OK(errors.Join(r.Free(spare), r.Q2.Synchronize(r.Patient())))
		r.Drop(r.Take(r.Q1, 8*mib))
		r.OK(g.End())
		read()
		buf := request.Result(t)
		r.Kernel(r.Q1, buf, alloctest.Write, 7)
		r.OK(g.Launch(r.Q1))
		r.Holds(r.Q1, buf, 7)
	})
}

func TestCaptureOrdersAnEarlyUseForEachGoroutineThatWaitsForTheFork(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(_ *testing.T, r *rig.Rig) {
		g, err := r.Q1.BeginCapture()
		r.OK(err)
		fork, err := r.Q1.Record()
		r.OK(err)
		r.Drop(r.Take(r.Q1, 8*mib))
		buf := r.Buffer(r.Q1, 8*mib)
		r.OK(r.Use(r.Q2, buf))
		forked := r.BlockNext("Stream.WaitInCapture")
		first := rig.Start(func() error { return r.Q2.Wait(fork) })
		second := rig.Start(func() error { return errors.Join(r.Q2.Wait(fork), r.Launch(r.Q2, buf, alloctest.Write, 1)) })
		recorded := r.BlockNext("Stream.RecordInCapture")
		forked()
		synctest.Wait()
		recorded()
		r.OK(errors.Join(first.Err(), second.Err(), relay(r.Q2, r.Q1), g.End()))
	})
}

// A barringDevice has blocking streams: while one is captured, the default queue refuses an event.
type barringDevice struct {
	*alloctest.Sim
	capturing *atomic.Bool
}

type barringStream struct {
	alloc.Stream
	alloc.Capturer
	isDefault bool
	capturing *atomic.Bool
}

func (d barringDevice) NewStream(config alloc.StreamConfig) (alloc.Stream, error) {
	s, err := d.Sim.NewStream(config)
	capturer, _ := s.(alloc.Capturer)
	return barringStream{s, capturer, config.Default, d.capturing}, err
}

func (s barringStream) Record(m alloc.Mark) error {
	if s.isDefault && s.capturing.Load() {
		return alloc.ErrCapturing
	}
	return s.Stream.Record(m)
}

func (s barringStream) BeginCapture() error {
	s.capturing.Store(true)
	return s.Capturer.BeginCapture()
}

func (s barringStream) EndCapture() (alloc.Executable, error) {
	s.capturing.Store(false)
	return s.Capturer.EndCapture()
}

func TestCloseEndsACaptureThatBarsTheDefaultQueue(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r = r.Over(barringDevice{r.Sim, new(atomic.Bool)}, alloc.Options{})
		r.Drop(r.Take(r.Q1, mib))
		r.OK(errors.Join(rig.ErrOf(r.Q1.BeginCapture()), r.Close()))
		assert.Zero(t, r.Sim.Stats().Held)
	})
}

func TestCaptureThatBarsASignalOfTheDefaultQueueOnlyFailsThat(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r = r.Over(barringDevice{r.Sim, new(atomic.Bool)}, alloc.Options{})
		gate, done, q := r.NewTimeline(), r.NewTimeline(), r.DefaultQueue()
		r.OK(errors.Join(q.WaitFor(gate.At(1)), q.Signal(done.At(1))))
		g, err := r.Q1.BeginCapture()
		r.OK(errors.Join(err, gate.Signal(1)))
		synctest.Wait()
		r.OK(g.End())
		require.ErrorIs(t, done.Wait(r.Patient(), 1), alloc.ErrCapturing)
		r.Buffer(r.Q1, mib)
	})
}

func TestOrderUseBesideACaptureThatFailsToBegin(t *testing.T) {
	rig.EachSim(t, rig.Setup{}, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Take(r.Q2, mib))
		buf, refuse := r.Buffer(r.Q2, mib), make(chan struct{})
		r.Sim.SetHook(func(method string) error {
			if method != "Stream.BeginCapture" {
				return nil
			}
			<-refuse
			return rig.ErrInjected
		})
		begin := rig.Begin(r.Q1.BeginCapture)
		use := rig.Start(func() error { return r.Use(r.Q1, buf) })
		close(refuse)
		require.ErrorIs(t, begin.Err(), rig.ErrInjected)
		r.OK(use.Err())
		r.Kernel(r.Q1, buf, alloctest.Write, 1) // a race, unless Use has ordered Q1
	})
}
