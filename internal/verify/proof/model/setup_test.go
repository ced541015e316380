package model

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

const (
	kiB = 1 << 10
	miB = 1 << 20

	unit = 256 // to which blocks are rounded up

	partSize    = 64 * miB // in which buffers sleep and wake
	smallDevice = 72 * miB
	idleTimeout = 100 * time.Millisecond
)

// dice make a program's choices.
type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) between(low, high int64) int64 { return low + d.Int64N(high-low+1) }

// pick returns a random item, or the zero value if there is none.
func pick[T any](d dice, items []T) (item T) {
	if len(items) > 0 {
		item = items[d.IntN(len(items))]
	}
	return item
}

// A setup is the device, the options and the habits of one program.
type setup struct {
	Sim     alloctest.SimOptions
	Options alloc.Options

	Capacity  int64 // the limit, or else the device's size
	Sure      int64 // what a second bound, if there is one, is sure to leave of it
	Largest   int64 // of the usual requests
	Crowded   int64 // live bytes above which requests are rare
	Buffers   int   // the most that are live
	Queues    int   // the most that are open
	Peer      bool  // a second allocator's queues work on the buffers too
	ByAddress bool
	Churn     bool // it does nothing but keep pages moving under a GPU that is far behind
	Yields    bool // the allocator's goroutines take turns at each driver call
	Faults    bool // driver calls fail now and then
	Logs      bool // a logger calls the allocator
}

func newSetup(d dice) setup {
	s := setup{
		Sim:       alloctest.SimOptions{Manual: true, ReuseHandles: d.oneIn(2)},
		Options:   alloc.Options{HostLimit: d.between(4, 32) * 16 * kiB},
		Capacity:  d.between(32, smallDevice/miB) * miB,
		Buffers:   6 + d.IntN(26),
		Queues:    2 + d.IntN(5),
		Peer:      d.oneIn(2),
		ByAddress: d.oneIn(8),
		Faults:    d.oneIn(2),
		Yields:    d.oneIn(4),
		Logs:      d.oneIn(4),
	}
	s.Largest = s.Capacity / d.between(3, 12)
	if d.oneIn(24) { // the allocator's pages are then larger than the device's
		s.Capacity, s.Largest = pick(d, []int64{4096, 16384})*miB, 24*miB
	} else if d.oneIn(12) { // there is nearly always room
		s.Capacity, s.Largest = 512*miB, 12*miB
	}
	s.Crowded = s.Capacity * d.between(4, 8) / 10
	switch d.IntN(9) {
	case 0, 1, 2:
		s.Sim.Memory = s.Capacity
	case 3, 4:
		s.Options.TotalLimit = s.Capacity
	default:
		s.Options.Limit = s.Capacity
	}
	if s.Sure = s.Capacity; s.Capacity <= smallDevice && d.oneIn(4) {
		s.addBound(d)
	}
	if d.oneIn(4) {
		s.Sim.Lag = 1 + d.IntN(20)
	}
	s.Sim.Unordered, s.Options.Frugal = d.oneIn(12), d.oneIn(6)

	if s.Churn = d.oneIn(5); s.Churn {
		s.Sim.Lag, s.Sim.Unordered, s.ByAddress, s.Faults = 0, false, false, d.oneIn(2)
		if d.oneIn(2) { // with few addresses, mappings must be replaced
			s.Sim.MaxAddresses = 2 * s.Capacity
		}
		return s
	}

	switch d.IntN(16) {
	case 0, 1, 2:
		s.Sim.NoPageMapping = true
	case 3:
		s.Options.NoPageMapping = true
	case 4, 5:
		s.Sim.Residency, s.Options.Residency.Cap = true, d.between(0, 1)*s.Capacity/2
	case 6, 7:
		s.Sim.MaxAddresses = s.Capacity / miB * d.between(1, 5) * miB
	}
	switch d.IntN(32) {
	case 0, 1:
		s.Options.Reserve = s.Capacity / 4
	case 2:
		s.Options.Reserve, s.Options.NoGrow = s.Capacity/2, true
	case 3, 4:
		s.Options.IdleTimeout = idleTimeout
	case 5:
		s.Options.History = 16
	case 8: // all of a limit that is no whole number of units
		if s.Options.Limit == s.Capacity && s.Sure == s.Capacity && !s.twoBounds() {
			s.Capacity += d.between(1, miB)
			s.Sure, s.Options.Limit, s.Options.Reserve = s.Capacity, s.Capacity, s.Capacity
			s.Options.NoGrow = d.oneIn(2)
		}
	case 6, 7:
		s.Options.Debug = pick(d, []alloc.Debug{alloc.DebugPoison, alloc.DebugGuards, alloc.DebugPoison | alloc.DebugGuards, alloc.DebugWhole})
	}
	if s.Options.TotalLimit != 0 && s.Options.Debug == 0 && d.oneIn(4) {
		s.Options.Reserve, s.Options.NoGrow = s.Capacity/2, true
	}
	return s
}

// addBound adds a bound that lies so near the capacity that either may refuse a request.
func (s *setup) addBound(d dice) {
	near := s.Capacity - d.between(0, 4)*miB
	switch d.IntN(6) {
	case 0:
		s.Sim.Memory, s.Options.TotalLimit, s.Options.Limit, s.Sure = 0, s.Capacity, near, near
	case 1:
		s.Sim.MaxObjects, s.Sure = int(near/granule), 0
	case 2, 3:
		s.Sim.Unified = d.oneIn(4)
		s.trackHeadroom(near)
	default:
		if s.Sim.Unified = d.oneIn(2); s.Sim.Memory == 0 {
			s.Sim.Memory, s.Sure = near, near
		}
	}
}

// twoBounds reports whether something other than the capacity may refuse device-local memory.
func (s setup) twoBounds() bool {
	limit := max(s.Options.Limit, s.Options.TotalLimit)
	return s.mixesKinds() || limit != 0 && s.Sim.Memory != 0 || s.Options.Limit != 0 && s.Options.TotalLimit != 0
}

// mixesKinds reports whether the driver may refuse one kind of memory because of another.
func (s setup) mixesKinds() bool { return s.Sim.Unified || s.Sim.MaxObjects != 0 }

// ownLimit returns what bounds kind alone, before any limit has moved.
func (s setup) ownLimit(kind alloc.Kind) int64 {
	if kind != alloc.DeviceLocal {
		return s.Options.HostLimit
	}
	return cmp.Or(s.Options.Limit, s.Sim.Memory, 1<<56)
}

// sharesTotal reports whether the kinds take room from each other under a total limit.
func (s setup) sharesTotal() bool { return s.Options.TotalLimit != 0 && !s.Options.NoGrow }

// sure returns how much device-local memory no bound refuses.
func (s setup) sure() int64 { return min(s.Capacity, s.Sure) }

func (s setup) inspects() bool { return s.Options.Debug&(alloc.DebugPoison|alloc.DebugGuards) != 0 }

// hostShare returns the most that other kinds can take from device-local memory.
func (s setup) hostShare() int64 {
	if s.mixesKinds() {
		return s.Options.HostLimit
	}
	return min(s.Options.TotalLimit, s.Options.HostLimit)
}
