package model

import (
	"context"
	"errors"
	"math"
	"slices"
	"testing/synctest"

	"github.com/gpumem/gpumem/alloc"
)

var (
	keptSleepers  = expected("buffers whose contents were checked after waking")
	sleptGraphs   = expected("graphs that slept")
	failedWakes   = expected("wakes that failed")
	owedWakes     = expected("wakes checked to fit where they were")
	emptyWakes    = expected("wakes checked to take no memory")
	blockedSleeps = expected("sleeps during which memory was given up")
	launchSleeps  = expected("sleeps that began while a launch was in the driver")
	spoiltSleeps  = expected("sleeps that failed because a capture began")
	unwokenSleeps = expected("sleeps that failed and had no wake")
)

// makeRoomForSleep gives a few programs the host memory to keep all their contents in.
func (m *machine) makeRoomForSleep() {
	if !m.Churn && m.hostShare() == 0 && m.Capacity <= smallDevice && m.oneIn(12) {
		m.Options.HostLimit = 2 * m.Capacity
	}
}

// duringSleep is what a program does while some of it is asleep.
var duringSleep = weighted([]operation{
	{"alloc", 20, (*machine).alloc, mayWait},
	{"free", 10, (*machine).free, prompt},
	{expected("operation: free asleep"), 8, (*machine).freeAsleep, prompt},
	{"kernel", 8, (*machine).kernel, prompt},
	{"progress", 4, (*machine).progress, prompt},
	{"hold", 3, (*machine).hold, prompt},
	{"commit", 3, (*machine).commit, prompt},
	{"open gate", 3, (*machine).openGate, prompt},
	{"pool", 3, (*machine).changePools, mayWait},
	{"growable", 2, (*machine).newGrowable, mayWait},
	{"begin capture", 4, (*machine).beginCapture, prompt},
	{"capture", 12, (*machine).capture, mayWait},
	{expected("operation: launch beside sleepers"), 30, (*machine).launchBesideSleepers, prompt},
	{"close graph", 3, (*machine).closeGraph, prompt},
	{"trim to", 1, (*machine).trimTo, mayWait},
	{"move limit", 1, (*machine).moveLimit, mayWait},
	{"fault", 3, (*machine).fault, prompt},
})

// A sleeper is an allocator or a pool.
type sleeper interface {
	Sleep(context.Context, alloc.Contents) error
	Wake(context.Context) error
}

func (m *machine) sleepWithGraphs() bool { return len(m.graphs) > 0 && m.sleep() }

func (m *machine) sleep() bool { return m.sleepOf(pick(m.dice, []*pool{nil, pick(m.dice, m.pools)})) }

// sleepInParts fills a new guarantee with one buffer that is too large to sleep or wake in one part.
func (m *machine) sleepInParts() bool {
	q, open := m.ownQueue(), len(m.pools)
	if q == nil || open == maxPools || m.movableLimit() != 8*partSize || m.Capacity < 4*partSize || !m.paged() || m.Options.NoGrow {
		return false
	}
	if m.openPool(alloc.PoolOptions{Budget: roundUp(m.between(2*partSize, 3*partSize)), Guaranteed: true}); len(m.pools) == open {
		return true
	}
	p := m.pools[open]
	if buf, err := m.askForGrowable(m.ctx, alloc.Request{Queue: q.Queue, Size: p.Budget, Pool: p.Pool}); !m.refused(err) {
		m.receive(buf, q, p, granule)
	}
	if m.sleepOf(p); !p.closed && len(m.held) == 0 {
		m.emptyPool(p, true)
	}
	return true
}

