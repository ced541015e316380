package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// maxTries is for driver calls that the program cannot try again itself.
const maxTries = 3

// shutdown is the state of Close.
type shutdown struct {
	active   int // calls and goroutines that may reach the driver
	begun    bool
	finished bool
	turn     fairLock
	quiet    chan struct{} // closed when it has begun and nothing is active

	// working ends once the queues are known to do no more work: they have been
	// drained, or loss says why the device has stopped.
	working     context.Context
	stopWorking context.CancelFunc
	loss        error
	guests      int           // peers' calls on the queues
	guestsGone  chan struct{} // if not nil, closed when those have returned
	// awaited is the work of peers that the queues have been ordered after. Their own
	// tickets stand for that too, but not once the device is lost.
	awaited []ticket

	mapped map[*segment]bool // those that Go may still read
}

func (s *shutdown) init() {
	s.turn, s.quiet, s.mapped = newFairLock(), make(chan struct{}), map[*segment]bool{}
	s.working, s.stopWorking = context.WithCancel(context.Background())
}

func (s *shutdown) oneLessActive() {
	if s.active--; s.begun && s.active == 0 && !isClosed(s.quiet) {
		close(s.quiet)
	}
}

func (s *shutdown) oneLessGuest() {
	if s.guests--; s.guests == 0 && s.guestsGone != nil {
		close(s.guestsGone)
		s.guestsGone = nil
	}
}

func (s *shutdown) noteWait(work ticket) {
	s.awaited = withLatest(slices.DeleteFunc(s.awaited, func(w ticket) bool { return queueOf(w).dead.Load() }), work)
}

func (s *shutdown) endWork(loss error) {
	if !s.workEnded() {
		s.loss = loss
		s.stopWorking()
	}
}

func (s *shutdown) workEnded() bool { return s.working.Err() != nil }

func (s *shutdown) keepMapped(chunk *segment) { s.mapped[chunk] = true }

// Close waits for submitted work and releases everything. It first fails the
// timelines and the calls that are waiting, and drops work that is held back. It
// reports live buffers in a [LeakError]; the host-visible ones stay mapped, as Go
// may hold slices of them. A second Close does nothing, and other calls return
// [ErrClosed].
//
// If the driver fails to wait for that work, Close reports why and releases nothing,
// and can be called again. Inside an [Allocator.OnPressure] callback or the logger,
// during a transfer, [Allocator.AllocOrdered], Sleep or Wake, it only stops the
// allocator and returns [ErrInvalid]; call it again outside the callback. It never returns
// inside a function from [Queue.Submit], or in a callback for one of that function's requests.
//
// Close cannot wait for work that has yet to be submitted, so finish that first:
// work in a batch, behind a [Queue.Hold] or a fence of the program's own, or held
// back on another allocator's queue. If another allocator's default queue has used a buffer
// or an event, Close also waits for any capture there that bars that queue.
func (a *Allocator) Close() error { return a.Shutdown(context.Background()) }

// Shutdown is [Allocator.Close], but stops waiting when ctx ends. The allocator is
// then closed but still holds its memory, until Close or Shutdown is called again.
func (a *Allocator) Shutdown(ctx context.Context) error {
	if !a.valid() {
		return errNoAllocator
	}
	end := &a.ending
	a.lock()
	defer a.leave()
	end.begun = true
	if a.stop(ErrClosed); callers.hasSelf(func(c caller) bool { return c.a == a && c.nested }) {
		return fmt.Errorf("%w: the allocator has stopped, but Close would wait for this callback; call it again outside", ErrInvalid)
	}
	defer a.stepOut()()

	if err := a.acquire(ctx, forever, end.turn); err != nil {
		return err
	}
	defer end.turn.release()
	if end.finished {
		return nil
	}
	if err := a.receive(ctx, forever, end.quiet); err != nil {
		return err
	}
	unsaved := a.recorder.saveAtClose(a)
	// Memory that work may still use is better leaked than released.
	if err := a.drain(ctx); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	var unchecked error
	if end.loss == nil {
		unchecked = a.debug.finish(ctx)
	}
	if unchecked != nil { // a check may still be running
		if err := a.debug.queue.drain(ctx); err != nil || ctx.Err() != nil {
			return cmp.Or(ctx.Err(), err)
		}
	}
	end.finished, end.awaited = true, nil
	a.abandonSleep()
	errs := append(slices.Clone(a.debug.overruns), unchecked, a.leaks(), unsaved)
	if a.resident != nil {
		errs = append(errs, a.unlocked(a.resident.Close))
	}
	return errors.Join(append(errs, a.destroyQueues(), a.releaseAll())...)
}

func retry(f func() error) (err error) {
	for range maxTries {
		if err = f(); err == nil || errors.Is(err, ErrDeviceLost) {
			break
		}
	}
	return err
}

func (a *Allocator) destroyQueues() error {
	var errs []error
	for _, g := range slices.Collect(maps.Keys(a.graphs)) {
		errs = append(errs, g.destroy())
	}
	for _, q := range slices.Clone(a.queues.all) {
		errs = append(errs, q.destroy())
	}
	return errors.Join(errs...)
}

// releaseAll gives back all memory but the chunks that Go may hold slices of.
func (a *Allocator) releaseAll() error {
	backings := map[*backing]struct{}{}
	var ranges []*segment
	for i := range a.heaps {
		h := &a.heaps[i]
		for m := range space.Idle(&h.Heap) {
			if m.Chunk == nil {
				backings[m] = struct{}{}
			}
		}
		for s := range h.Segments() {
			if s.IsRange() {
				ranges = append(ranges, s)
			} else if a.staysMapped(h, s) {
				continue
			}
			for _, p := range s.Pages() {
				if m := p.Backing(); m != nil {
					backings[m] = struct{}{}
				}
			}
		}
	}
	// A driver that has gone gives the same error for everything.
	var err error
	for m := range backings {
		err = cmp.Or(err, retry(func() error { return a.destroy(m) }))
	}
	for _, s := range ranges {
		if !s.IsMapped() { // or else the driver has refused to unmap a page
			err = cmp.Or(err, retry(func() error { return a.freeRange(s) }))
		}
	}
	if c := a.debug.readback; c.Size != 0 {
		err = cmp.Or(err, retry(func() error { return a.freeChunk(c) }))
	}
	return err
}

// staysMapped reports whether Go may hold slices of the chunk s.
func (a *Allocator) staysMapped(h *heap, s *segment) bool {
	if h.kind == DeviceLocal || h.role == private {
		return false
	}
	for b := range s.Blocks() {
		if isLive(b) {
			return true
		}
	}
	return a.ending.mapped[s]
}
