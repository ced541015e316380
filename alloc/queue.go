package alloc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core/space"
)

var (
	errNoQueue     = fmt.Errorf("%w: no queue; for the default one, call Allocator.DefaultQueue", ErrInvalid)
	errQueueClosed = fmt.Errorf("%w: the queue", ErrClosed)
)

// A Queue is an ordered stream of work on the device: a CUDA or HIP stream, or a
// Metal or Level Zero command queue. Wherever a *Queue is an argument, nil is
// the device's default queue; to call its methods, use [Allocator.DefaultQueue].
type Queue struct {
	a *Allocator
	// plain says that it is open, with no hold and no capture.
	plain bool
	// refs counts its buffers, events, busy marks and running calls, and its
	// owner, until Close and the work before it are done.
	refs  int
	taker space.Taker[owner] // its track, and the free blocks that are behind it

	lastCut    atomic.Uint64 // the number before its track's open one, for peers to read
	marks      markSet
	backlog    backlog
	signals    []signal // submitted, and not delivered
	signalling bool     // a goroutine watches the first of them

	launching sync.WaitGroup // the running functions from Submit, which the last mark must cover

	lastHold   *hold
	openHolds  int           // those from Hold
	holdsBegun atomic.Uint64 // batches count as well; peers read it too
	released   []release
	capture    *Graph
	batch      batch

	stalled  ticket // work that a request has given up waiting for
	peerWait ticket // its latest wait for a queue of another allocator
	unmarked int64  // see recycleStaging
	sleepers line

	closed bool        // refuses new work
	sealed bool        // its last mark is recorded
	dead   atomic.Bool // its work has finished and refs is 0; peers read it too
	id     int
	slot   int // in queueSet.all

	closing fairLock // held for the whole of Close
	calling fairLock // held for each call on stream
	stream  Stream
	native  uintptr
}

// A queueSet holds the queues whose streams exist.
type queueSet struct {
	all      []*Queue
	working  []*Queue           // those that have a backlog
	watchers line               // the requests that wait for their workers
	byNative map[uintptr]*Queue // the open ones
	opened   int
}

// NewQueue creates a queue.
func (a *Allocator) NewQueue() (*Queue, error) {
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.leave()
	return a.openQueue(StreamConfig{})
}

// AdoptQueue returns the Queue for a native queue of the program's, which is
// never destroyed. Adopting one twice gives the same Queue. Close the Queue
// before destroying the native one.
func (a *Allocator) AdoptQueue(native uintptr) (*Queue, error) {
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.leave()
	if q := a.queues.byNative[native]; q != nil {
		return q, nil
	}
	return a.openQueue(StreamConfig{Adopt: true, Native: native})
}

// DefaultQueue returns the queue that nil stands for. On CUDA and ROCm it is stream 0.
func (a *Allocator) DefaultQueue() *Queue {
	q, _ := a.ownQueue(nil)
	return q
}

