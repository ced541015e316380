package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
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
	// Work is counted in epochs, each ended by a mark.
	open    uint64 // the epoch that new work joins
	stamped uint64 // the latest epoch that any stamp names
	reached uint64 // the latest epoch known to have finished
	// refs counts its buffers, events, pinned marks and running calls, and its
	// owner, until Close and the work before it are done.
	refs  int
	lanes [numHeaps]*index // free blocks that its work may still touch
	limbo []*block         // pending blocks that other queues' work may too

	recent recentFrees

	marks   markSet
	backlog backlog
	signals signalList

	piecesSent atomic.Uint64 // by uploads

	lastHold  *hold
	openHolds int // those from Hold
	capture   *Graph

	closed bool // refuses new work
	sealed bool // its last mark is recorded
	dead   bool // nothing refers to it
	id     int
	slot   int // in queueSet.all

	// calling is held, outside the allocator's lock, for each call on stream.
	calling sync.Mutex
	stream  Stream
	native  uintptr
}

// A queueSet holds the queues whose streams exist.
type queueSet struct {
	all      []*Queue
	byNative map[uintptr]*Queue // the open ones
	opened   int
	draining []*Queue // sealed, with unfinished work
	dead     []*Queue // to be destroyed
	// peerPins are marks of other allocators, to be unpinned under their locks.
	peerPins []*mark
	graphs   []Executable // to be closed
}

// NewQueue creates a queue.
func (a *Allocator) NewQueue() (*Queue, error) { return a.openQueue(StreamConfig{}) }

