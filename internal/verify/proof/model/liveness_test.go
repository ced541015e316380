package model

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var (
	roomyRequests    = expected("requests with room, checked not to wait")
	futileRequests   = expected("requests beyond the limit, checked not to wait")
	totalRefusals    = expected("refusals by the total limit")
	keptGuarantees   = expected("requests checked against their guarantee")
	repeatedRequests = expected("refused requests repeated once all work had finished")
)

// An observation is the state just before a request.
type observation struct {
	start                  time.Time
	deviceWaits, hostWaits int64
	roomy, futile, alone   bool
	cached, pressed        int
}

func (m *machine) observe(q *queue, r alloc.Request) observation {
	m.swapAsker(q)
	cache, pressed := m.cached()
	alone := m.alone()
	return observation{
		time.Now(), m.dev.deviceWaits.Load(), m.dev.hostWaits.Load(),
		m.roomy(r), alone && len(cache) == 0 && m.futile(r), alone, len(cache), pressed,
	}
}

// alone reports whether no other goroutine can be making a request.
func (m *machine) alone() bool { return len(m.held)+len(m.waiters) == 0 && m.rival == nil }

func (m *machine) swapAsker(q *queue) (old *queue) {
	m.mu.Lock()
	defer m.mu.Unlock()
	old, m.asker = m.asker, q
	return old
}

// excuseAsker is called when the program is blocked. A request may wait for its
// own queue, to save memory, so it is excused if a new kernel there cannot finish.
func (m *machine) excuseAsker() {
	if q := m.swapAsker(nil); q != nil && q.capture == nil {
		m.dev.Finish(q.Native(), -1)
		unfinished := m.dev.Stats().Unfinished
		_ = m.dev.Launch(q.Native()) // the device keeps any error
		if m.dev.Finish(q.Native(), -1); m.dev.Stats().Unfinished == unfinished {
			m.swapAsker(q)
		}
	}
}

// roomy reports whether r could have new memory from the driver, whatever else is going on.
func (m *machine) roomy(r alloc.Request) bool {
	if r.Kind != alloc.DeviceLocal || m.Sim.MaxAddresses != 0 || m.Options.NoGrow || m.inspects() ||
		len(m.waiters)+len(m.spares) > 0 || m.rival != nil || m.allocatesInOrder() {
		return false
	}
	rounding := 2*granule + min(m.Capacity/16, 32*miB)
	return m.dev.Stats().Held+r.Size+r.Align+rounding+m.guaranteed()+m.hostShare() <= m.sure()
}

// left returns what the limits leave to kind beside the live buffers.
func (m *machine) left(kind alloc.Kind) int64 {
	switch total := m.Options.TotalLimit != 0; {
	case kind != alloc.DeviceLocal && total:
		return min(m.Options.HostLimit, m.Capacity-max(m.local.live, m.fixed)) - m.host.live
	case kind != alloc.DeviceLocal:
		return m.Options.HostLimit - m.host.live
	case m.Options.NoGrow:
		return m.fixed - m.local.live
	case total:
		return min(m.Capacity-m.host.live, cmp.Or(m.Options.Limit, m.Capacity)) - m.local.live
	}
	return m.Capacity - m.local.live
}

// futile reports whether r has to fail unless something is freed. Beside a NoGrow
// reserve, other kinds may still use what they hold over a lowered limit.
func (m *machine) futile(r alloc.Request) bool {
	return r.Size > m.mostFor(r) && (!m.Options.NoGrow || m.mayHold <= m.Capacity)
}

// mostFor returns the most that r can get. A capture lets nothing be released, so a whole
// buffer then has to find a chunk, or room beside all that is held.
func (m *machine) mostFor(r alloc.Request) int64 {
	if r.Whole && r.Kind == alloc.DeviceLocal && slices.ContainsFunc(m.graphs, (*graph).capturing) && m.movableLimit() != 0 {
		return min(m.left(r.Kind), max(m.Capacity-m.dev.Stats().Held, m.dev.largestChunk()))
	}
	if m.Options.TrackHeadroom && r.Kind == alloc.DeviceLocal && m.guaranteed() == 0 { // it may begin and end on pages that are taken
		return min(m.left(r.Kind), max(m.Sure, m.dev.Stats().Held)-m.local.live+2*granule)
	}
	return m.left(r.Kind)
}

