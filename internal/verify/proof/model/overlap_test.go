package model

import (
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
)

var racedCaptures = expected("calls refused because a capture began or ended")

// raceCapture has another goroutine work on the scout's queue while its capture begins and ends.
// Whether that work is run, captured or refused, it must meet no other owner of the memory.
func (m *machine) raceCapture() bool {
	q := m.ownQueue()
	if q == nil || m.Sim.Unordered || !m.trimFreesAll() {
		return false
	}
	m.mendDrivers()
	r := alloc.Request{Queue: q.Queue, Size: m.someSize()}
	b := m.allocFor(q, r, nil)
	if !slices.Contains(m.buffers, b) || !m.trimFreesAll() {
		return true
	}
	g := pick(m.dice, []func(alloc.Buffer) *alloc.Graph{m.raceFill, m.raceFill, m.raceUse, m.raceLaunch})(b.Buffer)
	m.freeBuffer(b)
	if buf, err := m.a.AllocWith(context.WithValue(m.ctx, spareCache{}, true), r); !m.refused(err) {
		m.writeAndFree(m.receive(buf, q, nil, 0))
	}
	if g != nil {
		m.must(errors.Join(g.Launch(m.scout), g.Close()))
	}
	return true
}

// alongside starts call, which takes turns with the program at each driver call. The result waits for it.
func (m *machine) alongside(call func() error) (finish func()) {
	result, turns := make(chan error), m.IntN(8)
	m.dev.yielding.Store(true)
	go func() {
		yield(turns)
		result <- call()
	}()
	return func() {
		if err := <-result; errors.Is(err, alloc.ErrCapturing) {
			m.seen[racedCaptures]++
		} else {
			m.must(err)
		}
	}
}

func (m *machine) raceFill(buf alloc.Buffer) *alloc.Graph {
	defer m.alongside(func() error { return m.scout.Fill(buf, 1) })()
	g := insistOn(m, m.scout.BeginCapture)
	m.must(g.End())
	return g
}

// raceUse has the capture fail to begin, so the Use has to order the queue itself.
func (m *machine) raceUse(buf alloc.Buffer) *alloc.Graph {
	m.faults.arm([]string{"Stream.BeginCapture"}, 0, 1, errInjected)
	var used error
	finish := m.alongside(func() error {
		used = m.a.Use(m.scout, buf)
		return used
	})
	_, err := m.scout.BeginCapture()
	m.expect(errInjected, err)
	if finish(); used == nil {
		m.must(kernel{handle: buf, write: 1}.run(m.dev.Sim, m.scout.Native()))
	}
	return nil
}

// raceLaunch checks that a launch, refused or not, leaves the graph free to run on another queue.
func (m *machine) raceLaunch(buf alloc.Buffer) *alloc.Graph {
	g := m.raceFill(buf)
	finish := m.alongside(func() error { return g.Launch(m.scout) })
	other := insistOn(m, m.scout.BeginCapture)
	finish()
	q := insistOn(m, m.a.NewQueue)
	m.must(errors.Join(g.Launch(q), other.Close(), q.Close()))
	return g
}
