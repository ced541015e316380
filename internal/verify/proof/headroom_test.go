package proof

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/internal/verify/rig"
)

// otherLibrary takes memory from the driver until only left bytes are free.
func otherLibrary(r *rig.Rig, left int64) (done func()) {
	free, err := r.Sim.FreeMemory()
	r.OK(err)
	c, err := r.Sim.NewChunk(alloc.ChunkConfig{Size: free - left})
	r.OK(err)
	return func() { r.OK(r.Sim.FreeChunk(c)) }
}

func TestLivenessIdleMemoryServesASmallRequestInsideTheHeadroom(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		r.Drop(r.Buffer(r.Q1, 64*mib))
		r.OK(r.Q1.Synchronize(t.Context()))
		defer otherLibrary(r, 128*mib)()
		_, err := r.Alloc(r.Q1, kib)
		assert.NoError(t, err)
	})
}

func TestWaitingRequestIsServedByAFreeInsideTheHeadroom(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		b := r.Buffer(r.Q1, 64*mib)
		defer otherLibrary(r, 128*mib)()
		w := rig.Begin(func() (alloc.Buffer, error) {
			return r.AllocWith(r.Briefly(), alloc.Request{Queue: r.Q1, Size: kib, Wait: true})
		})
		r.Drop(b)
		assert.NoError(t, w.Err())
	})
}

func TestLivenessChunkThatIsTooLargeServesInsideTheHeadroom(t *testing.T) {
	for _, frugal := range []bool{false, true} {
		s := rig.Setup{Options: alloc.Options{Headroom: 512 * mib, TrackHeadroom: true, Frugal: frugal}}
		rig.InBubble(t, s.Paged(false), func(t *testing.T, r *rig.Rig) {
			r.Drop(r.Buffer(r.Q1, 256*mib))
			r.OK(r.Q1.Synchronize(t.Context()))
			defer otherLibrary(r, 128*mib)()
			size := int64(8 * mib)
			if frugal {
				size = 128 * mib
			}
			_, err := r.Alloc(r.Q1, size)
			assert.NoError(t, err, "frugal %v", frugal)
		})
	}
}

func TestRefusalInsideTheHeadroomKeepsTheReserve(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true, Reserve: 64 * mib}}
	rig.EachSim(t, s, func(t *testing.T, r *rig.Rig) {
		defer otherLibrary(r, 128*mib)()
		_, err := r.Alloc(r.Q1, 128*mib)
		assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
		_, err = r.Alloc(r.Q1, 8*mib)
		assert.NoError(t, err)
	})
}

func TestLivenessRequestThatTheHeadroomRulesOutWaitsForNoQueue(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true}}
	refused := func(r *rig.Rig, left, size int64) {
		r.Stall(r.Q2)
		r.Drop(r.Take(r.Q2, 32*mib), r.Take(r.Q2, 32*mib))
		defer otherLibrary(r, left)()
		assert.ErrorIs(r.T, rig.ErrOf(r.AllocWith(r.Patient(), alloc.Request{Queue: r.Q1, Size: size})), alloc.ErrOutOfMemory)
	}
	rig.EachSim(t, s, func(_ *testing.T, r *rig.Rig) { refused(r, 272*mib, 128*mib) })
	rig.InBubble(t, s.Paged(false), func(_ *testing.T, r *rig.Rig) { refused(r, 128*mib, 64*mib) }) // chunks cannot move
}

func TestLivenessRequestInsideTheHeadroomWaitsForNothingThatItCannotMap(t *testing.T) {
	for name, c := range map[string]struct{ freed, wanted alloc.Request }{
		"shareable": {wanted: alloc.Request{Shareable: true}}, "after a whole buffer": {freed: alloc.Request{Whole: true}},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true}}, func(t *testing.T, r *rig.Rig) {
				c.freed.Queue, c.freed.Size, c.wanted.Size = r.Q2, 64*mib, 64*mib
				r.Stall(r.Q2)
				r.Drop(r.Request(c.freed))
				defer otherLibrary(r, 128*mib)()
				assert.ErrorIs(t, rig.ErrOf(r.AllocWith(r.Patient(), c.wanted)), alloc.ErrOutOfMemory)
			})
		})
	}
}

// Idle host memory makes the room under the total, and the work of Q2 that under the headroom.
func TestLivenessRequestWaitsForTheHeadroomBesideATotal(t *testing.T) {
	s := rig.Setup{Options: alloc.Options{Headroom: 256 * mib, TrackHeadroom: true, TotalLimit: 64 * mib}}
	rig.InBubble(t, s, func(_ *testing.T, r *rig.Rig) {
		busy := r.Take(r.Q2, 16*mib)
		r.Drop(r.Request(alloc.Request{Queue: r.Q1, Size: 40 * mib, Kind: alloc.HostVisible}))
		r.OK(r.Q1.Synchronize(r.Patient()))
		r.Drop(busy)
		defer otherLibrary(r, 272*mib)()
		r.Request(alloc.Request{Queue: r.Q1, Size: 32 * mib, Whole: true})
	})
}

// The limit alone rules the request out, whatever the stalled queue gives back.
func TestLivenessRequestOverLimitAndHeadroomWaitsForNoQueue(t *testing.T) {
	for _, track := range []bool{false, true} {
		t.Run(map[bool]string{false: "once", true: "tracked"}[track], func(t *testing.T) {
			rig.EachSim(t, rig.Setup{Options: alloc.Options{Headroom: 768 * mib, TrackHeadroom: track}}, func(t *testing.T, r *rig.Rig) {
				var bufs []alloc.Buffer
				for range 448 {
					bufs = append(bufs, r.Take(r.Q1, 512*kib))
				}
				other := r.Take(r.Q2, 32*mib)
				for i := 0; i < len(bufs); i += 2 {
					r.OK(r.Free(bufs[i]))
				}
				r.Sim.FinishAll()
				r.Stall(r.Q2)
				r.Kernel(r.Q2, other, alloctest.Write, 0)
				r.OK(r.Free(other))
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				_, err := r.AllocWith(ctx, alloc.Request{Queue: r.Q1, Size: 96 * mib})
				assert.ErrorIs(t, err, alloc.ErrOutOfMemory)
			})
		})
	}
}
