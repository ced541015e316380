package alloc

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// recheckInterval is for room that nothing in this allocator announces, and is
// the least time between a waiting request's calls for relief.
const recheckInterval = 50 * time.Millisecond

// A gate is where requests wait for an account's room.
type gate struct {
	// line has the account's requests with Wait set. One that its pool's budget
	// holds up waits in the pool's line instead.
	line line
	// sleepers are woken when room may have appeared: the first in each line, and the
	// requests without Wait that wait for work.
	sleepers      line
	announcements int64
}

// A line is a set of attempts in the order of their arrival.
type line []*attempt

type placeInLine struct {
	arrival uint64
	inGate  bool // it is in its account's line
	waited  stopwatch
	wake    context.CancelFunc // nil unless it sleeps, and nobody has woken it

	// These are times, counted in arrivals.
	woke    uint64 // when its last sleep ended
	refused uint64 // woke, as of the last round that found no room
}

func (l line) search(t *attempt) (int, bool) {
	return slices.BinarySearchFunc(l, t, func(x, y *attempt) int { return cmp.Compare(x.place.arrival, y.place.arrival) })
}

func (l *line) add(t *attempt) {
	i, _ := l.search(t)
	*l = slices.Insert(*l, i, t)
}

func (l *line) remove(t *attempt) {
	switch i, ok := l.search(t); {
	case ok && i == 0 && len(*l) > 1:
		*l = (*l)[1:]
	case ok:
		*l = slices.Delete(*l, i, i+1)
	}
}

func (l line) wakeAll() {
	for _, t := range l {
		t.wakeUp()
	}
}

func (t *attempt) wakeUp() {
	if t != nil && t.place.wake != nil {
		t.place.wake()
		t.place.wake = nil
	}
}

// version changes whenever room may have appeared. A warm free changes it too.
func (c *account) version() int64 { return c.shared.announcements + c.shared.Frees }

// announce says that room may have appeared in c.
func (a *Allocator) announce(c *account) {
	c = c.shared
	if c.announcements++; len(c.sleepers) > 0 {
		c.sleepers.wakeAll()
		clear(c.sleepers)
		c.sleepers = c.sleepers[:0]
	}
}

func (a *Allocator) announceAll() {
	for i := range a.accounts {
		a.announce(&a.accounts[i])
	}
}

// budgeted reports whether the request waits in its pool's line first.
func (t *attempt) budgeted() bool { return t.pool != nil && t.pool.opts.Budget != 0 }

func (t *attempt) withinBudget() bool { return !t.budgeted() || t.requested <= t.pool.counts.Room() }

// outdated reports whether the shortage that the round found may have ended. A free
// of another kind gives budget back, but leaves the version alone.
func (t *attempt) outdated() bool {
	return t.stale() || errors.Is(t.cause, errOverBudget) && t.withinBudget()
}

// isFirst reports whether no earlier request has a claim on the room.
func (t *attempt) isFirst() bool { return t.headsLines() && (!t.place.inGate || t.passesOtherKind()) }

// headsLines reports whether t is first in its pool's line and in its account's, if it is in them.
func (t *attempt) headsLines() bool {
	return !t.wait || (!t.budgeted() || t.pool.line[0] == t) && (!t.place.inGate || t.heap.account.line[0] == t)
}

// passesOtherKind reports whether serving t can take no room from the earlier requests of
// another kind, as the total would still let that kind fill its own limit.
func (t *attempt) passesOtherKind() bool {
	first := t.firstOfOtherKind()
	if first == nil || first.place.arrival > t.place.arrival {
		return true
	}
	theirs := first.heap.account
	if t.a.info.Unified && first.reservedOnceServed(theirs.idleBytes()) < theirs.Capacity { // it may be waiting for the same RAM
		return false
	}
	return theirs.Capacity+t.reservedOnceServed(t.heap.account.finishedBytes()) <= t.a.total.Capacity
}

// reservedOnceServed returns the most that the account of d has to hold or set aside with d
// served, if it gives up idle bytes.
func (d *demand) reservedOnceServed(idle int64) int64 {
	h, c := d.heap, d.heap.account
	keeps := d.need.Padded() + h.PageSize
	if h.Layout == space.Shared { // it keeps all of a chunk that it starts on
		if h.PageSize == 0 {
			keeps = h.usualChunk(keeps)
		}
		for m := range space.Idle(&h.Heap, &d.queue.a.sibling(h).Heap) {
			if m.Finished() {
				keeps = max(keeps, m.Size)
			}
		}
	}
	return min(max(c.Capacity, c.Reserved), c.Reserved-idle+c.SetAside()+keeps)
}

// firstOfOtherKind returns the first in the other account's line if the two compete for room, or nil.
func (t *attempt) firstOfOtherKind() *attempt {
	other := &t.a.accounts[deviceAccount]
	if other == t.heap.account {
		other = &t.a.accounts[hostAccount]
	}
	if t.a.total.Limit == 0 || t.a.accounts[deviceAccount].Frozen() || len(other.line) == 0 {
		return nil
	}
	return other.line[0]
}

func (t *attempt) joinLine() {
	if !t.budgeted() {
		t.setInGate(true)
		return
	}
	t.pool.line.add(t)
	t.pool.advanceLine()
}

func (t *attempt) leaveLine() {
	if t.budgeted() {
		t.pool.line.remove(t)
		t.pool.advanceLine()
	}
	t.setInGate(false)
}

