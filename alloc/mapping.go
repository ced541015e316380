package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

var (
	// errNoAddresses says that the driver will reserve no further range.
	errNoAddresses = errors.New("no addresses")
	// errPageKept ends a request that has only one place, as no room elsewhere would help.
	errPageKept     = fmt.Errorf("%w: a page that the buffer needs cannot be replaced", ErrOutOfMemory)
	errStaleMapping = fmt.Errorf("%w: work still uses a page that Shrink gave away", ErrOutOfMemory)
)

// mappingScratch is reused under the memory turn.
type mappingScratch struct {
	plan  space.Plan[owner]
	pages []Page
}

// supplyPages backs a block with new or idle pages. It needs the memory turn.
func (t *attempt) supplyPages() (*block, error) {
	h, plan := t.heap, &t.a.mapping.plan
	for mayKeepIdle := h.Layout == space.Shared && t.stock == nil; ; {
		// On each pass, as a guarantee may have freed the pages that are idle now.
		if h.role == private {
			if err := t.makeRoomForGrowth(); err != nil {
				return nil, err
			}
		}
		if err := t.recheck(); err != nil {
			return nil, err
		}
		if b := h.TakeReady(&t.need, space.Usual); b != nil {
			return b, nil
		}
		at, ok := t.findMappable()
		switch {
		case ok:
		case t.need.Resume != nil:
			return nil, t.blockedFromResuming()
		case t.need.At != nil && t.a.captures > 0:
			return nil, fmt.Errorf("%w during a graph capture: Shrink gave it away", errPageKept)
		case t.need.At != nil:
			return nil, errStaleMapping
		default:
			if err := t.addRange(); err != nil {
				return nil, err
			}
			continue
		}
		if plan.Make(at, &t.need, t.donors()...); len(plan.Busy) > 0 {
			t.busy = plan.Busy[0]
			return nil, errBusy
		}
		if t.stock != nil {
			if t.need.Added = plan.Added(&t.need); !t.mayAdd(t.need.Added) {
				return nil, errOverLimit
			}
		}
		lacking, wanted := plan.Lacking, plan.Lacking
		if mayKeepIdle {
			wanted = max(lacking, min(lacking+plan.Reused, min(t.target()-h.account.Reserved, t.room())/h.PageSize))
		}
		if wanted == 0 {
			return t.carryOut(plan)
		}
		if lacking > 0 && h.role == largeBlocks && t.need.Resume == nil {
			h.NoteGrowth(at, &t.need)
		}
		err := t.addPages(wanted)
		if errors.Is(err, ErrOutOfMemory) && wanted == lacking && h.Rejoin(&t.need) {
			continue // such a hole may lack fewer pages
		}
		if err != nil && (wanted == lacking || !errors.Is(err, ErrOutOfMemory)) {
			t.lacking = lacking * h.PageSize
			return nil, err
		}
		mayKeepIdle = mayKeepIdle && err == nil
	}
}

// findMappable prefers further addresses to replacing a mapping, while mappings
// are few: that needs no wait, and those that a repeating workload has gathered
// soon serve all its requests.
func (t *attempt) findMappable() (space.Place[owner], bool) {
	h, capturing := t.heap, t.a.captures > 0
	if capturing || h.Layout == space.Private || h.hasFewMappings() {
		if at, ok := h.Find(&t.need, space.MapOnly); ok || capturing {
			return at, ok
		}
	}
	if t.patient() && !t.queue.batch.open() {
		return h.Find(&t.need, space.RemapAfterOwnWork)
	}
	return h.Find(&t.need, space.Remap)
}

// donors returns the other heaps whose idle pages the request may take: they are of
// the right size, and no guarantee counts on them. A growable buffer takes from the
// reserve only during a capture, when it cannot be released.
func (t *attempt) donors() (heaps []*space.Heap[owner]) {
	roles := []role{private}
	if t.heap.role == private && (t.a.opts.Reserve == 0 || t.a.captures > 0) {
		roles = []role{largeBlocks, smallBlocks}
	}
	for _, r := range roles {
		if other := t.a.heap(DeviceLocal, r); other != t.heap && other.PageSize == t.heap.PageSize && other.IdleBytes() > 0 && t.room() >= 0 {
			heaps = append(heaps, &other.Heap)
		}
	}
	return heaps
}

