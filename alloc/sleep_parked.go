package alloc

import (
	"slices"

	"github.com/gpumem/gpumem/internal/core/space"
)

// Scratch that is asleep counts as parked only as far as its memory is reserved. If it counted
// for less, others could take a guarantee's idle memory; if for more, they would be refused room.

// stocks yields those of the marked scratch.
func (s *sleepState) stocks(yield func(*stock) bool) {
	for _, scratch := range s.scratches {
		for _, k := range scratch.stocks {
			if !yield(k) {
				return
			}
		}
	}
}

// shares are the bytes of some memory that each stock keeps.
type shares map[*stock]int64

// stockOf returns the stock that work is an unfinished ticket of, or nil.
func stockOf(work ticket) *stock {
	if work.Done() {
		return nil
	}
	k, _ := work.Track.Source().(*stock)
	return k
}

// scratchShares divides each backing among the stocks that have free blocks on it. The
// rest of an idle page goes to one of those that keep it.
func (a *Allocator) scratchShares() map[*backing]shares {
	all, divided := map[*backing]shares{}, map[*backing]int64{}
	add := func(m *backing, k *stock, bytes int64) {
		if all[m] == nil {
			all[m] = shares{}
		}
		all[m][k] += bytes
		divided[m] += bytes
	}
	for b := range a.blocks() {
		if k := stockOf(space.PriorWork(b)); k != nil && b.Free() {
			for p, bytes := range space.BytesByPage(b) {
				if p.Counts() {
					add(p.Backing(), k, bytes)
				}
			}
		}
	}
	for m := range a.idleLocal() {
		for work := range m.Work() {
			if k := stockOf(work); k != nil && m.Chunk == nil {
				add(m, k, m.Size-divided[m])
			}
		}
	}
	return all
}

// recountScratch follows the release of sleeping scratch, whether or not that has succeeded.
func (a *Allocator) recountScratch() {
	if len(a.sleep.scratches) == 0 {
		return
	}
	all, reserved := a.scratchShares(), shares{}
	for _, absent := range a.sleep.absences {
		if !absent.Released {
			all[absent.Backing] = absent.shares
		}
	}
	for _, on := range all {
		for k, bytes := range on {
			reserved[k] += bytes
		}
	}
	for k := range a.sleep.stocks {
		k.parkUpTo(0)
	}
	reserved.park()
	a.announceAll()
}

// park counts the shares as parked, as far as their stocks have bytes that are asleep.
func (s shares) park() (undo func()) {
	added := shares{}
	add := func(k *stock, most int64) int64 {
		bytes := min(most, bytesOf(k.asleep))
		k.parkUpTo(bytesOf(k.parked) + bytes)
		added[k] += bytes
		return bytes
	}
	left := shares{}
	for k, bytes := range s {
		left[k] = bytes - add(k, bytes)
	}
	// A stock that has taken over the memory of a closed pool may have left that pool its parcels.
	for k, bytes := range left {
		for _, other := range k.stocks {
			if other.lapsed() {
				bytes -= add(other, bytes)
			}
		}
	}
	return func() {
		for k, bytes := range added {
			k.parkUpTo(max(0, bytesOf(k.parked)-bytes))
		}
	}
}

// parkUpTo counts up to bytes of what k has freed as parked, and the rest as asleep.
func (k *stock) parkUpTo(bytes int64) {
	parcels := slices.Concat(k.parked, k.asleep)
	k.unparkAll()
	k.asleep = nil
	for _, p := range parcels {
		part := min(bytes, p.bytes)
		if bytes -= part; part > 0 {
			k.park(p.work, part)
		}
		if part < p.bytes {
			k.asleep = append(k.asleep, parcel{p.work, p.bytes - part})
		}
	}
}

func bytesOf(parcels []parcel) (bytes int64) {
	for _, p := range parcels {
		bytes += p.bytes
	}
	return bytes
}