// sleepOf puts p, or else the allocator, to sleep, goes on with the rest, and wakes it.
func (m *machine) sleepOf(p *pool) bool {
	m.cancelWaiters()
	m.emptyCache()
	m.endCaptures()
	if m.flush(); len(m.held) > 0 {
		return true
	}
	subject, contested := sleeper(m.a), p != nil && (p.live > partSize || m.oneIn(2))
	if p != nil {
		subject = p.Pool
	}
	contents := alloc.DropContents
	if m.Options.HostLimit > m.Capacity || m.oneIn(4) {
		contents = alloc.KeepContents
	}
	m.logf("sleep (pool: %t, contents: %d)", p != nil, contents)
	m.regrouped = false
	left, guaranteed := m.sure()-m.hostShare()-m.limited().Reserved, m.guaranteed()
	var err error
	if contested && m.oneIn(2) {
		err = m.contestShift(func(ctx context.Context) error { return subject.Sleep(ctx, contents) })
	} else {
		err = m.fallAsleep(func() error { return subject.Sleep(m.ctx, contents) }, contents)
	}
	captured := slices.ContainsFunc(m.graphs, (*graph).capturing)
	switch m.endCaptures(); {
	case errors.Is(err, alloc.ErrCapturing) && (captured || m.noteFaults()):
		m.seen[spoiltSleeps]++
	case errors.Is(err, errors.ErrUnsupported):
		return true
	case errors.Is(err, alloc.ErrInvalid) && m.parks(), errors.Is(err, alloc.ErrOutOfMemory):
	default:
		m.tolerate(err)
	}

	var asleep, away []*buffer
	for _, b := range m.buffers {
		if (p == nil || b.pool == p) && !b.shareable && (b.Kind() == alloc.DeviceLocal || m.Sim.Residency) {
			if asleep = append(asleep, b); contents == alloc.DropContents && !m.Sim.Residency {
				b.tag = 0
			}
		}
	}
	m.buffers = slices.DeleteFunc(m.buffers, func(b *buffer) bool { return slices.Contains(asleep, b) })
	m.ledger = slices.DeleteFunc(m.ledger, func(c claim) bool {
		left := c.from >= pageSpace && !slices.Contains(m.buffers, c.buffer)
		if left {
			away = append(away, c.buffer)
		}
		return left
	})
	steps := m.IntN(24) * min(m.IntN(4), 1)
	if err == nil {
		m.whileAsleep(asleep, p == nil, steps)
	}
	// A new capture puts all of its group's scratch behind the work of its queue.
	needed := m.regrouped || len(m.graphs)+len(m.held) > 0 || slices.ContainsFunc(asleep, func(b *buffer) bool { return !b.freed })
	asleep = slices.DeleteFunc(asleep, func(b *buffer) bool { return b.givenUp })
	if m.buffers = append(m.buffers, asleep...); p != nil && p.closed {
		subject = m.a // a graph may retain what the pool had
	} else if contested && needed && len(m.held) == 0 {
		m.refused(m.contestShift(subject.Wake))
	}
	m.wake(subject, needed || err != nil, func() bool { return max(guaranteed, m.guaranteed()) <= left && (steps == 0 || err != nil) })
	m.kept.unknown = true // it is on other pages now
	m.settle()            // work that was held back may have run meanwhile
	m.checkAwake()
	if m.enterAgain(away); err == nil {
		m.checkContents(asleep)
	}
	return true
}

// fallAsleep may close a graph, begin a capture or free a buffer while sleep waits for a queue.
func (m *machine) fallAsleep(sleep func() error, contents alloc.Contents) error {
	q, g, b := m.ownQueue(), pick(m.dice, m.graphs), pick(m.dice, m.buffers)
	if g != nil && !g.declared && m.oneIn(3) && m.prepareLaunch(g, q) {
		return m.sleepInLaunch(sleep, g, q)
	}
	if g != nil && len(g.users) > 0 {
		q = g.users[0]
	}
	// Kept contents would stay live for as long as the free is parked.
	if q == nil || q.closed || !q.running() || contents == alloc.KeepContents || m.inspects() || m.oneIn(2) {
		return sleep()
	}
	m.stallQueue(q)
	result := make(chan error, 1)
	go func() { result <- sleep() }()
	if synctest.Wait(); len(result) == 0 {
		m.seen[blockedSleeps]++
		captures := m.oneIn(2)
		if !captures { // a hold would explain the memory that the capture keeps
			m.openEncoder(q)
		}
		if g != nil {
			m.dropGraph(g)
		}
		if captures {
			m.beginCaptureOn(m.ownQueue())
		}
		if b != nil {
			m.freeWherever(b)
		}
	}
	m.unstall()
	return <-result
}

// sleepInLaunch begins sleep while the driver is launching g. That work is not held
// back, so sleep has to wait for it.
func (m *machine) sleepInLaunch(sleep func() error, g *graph, q *queue) error {
	m.mendDrivers()
	m.flush()
	result := make(chan error, 1)
	begin := func() {
		m.seen[launchSleeps]++
		go func() { result <- sleep() }()
		synctest.Wait()
	}
	if len(m.held) > 0 {
		m.must(g.Launch(q.Queue))
		return sleep()
	}
	m.dev.inLaunch.Store(&begin)
	m.must(g.Launch(q.Queue))
	if m.dev.inLaunch.Swap(nil) != nil {
		m.failf("queue %d holds nothing back, but a launch has not reached the driver", q.id)
	}
	return <-result
}

