package model

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var (
	refusals      = expected("out-of-memory errors")
	waitsOnDevice = expected("device-side waits for memory")
	waitsOnHost   = expected("host waits for memory")
)

func (m *machine) someSize() int64 {
	if m.Churn {
		return m.between(miB, pick(m.dice, []int64{2 * miB, m.Largest, m.Largest}))
	}
	switch m.IntN(10) {
	case 0:
		return m.between(1, 4*kiB)
	case 1, 2:
		return m.between(1, miB)
	case 3:
		return m.between(1, 4) * miB
	case 4:
		return m.between(miB, 3*miB)
	case 5, 6: // the same few, as in a loop
		return 64 * kiB << m.IntN(2)
	}
	return m.between(miB, m.Largest)
}

func (m *machine) someRequest(q *queue) (r alloc.Request, p *pool) {
	r = alloc.Request{Queue: q.Queue, Size: m.someSize(), Result: q.capture != nil && q.capture.result}
	if m.Churn {
		return r, nil
	}
	if m.oneIn(8) {
		r.Kind, r.Size = alloc.HostVisible, m.between(1, 12*kiB)
		if m.oneIn(8) {
			r.Kind = alloc.Managed
		}
		r.GPUFirst = m.oneIn(2)
	}
	switch m.IntN(32) {
	case 0:
		r.Whole, r.Size = true, (r.Size+4*kiB)&^(4*kiB-1)
	case 1, 2, 3:
		if r.Align = 1 << m.IntN(13); r.Kind == alloc.DeviceLocal {
			r.Align = 1 << m.IntN(24)
		}
	}
	p = pick(m.dice, m.pools)
	if p == nil || !m.oneIn(6) && (q.capture == nil || !p.Guaranteed) || p.exact || p.Guaranteed && r.Kind != alloc.DeviceLocal {
		return r, nil
	}
	r.Pool = p.Pool
	return r, p
}

func isRefusal(err error) bool {
	return errors.Is(err, alloc.ErrOutOfMemory) || errors.Is(err, errInjected) || errors.Is(err, context.DeadlineExceeded)
}

// refused reports whether a request got no memory, for a reason that it may have.
func (m *machine) refused(err error) bool {
	if err == nil {
		return false
	}
	if !isRefusal(err) {
		m.must(err)
	}
	m.logf("refused: %v", err)
	m.failures++
	if errors.Is(err, alloc.ErrOutOfMemory) {
		m.seen[refusals]++
	}
	return true
}

// brief is over before the watchdog ends any stall.
const brief = time.Millisecond

func (m *machine) briefly() (context.Context, context.CancelFunc) {
	return context.WithTimeout(m.ctx, brief)
}

// full keeps most requests within reach of the allocator's last means, not beyond.
func (m *machine) full() bool {
	return len(m.buffers) >= m.Buffers || m.local.live > m.Crowded && !m.oneIn(8)
}

func (m *machine) alloc() bool {
	q := m.ownQueue()
	if q == nil || m.full() {
		return false
	}
	b := m.allocOn(q)
	switch other := m.anyQueue(); {
	case b == nil || !slices.Contains(m.buffers, b):
	case m.Churn && !m.oneIn(8):
		m.touch(b, q, true)
	case other != nil && m.oneIn(6):
		m.touch(b, other, !m.oneIn(4))
	case !m.Churn && other != nil && other.a == m.a && m.oneIn(24): // only earlier owners have work on it
		m.freeInOrder(b, other)
	case !m.oneIn(8):
		m.touch(b, q, !m.oneIn(6))
	}
	return true
}

// allocOn returns nil if the request is refused.
func (m *machine) allocOn(q *queue) *buffer {
	r, p := m.someRequest(q)
	return m.allocFor(q, r, p)
}

func (m *machine) allocFor(q *queue, r alloc.Request, p *pool) *buffer {
	if m.trace != nil {
		m.trace("queue %d asks for %+v", q.id, r)
	}
	before, checkCalls := m.observe(q, r), m.checkHopeless(r.Kind, r.Size, p)
	buf, err := m.request(r)
	checkCalls()
	m.noteEvictions()
	m.checkWaits(before, r)
	if m.refused(err) {
		m.checkRefusal(before, err, r, p)
		m.checkParked(before, err)
		m.checkRefusalLasts(before, err, q, r, p)
		return nil
	}
	if buf.Size() != r.Size || buf.Kind() != r.Kind {
		m.failf("asked for %+v, and got %d bytes of %v", r, buf.Size(), buf.Kind())
	}
	b := m.addBuffer(buf, q, p)
	b.gpuFirst = r.GPUFirst
	return m.welcome(b, r.Align)
}

