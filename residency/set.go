// Package residency keeps GPU memory from being paged out.
//
// A [Set] wraps a native residency set. Drivers keep no count of adds and
// removes, so the Set does: each add that succeeds gets exactly one remove, at
// the latest from [Set.Close]. A heartbeat repeats the request for residency
// while the program is active.
//
// Package alloc puts its chunks in a Set by itself; most programs meet only
// [Options] and [Stats]. Errors match those of package alloc.
package residency

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/sentinel"
)

// Stats counts what a [Set] holds and the driver calls that it has made.
type Stats struct {
	// Members and Bytes describe what is in the driver's set now.
	Members int64 `json:"members"`
	Bytes   int64 `json:"bytes"`

	// These count the calls that succeeded.
	Adds     int64 `json:"adds"`
	Removes  int64 `json:"removes"`
	Commits  int64 `json:"commits"`
	Requests int64 `json:"requests"`
	// Failures counts the calls that did not, the heartbeat's included.
	Failures int64 `json:"failures"`
}

// A state is a member's place in the driver's set.
type state uint8

const (
	absent  state = iota
	waiting       // left out by the cap
	joined        // added to the driver
	leaving       // removed from the driver, which holds it until the next commit
)

// A Set is a residency set that pairs each add with one remove, and has a heartbeat.
// It is safe for concurrent use. A nil *Set keeps nothing resident.
type Set struct {
	heart heartbeat
	cap   int64

	// published is a copy of stats, so that readers never wait for the driver.
	published atomic.Pointer[Stats]
	crowded   atomic.Bool // the cap leaves a member out
	idle      atomic.Pointer[func() []Member]
	questions atomic.Uint64 // numbers the calls of idle

	mu       sync.Mutex // held across driver calls
	driver   Driver     // nil once closed
	members  map[Member]state
	queue    []Member // the waiting members, oldest first
	staged   bool     // the driver has changes to commit
	answered uint64   // the latest question whose answer it has followed
	stats    Stats
}

// New returns an empty set over the native one that open creates, such as a
// device's NewResidencySet. The caller must close it. The set is nil if residency
// is off, or if open returns [errors.ErrUnsupported].
func New(open func() (Driver, error), o Options) (*Set, error) {
	if open == nil {
		return nil, fmt.Errorf("%w: nil function", sentinel.ErrInvalid)
	}
	o, err := o.resolve()
	if err != nil || o.Off {
		return nil, err
	}
	d, err := open()
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("creating a residency set: %w", err)
	}
	s := &Set{cap: o.Cap, driver: d, members: make(map[Member]state)}
	s.published.Store(new(Stats))
	s.heart.start(o.Interval, o.KeepAlive, s.beat)
	return s, nil
}

// Add makes members resident, with one commit, and counts as use. One that is
// already in the set is ignored. One that would pass the cap is left out until
// there is room, or until [Set.Rebalance] makes some.
//
// After an error the memory is usable but may not be resident. Whatever the
// result, pass it to [Set.Remove] before releasing it.
func (s *Set) Add(members ...Member) error {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.unlock()
	if s.driver == nil {
		return fmt.Errorf("%w: the residency set", sentinel.ErrClosed)
	}
	var err error
	for _, m := range members {
		if st := s.members[m]; st == waiting || st == joined {
			continue
		}
		if s.fits(m) {
			err = errors.Join(err, s.join(m))
		} else {
			s.leaveOut(m)
		}
	}
	s.Touch()
	if !s.staged {
		return err
	}
	return errors.Join(err, s.request())
}

// Remove takes members out of the set, with one commit, and gives their room to
// those that the cap left out. It ignores memory that is not in the set.
//
// After an error the driver may still refer to the memory: keep it, and call
// Remove again later.
func (s *Set) Remove(members ...Member) error {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.unlock()
	return s.remove(members)
}

// Touch tells the heartbeat that the program is active. It costs one atomic
// load unless it is the first call since the last beat, and never blocks.
func (s *Set) Touch() {
	if s != nil && !s.heart.touched.Load() {
		s.heart.touch()
	}
}

