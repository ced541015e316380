package residency

import (
	"errors"
	"slices"
)

// ReportIdle gives the set a function that lists the members that nothing uses, the
// longest idle first. The set calls it only while the cap leaves a member out: in
// [Set.Rebalance], and before each beat of the heartbeat. No lock is held.
func (s *Set) ReportIdle(idle func() []Member) {
	if s != nil {
		s.idle.Store(&idle)
	}
}

// Rebalance takes idle members out of the set, to make room for members in use that
// the cap left out. It commits once, and learns which members are idle from
// [Set.ReportIdle]. While all members fit, it costs one atomic load.
func (s *Set) Rebalance() error {
	if s == nil || !s.crowded.Load() {
		return nil
	}
	ask := s.idle.Load()
	if ask == nil || *ask == nil {
		return nil
	}
	question := s.questions.Add(1)
	idle := (*ask)()
	s.mu.Lock()
	defer s.unlock()
	if s.driver == nil || question < s.answered { // an older answer would undo a newer one
		return nil
	}
	s.answered = question
	err := s.displace(idle)
	s.admit() // a small one need not have left, if a large one had to
	if !s.staged {
		return err
	}
	return errors.Join(err, s.request())
}

// displace needs s.mu. No member leaves for one that would still not fit.
func (s *Set) displace(idle []Member) error {
	isIdle := make(map[Member]bool, len(idle))
	var yielding []Member
	var yieldable int64
	for _, m := range idle {
		if !isIdle[m] && s.members[m] == joined {
			yielding, yieldable = append(yielding, m), yieldable+m.Size
		}
		isIdle[m] = true
	}
	defer func() { s.queue = slices.DeleteFunc(s.queue, func(m Member) bool { return s.members[m] == joined }) }()
	for _, m := range s.queue {
		if isIdle[m] || m.Size > s.cap-s.stats.Bytes+yieldable {
			continue
		}
		for ; !s.fits(m); yielding = yielding[1:] {
			if err := s.leave(yielding[0]); err != nil {
				return err
			}
			s.leaveOut(yielding[0])
			yieldable -= yielding[0].Size
		}
		if err := s.join(m); err != nil {
			return err
		}
	}
	return nil
}
