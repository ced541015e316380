package residency_test

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/residency"
)

var a, b, c = member(1, 10*mib), member(2, 20*mib), member(3, 30*mib)

func TestEachCallCommitsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, d := open(t, residency.Options{})
		require.NoError(t, s.Add(a, b, c, a))
		assert.True(t, d.wired(a) && d.wired(b) && d.wired(c))
		require.NoError(t, s.Add(b), "already a member")
		require.NoError(t, s.Remove(a, b, a))
		require.NoError(t, s.Remove(a), "not a member")
		assert.False(t, d.holds(a) || d.holds(b))

		synctest.Wait()
		assert.Equal(t, residency.Stats{
			Members: 1, Bytes: c.Size, Adds: 3, Removes: 2, Commits: 2, Requests: int64(d.requestCount()),
		}, s.Stats())
	})
}

func TestCapLeavesMembersOutUntilThereIsRoom(t *testing.T) {
	s, d := open(t, residency.Options{Cap: 30 * mib})
	gone := member(4, 5*mib)
	require.NoError(t, s.Add(c, gone, b, a))
	assert.Equal(t, c.Size, s.Stats().Bytes)
	assert.False(t, d.holds(a) || d.holds(b) || d.holds(gone))

	require.NoError(t, s.Remove(c, gone))
	assert.True(t, d.holds(a) && d.holds(b))
	assert.False(t, d.holds(gone), "admitted by the call that removed it")
	assert.Equal(t, a.Size+b.Size, s.Stats().Bytes)
	assert.EqualValues(t, 2, s.Stats().Commits)
}

func TestRefusedAdmissionDoesNotFailRemove(t *testing.T) {
	s, d := open(t, residency.Options{Cap: 30 * mib})
	require.NoError(t, s.Add(a, b, member(4, mib)))
	d.failAll("add")
	require.NoError(t, s.Remove(a))
	assert.EqualValues(t, 1, s.Stats().Failures)

	d.failIf(nil)
	require.NoError(t, s.Remove(b))
	assert.EqualValues(t, mib, s.Stats().Bytes)
}

func TestRemoveFailsUntilItsCommitSucceeds(t *testing.T) {
	s, d := open(t, residency.Options{Cap: b.Size})
	require.NoError(t, s.Add(a))
	d.failAll("commit")
	require.ErrorIs(t, s.Remove(a), errInjected)
	require.ErrorIs(t, s.Remove(a), errInjected)
	require.NoError(t, s.Remove(c), "the driver never had it")
	require.ErrorIs(t, s.Add(b, a), errInjected)
	require.ErrorIs(t, s.Remove(a), errInjected, "over the cap, but still committed")

	d.failIf(nil)
	require.NoError(t, s.Remove(a))
	assert.False(t, d.holds(a))
}

func TestPairingSurvivesAFailureOfAnyCall(t *testing.T) {
	for nth, failed := 1, true; failed; nth++ {
		synctest.Test(t, func(t *testing.T) {
			s, d := open(t, residency.Options{Cap: 40 * mib})
			d.failIf(func(_ string, n int) bool { return n == nth })
			for _, batch := range [][]residency.Member{{a, b}, {c}} {
				_ = s.Add(batch...)
				synctest.Wait()
			}
			for _, m := range []residency.Member{b, a, c} {
				if err := s.Remove(m); err != nil {
					require.ErrorIs(t, err, errInjected)
					require.NoError(t, s.Remove(m))
				}
				assert.False(t, d.holds(m), "call %d failed", nth)
			}
			_ = s.Close()

			stats := s.Stats()
			failed = nth <= d.calls
			assert.Equal(t, stats.Adds, stats.Removes, "call %d failed", nth)
			assert.Equal(t, failed, stats.Failures == 1, "call %d failed", nth)
			assert.True(t, d.closed)
		})
	}
}

func TestCloseRemovesWhatIsLeft(t *testing.T) {
	s, d := open(t, residency.Options{Cap: 30 * mib})
	require.NoError(t, s.Add(a, b, c))
	require.NoError(t, s.Close())
	assert.True(t, d.closed)
	assert.False(t, d.holds(a) || d.holds(b) || d.holds(c))
	assert.EqualValues(t, 2, s.Stats().Removes)

	assert.ErrorIs(t, s.Add(a), alloc.ErrClosed)
	assert.NoError(t, s.Remove(a))
	s.Touch()
}

func TestCloseDestroysTheSetDespiteErrors(t *testing.T) {
	s, d := open(t, residency.Options{})
	require.NoError(t, s.Add(a))
	d.failAll("remove")
	require.ErrorIs(t, s.Close(), errInjected)
	assert.True(t, d.closed)
	assert.Zero(t, s.Stats().Members)
}

func TestOffAndUnsupportedSetsHoldNothing(t *testing.T) {
	off, d := open(t, residency.Options{Off: true})
	unsupported, err := residency.New(func() (residency.Driver, error) { return nil, errors.ErrUnsupported }, residency.Options{})
	require.NoError(t, err)
	for _, s := range []*residency.Set{off, unsupported} {
		require.NoError(t, s.Add(a))
		s.Touch()
		require.NoError(t, s.Remove(a))
		require.NoError(t, s.Close())
		assert.Zero(t, s.Stats())
	}
	assert.Zero(t, d.calls)
}

func TestTouchAndStatsDoNotWaitForTheDriver(t *testing.T) {
	s, d := open(t, residency.Options{})
	d.stall = make(chan struct{})
	added := make(chan error)
	go func() { added <- s.Add(a) }()
	require.Eventually(t, func() bool { return d.holds(a) }, time.Minute, time.Millisecond)

	assert.Zero(t, testing.AllocsPerRun(100, s.Touch))
	assert.Zero(t, s.Stats().Requests)
	close(d.stall)
	require.NoError(t, <-added)
}

func TestConcurrentUse(t *testing.T) {
	const goroutines, rounds, limit = 32, 50, 8 * mib
	s, d := open(t, residency.Options{Cap: limit, Interval: time.Millisecond})
	var wg sync.WaitGroup
	for id := range uintptr(goroutines) {
		wg.Go(func() {
			m := member(id, mib)
			for range rounds {
				assert.NoError(t, s.Add(m))
				s.Touch()
				stats := s.Stats()
				assert.LessOrEqual(t, stats.Bytes, int64(limit))
				assert.Equal(t, stats.Adds-stats.Removes, stats.Members)
				assert.NoError(t, s.Remove(m))
				assert.False(t, d.holds(m))
			}
		})
	}
	wg.Wait()
	assert.Zero(t, s.Stats().Bytes)
}

func BenchmarkTouch(b *testing.B) {
	s, err := residency.New(new(driver).open, residency.Options{})
	require.NoError(b, err)
	defer s.Close()
	for b.Loop() {
		s.Touch()
	}
}