// AdoptQueue returns the Queue for a native queue of the program's, which is
// never destroyed. Adopting one twice gives the same Queue. Close the Queue
// before destroying the native one.
func (a *Allocator) AdoptQueue(native uintptr) (*Queue, error) {
	if !a.valid() {
		return nil, errNoAllocator
	}
	a.mu.Lock()
	q, err := a.queues.byNative[native], a.err
	a.mu.Unlock()
	if err != nil {
		return nil, err
	} else if q != nil {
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
	if err := a.enter(); err != nil {
		return nil, err
	}
	defer a.leave()
	if err := a.reap(); err != nil {
		return nil, err
	}
	stream, err := a.dev.NewStream(config)
	if err != nil {
		return nil, a.failed("opening a queue", err)
	}
	q := &Queue{a: a, plain: true, open: 1, refs: 1, stream: stream, native: stream.Native()}

	a.mu.Lock()
	set := &a.queues
	if first := set.byNative[q.native]; first != nil && config.Adopt {
		a.mu.Unlock()
		return first, a.failed("closing a queue", stream.Close())
	}
	q.id, q.slot = set.opened, len(set.all)
	set.opened++
	set.all, set.byNative[q.native] = append(set.all, q), q
	a.mu.Unlock()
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

// Close ends the use of q without waiting for the GPU, unless one of its ordered
// allocations is short of memory. Its buffers and events stay valid, and the
// native queue is destroyed after the last of them. Work still held behind a
// point that has not been reached is dropped, and reported. Closing the default
// queue does nothing.
func (q *Queue) Close() error {
	if q.valid() && q == q.a.defaultQueue {
		return nil
	}
	if err := q.enter(); err != nil {
		return unlessClosed(err)
	}
	a := q.a
	err := q.seal()
	q.leave()
	if a.enter() != nil {
		return err
	}
	defer a.leave()
	return errors.Join(err, q.poll(false), a.reap())
}

// seal stops q's worker and records the last mark. If that fails, q stays open.
func (q *Queue) seal() error {
	a := q.a
	a.mu.Lock()
	err := q.usableLocked()
	if q.capture != nil {
		err = fmt.Errorf("%w: end it before closing its queue", ErrCapturing)
	} else if err == nil && q.openHolds > 0 {
		err = fmt.Errorf("%w: release every Hold before closing its queue", ErrInvalid)
	}
	if err != nil {
		a.mu.Unlock()
		return unlessClosed(err)
	}
	q.closed = true
	q.replanLocked()
	a.announceRoomLocked()
	stopped := q.backlog.interrupt()
	a.mu.Unlock()
	<-stopped

	q.calling.Lock()
	_, err = q.record(true)
	q.calling.Unlock()

	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil {
		q.closed = false
		q.replanLocked()
		return err
	}
	if a.queues.byNative[q.native] == q {
		delete(a.queues.byNative, q.native)
	}
	a.queues.draining = append(a.queues.draining, q)
	return q.backlog.failure
}

// reap destroys the native objects that are no longer needed. Frees and other
// changes under the lock only list them, since that takes driver calls.
func (a *Allocator) reap() error {
	const pollsPerReap = 2 // more than one, so that the list shrinks
	var err error
	for range pollsPerReap {
		if q := a.nextDraining(); q != nil {
			err = cmp.Or(err, q.poll(false))
		}
	}

	a.mu.Lock()
	set := &a.queues
	dead, pins, graphs := set.dead, set.peerPins, set.graphs
	set.dead, set.peerPins, set.graphs = nil, nil, nil
	for _, q := range dead {
		last := set.all[len(set.all)-1]
		set.all[q.slot], last.slot = last, q.slot
		set.all = slices.Delete(set.all, len(set.all)-1, len(set.all))
	}
	a.mu.Unlock()
	return errors.Join(err, a.destroyAll(pins, graphs, dead))
}

func (a *Allocator) destroyAll(pins []*mark, graphs []Executable, queues []*Queue) error {
	var errs []error
	for _, m := range pins {
		m.unpin()
	}
	for _, g := range graphs {
		errs = append(errs, a.failed("releasing a graph", g.Close()))
	}
	for _, q := range queues {
		errs = append(errs, q.destroy())
	}
	return errors.Join(errs...)
}

// nextDraining takes the sealed queues with unfinished work in rotation.
func (a *Allocator) nextDraining() *Queue {
	a.mu.Lock()
	defer a.mu.Unlock()
	for set := &a.queues; len(set.draining) > 0; {
		q := set.draining[0]
		set.draining[0], set.draining = nil, set.draining[1:]
		if q.reached < q.open {
			set.draining = append(set.draining, q)
			return q
		}
	}
	return nil
}

// destroy closes the marks and the stream of q, which nobody else can call on.
func (q *Queue) destroy() error {
	q.a.mu.Lock()
	marks := slices.Concat(q.marks.recorded, q.marks.spare, q.marks.lent)
	q.marks, q.sealed, q.dead = markSet{}, true, true
	q.a.mu.Unlock()
	var errs []error
	for _, m := range marks {
		errs = append(errs, q.a.failed("closing an event", m.native.Close()))
	}
	return errors.Join(append(errs, q.a.failed("closing a queue", q.stream.Close()))...)
}

func (q *Queue) unrefLocked() {
	if q.refs--; q.refs == 0 && !q.dead {
		q.dead, q.lanes = true, [numHeaps]*index{}
		q.a.queues.dead = append(q.a.queues.dead, q)
	}
}

// ownQueue resolves a queue argument that has to be a's.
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

// enter keeps q and its allocator from being torn down until leave.
func (q *Queue) enter() error {
	if !q.valid() {
		return errNoQueue
	}
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	if err := q.usableLocked(); err != nil {
		return err
	}
	q.enterLocked()
	return nil
}

func (q *Queue) enterLocked() {
	q.refs++
	q.a.ending.active++
}

func (q *Queue) leave() {
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	q.unrefLocked()
	q.a.leaveLocked()
}

func (q *Queue) usableLocked() error {
	if q.a.err == nil && q.closed {
		return errQueueClosed
	}
	return q.a.err
}

// call makes one driver call on the stream, unless q is sealed.
func (q *Queue) call(doing string, f func() error) error {
	q.calling.Lock()
	defer q.calling.Unlock()
	q.a.mu.Lock()
	sealed := q.sealed
	q.a.mu.Unlock()
	if sealed {
		return errQueueClosed
	}
	return q.a.failed(doing, f())
}

func (q *Queue) replanLocked() { q.plain = !q.closed && q.lastHold == nil && q.capture == nil }

// now returns the point behind all submitted work, for a stamp. It needs the lock.
func (q *Queue) now() point {
	q.stamped = q.open
	return point{q, q.open}
}

func (q *Queue) pendingLocked() bool { return q.stamped > q.reached }

func (q *Queue) lastStamp() point {
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	return point{q, q.stamped}
}

func (q *Queue) capturing() bool {
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	return q.capture != nil
}

// lane needs the lock.
func (q *Queue) lane(h *heap) *index {
	if q.lanes[h.id] == nil {
		q.lanes[h.id] = new(index)
	}
	return q.lanes[h.id]
}

// Synchronize waits until all the work queued so far has finished, held work
// included. If some of that failed or was skipped, it returns the cause, and q
// works again.
func (q *Queue) Synchronize(ctx context.Context) error {
	e, err := q.Record()
	if err != nil {
		return err
	}
	err = e.Wait(ctx)
	if e.recorded() && e.err != nil {
		err = q.recover(ctx, e.err)
	}
	return errors.Join(err, e.Close())
}

// recover drains what was submitted before a failure, and returns the failure.
func (q *Queue) recover(ctx context.Context, failure error) error {
	if q.enter() != nil {
		return failure
	}
	defer q.leave()
	q.a.mu.Lock()
	submitted := q.open
	q.a.mu.Unlock()
	if err := q.await(ctx, submitted); err != nil {
		return errors.Join(failure, err)
	}
	q.a.mu.Lock()
	defer q.a.mu.Unlock()
	q.backlog.failure = nil
	return failure
}
