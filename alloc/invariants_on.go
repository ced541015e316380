//go:build invariants

package alloc

import (
	"fmt"
	"math/rand/v2"

	"github.com/gpumem/gpumem/internal/core/space"
)

// check recounts what the allocator keeps running counts of, and panics on a
// difference. To stay affordable it runs less often as there is more to count.
func (a *Allocator) check() {
	must(a.mu.Locked(), "the lock is not held")
	var weight int64
	for i := range a.heaps {
		h := &a.heaps[i]
		weight += h.Mappings() + h.account.Allocs - h.account.Frees
	}
	if a.err != nil || rand.Int64N(weight/32+1) != 0 {
		return
	}
	var parked [len(a.accounts)]int64
	counted := map[*scratch]bool{}
	for g := range a.graphs {
		if !counted[g.scratch] {
			for _, k := range g.scratch.stocks {
				for _, p := range k.parked {
					parked[deviceAccount] += p.bytes
				}
			}
		}
		counted[g.scratch] = true
	}
	for n := range a.sleep.naps {
		parked[deviceAccount] += n.parked
	}
	for i := range a.accounts {
		a.accounts[i].check(parked[i])
	}
	device, host := &a.accounts[deviceAccount], &a.accounts[hostAccount]
	must(a.total.Live == device.Live+host.Live && a.total.Reserved == device.Reserved+host.Reserved && a.total.Reserved <= max(a.total.Capacity, a.total.ReservedAtLimit),
		"the total is %+v", a.total.Counts)
	var setAside int64
	for p := range a.pools {
		setAside += p.counts.SetAside()
	}
	must(setAside == device.SetAside(), "the pools are owed %d bytes", setAside)
}

// check is given the parked bytes of graphs' scratch and of naps.
func (c *account) check(parked int64) {
	var live, buffers, reserved int64
	for i := range c.heaps {
		h := &c.heaps[i]
		reserved += h.Reserved()
		err := h.Check()
		must(err == nil, "%v", err)
		for s := range h.Segments() {
			for b := range s.Blocks() {
				o := ownerOf(b)
				must(!b.Free() || o.requested == 0 && o.serial == 0 && o.extra == nil && o.pool == nil, "a free block has an owner")
				if isLive(b) {
					// A waking buffer has claimed its pages before the driver has mapped them.
					must(space.Backed(b) || napOf(b) != nil, "a live block is on a page that does not own its backing")
					live, buffers = live+counted(b), buffers+1
				}
			}
		}
		for b := range h.waiting.All() {
			x := ownerOf(b).extra
			must(!x.work.Empty() || x.kept, "a block waits for nothing")
			if x.parked {
				parked += x.freedSize
			}
		}
	}
	must(live == c.Live && buffers == c.Allocs-c.Frees, "%d buffers of %d bytes, but the ledger says %+v", buffers, live, c.Counts)
	must(reserved == c.Reserved && live <= reserved, "%d bytes in the heaps, but the ledger says %+v", reserved, c.Counts)
	must(parked == c.Parked, "%d bytes are parked, but the ledger says %+v", parked, c.Counts)
	must(c.Limit == 0 || reserved <= max(c.Limit, c.ReservedAtLimit), "over the limit: %+v", c.Counts)
}

func must(ok bool, format string, args ...any) {
	if !ok {
		panic("gpumem: invariant broken: " + fmt.Sprintf(format, args...))
	}
}
