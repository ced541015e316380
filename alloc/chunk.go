package alloc

import (
	"errors"

	"github.com/gpumem/gpumem/internal/core/space"
)

// supplyChunk takes a block from a new chunk: one of the usual size if there is
// room, or else the least that will do. It needs the memory turn.
func (t *attempt) supplyChunk() (*block, error) {
	if t.need.Added = t.requested; t.stock != nil && !t.mayAdd(t.need.Added) {
		return nil, errOverLimit
	}
	least := t.need.Padded()
	size := least
	if fixed := t.a.opts.NoGrow && t.heap.kind == DeviceLocal; t.heap.Layout == space.Shared && !t.lastResort && !fixed {
		size = max(least, min(t.heap.usualChunk(least), t.a.largest&^(unit-1)))
	}
	if t.staging { // a piece that is held back keeps its whole chunk, and the limit may have been lowered
		size = max(least, chunkSizeFor(t.heap.account.Most(), size))
	}
	if t.awaitsEmptyChunk(size) || t.awaitsStaging() {
		return nil, errBusy
	}
	// Bytes that the request does not need are not worth any of the reserve.
	if excess := size - t.room(); excess > 0 && sizeOf(t.tightest().pick(selection{bytes: excess, aboveFloor: true})) < excess {
		size = least
	}
	c, err := t.newChunk(size)
	if errors.Is(err, ErrOutOfMemory) && size > least {
		c, err = t.newChunk(least)
	}
	if err != nil {
		return nil, err
	}
	return t.addChunk(c, &t.need), nil
}

// awaitsEmptyChunk reports whether the request should wait for its own queue to
// finish with an empty chunk, so that the new one can replace it. Otherwise a GPU
// that runs behind would make the heap keep every size that it ever needed.
func (t *attempt) awaitsEmptyChunk(size int64) bool {
	if t.heap.role != largeBlocks || t.awaitedChunks || !t.patient() {
		return false
	}
	own, excess := &t.queue.taker.Track, t.overTarget(size)
	t.busy = ticket{Track: own}
	for m := range space.Idle(&t.heap.Heap) {
		if excess <= 0 {
			break
		}
		latest, onlyOwn := uint64(0), m.Chunk != nil
		for work := range m.Work() {
			if !work.Done() {
				latest, onlyOwn = max(latest, work.Number), onlyOwn && work.Track == own
			}
		}
		if onlyOwn && (!t.queue.batch.holds(latest) || t.mayFlush() && !t.flushed) {
			excess, t.busy.Number = excess-m.Size, max(t.busy.Number, latest)
		}
	}
	t.awaitedChunks = !t.busy.Done()
	return t.awaitedChunks
}

func (t *attempt) newChunk(size int64) (c Chunk, err error) {
	err = t.grow(size, anyBacking, func() error {
		return t.a.memoryCall("allocating a chunk", func() (err error) {
			c, err = t.a.dev.NewChunk(ChunkConfig{Size: size, Kind: t.heap.kind})
			return err
		})
	})
	return c, err
}

// addChunk makes c part of the heap, and takes a block for need from it.
func (t *attempt) addChunk(c Chunk, need *space.Need[owner]) *block {
	t.a.makeResident(c)
	t.heap.account.Reserve(c.Size)
	return t.heap.AddChunk(c.Addr, c.Size, c.Handle, c.Bytes, need)
}

// chunkOf returns the driver's description of s, which is not a range.
func (a *Allocator) chunkOf(s *segment) Chunk {
	h := &a.heaps[s.Heap.ID]
	return Chunk{Addr: s.Addr, Handle: s.Handle, Size: s.Size, Kind: h.kind, Bytes: s.Bytes, Imported: h.hasImports()}
}
