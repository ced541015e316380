package alloc

import "errors"

// grow calls take, which reserves bytes more, after giving back as much of the
// useless idle memory as the policy, the limit or the driver calls for. It needs
// the memory turn.
func (t *attempt) grow(bytes int64, useless func(*backing) bool, take func() error) error {
	a, c := t.a, t.heap.account
	t.note(a.releaseSpent(useless))
	if err := t.refuseBeforeReleasing(bytes, useless); err != nil {
		return err
	}
	if excess := t.overTarget(bytes); excess > 0 {
		t.note(a.release(c.pick(selection{bytes: excess, heaps: t.heap.trades, aboveFloor: true, brief: true})))
	}
	if t.withinTarget && t.overTarget(bytes) > 0 {
		return errOverTarget
	}
	if err := t.makeRoom(bytes, useless); err != nil {
		return err
	}
	takeWithinHeadroom := func() error {
		if err := t.checkHeadroom(bytes); err != nil {
			return err
		}
		return take()
	}
	err := takeWithinHeadroom()
	if !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	reserved := a.total.Reserved
	t.note(a.release(c.pick(selection{bytes: maxSize, only: useless})))
	if a.info.Unified {
		t.note(a.release(a.total.pick(selection{bytes: maxSize, only: useless, aboveFloor: true})))
	}
	// A take that fails may leave pages behind, and so less room than before.
	if a.total.Reserved == reserved || t.room() < bytes {
		return err
	}
	return takeWithinHeadroom()
}

// makeRoom gives back idle memory until there is room for bytes, and none if that
// cannot be enough. It needs the memory turn.
func (t *attempt) makeRoom(bytes int64, useless func(*backing) bool) error {
	if bytes > t.room() {
		t.note(t.a.releaseClosedScratch())
	}
	for excess := bytes - t.room(); excess > 0; excess = bytes - t.room() {
		c := t.tightest()
		// The reserve goes to other kinds only if nothing else will do.
		reserved, victims := c.Reserved, c.pick(selection{bytes: excess, only: useless, aboveFloor: c != t.heap.account})
		if sizeOf(victims) < excess && c != t.heap.account {
			victims = c.pick(selection{bytes: excess, only: useless})
		}
		if sizeOf(victims) < excess {
			return errOverLimit
		}
		if err := t.a.release(victims); c.Reserved == reserved {
			t.note(err)
			return errOverLimit
		}
	}
	return nil
}

func anyBacking(*backing) bool { return true }

// cannotMap reports whether h cannot simply map the idle backing m.
func (h *heap) cannotMap(m *backing) bool { return m.Heap != &h.Heap || m.Chunk != nil }
