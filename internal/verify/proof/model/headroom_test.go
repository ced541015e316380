package model

import (
	"errors"

	"github.com/gpumem/gpumem/alloc"
)

const headroom = 16 * miB

var squeezedRequests = expected("requests served from idle memory inside the headroom")

// trackHeadroom makes the second bound another process, which holds what is not sure of the capacity.
func (s *setup) trackHeadroom(sure int64) {
	s.Options.Limit, s.Options.Headroom, s.Options.TrackHeadroom = s.Capacity, headroom, true
	s.Sim.Memory, s.Sure = s.Capacity+headroom, sure
}

// leaveOnly has the other process take all but bytes, and the headroom.
func (m *machine) leaveOnly(bytes int64) {
	m.logf("another process leaves %d", bytes)
	m.Sure = bytes
	m.dev.foreign.Store(m.Sim.Memory - headroom - bytes)
}

func (m *machine) moveNeighbour() bool {
	if !m.Options.TrackHeadroom || !m.alone() {
		return false
	}
	most := m.Sim.Memory - headroom
	m.leaveOnly(most - m.between(0, most/2/miB)*miB)
	return true
}

// squeeze frees a buffer, and has the other process take some of the headroom. That memory must
// then serve the same request, even after a larger one has failed.
func (m *machine) squeeze() bool {
	q := m.ownQueue()
	if cache, _ := m.cached(); !m.Options.TrackHeadroom || m.Options.IdleTimeout != 0 || q == nil || len(cache) > 0 || !m.trimFreesAll() {
		return false
	}
	m.mendDrivers()
	r := alloc.Request{Queue: q.Queue, Size: m.someSize()}
	b := m.allocFor(q, r, nil)
	if m.writeAndFree(b); b == nil || !m.trimFreesAll() || m.limited().Reserved > m.Capacity {
		return true
	}
	defer m.leaveOnly(m.Sure)
	free, err := m.dev.Sim.FreeMemory()
	m.must(err)
	m.leaveOnly(m.Sim.Memory - headroom - max(free-m.between(0, headroom), 1))
	if m.oneIn(2) {
		larger := alloc.Request{Queue: q.Queue, Size: m.between(r.Size, m.Capacity)}
		m.writeAndFree(m.allocFor(q, larger, nil))
	}
	buf, err := m.a.AllocWith(m.ctx, r)
	if errors.Is(err, alloc.ErrOutOfMemory) && !m.noteFaults() && m.guaranteed() == 0 {
		m.failf("%+v fits in what it has just freed, but got %w", r, err)
	} else if !m.refused(err) {
		m.seen[squeezedRequests]++
		m.writeAndFree(m.receive(buf, q, nil, 0))
	}
	return true
}

// FreeMemory leaves out what the other process holds.
func (d *device) FreeMemory() (int64, error) {
	free, err := d.Sim.FreeMemory()
	return max(free-d.foreign.Load(), 0), err
}

// noteGrowth is for a call that has taken device-local memory.
func (d *device) noteGrowth() {
	if foreign := d.foreign.Load(); foreign > 0 && d.Stats().Held+foreign+headroom > d.Info().Memory {
		d.tookHeadroom.Store(true)
	}
}