// abandonSleep has an empty allocator capture a graph and sleep, with a driver that may
// fail. It then gives everything back, without the wake that would tidy up.
func (m *machine) abandonSleep() bool {
	i := slices.IndexFunc(m.queues, func(q *queue) bool { return q.a == m.a && m.mayBeginCapture(q) })
	if i < 0 || !m.beginCaptureOn(m.queues[i]) {
		return false
	}
	for range 4 {
		m.captureScratch(m.graphs[0])
	}
	m.endCaptures()
	for len(m.buffers) > 0 {
		m.freeBuffer(m.buffers[0])
	}
	m.faults.arm(memoryMethods, m.IntN(4), 1+m.IntN(16), errInjected)
	if err := m.a.Sleep(m.ctx, alloc.DropContents); errors.Is(err, errInjected) {
		m.seen[unwokenSleeps]++
	} else if !errors.Is(err, errors.ErrUnsupported) {
		m.must(err)
	}
	m.mendDrivers()
	m.giveAllBack()
	return true
}

// freeWherever frees a buffer that may or may not have left its pages.
func (m *machine) freeWherever(b *buffer) {
	m.logf("buffer %d is freed", b.id)
	m.retire(b)
	m.tolerate(m.a.Free(b.Buffer))
	m.noteFreed(b)
}

// hasPages reports whether b gives its memory up when it sleeps.
func (b *buffer) hasPages() bool { return len(b.extents) > 0 && b.extents[0].from >= pageSpace }

// uncounted returns the bytes of b that are asleep rather than live.
func (b *buffer) uncounted() int64 {
	if b.asleep && !b.freed && b.hasPages() {
		return b.Size()
	}
	return 0
}

func (m *machine) whileAsleep(asleep []*buffer, all bool, steps int) {
	for _, b := range asleep {
		m.expect(alloc.ErrAsleep, m.a.Use(m.scout, b.Buffer))
		b.asleep, b.writer, b.touchers = true, nil, b.touchers[:0] // Sleep has waited for them
		m.count(b, (*tally).lose, b.uncounted())
	}
	before := m.host.live
	m.adoptCounts()
	m.sleepers, m.saved, m.sleeping, m.sleepsWhole = asleep, m.host.live-before, true, all
	if m.recountSleepers(m.a.Stats()); all {
		m.checkAllAsleep()
	}
	for range steps {
		m.step(pick(m.dice, duringSleep))
	}
	if m.endCaptures(); m.oneIn(4) {
		m.giveUpSleepers()
	}
	for _, b := range asleep {
		m.count(b, (*tally).grow, b.uncounted())
		b.asleep = false
	}
	m.sleepers, m.sleeping = nil, false
}

// checkAllAsleep checks that nothing is mapped, and that memory which is gone takes no room.
func (m *machine) checkAllAsleep() {
	m.seen[sleptGraphs] += int64(len(m.graphs))
	if m.noteFaults() || m.peer != nil {
		return
	}
	held := m.dev.Stats()
	if held.Mappings > 0 && !m.parks() {
		m.failf("a sleeping allocator has %+v", held)
	}
	_, err := m.a.Alloc(nil, m.Capacity+1)
	oom, ok := errors.AsType[*alloc.OutOfMemoryError](err)
	if ok && oom.Parked > oom.Reserved-oom.Live {
		m.failf("more is parked than is idle: %v", err)
	}
	if !m.refused(err) || ok && !oom.Total && held.Held == 0 && (oom.Parked != 0 || oom.SetAside != m.guaranteed()) {
		m.failf("all is asleep with %d bytes guaranteed, but a request for too much got %v", m.guaranteed(), err)
	}
}

func (m *machine) freeAsleep() bool {
	b := pick(m.dice, m.sleepers)
	if b == nil || b.givenUp {
		return false
	}
	m.freeSleeper(b)
	return true
}

func (m *machine) freeSleeper(b *buffer) {
	if q := m.ownQueue(); q != nil && b.writable() && m.oneIn(3) {
		m.freeInOrder(b, q)
	} else {
		m.freeBuffer(b)
	}
}

// giveUpSleepers leaves nothing to wake, though holds may stay open.
func (m *machine) giveUpSleepers() {
	for _, b := range m.sleepers {
		if !b.givenUp {
			m.freeSleeper(b)
		}
	}
	for len(m.graphs) > 0 {
		m.dropGraph(m.graphs[0])
	}
	m.flush()
}

// recountSleepers checks the bytes that are asleep, and notes the kept contents that have gone with their buffers.
func (m *machine) recountSleepers(stats alloc.Stats) {
	var bytes int64
	for _, b := range m.sleepers {
		bytes += b.uncounted()
	}
	if stats.Asleep != bytes {
		m.failf("%d bytes are asleep, but the counters say %d", bytes, stats.Asleep)
	}
	if gone := m.host.live - stats.Host.Live; gone > 0 && gone <= m.saved {
		m.host.lose(gone)
		m.saved, m.host.frees = m.saved-gone, stats.Host.Frees
	}
}

