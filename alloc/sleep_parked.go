package alloc

import (
	"iter"
	"slices"

	"github.com/gpumem/gpumem/internal/core/ledger"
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

// stocksOf returns the stocks that have unfinished work among the tickets.
func stocksOf(tickets iter.Seq[ticket]) (stocks []*stock) {
	for work := range tickets {
		if isScratchWork(work) && !work.Done() {
			if k := work.Track.Source().(*stock); !slices.Contains(stocks, k) {
				stocks = append(stocks, k)
			}
		}
	}
	return stocks
}

// recountScratch follows the release of sleeping scratch, whether or not that has succeeded.
func (a *Allocator) recountScratch() {
	reserved := map[*stock]int64{}
	count := func(size int64, tickets iter.Seq[ticket]) {
		for _, k := range stocksOf(tickets) {
			reserved[k] += size
		}
	}
	for b := range a.blocks() {
		if b.Free() && !b.Data.Segment.IsRange() {
			count(b.Size, slices.Values([]ticket{space.PriorWork(b)}))
		}
	}
	for m := range a.idleLocal() {
		if m.Chunk == nil {
			count(m.Size, m.Work())
		}
	}
	for _, absent := range a.sleep.absences {
		if !absent.Released {
			count(absent.Backing.Size, absent.Work())
		}
	}
	for k := range a.sleep.stocks {
		k.parkUpTo(reserved[k])
	}
	a.announceAll()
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

// setAsideFor returns the room of guarantees that an absent page may have, as it holds their scratch.
func setAsideFor(absent *absence) (room int64) {
	asleep := map[*ledger.Pool]int64{}
	for _, k := range stocksOf(absent.Work()) {
		if k.guarantee.Guaranteed() {
			asleep[k.guarantee] += bytesOf(k.asleep)
		}
	}
	for p, bytes := range asleep {
		room += min(bytes, p.SetAside())
	}
	return min(room, absent.Backing.Size)
}
