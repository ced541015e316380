package residency_test

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/residency"
)

func listing(members ...residency.Member) func() []residency.Member {
	return func() []residency.Member { return members }
}

func TestMembersInUseDisplaceIdleOnes(t *testing.T) {
	type members = []residency.Member
	for name, tc := range map[string]struct{ idle, want members }{
		"nothing is idle":            {nil, members{a, b}},
		"the longest idle is enough": {members{b, a}, members{a, c}},
		"the longest idle can stay":  {members{a, b}, members{a, c}},
		"too little is idle":         {members{a, a, member(9, 90*mib)}, members{a, b}},
		"the newcomer is idle too":   {members{a, b, c}, members{a, b}},
	} {
		t.Run(name, func(t *testing.T) {
			s, d := open(t, residency.Options{Cap: 40 * mib})
			require.NoError(t, s.Add(a, b, c))
			s.ReportIdle(listing(tc.idle...))
			require.NoError(t, s.Rebalance())
			for _, m := range (members{a, b, c}) {
				assert.Equal(t, slices.Contains(tc.want, m), d.holds(m), "member %d", m.Handle)
			}
			assert.LessOrEqual(t, s.Stats().Commits, int64(2))
		})
	}
}

func TestHeartbeatBringsBackAMemberThatIsUsedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, d := open(t, residency.Options{Cap: 30 * mib})
		require.NoError(t, s.Add(b, c))
		for range 2 {
			for _, turn := range [][2]residency.Member{{b, c}, {c, b}} {
				s.ReportIdle(listing(turn[0]))
				time.Sleep(time.Second)
				assert.True(t, d.wired(turn[1]) && !d.holds(turn[0]))
			}
		}
	})
}

func TestIdleMembersAreNotAskedForWhileAllFit(t *testing.T) {
	s, _ := open(t, residency.Options{Cap: 30 * mib})
	require.NoError(t, errors.Join(s.Add(a, b, c), s.Rebalance(), s.Remove(c)))
	s.ReportIdle(func() []residency.Member {
		t.Error("the set asked")
		return nil
	})
	require.NoError(t, s.Rebalance())
}

func TestPairingSurvivesAFailureWhileRebalancing(t *testing.T) {
	for nth, failed := 1, true; failed; nth++ {
		synctest.Test(t, func(t *testing.T) {
			s, d := open(t, residency.Options{Cap: 30 * mib})
			require.NoError(t, s.Add(a, b, c))
			synctest.Wait()
			nth := d.calls + nth
			d.failIf(func(_ string, n int) bool { return n == nth })
			s.ReportIdle(listing(a, b))
			if err := s.Rebalance(); err != nil {
				require.ErrorIs(t, err, errInjected)
			}
			failed = nth <= d.calls
			d.failIf(nil)
			require.NoError(t, s.Remove(a))
			assert.False(t, d.holds(a), "call %d failed", nth)
			require.NoError(t, s.Rebalance())
			assert.True(t, d.wired(c), "call %d failed", nth)
			require.NoError(t, s.Close())
			assert.Equal(t, s.Stats().Adds, s.Stats().Removes, "call %d failed", nth)
		})
	}
}

func TestLateListOfIdleMembersUndoesNoLaterOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, d := open(t, residency.Options{Cap: 30 * mib})
		require.NoError(t, s.Add(b, c))
		answer := make(chan struct{})
		s.ReportIdle(func() []residency.Member {
			<-answer
			return []residency.Member{c}
		})
		go func() { assert.NoError(t, s.Rebalance()) }()
		synctest.Wait()
		s.ReportIdle(listing(b))
		require.NoError(t, s.Rebalance())
		close(answer)
		synctest.Wait()
		assert.True(t, d.holds(c) && !d.holds(b))
	})
}