// askTooMuch stalls every queue, and asks for more than the end of all their work could give.
func (m *machine) askTooMuch() bool {
	q := m.ownQueue()
	if cache, _ := m.cached(); q == nil || len(m.held)+len(m.waiters)+len(cache) > 0 {
		return false
	}
	for _, other := range m.queues {
		m.stallQueue(other)
	}
	defer m.unstall()
	r, p := m.someRequest(q)
	if m.oneIn(2) && (p == nil || !p.Guaranteed) {
		r = alloc.Request{Queue: r.Queue, Pool: r.Pool, Kind: alloc.HostVisible}
	}
	if slices.ContainsFunc(m.graphs, (*graph).capturing) && m.oneIn(2) {
		r = alloc.Request{Queue: r.Queue, Pool: r.Pool, Whole: true}
	}
	if r.Size = max(m.mostFor(r), 0) + 1<<m.IntN(16); m.oneIn(4) {
		r.Size += m.account(r.Kind).live
	}
	if futile := m.futile(r); m.allocFor(q, r, p) != nil && futile {
		m.failf("%+v was served beyond the limit", r)
	}
	return true
}

// checkWaits checks that a request with room has waited for no other queue, and
// one that cannot succeed for no stalled one.
func (m *machine) checkWaits(before observation, r alloc.Request) {
	deviceWaits, excused := m.dev.deviceWaits.Load()-before.deviceWaits, m.swapAsker(nil) == nil
	if before.alone {
		m.seen[waitsOnDevice] += deviceWaits
		m.seen[waitsOnHost] += m.dev.hostWaits.Load() - before.hostWaits
	}
	waited := time.Since(before.start)
	if before.futile {
		if m.seen[futileRequests]++; waited >= time.Second || deviceWaits > 0 {
			m.failf("%+v could not succeed, but waited for %v on the host and %d times on the device", r, waited, deviceWaits)
		}
	}
	if !before.roomy || m.noteFaults() {
		return
	}
	if m.seen[roomyRequests]++; waited >= time.Second && !excused || before.alone && deviceWaits > 0 && !m.Options.Frugal {
		m.failf("%+v had room, but waited for %v on the host and %d times on the device", r, waited, deviceWaits)
	}
}

func (m *machine) checkRefusal(before observation, err error, r alloc.Request, p *pool) {
	oom, ok := errors.AsType[*alloc.OutOfMemoryError](err)
	if ok != errors.Is(err, alloc.ErrOutOfMemory) && !m.inspects() { // writing a guard is no request
		m.failf("%w is not an OutOfMemoryError", err)
	}
	if !ok || m.noteFaults() {
		return
	}
	if before.roomy && oom.Refuser != alloc.RefusedByBudget {
		m.failf("%+v had room, and got %w", r, err)
	}
	if _, pressed := m.cached(); pressed == before.pressed && m.plain(r) {
		m.failf("%+v was refused without a call of the pressure callback: %w", r, err)
	}
	if m.due && before.cached == 0 {
		if m.settle(); !p.lacks(r.Size) && m.surelyFits(r) {
			m.failf("asked for %+v, for which workers were about to make room, and got %w", r, err)
		}
	}
	if !before.alone || before.cached > 0 { // the figures may have changed since
		return
	}
	live := m.account(r.Kind).live
	if oom.Total {
		m.seen[totalRefusals]++
		live = m.local.live + m.host.live
	}
	if oom.Requested != r.Size || oom.Live != live || p.lacks(r.Size) != (oom.Refuser == alloc.RefusedByBudget) {
		m.failf("asked for %+v with %+v, and got %w", r, *m.account(r.Kind), err)
	}
	if oom.Refuser == alloc.RefusedByLimit && m.sharesTotal() {
		own, total := m.ownLimit(r.Kind)-m.account(r.Kind).live-r.Size, m.Capacity-m.local.live-m.host.live-r.Size
		if oom.Total && own < 0 && total >= m.guaranteed() || !oom.Total && total < 0 && own >= m.guaranteed() {
			m.failf("live bytes would pass another limit than that of %w", err)
		}
	}
	if !p.lacks(r.Size) && m.surelyFits(r) {
		m.failf("asked for %+v, for which there is room, and got %w\n%+v", r, err, m.a.Snapshot().Segments)
	}
}