func (m *machine) request(r alloc.Request) (alloc.Buffer, error) {
	switch {
	case m.oneIn(32):
		ctx, cancel := m.briefly()
		defer cancel()
		r.Wait = m.oneIn(2)
		return m.a.AllocWith(ctx, r)
	case r.Kind != alloc.DeviceLocal || r.Align != 0 || r.Whole || r.Result:
		return m.a.AllocWith(m.ctx, r)
	case r.Pool != nil:
		return r.Pool.Alloc(r.Queue, r.Size)
	}
	return m.a.Alloc(r.Queue, r.Size)
}

// requestInAnyForm asks for r as an ordinary, a whole, a shareable or a growable buffer.
// The last two are rounded up to pages.
func (m *machine) requestInAnyForm(ctx context.Context, r alloc.Request) (alloc.Buffer, error) {
	switch form := m.IntN(4); {
	case m.Options.NoGrow:
	case form == 0:
		r.Whole = true
	case form == 1 && !m.Sim.NoPageMapping && !m.Sim.Residency:
		r.Shareable, m.shares = true, true
	case form == 2 && m.a.Info().PageSize != 0 && m.Sim.MaxAddresses == 0: // the heaps may keep all addresses
		return m.askForGrowable(ctx, r)
	}
	return m.a.AllocWith(ctx, r)
}

func (m *machine) askForGrowable(ctx context.Context, r alloc.Request) (alloc.Buffer, error) {
	g, err := m.a.NewGrowable(ctx, r, r.Size)
	if err != nil {
		return alloc.Buffer{}, err
	}
	return g.Buffer(), nil
}

func (m *machine) addBuffer(buf alloc.Buffer, q *queue, p *pool) *buffer {
	m.names++
	b := &buffer{Buffer: buf, id: m.names, owner: q, pool: p, born: q.capture}
	b.shared = b.born != nil && b.born.group != nil && !b.born.result
	b.encoded = b.shared
	b.claims.Store(1)
	m.buffers = append(m.buffers, b)
	return b
}

// admit counts b, which now has storage.
func (m *machine) admit(b *buffer, align int64) {
	if m.trace != nil {
		m.trace("buffer %d is at %#x: %x", b.id, b.Addr(), m.dev.translate(nil, b.Addr(), b.Size()))
	}
	if b.Addr() == 0 || b.Addr()%uint64(max(align, 256)) != 0 {
		m.failf("address %#x is not aligned to %d", b.Addr(), align)
	}
	b.stored = true
	b.noteScrap(-b.Size())
	m.count(b, (*tally).add, b.Size())
}

// receive takes a buffer that a call has just returned.
func (m *machine) receive(buf alloc.Buffer, q *queue, p *pool, align int64) *buffer {
	return m.welcome(m.addBuffer(buf, q, p), align)
}

func (m *machine) welcome(b *buffer, align int64) *buffer {
	m.admit(b, align)
	m.touchWhenNew(b)
	if len(m.held) > 0 { // some of it may have been submitted or skipped meanwhile
		m.settle()
	}
	m.enter(b)
	return b
}

// giveUp must come before the call that frees b.
func (m *machine) giveUp(b *buffer) {
	m.checkInPlace(b)
	m.retire(b)
}

func (m *machine) retire(b *buffer) {
	b.givenUp, m.buffers = true, without(m.buffers, b)
	b.claims.Add(-1)
}

func (m *machine) noteFreed(b *buffer) {
	const remembered = 16
	b.scrapped = b.born != nil && b.born.capturing()
	m.noteKept(b)
	live := b.Size() - b.uncounted()
	if b.freed = true; !b.stored {
		return
	}
	b.noteScrap(b.Size())
	m.count(b, (*tally).remove, live)
	if b.pool != nil && slices.ContainsFunc(m.graphs, func(g *graph) bool { return g.mayKeep(b) }) {
		b.pool.captured = true
	}
	if len(m.stale) < remembered {
		m.stale = append(m.stale, b.Buffer)
	} else {
		m.stale[b.id%remembered] = b.Buffer
	}
}