func (a *Allocator) openQueue(config StreamConfig) (*Queue, error) {
	if err := a.tidy(); err != nil {
		return nil, err
	}
	q := &Queue{a: a, plain: true, refs: 1, closing: newFairLock(), calling: newFairLock()}
	err := a.call("opening a queue", func() (err error) {
		if q.stream, err = a.dev.NewStream(config); err == nil {
			q.native = q.stream.Native()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	set := &a.queues
	if first := set.byNative[q.native]; first != nil && config.Adopt {
		return first, a.call("closing a queue", q.stream.Close)
	}
	a.book.Open(&q.taker.Track, (*queueSource)(q))
	q.taker.Behind = q.behind
	q.id, q.slot = set.opened, len(set.all)
	set.opened++
	set.all, set.byNative[q.native] = append(set.all, q), q
	return q, nil
}

// Native returns the driver's handle, on which the program launches its own
// work. While work is held back, launch through [Queue.Submit] instead.
func (q *Queue) Native() uintptr {
	if q == nil {
		return 0
	}
	return q.native
}

// Close ends the use of q. Its buffers and events stay valid, and the native queue
// is destroyed after the last of them. A function from [Queue.Submit] that is running
// is waited for. Closing the default queue does nothing. If the driver fails to record
// an event, Close returns that error and q stays open.
//
// Close submits the work that is held back, up to the first piece that still has to
// wait: for a point of a timeline, for an event or a graph's launch that another queue holds
// back, for the work of another back end or, with [Request.Wait], for room that it or a
// request ahead of it lacks. It drops that piece and all later work, fails their signals, and
// returns [ErrClosed]. An [Allocator.FreeOrdered] still happens, as after any failure.
//
// Close waits for the GPU only for [DebugPoison], or if an [Allocator.AllocOrdered] on q needs
// freed memory that still has work. With Wait it drops the allocation once a request in line has
// spent 200 ms on other queues' work or in the program's functions. It always waits for the allocation's own
// [Allocator.OnPressure] callbacks, so it never returns if one of them calls it, or if the
// logger does during that request.
func (q *Queue) Close() error {
	if !q.valid() {
		return errNoQueue
	}
	a := q.a
	if q == a.defaultQueue {
		return nil
	}
	a.lock()
	defer a.leave()
	// Once any Close has returned, the program may destroy an adopted native queue.
	_ = a.acquire(forever, forever, q.closing)
	defer q.closing.release()
	switch {
	case q.closed:
		return unlessClosed(a.err)
	case a.ending.workEnded():
		q.stopSubmitting()
		_ = q.exclusively(forever, func() error { // no call on the stream may follow
			q.sealed = q.sealed || a.ending.loss != nil
			return nil
		})
		return unlessClosed(a.err)
	case a.err != nil: // the allocator's Close may yet have to wait for q
		err := a.serveGuest(forever, func(context.Context) error { return q.seal() })
		return errors.Join(unlessClosed(a.err), err)
	}
	if err := q.seal(); err != nil || a.err != nil {
		return errors.Join(q.backlog.failure, err)
	}
	return errors.Join(q.backlog.failure, q.poll(), a.tidy())
}

// seal stops q's worker and records the last mark. If that fails, q stays open.
func (q *Queue) seal() error {
	a := q.a
	if err := q.closable(); err != nil {
		return err
	}
	q.stopSubmitting()
	err := q.closable() // a Hold may have begun meanwhile
	if err == nil {
		err = q.exclusively(forever, func() error { return q.record(true) })
	}
	if err != nil {
		q.setClosed(false)
		return err
	}
	if a.queues.byNative[q.native] == q {
		delete(a.queues.byNative, q.native)
	}
	a.retiring.add(q)
	return nil
}

func (q *Queue) closable() error {
	switch {
	case q.capture != nil:
		return fmt.Errorf("%w: end it before closing its queue", ErrCapturing)
	case q.openHolds > q.holdsOfLaunch():
		return fmt.Errorf("%w: release every Hold before closing its queue", ErrInvalid)
	case q.batch.open():
		return ErrBatchOpen
	}
	return nil
}

func (q *Queue) setClosed(closed bool) {
	q.closed = closed
	q.replan()
}

// replan must follow any change to what it reads.
func (q *Queue) replan() { q.plain = !q.closed && q.lastHold == nil && q.capture == nil }

// ownQueue resolves a queue argument that has to be a's. It needs no lock.
func (a *Allocator) ownQueue(q *Queue) (*Queue, error) {
	if !a.valid() {
		return nil, errNoAllocator
	}
	if q == nil {
		return a.defaultQueue, nil
	}
	if q.a != a {
		return nil, fmt.Errorf("%w: the queue", ErrForeign)
	}
	return q, nil
}

func (q *Queue) valid() bool { return q != nil && q.a != nil }

// enter is [Allocator.enter] for a call that needs q open. It keeps q's stream until leave.
func (q *Queue) enter() error {
	if !q.valid() {
		return errNoQueue
	}
	q.a.lock()
	if err := q.usable(); err != nil {
		q.a.leave()
		return err
	}
	q.refs++
	return nil
}

func (q *Queue) leave() {
	q.unref()
	q.a.leave()
}

func (q *Queue) usable() error {
	if q.a.err == nil && q.closed {
		return errQueueClosed
	}
	return q.a.err
}

// exclusively runs f while no other call is made on the stream.
func (q *Queue) exclusively(ctx context.Context, f func() error) error {
	if err := q.a.acquire(ctx, forever, q.calling); err != nil {
		return err
	}
	defer q.calling.release()
	return f()
}

// submitting is exclusively for work that was prepared for capture or, if that is nil, to
// run. It refuses if q has been sealed, or a capture has begun or ended, in between.
func (q *Queue) submitting(capture *Graph, f func() error) error {
	return q.exclusively(forever, func() error {
		switch {
		case q.sealed:
			return errQueueClosed
		case q.capture != capture:
			return ErrCapturing
		}
		return f()
	})
}

// call makes one driver call on the stream, outside any capture.
func (q *Queue) call(doing string, f func() error) error {
	return q.submitting(nil, func() error { return q.a.call(doing, f) })
}

// queued adds tickets for all the work queued so far, submitted or not.
func (q *Queue) queued(add func(ticket)) {
	if q.lastHold != nil {
		add(q.lastHold.track.Deferred())
	}
	if q.lastHold == nil || q.batch.open() { // a hold may end before the batch does
		add(q.taker.Now())
	}
}

// submitted returns a ticket for the work in the native queue.
func (q *Queue) submitted() ticket {
	if q.capture != nil {
		return q.at(q.taker.Open() - 1) // the capture began with a mark
	} else if q.batch.open() {
		return q.aheadOfBatch()
	}
	return q.taker.Now()
}

// cut closes the open number, which it returns, and leaves skip numbers unused after it.
func (q *Queue) cut(skip uint64) uint64 {
	closed := q.taker.Cut()
	q.taker.Skip(skip)
	q.lastCut.Store(closed + skip)
	return closed
}

func (q *Queue) at(number uint64) ticket { return ticket{Track: &q.taker.Track, Number: number} }

// Synchronize waits until all the work queued so far has finished, including any
// that is held back. If some of that failed or was skipped, it returns the cause,
// and q works again.
func (q *Queue) Synchronize(ctx context.Context) error {
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	a := q.a
	e, err := q.recordEvent()
	if err != nil {
		return err
	}
	if err = e.wait(ctx); err != nil {
		if !e.recorded() || e.err == nil || a.err != nil {
			return err
		}
		// What was submitted before the failure has to finish first.
		if err = a.await(ctx, q.taker.Now()); err == nil {
			err = q.resume(ctx, e)
		}
		if err != nil {
			return errors.Join(e.err, err)
		}
	}
	defer a.rebalanceResidency()
	if err := errors.Join(a.releaseImports(ctx), a.tidy()); err != nil {
		return errors.Join(e.err, err)
	}
	return e.err
}