// wake frees whatever it takes for the wake to succeed. Only a buffer or a graph needs memory,
// and all of them fit if they did before and nothing has taken their room. A free in a guaranteed pool
// can, even during the wake, as it sets more aside.
func (m *machine) wake(subject sleeper, needsMemory bool, fits func() bool) {
	for starved := m.Faults && len(m.held) == 0 && m.oneIn(2); ; starved = false {
		if starved { // more often than the allocator tries again
			m.faults.arm([]string{"Stream.NewMark"}, 0, math.MaxInt, errNoRoom)
		}
		maps := m.dev.maps.Load()
		buffers := len(m.buffers)
		err := m.wakeBesideFree(subject)
		if starved {
			m.faults.disarm()
		}
		m.logf("wake: %v", err)
		oom, full := errors.AsType[*alloc.OutOfMemoryError](err)
		if full && oom.Requested == 0 {
			m.failf("a wake does not say what it lacks: %w", err)
		}
		if !needsMemory {
			if m.seen[emptyWakes]++; full && !errors.Is(err, errInjected) || m.dev.maps.Load() != maps {
				m.failf("a wake has asked for memory that nothing needs, with error %v", err)
			}
		}
		if fits() && !m.noteFaults() {
			if m.seen[owedWakes]++; err != nil {
				m.failf("a wake has all the room that it left, and got %w", err)
			}
		}
		if !m.refused(err) {
			return
		}
		m.seen[failedWakes]++
		switch b := pick(m.dice, m.buffers); {
		case errors.Is(err, errInjected), len(m.buffers) < buffers: // that free may have come too late
		case b == nil && len(m.held) > 0: // the frees are behind it
			m.flush()
		case len(m.graphs) > 0 && (b == nil || m.oneIn(4)):
			m.dropGraph(pick(m.dice, m.graphs))
		case b == nil:
			m.failf("nothing is live, and yet: %w", err)
		default:
			m.freeWherever(b)
		}
	}
}

// wakeBesideFree may free a buffer that the wake is at work on.
func (m *machine) wakeBesideFree(subject sleeper) error {
	b := pick(m.dice, m.buffers)
	if b == nil || m.inspects() || m.saved > 0 || m.oneIn(2) {
		return subject.Wake(m.ctx)
	}
	result := make(chan error)
	m.dev.yielding.Store(true)
	go func() { result <- subject.Wake(m.ctx) }()
	yield(1 << m.IntN(7))
	m.freeWherever(b)
	return <-result
}

// checkAwake checks that no kept contents are left, once no free is behind a hold.
func (m *machine) checkAwake() {
	if m.saved > 0 && m.a.Stats().Host.Live > m.host.live-m.saved {
		for m.commit() {
		}
		m.flush()
	}
	host := m.host.live - m.saved
	m.adoptCounts()
	if m.saved = 0; m.host.live != host {
		m.failf("awake with %d host bytes, but the counters say %+v", host, m.a.Stats())
	}
}

// adoptCounts takes over what the program cannot know: how many host buffers the kept
// contents take, and how far a wake got before it failed.
func (m *machine) adoptCounts() {
	s := m.a.Stats()
	m.failures = s.Failures
	m.host = tally{live: s.Host.Live, allocs: s.Host.Allocs, frees: s.Host.Frees, highPeak: s.Host.PeakLive}
	m.local.lowPeak, m.local.highPeak = 0, max(m.local.highPeak, s.Device.PeakLive)
	for _, p := range m.pools {
		p.lowPeak, p.highPeak = 0, max(p.highPeak, p.Stats().PeakLive)
	}
}

// enterAgain enters the new pages of woken buffers in the ledger.
func (m *machine) enterAgain(away []*buffer) {
	for _, c := range m.ledger {
		away = append(away, c.buffer)
	}
	slices.SortFunc(away, func(b, c *buffer) int { return b.id - c.id })
	m.ledger = nil
	for _, b := range slices.Compact(away) {
		m.enter(b)
	}
}

// checkContents reads woken buffers with a kernel that is ordered after nothing.
func (m *machine) checkContents(asleep []*buffer) {
	for _, b := range asleep {
		if b.tag != 0 && !b.freed && !b.encoded {
			m.seen[keptSleepers]++
			m.must(b.reading().run(m.dev.Sim, m.probe))
			b.claims.Add(-1)
			m.dev.Finish(m.probe, -1)
		}
	}
}
