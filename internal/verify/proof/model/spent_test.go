package model

import (
	"errors"

	"github.com/gpumem/gpumem/alloc"
)

// unmapImport does what the program must before it unmaps imported memory, beside a
// trim. The driver must have let go of it by then.
func (m *machine) unmapImport() bool {
	q := m.ownQueue()
	if q == nil || m.parks() || len(m.graphs) > 0 {
		return false
	}
	buf, err := m.a.Import(q.Queue, make([]byte, 4*kiB))
	if m.refused(err) {
		return true
	}
	m.freeBuffer(m.receive(buf, q, nil, 0))
	hungUp := errors.New("the client has hung up")
	if !m.Faults && m.oneIn(2) {
		line := m.a.NewTimeline()
		line.Fail(hungUp)
		m.tolerate(q.WaitFor(line.At(1)))
	}
	m.dev.yielding.Store(true)
	trimmed := make(chan error, 1)
	go func() { trimmed <- m.a.Trim(m.ctx) }()
	yield(m.IntN(32))
	if err = q.Synchronize(m.ctx); errors.Is(err, hungUp) {
		err = nil
	}
	if m.dev.hasImport(buf.Addr()) && err == nil {
		m.failf("the driver still has an import after Synchronize")
	}
	m.tolerate(err)
	m.tolerate(<-trimmed)
	return true
}

// hasImport tells an import from a chunk that has been given its address since.
func (d *device) hasImport(addr uint64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.chunks[addr].Imported
}

func (d *device) FreeRange(addr uint64, size int64) error {
	d.freedRanges.Add(1)
	return d.Sim.FreeRange(addr, size)
}

// replaceGrowable makes a growable buffer after another is spent. The addresses of
// that one must go back, even if its pages serve again.
func (m *machine) replaceGrowable() bool {
	q := m.ownQueue()
	if q == nil || m.a.Info().PageSize == 0 || m.Options.NoGrow || m.parks() || len(m.graphs) > 0 {
		return false
	}
	var released int64
	for round := range 2 {
		g, err := m.a.NewGrowable(m.ctx, alloc.Request{Queue: q.Queue, Size: granule}, granule)
		if m.refused(err) {
			return true
		}
		if round > 0 && m.dev.freedRanges.Load() == released && !m.noteFaults() {
			m.failf("a spent growable buffer has kept its addresses")
		}
		released = m.dev.freedRanges.Load()
		m.freeBuffer(m.receive(g.Buffer(), q, nil, granule))
		m.tolerate(q.Synchronize(m.ctx))
	}
	return true
}
