package model

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/alloc"
)

// A program is a seed for the setup and one for each step. Any steps may be
// left out, so a failing program can be shrunk.
type program struct {
	seed  uint64
	steps []uint64
}

var checkedOperations = expected("checked operations")

// A machine runs a program and judges the allocator. Only the fields under mu
// are for other goroutines, which come to rest in settle.
type machine struct {
	setup
	dice
	seed  uint64
	ctx   context.Context
	seen  coverage
	trace func(format string, args ...any) // may be nil

	dev    *device
	a      *alloc.Allocator
	peer   *peer  // nil if there is none at the moment
	rival  *rival // likewise
	faults injector
	probe  uintptr      // a native queue that is never ordered after anything
	scout  *alloc.Queue // takes what memory it can after a failure, or as a rival

	queues  []*queue // open
	closed  []*queue // closed, with an event kept
	buffers []*buffer
	stale   []alloc.Buffer
	pools   []*pool
	graphs  []*graph
	group   *group
	waiters []*waiter // in the order of their arrival
	arrived []*buffer // of waiters, and not in the ledger yet
	names   int       // of buffers and queues, given so far

	hostGate        *alloc.Timeline
	gates, unlocked uint64 // the values of hostGate that are awaited, and signalled
	held            []*task
	signals         bool // the held work may wait for a queue's signal
	due             bool // it needs nothing but its workers, which have had no turn yet
	broken          bool // some queue may be skipping its work
	faulted         bool // a driver call has failed in this operation
	interrupted     bool // a Close has ended a request in this operation
	passed          bool // a transfer has had an unknown number of pieces in this operation
	residencyFailed bool // the allocator serves memory all the same

	ledger      []claim
	kept        keptFrees
	local, host tally
	failures    int64
	shares      bool  // it has had a shared buffer, which goes back to the driver by itself
	mayHold     int64 // device bytes beyond a lowered limit
	fixed       int64 // device bytes that NoGrow keeps reserved
	uncounted   int64 // host bytes that the debug checks hold

	sleeping    bool
	sleepsWhole bool      // and not only a pool
	regrouped   bool      // the group has captured again since the sleep began
	sleepers    []*buffer // that fell asleep, and are not in buffers
	saved       int64     // host bytes that hold their contents

	sparePools []*alloc.Pool // that the pressure callback may put to sleep

	mu             sync.Mutex
	stalls         []func()
	blocked        int            // ticks of the watchdog in this operation
	asker          *queue         // whose request is running, until it turns out to be behind a stall itself
	cache, evicted []*buffer      // that the pressure callback may free, and has freed
	spares         []func() error // each gives up room that the program does not count as taken
	pressed        int            // calls of the pressure callback
}

// A violation is a finding against the allocator. It unwinds the program as a panic.
type violation struct{ error }

func (m *machine) failf(format string, args ...any) { panic(violation{fmt.Errorf(format, args...)}) }

func (m *machine) must(err error) {
	if err != nil {
		m.failf("unexpected error: %w", err)
	}
}

func (m *machine) expect(want, err error) {
	if !errors.Is(err, want) {
		m.failf("got error %v, want %w", err, want)
	}
}

func (m *machine) logf(format string, args ...any) {
	if m.trace != nil {
		m.trace(format, args...)
	}
}

// run returns the first violation in p.
func (p program) run(t *testing.T, seen coverage, trace func(string, ...any)) (err error) {
	synctest.Test(t, func(t *testing.T) {
		source := rand.NewPCG(p.seed, 0)
		ctx, giveUp := context.WithCancelCause(t.Context())
		defer giveUp(nil)
		m := &machine{dice: dice{rand.New(source)}, seed: p.seed, ctx: ctx, seen: seen, trace: trace}
		m.setup = newSetup(m.dice)
		m.makeRoomForSleep()
		m.logf("%+v", m.setup)
		go m.watch(t.Context(), giveUp)
		defer func() {
			switch v := recover().(type) {
			case nil:
			case violation:
				err = cmp.Or(context.Cause(ctx), v.error)
				giveUp(nil)
				m.abandon()
			default:
				panic(fmt.Sprintf("-seed %d: %v", p.seed, v))
			}
		}()
		m.start()
		table := everything
		if m.Churn {
			table = churn
		}
		for _, step := range p.steps {
			source.Seed(p.seed, step)
			m.step(pick(m.dice, table))
		}
		source.Seed(p.seed, 0)
		m.finish()
	})
	return err
}

