package model

import (
	"slices"

	"github.com/gpumem/gpumem/alloc"
)

var guarantees = expected("guaranteed pools")

const maxPools = 3

// A pool is the program's record of an alloc.Pool.
type pool struct {
	*alloc.Pool
	alloc.PoolOptions
	tally
	exact    bool // it is guaranteed, and takes only growable buffers
	closed   bool
	captured bool // a graph may have kept what it freed
}

func (m *machine) changePools() bool {
	p := pick(m.dice, m.pools)
	switch {
	case len(m.pools) < maxPools && m.oneIn(2):
		m.newPool()
	case p == nil || len(m.held) > 0: // an ordered allocation may name it
		return false
	default:
		m.emptyPool(p, m.oneIn(2))
	}
	return true
}

func (m *machine) newPool() {
	opts := alloc.PoolOptions{Budget: m.between(0, 3) * m.Capacity / 8}
	opts.Guaranteed = opts.Budget != 0 && m.oneIn(3)
	m.openPool(opts)
}

func (m *machine) openPool(opts alloc.PoolOptions) {
	m.logf("new pool %+v", opts)
	ctx, cancel := m.briefly()
	defer cancel()
	if p, err := m.a.NewPool(ctx, opts); !m.refused(err) {
		m.addPool(p, opts)
	}
}

func (m *machine) addPool(p *alloc.Pool, opts alloc.PoolOptions) {
	m.pools = append(m.pools, &pool{Pool: p, PoolOptions: opts, exact: opts.Guaranteed && m.oneIn(2)})
	if opts.Guaranteed {
		m.seen[guarantees]++
	}
}

func (m *machine) emptyPool(p *pool, andClose bool) {
	if m.rival != nil && slices.ContainsFunc(m.waiters, func(w *waiter) bool { return w.pool == p }) {
		return // that waiter may be served just before, and nobody could tell if its buffer was freed
	}
	m.emptyCache()
	for _, b := range slices.Concat(m.buffers, m.sleepers) {
		if b.pool == p && !b.givenUp {
			m.logf("buffer %d is freed with its pool", b.id)
			m.giveUp(b)
			m.noteFreed(b)
		}
	}
	if andClose {
		m.tolerate(p.Close())
		p.closed = true
		m.pools = without(m.pools, p)
	} else {
		m.tolerate(p.FreeAll())
	}
}

// lacks reports whether the budget of p, which may be nil, has no room for size.
func (p *pool) lacks(size int64) bool { return p != nil && p.Budget != 0 && p.live+size > p.Budget }
