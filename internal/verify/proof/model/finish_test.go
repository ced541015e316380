package model

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

var (
	programsWithPages  = expected("programs with page mapping")
	programsWithChunks = expected("programs without page mapping")
	pageMoves          = expected("page moves")
	aliasedPages       = expected("pages mapped at a further address")
	replacedMappings   = expected("mappings replaced")
	closesBesidePeer   = expected("allocators closed beside a stalled peer")
	closesAfterLoss    = expected("allocators closed on a lost device, beside a peer")
	closesUnderFaults  = expected("allocators shut down with a driver that cannot wait")
)

// finish closes the allocator, either in the midst of everything or after
// giving everything back.
func (m *machine) finish() {
	m.logf("finish")
	m.mendDrivers()
	m.emptyCache()
	if m.oneIn(2) {
		m.giveAllBack()
		if m.checkNothingLost(); m.Faults && m.abandonSleep() {
			m.checkNothingLost()
		} else if m.endWithScenario() {
			return
		}
	}
	if m.countPlacement(); m.liveBuffers() == 0 && m.stallPeerAfterUse() {
		m.seen[closesBesidePeer]++
		start := time.Now()
		m.must(m.a.Close())
		m.checkPassesPeer(start)
		m.checkClosed(nil)
		return
	}
	if m.liveBuffers() == 0 && m.trimFreesAll() && m.oneIn(4) {
		m.closeInTrouble()
		return
	}
	if m.peer != nil {
		if i := slices.IndexFunc(m.queues, func(q *queue) bool { return q.a != m.a && q.running() }); i >= 0 && m.oneIn(2) {
			m.overlapOn(m.queues[i])
		}
		for m.commit() {
		}
		m.flush() // the program must not launch on memory whose allocator has closed
	}
	m.eachBatch(m.commitBatch) // Close has to wait for them, though they have not ended
	if m.peer != nil && m.oneIn(2) {
		m.closePeer()
		m.rest()
		m.enterWaiters()
	}
	m.checkClosed(m.close())
}

// closeInTrouble closes an empty allocator whose device is lost under a peer's work, or
// whose driver unmaps nothing. The devices report whatever is released too early.
func (m *machine) closeInTrouble() {
	q, user := m.queues[0], pick(m.dice, m.queues)
	m.finishAll() // or the peer's kernels would miss what the dropped ones write
	if user.a == m.a {
		m.faults.arm([]string{"Unmap"}, m.IntN(4), math.MaxInt, errInjected)
	} else if b := m.allocFor(q, alloc.Request{Queue: q.Queue, Size: kiB, Kind: alloc.HostVisible}, nil); b != nil {
		m.touch(b, user, true)
		m.order(user, q)
		m.giveUp(b)
		m.must(m.a.FreeOrdered(q.Queue, b.Buffer, alloc.Order{}))
		m.rest()
		m.seen[closesAfterLoss]++
		m.dev.Lose()
	}
	if err := m.a.Close(); !errors.Is(err, alloc.ErrDeviceLost) && !errors.As(err, new(*alloc.LeakError)) {
		m.tolerate(err)
	}
	m.checkDevices()
	m.abandon()
}

// checkClosed takes the error of Close.
func (m *machine) checkClosed(err error) {
	m.checkWaitersEnded()
	hostBytesInUse := m.host.live > 0 // a free that was not due keeps them mapped
	for _, t := range m.held {
		if t.frees {
			t.then()
		}
	}
	m.checkLeaks(err)
	_, err = m.a.Alloc(nil, 1)
	m.expect(alloc.ErrClosed, err)
	for _, b := range m.buffers {
		m.expect(alloc.ErrClosed, m.a.Free(b.Buffer))
	}
	m.closePeer()
	if held := m.dev.Stats().HostHeld; held != 0 && !hostBytesInUse {
		m.failf("%d bytes of host memory are still held", held)
	}
	m.must(m.dev.Close())
	m.checkDevices()
}

func (m *machine) countPlacement() {
	m.seen[pageMoves] += m.a.Stats().PageMoves
	m.seen[aliasedPages] += m.dev.aliases.Load()
	m.seen[replacedMappings] += m.dev.replacements.Load()
	if m.a.Info().PageSize == 0 {
		m.seen[programsWithChunks]++
	} else {
		m.seen[programsWithPages]++
	}
}

func (m *machine) checkWaitersEnded() {
	synctest.Wait()
	for _, w := range m.waiters {
		if !w.done.Load() {
			m.failf("waiter %d outlives the allocator", w.id)
		}
		m.expect(alloc.ErrClosed, w.err)
	}
}

// close may first give up on a stalled GPU or a failing driver, which must not
// release anything early.
func (m *machine) close() error {
	if m.oneIn(2) {
		if m.Faults && !m.inspects() {
			m.seen[closesUnderFaults]++
			m.faults.arm(eventMethods, m.IntN(4), math.MaxInt, errInjected)
		}
		ctx, cancel := m.briefly()
		defer cancel()
		err := m.a.Shutdown(ctx)
		m.mendDrivers()
		m.checkDevices()
		if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, errInjected) {
			return err
		}
		m.destroyAdoptedQueues()
	}
	if m.dev.barring.Store(true); m.Faults {
		m.faults.arm([]string{"Residency.Remove", "Residency.Commit"}, 0, m.IntN(3), errInjected)
	}
	if m.oneIn(4) {
		return m.closeBesideGuests()
	}
	return m.a.Close()
}