// carryOut claims the block of a plan and makes the driver calls. If one fails, it
// puts the block back.
func (t *attempt) carryOut(plan *space.Plan[owner]) (*block, error) {
	a := t.a
	a.counts.PageMoves += plan.Reused
	b := plan.Claim(&t.need)
	unmapped, err := a.unmapAll(plan.Moves)
	mapped := 0
	if err == nil {
		mapped, err = a.mapAll(plan.Moves)
	}
	if plan.Finish(unmapped, mapped); err != nil {
		t.undoClaim(b)
		return nil, err
	}
	return b, nil
}

func (t *attempt) undoClaim(b *block) {
	if t.need.Resume != nil {
		t.heap.Withdraw(b, t.heap.Held(b)-t.need.Size)
	} else {
		bufferGoal{}.putBack(t, b)
	}
}

func pageOf(m *backing) Page { return Page{Handle: m.Handle, Size: m.Size} }

func (a *Allocator) unmap(addr uint64, m *backing) error {
	return a.memoryCall("unmapping a page", func() error { return a.mapper.Unmap(addr, pageOf(m)) })
}

func (a *Allocator) unmapAll(moves []space.Move[owner]) (done int, err error) {
	for i, m := range moves {
		if m.From == nil {
			continue
		}
		if err := a.unmap(m.Page.Addr(), m.From); err != nil {
			return i, err
		}
	}
	return len(moves), nil
}

// mapAll maps each run of adjacent pages with one call.
func (a *Allocator) mapAll(moves []space.Move[owner]) (done int, err error) {
	for done < len(moves) {
		addr, run := moves[done].Page.Addr(), a.mapping.pages[:0]
		for _, m := range moves[done:] {
			if m.Page.Addr() != addr+uint64(int64(len(run))*m.To.Size) {
				break
			}
			run = append(run, pageOf(m.To))
		}
		a.mapping.pages = run
		if err := a.memoryCall("mapping pages", func() error { return a.mapper.Map(addr, run) }); err != nil {
			return done, err
		}
		done += len(run)
	}
	return done, nil
}

// addPages creates n idle pages or none, so that a failed request does not sit on
// the last of the device's memory. It needs the memory turn.
func (t *attempt) addPages(n int64) error {
	a, h := t.a, t.heap
	return t.grow(n*h.PageSize, h.cannotMap, func() (err error) {
		var pages []Page
		for int64(len(pages)) < n && err == nil {
			err = a.memoryCall("creating a page", func() error {
				p, err := a.mapper.NewPage(h.PageSize)
				if err == nil {
					pages = append(pages, p)
				}
				return err
			})
		}
		for _, p := range slices.Backward(pages) {
			// A page that the driver will not take back yet stays as an idle one.
			if err == nil || a.captures > 0 || a.freePage(p) != nil {
				h.account.Reserve(h.PageSize)
				h.AddPage(p.Handle)
			}
		}
		return err
	})
}

func (a *Allocator) freePage(p Page) error {
	return a.memoryCall("releasing a page", func() error { return a.mapper.FreePage(p) })
}

// addRange reserves plenty of addresses, or as many as the driver allows, but no
// fewer than the request needs. It needs the memory turn.
func (t *attempt) addRange() error {
	h := t.heap
	least := space.RoundUp(t.need.Padded(), h.PageSize)
	for size := max(least, 8*min(h.account.Most(), mostAddresses/8)); ; size = max(least, size/4) {
		size = space.RoundUp(size, h.PageSize)
		_, err := t.a.newRange(h, size)
		switch {
		case !errors.Is(err, ErrOutOfMemory) && !errors.Is(err, errors.ErrUnsupported):
			return err
		case size == least:
			return errNoAddresses
		}
	}
}

func (a *Allocator) newRange(h *heap, size int64) (*segment, error) {
	var addr uint64
	err := a.memoryCall("reserving addresses", func() (err error) {
		addr, err = a.mapper.NewRange(size)
		return err
	})
	if err != nil {
		return nil, err
	}
	return h.AddRange(addr, size), nil
}

func (a *Allocator) freeRange(s *segment) error {
	return a.memoryCall("releasing addresses", func() error { return a.mapper.FreeRange(s.Addr, s.Size) })
}