func (m *machine) free() bool {
	b := pick(m.dice, m.buffers)
	// Young buffers have the most unfinished work, and a full device the most faults.
	if b == nil || len(m.buffers) < m.Buffers/2 && m.local.live < m.Crowded/2 && m.oneIn(2) {
		return false
	} else if m.oneIn(3) {
		b = m.buffers[len(m.buffers)-1]
	}
	if q := pick(m.dice, b.touchers); q != nil && !q.closed && b.writable() && m.oneIn(2) {
		m.touch(b, q, false)
	}
	m.freeBuffer(b)
	return true
}

func (m *machine) freeBuffer(b *buffer) {
	if m.trace != nil {
		m.trace("buffer %d is freed", b.id)
	}
	m.giveUp(b)
	if m.ByAddress && b.stored && m.oneIn(2) {
		m.tolerate(m.a.FreeAddr(b.Addr()))
	} else {
		m.tolerate(m.a.Free(b.Buffer))
	}
	m.noteFreed(b)
}

// writeAndFree takes nil for a request that was refused.
func (m *machine) writeAndFree(b *buffer) {
	if slices.Contains(m.buffers, b) {
		m.touch(b, b.owner, true)
		m.freeBuffer(b)
	}
}

// misuse makes calls that must be refused, and change nothing.
func (m *machine) misuse() bool {
	q := m.ownQueue()
	return q != nil && m.misuseOn(q.Queue, pick(m.dice, m.buffers))
}

func (m *machine) misuseOn(q *alloc.Queue, live *buffer) bool {
	stale := pick(m.dice, m.stale)
	if live == nil || stale.Size() == 0 {
		return false
	}
	m.expect(alloc.ErrFreed, m.a.Free(stale))
	m.expect(alloc.ErrFreed, m.a.Use(q, stale))
	m.expect(alloc.ErrFreed, q.Fill(stale, 0))
	m.expect(alloc.ErrFreed, m.a.FreeOrdered(q, stale, alloc.Order{}))
	view, err := live.Slice(0, 0) // which overlaps nothing
	staleView, staleErr := stale.Slice(0, 0)
	m.must(errors.Join(err, staleErr))
	if !live.encoded && live.owner.running() { // or there is another reason to refuse
		m.expect(alloc.ErrFreed, q.Copy(view, staleView))
		m.expect(alloc.ErrFreed, q.Copy(staleView, view))
	}
	m.expect(alloc.ErrInvalid, m.a.Free(view))
	if m.peer != nil && !m.peer.stopped {
		m.expect(alloc.ErrForeign, m.peer.Free(live.Buffer))
	}
	return true
}

func (m *machine) importMemory() bool {
	q := m.ownQueue()
	if q == nil {
		return false
	}
	if buf, err := m.a.Import(q.Queue, make([]byte, m.between(1, 4)*4*kiB)); !m.refused(err) {
		m.receive(buf, q, nil, 0)
	}
	return true
}

func (m *machine) trim() bool {
	if m.oneIn(2) && m.trimFreesAll() {
		m.trimBeforeGates()
		return true
	}
	m.tolerate(m.a.Trim(m.ctx))
	if m.oneIn(2) {
		m.checkClosedQueuesGo()
	}
	return true
}

// trimFreesAll reports whether Trim can wait for every free so far.
func (m *machine) trimFreesAll() bool {
	return !m.parks() && !m.inspects() && len(m.graphs)+len(m.waiters) == 0 && m.rival == nil
}

// trimBeforeGates checks that work which is held back after a free does not keep its
// memory, and nor does the hold of a queue whose calls on the buffer were all refused.
func (m *machine) trimBeforeGates() {
	m.mendDrivers()
	if b := pick(m.dice, m.buffers); m.misuseOn(m.scout, b) {
		defer insistOn(m, m.scout.Hold)()
		m.freeBuffer(b)
	}
	m.logf("all queues wait for gate %d", m.gates+1)
	gate := m.nextGate()
	for _, q := range m.queues {
		m.waitFor(q, gate)
	}
	m.checkTrim()
}

func (m *machine) checkTrim() {
	m.must(m.a.Trim(m.ctx))
	for _, s := range m.a.Snapshot().Segments {
		if slices.ContainsFunc(s.Blocks, func(b alloc.Block) bool { return b.State == alloc.BlockPending }) {
			m.failf("a free is pending after Trim, in %+v", s)
		}
	}
}

// idle lets time pass, for Options.IdleTimeout.
func (m *machine) idle() bool {
	if m.Options.IdleTimeout == 0 {
		return false
	}
	time.Sleep(idleTimeout)
	return true
}