// Stats returns the counts as of the last finished operation, without waiting
// for one in progress.
func (s *Set) Stats() Stats {
	if s == nil {
		return Stats{}
	}
	return *s.published.Load()
}

// closeTries is for the last removal, which the caller cannot repeat.
const closeTries = 3

// Close stops the heartbeat and waits for it to end, removes the remaining
// members and closes the driver. The set is gone even if Close reports an
// error. Later calls do nothing.
func (s *Set) Close() error {
	if s == nil {
		return nil
	}
	s.heart.stop()
	s.mu.Lock()
	defer s.unlock()
	if s.driver == nil {
		return nil
	}
	var err error
	for range closeTries {
		if err = s.remove(slices.Collect(maps.Keys(s.members))); err == nil {
			break
		}
	}
	err = errors.Join(err, s.check("close", s.driver.Close()))
	s.driver, s.members, s.queue = nil, nil, nil
	s.stats.Members, s.stats.Bytes = 0, 0
	return err
}

// beat has nobody to return an error to: it shows in Stats.Failures, and the
// next beat tries again.
func (s *Set) beat() {
	_ = s.Rebalance()
	s.mu.Lock()
	defer s.unlock()
	if s.stats.Members > 0 {
		_ = s.request()
	}
}

func (s *Set) unlock() {
	stats := s.stats
	s.published.Store(&stats)
	s.crowded.Store(len(s.queue) > 0)
	s.mu.Unlock()
}

// The methods below need s.mu.

func (s *Set) fits(m Member) bool {
	return s.cap == 0 || m.Size <= s.cap-s.stats.Bytes
}

func (s *Set) leaveOut(m Member) {
	s.members[m] = waiting
	s.queue = append(s.queue, m)
}

func (s *Set) join(m Member) error {
	if err := s.check("add", s.driver.Add(m)); err != nil {
		return err
	}
	s.members[m], s.staged = joined, true
	s.stats.Adds++
	s.stats.Members++
	s.stats.Bytes += m.Size
	return nil
}

func (s *Set) leave(m Member) error {
	if err := s.check("remove", s.driver.Remove(m)); err != nil {
		return err
	}
	s.members[m], s.staged = leaving, true
	s.stats.Removes++
	s.stats.Members--
	s.stats.Bytes -= m.Size
	return nil
}

func (s *Set) remove(members []Member) error {
	var err error
	for _, m := range members {
		switch s.members[m] {
		case waiting:
			s.queue = slices.DeleteFunc(s.queue, func(w Member) bool { return w == m })
			// The driver may hold it yet, if it was leaving when it was added again.
			if s.members[m] = leaving; !s.staged {
				delete(s.members, m)
			}
		case joined:
			err = errors.Join(err, s.leave(m))
		}
	}
	if !slices.ContainsFunc(members, func(m Member) bool { return s.members[m] == leaving }) {
		return err
	}
	s.admit()
	return errors.Join(err, s.commit())
}

// admit adds the waiting members that fit, for the next beat to request. One
// that the driver refuses goes on waiting: that must not fail another's removal.
func (s *Set) admit() {
	s.queue = slices.DeleteFunc(s.queue, func(m Member) bool {
		return s.fits(m) && s.join(m) == nil
	})
}

func (s *Set) commit() error {
	if !s.staged {
		return nil
	}
	if err := s.check("commit", s.driver.Commit()); err != nil {
		return err
	}
	s.staged = false
	s.stats.Commits++
	maps.DeleteFunc(s.members, func(_ Member, st state) bool { return st == leaving })
	return nil
}

func (s *Set) request() error {
	if err := s.commit(); err != nil {
		return err
	}
	if err := s.check("request", s.driver.Request()); err != nil {
		return err
	}
	s.stats.Requests++
	return nil
}

// check counts and labels the error of a driver call.
func (s *Set) check(call string, err error) error {
	if err == nil {
		return nil
	}
	s.stats.Failures++
	return fmt.Errorf("residency: %s: %w", call, err)
}