// advanceLine must follow any change to p's line or to its live bytes. The first
// request keeps its place in the account's line for as long as the budget has room
// for it. A guaranteed pool's room is its own, and needs no such place.
func (p *Pool) advanceLine() {
	if len(p.line) > 0 {
		t := p.line[0]
		t.setInGate(!p.counts.Guaranteed() && t.requested <= p.counts.Room())
		t.wakeUp()
	}
}

func (t *attempt) setInGate(in bool) {
	if t.place.inGate == in {
		return
	}
	l := &t.heap.account.line
	if t.place.inGate = in; in {
		l.add(t)
		return
	}
	first := (*l)[0] == t
	if l.remove(t); first && len(*l) > 0 {
		(*l)[0].wakeUp()
	}
	t.firstOfOtherKind().wakeUp()
}

// awaitRoom puts a request with Wait set to sleep until it is worth another round.
func (t *attempt) awaitRoom() (bool, error) {
	if !t.wait || t.hopeless() || t.fault != nil && !errors.Is(t.fault, ErrOutOfMemory) {
		return false, nil
	}
	// Whether it may pass another kind depends on which of its own kind's frees have finished.
	behindOtherKind := t.headsLines() && !t.isFirst()
	if behindOtherKind && t.a.err == nil {
		_ = t.a.pollPending() // the timer has it try again
		t.a.flushRecent()
	} else if t.isFirst() && t.cause != nil {
		t.place.refused = t.place.woke
	}
	if t.renewals > maxRenewals {
		t.seen-- // there is work left to wait for
	}
	unannounced := t.fault != nil || len(t.unusable) > 0 || t.relief.postponed || t.missesNews() || errors.Is(t.cause, errOverDevice)
	t.fault, t.efforts, t.relief = nil, efforts{}, relief{asked: t.relief.asked}
	// Nor is it told of frees that only a flush of its batch can pass on to others.
	return true, t.sleep(nil, wakeOn{room: true, timer: unannounced && t.isFirst() || behindOtherKind || t.mayFlush()})
}

// missesNews reports whether room may come that nobody announces: what other
// programs give back, or what a peer held back.
func (t *attempt) missesNews() bool {
	return t.obstacle() <= parkedFrees && (len(t.a.mirrors) > 0 || refuserOf(t.cause) == RefusedByDriver)
}

// errand returns an attempt that can sleep like a request, but asks for no memory.
func (a *Allocator) errand(ctx context.Context) *attempt {
	a.arrivals++
	d := demand{heap: a.heap(DeviceLocal, private), queue: a.defaultQueue}
	return &attempt{demand: d, a: a, ctx: ctx, place: placeInLine{arrival: a.arrivals}}
}

// wakeOn says what else ends a sleep.
type wakeOn struct {
	room    bool // an announcement
	timer   bool // recheckInterval
	workers bool // see awaitWorkers
}

// sleep is the one place where a request waits. It ends, and starts a new round,
// when any of the work has finished, or the request's queue or pool is closed.
func (t *attempt) sleep(work progress.Tickets, on wakeOn) error {
	a, c := t.a, t.heap.account.shared
	asleep, wake := context.WithCancel(a.ctx)
	defer wake()
	defer context.AfterFunc(t.ctx, wake)()
	t.place.wake = wake
	watched := []*line{&t.queue.sleepers}
	if t.pool != nil {
		watched = append(watched, &t.pool.sleepers)
	}
	if on.workers {
		watched = append(watched, &a.queues.watchers)
	}
	if on.room && t.headsLines() && t.withinBudget() {
		watched = append(watched, &c.sleepers)
		// The round may have begun before this request was first, or within budget.
		if t.outdated() || !t.polled && t.obstacle() == noFreeBlock {
			t.wakeUp()
		}
	}
	if t.ended() != nil || on.room && t.wait && t.budgeted() && t.headsLines() && t.pool.counts.Live < t.poolLive {
		t.wakeUp()
	}
	// Nobody says when the first in line has found no room.
	if err := t.closing(); err != nil && t.dropped() {
		t.place.wake = nil
		return err
	} else if err != nil || on.timer {
		defer time.AfterFunc(recheckInterval, wake).Stop()
	}
	for _, l := range watched {
		l.add(t)
	}

	if q := t.ownWorker(); q != nil {
		q.backlog.request = t
		defer func() { q.backlog.request = nil }()
		a.wakeWatchers(q.backlog.first, false)
	}
	if !on.workers { // that wait has a bound of its own
		t.place.waited.start()
	}
	t.awaitAny(asleep, work)
	t.place.waited.stop()

	t.place.wake, t.place.woke = nil, a.arrivals
	for _, l := range watched {
		l.remove(t)
	}
	t.need.Frugal = t.stock != nil
	t.restart()
	return whyEnded(t.ctx, a.ctx)
}

// awaitAny blocks until one of the tickets has ended, or until asleep does.
func (t *attempt) awaitAny(asleep context.Context, work progress.Tickets) {
	watch := func(w ticket) {
		if err := await(asleep, w); err != nil && asleep.Err() == nil {
			if t.unusable = append(t.unusable, w.Track); !errors.Is(err, ErrCapturing) && !errors.Is(err, errNotSubmitted) {
				t.note(err)
			}
		}
		t.wakeUp()
	}
	if len(work) == 1 && asleep.Err() == nil {
		watch(work[0])
		return
	}
	var watchers sync.WaitGroup
	for _, w := range work {
		watchers.Add(1)
		t.a.spawn(func() {
			defer watchers.Done()
			watch(w)
		})
	}
	_ = t.a.unlocked(func() error {
		<-asleep.Done()
		watchers.Wait()
		return nil
	})
}
