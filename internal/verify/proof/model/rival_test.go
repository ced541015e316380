package model

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"

	"github.com/gpumem/gpumem/alloc"
)

var (
	rivalsBuffers   = expected("buffers taken in the midst of another call")
	contestedShifts = expected("sleeps and wakes beside the requests of a guarantee")
)

// A rival is a goroutine that allocates, writes and frees on the scout's queue
// while an operation runs. They take turns at each driver call, which is where the
// allocator releases its lock.
type rival struct {
	pool *alloc.Pool // if not nil, a guarantee in which it asks for growable buffers

	done     chan struct{} // the fields below are set
	sizes    []int64       // of the buffers that it has had
	refusals []error
	err      error
}

// contested are the operations that may have a rival.
var contested = []func(*machine) bool{
	(*machine).alloc, (*machine).alloc, (*machine).startWaiter, (*machine).trim, (*machine).newGrowable, (*machine).grow,
	(*machine).changePools, (*machine).kernel, (*machine).stage, (*machine).await, (*machine).openGate,
	(*machine).closeQueue, (*machine).stopPeer, (*machine).beginCapture, (*machine).capture,
}

func (m *machine) contest() bool {
	if m.inspects() {
		return false
	}
	m.startRival(nil, m.someSize(), m.someSize(), m.someSize(), m.someSize())
	if m.Churn {
		m.alloc()
	} else {
		pick(m.dice, contested)(m)
	}
	return true
}

// contestShift runs a pool's sleep or wake beside a rival that is guaranteed all the other room.
func (m *machine) contestShift(shift func(context.Context) error) error {
	if m.inspects() || m.a.Info().PageSize == 0 || m.Options.NoGrow {
		return shift(m.ctx)
	}
	p, undo := m.guaranteeTheRest(m.occupied(extentsOf(m.liveOf(true), nil)))
	defer undo()
	if p == nil || p.Budget < granule {
		return shift(m.ctx)
	}
	size := p.Budget &^ (granule - 1)
	r := m.startRival(p.Pool, size)
	err := shift(m.ctx)
	m.awaitRival()
	m.seen[contestedShifts]++
	m.checkGuarantee(m.owed(p, size), errors.Join(r.refusals...))
	return err
}

func (m *machine) startRival(p *alloc.Pool, sizes ...int64) *rival {
	r, turns := &rival{pool: p, done: make(chan struct{})}, rand.New(rand.NewPCG(m.Uint64(), 0))
	m.logf("a rival asks for %d (guaranteed: %t)", sizes, p != nil)
	m.rival = r
	m.dev.yielding.Store(true)
	go func() {
		defer close(r.done)
		if p != nil { // a shift makes many driver calls before it is halfway
			yield(1 << turns.IntN(7))
		}
		for _, size := range sizes {
			r.err = errors.Join(r.err, r.use(m, size, turns))
		}
	}()
	yield(m.IntN(8))
	return r
}

func (r *rival) use(m *machine, size int64, turns *rand.Rand) error {
	ctx, cancel := m.briefly()
	defer cancel()
	ask := m.a.AllocWith
	if r.pool != nil {
		ask = m.askForGrowable
	}
	buf, err := ask(context.WithValue(ctx, spareCache{}, true), alloc.Request{Queue: m.scout, Size: size, Pool: r.pool})
	if isRefusal(err) {
		r.refusals = append(r.refusals, err)
		return nil
	} else if err != nil {
		return err
	}
	r.sizes = append(r.sizes, size)
	yield(turns.IntN(4))
	defer yield(turns.IntN(4))
	return errors.Join(kernel{handle: buf, write: 255}.run(m.dev.Sim, m.scout.Native()), m.a.Free(buf))
}

func yield(turns int) {
	for range turns {
		runtime.Gosched()
	}
}

// awaitRival lets any rival finish, and counts its buffers as live throughout the operation.
func (m *machine) awaitRival() {
	r := m.rival
	if r == nil {
		return
	}
	<-r.done
	m.rival = nil
	m.must(r.err)
	m.failures += int64(len(r.refusals))
	m.seen[rivalsBuffers] += int64(len(r.sizes))
	for _, size := range r.sizes {
		m.local.add(size)
		m.local.remove(size)
	}
}

var robbedWakes = expected("guarantees of ordinary buffers kept beside waking scratch")

// endWithWakingScratch has others take all that they may of an empty allocator while a graph's scratch
// wakes. That must not include the idle pages of a guarantee.
func (m *machine) endWithWakingScratch() bool {
	if !m.plainlyPaged() || m.Options.Debug != 0 || m.Sim.Unordered {
		return false
	}
	q, size := insistOn(m, m.a.NewQueue), m.between(2, 4)*granule
	g := insistOn(m, q.BeginCapture)
	m.must(m.a.Free(insistOn(m, func() (alloc.Buffer, error) { return m.a.Alloc(q, size) })))
	m.must(g.End())
	insistOn(m, func() (alloc.Buffer, error) { return m.a.Alloc(q, unit) }) // it is copied after the scratch has woken
	budget := m.Capacity&^(granule-1) - size - 3*granule
	p := insistOn(m, func() (*alloc.Pool, error) {
		return m.a.NewPool(m.ctx, alloc.PoolOptions{Budget: budget, Guaranteed: true})
	})
	m.must(m.a.Sleep(m.ctx, alloc.KeepContents))
	takeAll := func() (taken []alloc.Buffer) {
		for {
			buf, err := m.a.Alloc(q, granule)
			if m.refused(err) {
				return taken
			}
			taken = append(taken, buf)
		}
	}
	if m.oneIn(2) {
		m.failToWakeScratch(takeAll)
	}
	rob := func() {
		m.must(m.a.Free(insistOn(m, func() (alloc.Buffer, error) { return p.Alloc(q, budget) })))
		takeAll()
	}
	m.dev.inCopy.Store(&rob)
	m.must(m.a.Wake(m.ctx))
	if _, err := p.Alloc(q, budget-granule); err != nil { // it may lose the page of the small buffer
		m.failf("a guarantee was not kept beside waking scratch: %w", err)
	}
	m.seen[robbedWakes]++
	m.abandon()
	return true
}

// failToWakeScratch leaves a wake room for one page, which it then fails to release. Others may lose only that.
func (m *machine) failToWakeScratch(takeAll func() []alloc.Buffer) {
	free := func(buffers []alloc.Buffer) {
		for _, buf := range buffers {
			m.must(m.a.Free(buf))
		}
		m.must(m.a.Trim(m.ctx))
	}
	before := takeAll()
	free(before[:1])
	m.faults.arm([]string{"FreePage"}, 0, 1, errInjected)
	if err := m.a.Wake(m.ctx); !isRefusal(err) {
		m.failf("scratch has no room, and its wake got %v", err)
	}
	m.mendDrivers()
	free(before[1:])
	after := takeAll()
	if free(after); len(after) < len(before)-1 {
		m.failf("a failed wake has left room for %d pages of %d", len(after), len(before))
	}
}
