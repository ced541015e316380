package model

import (
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/alloc"
)

// A buffer is the program's record of an allocation.
type buffer struct {
	alloc.Buffer
	id       int
	owner    *queue
	pool     *pool
	growable *alloc.Growable
	maxSize  int64
	users    []*queue // named in Use
	copied   bool     // a fill or a copy has named some queue too
	born     *graph   // whose capture allocated it
	shared   bool     // it may lie in the scratch of that graph's group
	scrapped bool     // it was freed during that capture

	gpuFirst, shareable, shrunk, asleep bool

	stored  bool // it has had storage
	givenUp bool // its free has been asked for
	freed   bool // and has had its turn

	// claims counts the reasons why nobody else may have its bytes: that it is not
	// given up, and each graph and unsubmitted kernel that touches it.
	claims  atomic.Int32
	extents []extent

	// The queues whose work on it may be unfinished: its last writer, and the
	// readers since, each of which is ordered after the writer.
	writer   *queue
	touchers []*queue
	launched bool   // all that work comes before a launch that the group has ordered
	awaiter  *graph // whose capture has waited for all that work
	encoded  bool   // an open command buffer or its own capture has it to itself
	tag      byte   // in all of its bytes, or 0 if they are unknown
}

// A claim is one extent of a buffer in the ledger.
type claim struct {
	extent
	buffer *buffer
}

// enter adds b's physical bytes to the ledger, and checks that nobody has them.
func (m *machine) enter(b *buffer) {
	m.ledger = slices.DeleteFunc(m.ledger, func(c claim) bool { return c.buffer == b || c.buffer.claims.Load() == 0 })
	if b.claims.Load() == 0 {
		return
	}
	b.extents = m.dev.translate(b.extents[:0], b.Addr(), b.Size())
	for _, e := range b.extents {
		for _, c := range m.ledger {
			if c.overlaps(e) && !b.recycles(c.buffer) {
				m.failf("buffer %d at %#x shares physical bytes with buffer %d at %#x", b.id, b.Addr(), c.buffer.id, c.buffer.Addr())
			} else if c.overlaps(e) && b.born != c.buffer.born {
				m.seen[sharedScratch]++
			}
		}
		m.ledger = append(m.ledger, claim{e, b})
	}
}

// recycles reports whether b may have the memory of old, as both are scratch of one
// graph or of the group.
func (b *buffer) recycles(old *buffer) bool {
	return old.scrapped && (b.shared && old.shared || b.born == old.born && b.born.group == nil)
}

// checkInPlace checks that b's addresses lead where they did.
func (m *machine) checkInPlace(b *buffer) {
	var few [16]extent
	if b.stored && !b.asleep && !slices.Equal(b.extents, m.dev.translate(few[:0], b.Addr(), b.Size())) {
		m.failf("the memory behind live buffer %d has changed", b.id)
	}
}
