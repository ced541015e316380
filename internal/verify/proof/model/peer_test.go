package model

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

const peerLimit = 32 * miB

var borrowedBuffers = expected("buffers of a peer used")

// A peer is a second allocator. The queues of each work on the other's buffers.
type peer struct {
	*alloc.Allocator
	sim     *alloctest.Sim
	faults  injector
	stopped bool // it takes no more work, but what it has submitted may still be running
}

// A stop is a way for a peer to end in the middle of a program.
type stop struct {
	name occurrence
	run  func(*machine, *peer)
}

var stops = []stop{
	{expected("peers closed"), func(m *machine, p *peer) { m.tolerate(p.Close()) }},
	{expected("peers shut down without waiting"), (*machine).shutDown},
	{expected("peers shut down with a driver that cannot wait"), func(m *machine, p *peer) {
		p.faults.arm(eventMethods, m.IntN(3), math.MaxInt, errInjected)
		m.shutDown(p)
		p.faults.disarm()
	}},
	{expected("peers lost"), func(m *machine, p *peer) {
		m.finishAll() // or later kernels would miss what the dropped ones write
		p.sim.Lose()
		_, err := p.NewQueue() // it takes a driver call to notice
		m.expect(alloc.ErrDeviceLost, err)
	}},
}

func (m *machine) shutDown(p *peer) {
	ctx, cancel := m.briefly()
	defer cancel()
	if err := p.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		m.tolerate(err)
	}
}

// newPeer opens a peer, in place of one that has stopped.
func (m *machine) newPeer() bool {
	if !m.Peer || m.peer != nil && (!m.peer.stopped || !m.oneIn(3)) {
		return false
	}
	m.closePeer()
	p := &peer{sim: alloctest.NewSim(alloctest.SimOptions{Manual: true, Peer: m.dev.Sim, Unordered: m.Sim.Unordered})}
	var err error
	p.Allocator, err = alloc.New(p.sim, alloc.Options{Limit: peerLimit})
	m.must(err)
	p.sim.SetHook(p.faults.hook)
	m.peer = p
	m.addQueue(p.Allocator, p.sim, p.DefaultQueue())
	return true
}

func (m *machine) stopPeer() bool {
	p := m.peer
	if p == nil || p.stopped {
		return false
	}
	how := pick(m.dice, stops)
	m.logf("%s", how.name)
	m.seen[how.name]++
	p.faults.disarm()
	m.commitPeer()
	how.run(m, p)
	p.stopped, m.broken = true, m.broken || len(m.held) > 0
	m.releaseEvents(0)
	m.queues = slices.DeleteFunc(m.queues, func(q *queue) bool {
		q.closed = q.a == p.Allocator
		return q.closed
	})
	return true
}

// borrow has a queue work on a buffer of the peer's, which is freed at once. The
// device reports a race if the next one gets that memory too early.
func (m *machine) borrow() bool {
	owner, q := m.anyQueue(), m.ownQueue()
	if owner == nil || owner.a == m.a || q == nil {
		return false
	}
	buf, err := owner.a.Alloc(owner.Queue, m.between(1, peerLimit*3/4>>m.IntN(6)))
	if isRefusal(err) {
		return true
	}
	m.must(err)
	m.names++
	m.seen[borrowedBuffers]++
	b := &buffer{Buffer: buf, id: m.names, owner: owner}
	m.logf("queue %d of the peer has buffer %d at %#x", owner.id, b.id, b.Addr())
	if m.oneIn(2) {
		m.touch(b, owner, true)
	}
	m.touch(b, q, !m.oneIn(4))
	m.tolerate(owner.a.Free(buf))
	m.flush() // the program must not launch on memory whose allocator has closed
	return true
}

// stallPeerAfterUse has a peer's queue use a buffer that is then freed, and stalls the peer once all
// queues are synchronized. No call may wait for it until the next operation.
func (m *machine) stallPeerAfterUse() bool {
	user := pick(m.dice, m.queues)
	if user.a == m.a || !m.trimFreesAll() {
		return false
	}
	m.mendDrivers()
	m.emptyCache() // or the callback may free a buffer after the stall
	if b := m.allocOn(m.queues[0]); b != nil {
		m.touch(b, user, true)
		m.freeBuffer(b)
	}
	m.flush()
	for _, q := range m.queues {
		m.synchronize(q)
	}
	for _, q := range m.queues {
		if q.a != m.a {
			m.stallQueue(q)
			release := func() {}
			if m.oneIn(2) {
				release = insistOn(m, q.Hold)
			}
			m.must(q.sim.Launch(q.Native()))
			release()
		}
	}
	return true
}

// passPeer needs all the freed memory, beside a peer that has finished with it.
func (m *machine) passPeer() bool {
	if !m.stallPeerAfterUse() {
		return false
	}
	defer m.checkPassesPeer(time.Now())
	if r := m.theRest(m.queues[0]); r.Size > 0 && m.Capacity <= smallDevice && m.oneIn(2) {
		m.writeAndFree(m.allocFor(m.queues[0], r, nil))
	} else {
		m.checkTrim()
	}
	return true
}

func (m *machine) checkPassesPeer(start time.Time) {
	if waited := time.Since(start); waited >= time.Second {
		m.failf("a call has waited %v for a peer that was synchronized after the frees", waited)
	}
}

// commitPeer leaves the peer no open command buffer, as it is about to stop.
func (m *machine) commitPeer() {
	for _, q := range m.queues {
		if q.a != m.a && q.encoding() {
			m.commitEncoder(q)
		}
		if q.a != m.a && q.batching() {
			m.endBatch(q)
		}
	}
}

// closePeer closes the peer for good, which has to return and to leave nothing behind.
func (m *machine) closePeer() {
	p := m.peer
	if p == nil {
		return
	}
	m.mendDrivers() // it waits for the queues that have used its buffers
	if err := p.Close(); !errors.Is(err, alloc.ErrDeviceLost) {
		m.must(err)
	}
	m.must(p.sim.Close())
	m.checkDevices()
	m.noteFaults()
	m.peer = nil
}