func (m *machine) start() {
	m.dev = newDevice(m.Sim, &m.faults)
	m.probe = m.dev.NewQueue()
	if m.Logs {
		m.Options.Logger = slog.New(meddler{slog.DiscardHandler, m})
	}
	var err error
	m.a, err = alloc.New(m.dev, m.Options)
	m.must(err)
	if m.uncounted = m.dev.Stats().HostHeld; m.Options.NoGrow {
		m.fixed = m.dev.Stats().Held
	}
	if m.Options.TrackHeadroom {
		m.leaveOnly(m.Sure)
	}
	m.hostGate = m.a.NewTimeline()
	m.addQueue(m.a, m.dev.Sim, m.a.DefaultQueue())
	m.scout, err = m.a.NewQueue()
	m.must(err)
	m.a.OnPressure(m.evict)
	m.newPeer()
	for m.newQueue() {
	}
}

func (m *machine) step(op *operation) {
	start := time.Now()
	if !op.run(m) {
		return
	}
	if m.trace != nil {
		m.trace("— %s", op.name)
	}
	if op.pace == prompt && !m.inspects() && time.Since(start) > 0 {
		m.failf("%s waited for %v", op.name, time.Since(start))
	}
	m.seen[checkedOperations]++
	m.seen[op.name]++
	m.settle()
	if m.inspects() && len(m.waiters)+len(m.held) > 0 && m.a.Stats().Total.Buffers > m.liveBuffers() {
		m.unstall() // a request has its buffer, which cannot be poisoned until earlier work ends
		m.settle()
	}
	m.checkDevices()
	m.recount()
	m.faulted, m.interrupted, m.passed = false, false, false
}

// settle waits for the allocator's goroutines to come to rest, and notes what they did.
func (m *machine) settle() {
	m.rest()
	if m.broken || m.damaged() {
		m.recover()
	}
	m.held = slices.DeleteFunc(m.held, func(t *task) bool {
		if t.ran.Load() && t.then != nil {
			t.then()
		}
		return t.ran.Load()
	})
	m.signals, m.due = m.signals && len(m.held) > 0, false
	if m.enterWaiters(); !m.keepsFrees() {
		m.kept = keptFrees{}
	}
}

func (m *machine) rest() {
	m.awaitRival()
	synctest.Wait()
	m.dev.yielding.Store(m.Yields)
	m.mu.Lock()
	m.blocked = 0
	m.mu.Unlock()
	m.noteEvictions()
	m.noteWaiters()
}

func (m *machine) checkDevices() {
	err := m.dev.Err()
	if m.peer != nil {
		err = errors.Join(err, m.peer.sim.Err())
	}
	if err != nil {
		panic(violation{err})
	} else if m.dev.tookHeadroom.Load() {
		m.failf("memory was taken from the headroom")
	}
}

// watch lets the GPU go on once the program has been blocked for a second or
// more, which is when the bubble's clock moves. If that does not help, the allocator
// is waiting for work that only its caller could release, or for nothing at all.
// Giving up then ends most such waits, so that the program can be shrunk.
func (m *machine) watch(ctx context.Context, giveUp context.CancelCauseFunc) {
	const patience = 20
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		m.mu.Lock()
		m.blocked++
		ticks := m.blocked
		m.mu.Unlock()
		switch {
		case ticks > 2*patience:
			debug.SetTraceback("all")
			panic(fmt.Sprintf("-seed %d: an operation waits for ever, with %+v", m.seed, m.setup))
		case ticks == patience:
			giveUp(errors.New("an operation waits for ever"))
		case ticks > 1:
			m.excuseAsker()
			m.unstall()
		}
	}
}

// abandon ends the allocators' goroutines after a violation.
func (m *machine) abandon() {
	m.faults.disarm()
	m.dev.Lose()
	if m.peer != nil {
		m.peer.sim.Lose()
		_ = m.peer.Close() // the violation is what matters
	}
	if m.a != nil {
		_ = m.a.Close()
	}
}

func without[T comparable](items []T, item T) []T {
	return slices.DeleteFunc(items, func(other T) bool { return other == item })
}