// closeBesideGuests has queues close, which records events on them, while Close waits for the last one.
func (m *machine) closeBesideGuests() error {
	q, err := m.a.NewQueue()
	if err != nil { // it has been shut down
		return m.a.Close()
	}
	m.finishAll()
	last := m.dev.Stall(q.Native())
	closed := make(chan error, 1)
	go func() { closed <- m.a.Close() }()
	synctest.Wait()
	for _, q := range m.queues {
		if q.a == m.a && !q.adopted && len(closed) == 0 {
			m.stallQueue(q)
			go func() { _ = q.Close() }() // an open hold or batch may refuse it
		}
	}
	synctest.Wait()
	last()
	synctest.Wait()
	m.unstall()
	return <-closed
}

func (m *machine) giveAllBack() {
	m.cancelWaiters()
	m.settle()
	m.endCaptures()
	m.eachBatch(m.endBatch)
	for _, q := range m.queues {
		if q.encoder != nil {
			m.commitEncoder(q)
		}
	}
	m.flush()
	for len(m.graphs) > 0 {
		m.dropGraph(m.graphs[0])
	}
	for len(m.pools) > 0 {
		m.emptyPool(m.pools[0], true)
	}
	for len(m.buffers) > 0 {
		m.freeBuffer(m.buffers[0])
	}
	if limit := m.movableLimit(); limit != 0 {
		m.setLimit(limit)
	}
	m.releaseEvents(0)
	m.settle()
}

// checkNothingLost checks that an empty allocator can use, and give back, all its memory.
func (m *machine) checkNothingLost() {
	size := m.sure() - granule
	if m.Sim.Unified {
		size -= roundUp(m.uncounted)
	}
	if size > 0 && m.Options.Reserve == 0 && !m.oneIn(4) {
		buf, err := m.requestInAnyForm(m.ctx, alloc.Request{Size: size})
		m.must(err)
		m.writeAndFree(m.receive(buf, m.queues[0], nil, 0))
	}
	m.checkNoEndlessWait()
	if m.oneIn(2) {
		if m.must(m.a.TrimTo(m.ctx, 0)); m.dev.Stats().Held != 0 && m.Options.Reserve == 0 {
			m.failf("an empty allocator keeps memory after a trim to 0: %+v", m.a.Stats())
		}
	}
	m.must(m.a.Trim(m.ctx))
	m.finishAll() // closed queues may have work that no free is behind
	m.must(m.a.Trim(m.ctx))
	m.settle()
	m.recount()
	if s := m.a.Stats(); s.Host.Reserved != 0 || s.Device.Reserved != 0 && m.Options.Reserve == 0 {
		m.failf("an empty allocator keeps memory after Trim: %+v", s)
	}
	m.checkObjects()
}

// checkNoEndlessWait checks that an empty allocator serves or refuses a request with Wait for about all of its limit.
func (m *machine) checkNoEndlessWait() {
	if m.movableLimit() == 0 && !m.Options.NoGrow || m.twoBounds() || m.Sim.MaxAddresses != 0 {
		return
	}
	r := alloc.Request{Size: m.left(alloc.DeviceLocal) - m.between(0, granule), Align: 1 << m.IntN(24), Wait: true}
	m.logf("an empty allocator is asked for %+v", r)
	if buf, err := m.a.AllocWith(m.ctx, r); !m.refused(err) {
		m.writeAndFree(m.receive(buf, m.queues[0], nil, r.Align))
	}
}

func (m *machine) checkLeaks(err error) {
	if m.liveBuffers() == 0 {
		m.must(err)
		return
	}
	leak, ok := errors.AsType[*alloc.LeakError](err)
	if !ok || err.Error() != leak.Error() || leak.Buffers != m.liveBuffers() || leak.Bytes != m.local.live+m.host.live {
		m.failf("closed with %+v and %+v, and got error %v", m.local, m.host, err)
	}
}

// checkObjects checks that an empty allocator keeps few native objects, however long it has run.
func (m *machine) checkObjects() {
	const marksEach = 64
	open := 1 // the scout
	if m.inspects() {
		open++
	}
	for _, q := range m.queues {
		if q.a == m.a {
			open++
		}
	}
	if s := m.dev.Stats(); s.Streams != open || s.Executables != 0 || s.Marks > marksEach*open {
		m.failf("an empty allocator with %d queues keeps %+v", open, s)
	}
}

// endWithScenario may end an empty allocator with a scenario that random steps would seldom build.
func (m *machine) endWithScenario() bool {
	return m.oneIn(3) && m.endWithEvictingShift() || m.oneIn(2) && m.endWithWakingScratch() ||
		m.oneIn(8) && m.endWithTransferBehindWaiter() || m.oneIn(8) && m.endWithUploadsUnderHold() ||
		m.oneIn(8) && m.endWithOvertakenDownload()
}
