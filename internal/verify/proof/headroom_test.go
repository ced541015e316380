package proof

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpumem/gpumem/alloc"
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
