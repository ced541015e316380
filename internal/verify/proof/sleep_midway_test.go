package proof

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// midway begins a Sleep or a Wake of p, which is between two parts until proceed is called.
func midway(r *rig.Rig, p *alloc.Pool, wakes bool) (call *rig.Call, proceed func()) {
	if wakes {
		r.OK(p.Sleep(r.Patient(), alloc.KeepContents))
		proceed = r.BlockNext("Stream.Copy", "Copy")
		return rig.Start(func() error { return p.Wake(r.Patient()) }), proceed
	}
	release := r.BlockNext("FreePage")
	call = rig.Start(func() error { return p.Sleep(r.Patient(), alloc.KeepContents) })
	proceed = r.BlockNext("Mark.Wait", "Mark.Done") // the copy of the second part takes a while
	release()
	require.True(r.T, call.Blocked())
	return call, proceed
}

func TestGuaranteeHoldsWhileAnotherPoolSleepsOrWakes(t *testing.T) {
	for name, wakes := range map[string]bool{"sleeps": false, "wakes": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
				shifting, other := r.Guarantee(128*mib), r.Guarantee(128*mib)
				r.OK(rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: shifting}, gib)))
				cache, err := r.NewGrowable(r.Patient(), alloc.Request{Queue: r.Q2, Size: 2 * mib, Pool: other}, gib)
				r.OK(err)
				call, proceed := midway(r, shifting, wakes)
				growing := rig.Start(func() error { return cache.Grow(r.Patient(), 128*mib) })
				proceed()
				r.OK(call.Err())
				assert.NoError(t, growing.Err())
			})
		})
	}
}

func TestGuaranteesWakeTogether(t *testing.T) {
	rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
		pools := []*alloc.Pool{r.Guarantee(128 * mib), r.Guarantee(128 * mib)}
		for _, p := range pools {
			r.OK(rig.ErrOf(r.NewGrowable(r.Patient(), alloc.Request{Size: 128 * mib, Pool: p}, gib)))
			r.OK(p.Sleep(r.Patient(), alloc.DropContents))
		}
		proceed := r.BlockNext("NewPage")
		first := rig.Start(func() error { return pools[0].Wake(r.Patient()) })
		second := rig.Start(func() error { return pools[1].Wake(r.Patient()) })
		proceed()
		assert.NoError(t, errors.Join(first.Err(), second.Err()))
	})
}

func TestLivenessRequestWithRoomIsServedWhileAGuaranteeSleepsOrWakes(t *testing.T) {
	for name, wakes := range map[string]bool{"sleeps": false, "wakes": true} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Limited(256*mib), func(t *testing.T, r *rig.Rig) {
				p := r.Guarantee(128 * mib)
				r.Request(alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: p})
				call, proceed := midway(r, p, wakes)
				taking := rig.Start(func() error { return rig.ErrOf(r.Alloc(r.Q2, 100*mib)) })
				proceed()
				r.OK(call.Err())
				assert.NoError(t, taking.Err())
			})
		})
	}
}

func TestCallbacksOfTwoRequestsPutOnePoolToSleep(t *testing.T) {
	rig.InBubble(t, rig.Limited(128*mib), func(t *testing.T, r *rig.Rig) {
		cache := r.Pool(alloc.PoolOptions{})
		proceed := r.Stall(r.Q1)
		r.OK(r.Q1.Fill(r.Request(alloc.Request{Queue: r.Q1, Size: 128 * mib, Pool: cache}), 1))
		r.OnPressure(func(ctx context.Context, _ *alloc.OutOfMemoryError) bool {
			err := cache.Sleep(ctx, alloc.DropContents)
			assert.NoError(t, err)
			return true
		})
		take := func() error { return rig.ErrOf(r.Alloc(r.Q2, 32*mib)) }
		first, second := rig.Start(take), rig.Start(take)
		proceed()
		assert.NoError(t, errors.Join(first.Err(), second.Err()))
	})
}
