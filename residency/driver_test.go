package residency_test

import (
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/residency"
)

const mib = 1 << 20

var errInjected = errors.New("injected")

func member(id uintptr, size int64) residency.Member {
	return residency.Member{Handle: id, Addr: uint64(id) << 32, Size: size}
}

// A driver is a strict native set which, like macOS, unwires its members a
// second after the last request.
type driver struct {
	t      *testing.T
	inCall atomic.Bool
	stall  chan struct{} // if not nil, Request waits for it

	mu                sync.Mutex
	staged, committed map[residency.Member]bool
	requests          []time.Time
	calls             int
	fail              func(call string, n int) bool
	closed            bool
}

// open returns a set over a new driver. It is closed at the end of the test.
func open(t *testing.T, o residency.Options) (*residency.Set, *driver) {
	d := &driver{t: t, staged: map[residency.Member]bool{}}
	s, err := residency.New(d.open, o)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s, d
}

func (d *driver) open() (residency.Driver, error) { return d, nil }

func (d *driver) do(call string, effect func()) error {
	assert.False(d.t, d.inCall.Swap(true), "%s during another call", call)
	defer d.inCall.Store(false)
	d.mu.Lock()
	defer d.mu.Unlock()
	assert.False(d.t, d.closed, "%s after close", call)
	d.closed = call == "close"
	if d.calls++; d.fail != nil && d.fail(call, d.calls) {
		return errInjected
	}
	effect()
	return nil
}

func (d *driver) Add(m residency.Member) error {
	return d.do("add", func() {
		assert.False(d.t, d.staged[m], "%v added twice", m)
		d.staged[m] = true
	})
}

func (d *driver) Remove(m residency.Member) error {
	return d.do("remove", func() {
		assert.True(d.t, d.staged[m], "%v removed but not added", m)
		delete(d.staged, m)
	})
}

func (d *driver) Commit() error {
	return d.do("commit", func() { d.committed = maps.Clone(d.staged) })
}

func (d *driver) Request() error {
	if d.stall != nil {
		<-d.stall
	}
	return d.do("request", func() { d.requests = append(d.requests, time.Now()) })
}

func (d *driver) Close() error { return d.do("close", func() {}) }

func (d *driver) failIf(fail func(call string, n int) bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.fail = fail
}

func (d *driver) failAll(name string) {
	d.failIf(func(call string, _ int) bool { return call == name })
}

// holds reports whether releasing m's memory would be a fault.
func (d *driver) holds(m residency.Member) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.staged[m] || d.committed[m]
}

func (d *driver) wired(m residency.Member) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.committed[m] && len(d.requests) > 0 && time.Since(d.requests[len(d.requests)-1]) < time.Second
}

func (d *driver) requestCount() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.requests)
}
