package model

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var errAbandoned = errors.New("the program failed the timeline")

var (
	orderedAllocations = expected("ordered allocations")
	undeclaredWork     = expected("ordered frees that only a signal orders")
	failedSignals      = expected("timelines failed with a signal queued")
)

// A task is a function that the program has submitted to a queue.
type task struct {
	ran atomic.Bool
	// always runs right after it or, if the queue skips it, on recovery.
	always func()
	// then brings the program's records up to date, once all is at rest.
	then func()
	// frees says that then applies even if Close drops the task.
	frees bool
	// allocates says that it follows an ordered allocation.
	allocates bool
}

// submit queues launch. It and the functions of t may be nil.
func (m *machine) submit(q *queue, launch func() error, t *task) {
	m.must(q.Submit(func() (err error) {
		if launch != nil {
			err = launch()
		}
		t.end()
		return err
	}))
	if !t.ran.Load() || t.then != nil {
		m.held = append(m.held, t)
	}
}

func (t *task) end() {
	if !t.ran.Swap(true) && t.always != nil {
		t.always()
	}
}

// holdsWork reports whether q is holding work back on the host.
func (m *machine) holdsWork(q *queue) bool {
	t := new(task)
	m.submit(q, nil, t)
	return !t.ran.Load()
}

// beginUnlessHeld calls begin, which must be refused while q holds work back. That
// work may also be submitted just before the call.
func (m *machine) beginUnlessHeld(q *queue, begin func() error) (refused bool, err error) {
	last := new(task)
	m.submit(q, nil, last)
	held := !last.ran.Load()
	if err = begin(); !held || errors.Is(err, errInjected) || err == nil && last.ran.Load() {
		return false, err
	}
	m.expect(alloc.ErrInvalid, err)
	return true, nil
}

// nextGate returns a point that only the host will signal.
func (m *machine) nextGate() alloc.Point {
	m.gates++
	return m.hostGate.At(m.gates)
}

func (m *machine) gate() bool {
	q := m.anyQueue()
	if q == nil {
		return false
	}
	m.logf("queue %d waits for gate %d", q.id, m.gates+1)
	m.waitFor(q, m.nextGate())
	return true
}

// waitFor keeps m.held from being empty while any work is held back.
func (m *machine) waitFor(q *queue, p alloc.Point) {
	m.insist(func() error { return q.WaitFor(p) })
	m.submit(q, nil, new(task))
}

func (m *machine) openGate() bool {
	if m.unlocked == m.gates {
		return false
	}
	m.unlocked++
	m.logf("gate %d opens", m.unlocked)
	m.must(m.hostGate.Signal(m.unlocked))
	return true
}

func (m *machine) failGate() bool {
	if m.unlocked == m.gates {
		return false
	}
	m.hostGate.Fail(errAbandoned)
	m.hostGate, m.gates, m.unlocked, m.broken = m.a.NewTimeline(), 0, 0, true
	return true
}

// failTimeline fails a queue's timeline from the host, while signals may be queued.
func (m *machine) failTimeline() bool { return m.failTimelineOf(pick(m.dice, m.queues)) }

func (m *machine) failTimelineOf(q *queue) bool {
	if value, _ := q.timeline.Value(); value == q.signalled {
		return false
	}
	m.logf("the timeline of queue %d fails", q.id)
	m.seen[failedSignals]++
	q.timeline.Fail(errAbandoned)
	m.broken = true
	return true
}

func (m *machine) unlockGates() {
	m.unlocked = m.gates
	m.must(m.hostGate.Signal(m.unlocked))
	m.unstall()
}

// startWorkers opens all gates without letting the workers come to rest. A request has to wait for
// them, unless they need a signal, room or a peer, or end a hold of the program's.
func (m *machine) startWorkers() {
	needsMore := func(q *queue) bool { return q.holds.Load() > 0 || q.a != m.a && q.running() && m.holdsWork(q) }
	m.due = len(m.held) > 0 && !m.signals && !m.allocatesInOrder() && !slices.ContainsFunc(m.queues, needsMore)
	m.logf("all gates open (due: %t)", m.due)
	m.unlockGates()
	yield(m.IntN(3))
}