// checkRefusalLasts lets all work finish and asks again. Had that been enough, r should have waited for it.
func (m *machine) checkRefusalLasts(before observation, refusal error, q *queue, r alloc.Request, p *pool) {
	if !errors.Is(refusal, alloc.ErrOutOfMemory) || r.Kind != alloc.DeviceLocal || !before.alone || before.futile || before.cached > 0 ||
		m.noteFaults() || m.keepsFrees() || m.inspects() {
		return
	}
	m.mendDrivers()
	// A refusal releases idle memory, which alone may lead to a place that needs a page less.
	if buf, err := m.a.AllocWith(m.ctx, r); !m.refused(err) {
		m.writeAndFree(m.receive(buf, q, p, r.Align))
		return
	}
	m.finishAll()
	m.seen[repeatedRequests]++
	otherKinds := m.dev.Stats().HostHeld
	buf, err := m.a.AllocWith(m.ctx, r)
	if m.refused(err) {
		return
	}
	if m.Sim.MaxObjects != 0 && m.dev.Stats().HostHeld < otherKinds { // the driver does not say that it lacks objects
		m.writeAndFree(m.receive(buf, q, p, r.Align))
		return
	}
	if m.a.Info().PageSize != 0 && !r.Whole { // the best fit may now begin and end on pages that live buffers keep
		m.writeAndFree(m.receive(buf, q, p, r.Align))
		m.finishAll()
		r.Size += 2 * granule
		_, err = m.a.AllocWith(m.ctx, r)
	}
	if !m.refused(err) {
		m.failf("%+v is served once all work has finished, but got %w", r, refusal)
	}
}

// plain reports whether r would fit if nothing else were live.
func (m *machine) plain(r alloc.Request) bool {
	return r.Kind == alloc.DeviceLocal && r.Pool == nil && !m.Options.NoGrow && r.Size+r.Align+2*granule <= m.sure()
}

// parks reports whether some freed memory may be behind work that is not submitted.
func (m *machine) parks() bool {
	return len(m.held) > 0 || slices.ContainsFunc(m.queues, (*queue).encoding) || slices.ContainsFunc(m.queues, (*queue).batching)
}

// owed reports whether the guarantee of p, which may be nil, covers size more bytes of a growable buffer.
func (m *machine) owed(p *pool, size int64) bool {
	return p != nil && p.exact && !p.captured && !p.lacks(roundUp(size)) && !m.twoBounds() &&
		m.Options.Limit+m.Options.TotalLimit != 0 && !m.Options.NoGrow && m.Sim.MaxAddresses == 0 && !m.inspects() && (!m.parks() || p.freed == 0)
}

func (m *machine) checkGuarantee(owed bool, err error) {
	if owed && !m.noteFaults() {
		if m.seen[keptGuarantees]++; err != nil {
			m.failf("a guarantee was not kept: %w", err)
		}
	}
}

// passBystander stalls a new queue that has freed one buffer. Work that has no
// need of that memory must go on, on the host and on the device.
func (m *machine) passBystander() bool {
	if m.inspects() || len(m.waiters) > 0 || m.hostShare() != 0 { // any memory may then be needed
		return false
	}
	m.mendDrivers()
	m.flush()
	q, native := m.ownQueue(), insistOn(m, m.a.NewQueue)
	defer func() { m.must(native.Close()) }()
	freed := alloc.Request{Queue: native, Size: m.between(1, 12*kiB), Kind: alloc.HostVisible}
	wanted := alloc.Request{Size: m.someSize()}
	if m.oneIn(2) {
		freed.Size, freed.Kind = m.someSize(), alloc.DeviceLocal
	}
	buf, err := m.a.AllocWith(m.ctx, freed)
	if m.refused(err) {
		return true
	}
	m.logf("a bystander stalls, and frees %+v", freed)
	m.account(freed.Kind).add(freed.Size)
	m.stallQueue(&queue{Queue: native, sim: m.dev.Sim})
	m.must(errors.Join(native.Fill(buf, 1), m.a.Free(buf)))
	m.account(freed.Kind).remove(freed.Size)
	if q == nil {
		return true
	}

	start := time.Now()
	if freed.Kind != alloc.DeviceLocal && m.oneIn(2) {
		m.trimTo()
	}
	for range 4 {
		r := wanted
		if r.Queue = q.Queue; freed.Kind == alloc.DeviceLocal && (!m.roomy(r) || m.Options.Frugal || m.oneIn(2)) {
			r.Size, r.Kind = m.between(1, min(m.Options.HostLimit, 512*kiB)), alloc.HostVisible
		}
		m.logf("queue %d asks for %+v", q.id, r)
		if buf, err := m.a.AllocWith(m.ctx, r); !m.refused(err) {
			m.writeAndFree(m.receive(buf, q, nil, 0))
		}
		if len(m.held) > 0 { // it waits for a signal, and the signalling queue may be stalled
			return true
		}
	}
	m.must(q.Synchronize(m.ctx))
	if waited := time.Since(start); waited > 0 {
		m.failf("queue %d waited %v for a bystander", q.id, waited)
	}
	return true
}
