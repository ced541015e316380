// Package mutex has a lock that is held for some 50 ns at a time, perhaps by many
// goroutines that do little else.
//
// A [sync.Mutex] serves such goroutines badly. Putting one to sleep and waking it
// takes as long as a thousand of their turns, so after a few collisions they all
// sleep and run one at a time. Mere spinning is no better while the lock is in
// constant use, as passing it to another core costs more than a turn in cache misses.
//
// So a goroutine that finds this lock taken watches how often others take it, and
// steps in as soon as they leave it idle. If they do not, it sleeps in a line. The
// first in line steps in after a bounded time, however long each of their calls takes.
package mutex

import (
	"sync/atomic"
	"time"
)

// The state of a Mutex has three flags, and above them counts its releases.
const (
	locked  = 1 << iota
	awaited // a sleeper is to be woken when it is released
	claimed // and nobody else may take it
	release
)

const (
	// A look at the state costs the holder a cache miss, so looks grow rarer.
	shortestGap, longestGap = time.Microsecond, 16 * time.Microsecond
	// The lock is in constant use if it is released this often.
	busyPeriod = 800 * time.Nanosecond
	// maxSpin is about what it costs to sleep and to be woken.
	maxSpin = 50 * time.Microsecond
	// longestTurn is how long others may pass the first in line.
	longestTurn = 800 * time.Microsecond
	// shortestRound is the least that a reading of the clock takes.
	shortestRound = 8 * time.Nanosecond
	// maxWakeUps is how often a sleeper is woken in vain before it claims the lock.
	maxWakeUps = 3
)

// A Mutex must be initialized by [Mutex.Init], and must not be copied.
type Mutex struct {
	state uint32 // not an atomic.Uint32, whose methods would keep Lock from being inlined

	first    chan struct{} // full while somebody is first in line
	sleeper  chan struct{} // full while somebody waits for a release
	released chan struct{} // wakes that one
}

// Init makes m ready for use.
func (m *Mutex) Init() {
	m.first, m.sleeper, m.released = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
}

// Lock takes m.
func (m *Mutex) Lock() {
	if s := atomic.LoadUint32(&m.state) &^ (locked | claimed); !atomic.CompareAndSwapUint32(&m.state, s, s|locked) {
		m.contend()
	}
}

// Relock takes m ahead of the line. It is for a call that has waited its turn once,
// and has released m for a while.
func (m *Mutex) Relock() {
	for wakeUps := 0; !m.tryLock() && !spin(maxSpin, shortestRound, m.tryLock); wakeUps++ {
		if wakeUps == maxWakeUps {
			m.claim()
			return
		}
		m.awaitRelease()
	}
}

// Unlock releases m.
func (m *Mutex) Unlock() {
	if atomic.AddUint32(&m.state, release-locked)&awaited != 0 {
		m.wakeSleeper()
	}
}

// Locked reports whether anybody holds m.
func (m *Mutex) Locked() bool { return m.load()&locked != 0 }

func (m *Mutex) load() uint32 { return atomic.LoadUint32(&m.state) }

func (m *Mutex) tryLock() bool {
	s := m.load()
	return s&(locked|claimed) == 0 && atomic.CompareAndSwapUint32(&m.state, s, s|locked)
}

func (m *Mutex) contend() {
	for gap, spent := shortestGap, time.Duration(0); spent < maxSpin; gap, spent = min(2*gap, longestGap/4), spent+gap {
		before := m.load()
		if !m.busyFor(gap) && m.tryLock() {
			return
		}
		if before&(locked|awaited) == locked|awaited && m.load() == before { // another has spun in vain
			m.awaitRelease()
			m.Relock()
			return
		}
	}
	m.awaitTurn()
	m.Relock()
}

// awaitTurn waits in line. It wakes the next in line before its caller has the lock,
// as the others would otherwise give up spinning meanwhile.
func (m *Mutex) awaitTurn() {
	m.first <- struct{}{}
	spin(longestTurn, longestGap, func() bool { return !m.busyFor(longestGap) })
	<-m.first
}

// busyFor spins for d, and reports whether m was in constant use meanwhile.
func (m *Mutex) busyFor(d time.Duration) bool {
	before := m.load()
	spin(d, shortestRound, func() bool { return false })
	return time.Duration(releasesBetween(before, m.load()))*busyPeriod > d
}

func releasesBetween(earlier, later uint32) uint32 { return (later - earlier&^(release-1)) / release }

// awaitRelease sleeps until m has been released. Others may take it while the
// sleeper wakes, or else they would fall asleep in their turn.
func (m *Mutex) awaitRelease() {
	m.sleeper <- struct{}{}
	m.sleepWith(awaited)
	atomic.AndUint32(&m.state, ^uint32(awaited))
	<-m.sleeper
}

// claim sleeps until m is released, and takes it before anybody else can.
func (m *Mutex) claim() {
	m.sleeper <- struct{}{}
	m.sleepWith(awaited | claimed)
	atomic.OrUint32(&m.state, locked)
	atomic.AndUint32(&m.state, ^uint32(awaited|claimed))
	<-m.sleeper
}

// sleepWith sets flags, and sleeps until whoever holds m then has released it.
func (m *Mutex) sleepWith(flags uint32) {
	for s := atomic.OrUint32(&m.state, flags) | flags; s&locked != 0 && m.load() == s; {
		<-m.released // it may be an old signal, but no new one is lost
	}
}

func (m *Mutex) wakeSleeper() {
	select {
	case m.released <- struct{}{}:
	default:
	}
}

// spin calls done, which takes at least round, until it holds or d has passed. It counts
// its rounds too, as the clock may be coarse or stand still.
func spin(d, round time.Duration, done func() bool) bool {
	for start, rounds := time.Now(), d/round; rounds > 0 && time.Since(start) < d; rounds-- {
		if done() {
			return true
		}
	}
	return false
}