func (m *machine) allocatesInOrder() bool {
	return slices.ContainsFunc(m.held, func(t *task) bool { return t.allocates })
}

// flush has all held work submitted, so that the host may wait for any queue.
func (m *machine) flush() {
	m.unlockGates()
	m.settle()
	for range len(m.held) { // each ordered allocation may wait for another worker until it loses patience
		if m.allocatesInOrder() {
			time.Sleep(ownQueueWait)
			m.settle()
		}
	}
}

// someOrder may make an operation wait for a gate, and signal.
func (m *machine) someOrder(q *queue) (o alloc.Order) {
	if m.oneIn(3) {
		o.Wait = append(o.Wait, m.nextGate())
	}
	if m.oneIn(4) {
		o.Signal = append(o.Signal, m.nextPoint(q))
	}
	return o
}

func (m *machine) allocOrdered() bool {
	q := m.ownQueue()
	if q == nil || m.full() {
		return false
	}
	r, p := m.someRequest(q)
	o := m.someOrder(q)
	buf := insistOn(m, func() (alloc.Buffer, error) { return m.a.AllocOrdered(r, o) })
	b := m.addBuffer(buf, q, p)
	b.gpuFirst = r.GPUFirst
	m.logf("buffer %d is promised on queue %d: %d bytes of %v, gates %d", b.id, q.id, r.Size, r.Kind, len(o.Wait))
	b.writer, b.touchers = q, append(b.touchers, q) // others must wait for its turn
	m.submit(q, nil, &task{allocates: true, then: func() {
		if b.Addr() == 0 { // it failed, or was skipped
			m.buffers = without(m.buffers, b)
			return
		}
		m.seen[orderedAllocations]++
		m.admit(b, r.Align)
		m.enter(b)
		if b.freed {
			m.count(b, (*tally).remove, b.Size())
		}
	}})
	return true
}

func (m *machine) freeOrdered() bool {
	q, b := m.ownQueue(), pick(m.dice, m.buffers)
	if q == nil || b == nil || !b.writable() {
		return false
	}
	m.freeInOrder(b, q)
	return true
}

func (m *machine) freeInOrder(b *buffer, q *queue) {
	var signals []alloc.Point
	unknown := m.workUndeclared(b, q)
	for _, other := range b.touchers {
		if other == unknown || other != q && !other.closed && m.oneIn(3) {
			signals = append(signals, m.signal(other))
		} else {
			m.order(other, q)
		}
	}
	o := m.someOrder(q)
	o.Wait = append(o.Wait, signals...)
	m.logf("buffer %d is freed in the order of queue %d, after %d points", b.id, q.id, len(o.Wait))
	m.giveUp(b)
	m.insist(func() error { return m.a.FreeOrdered(q.Queue, b.Buffer, o) })
	m.submit(q, nil, &task{then: func() { m.noteFreed(b) }, frees: true})
	if unknown != nil && m.oneIn(4) {
		m.failTimelineOf(unknown)
	}
}

// workUndeclared may write b on a queue other than q that Use has not named, and
// returns that queue. Only its signal then tells the allocator of the work.
func (m *machine) workUndeclared(b *buffer, q *queue) *queue {
	other := m.anyQueue()
	if other == nil || other == q || !b.stored || b.asleep || !b.owner.orderable() || len(m.graphs) > 0 || !m.oneIn(3) {
		return nil
	}
	m.logf("queue %d writes buffer %d without Use", other.id, b.id)
	m.seen[undeclaredWork]++
	m.order(b.owner, other) // for the work of the memory's earlier owners
	m.acquire(b, other)
	m.launch(other, m.writing(b))
	return other
}
