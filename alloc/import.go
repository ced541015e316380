package alloc

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core/space"
)

// Import makes the program's own memory, such as a mapped file, a host-visible
// buffer on q, without a copy. It is counted and resident, but never reused.
// The memory must lie outside the Go heap and meet the driver's alignment. To
// unmap it, free the buffer, close the graphs that retain it, and then synchronize
// its queues while there is no hold or capture. If one of them belongs to another
// allocator, call [Allocator.Trim] as well. If Import fails during a capture, or
// says that it could not release the memory again, synchronize any queue while there is no
// capture before you unmap it.
func (a *Allocator) Import(q *Queue, data []byte) (Buffer, error) {
	if !a.valid() {
		return Buffer{}, errNoAllocator
	}
	importer, ok := a.dev.(Importer)
	if !ok {
		return Buffer{}, fmt.Errorf("gpumem: importing memory on %s: %w", a.info.Backend, errors.ErrUnsupported)
	}
	var d demand
	if err := a.newDemand(&d, &Request{Queue: q, Size: int64(len(data)), Kind: HostVisible}); err != nil {
		return Buffer{}, err
	}
	a.lock()
	defer a.leave()
	if len(data) == 0 {
		return Buffer{}, d.queue.usable()
	}
	d.aim(a.heap(HostVisible, private), d.requested, unit)
	return a.obtain(a.ctx, &d, importGoal{importer: importer, data: data})
}

type importGoal struct {
	bufferGoal
	importer Importer
	data     []byte
}

func (g importGoal) supply(t *attempt) (*block, error) {
	var c Chunk
	err := t.grow(t.need.Size, anyBacking, func() error {
		return t.a.memoryCall("importing memory", func() (err error) {
			c, err = g.importer.Import(g.data)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return t.addChunk(c, &space.Need[owner]{Size: c.Size, Align: 1}), nil
}
