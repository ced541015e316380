package model

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

const (
	granule = 2 * miB // of the simulated device
	// pageSpace is where pages lie among physical addresses. A chunk lies at its own.
	pageSpace = 1 << 62
)

// A device is a simulated GPU that also tells where an address leads, and counts calls.
type device struct {
	*alloctest.Sim

	memoryCalls, deviceWaits, hostWaits, maps, aliases, replacements, freedRanges atomic.Int64
	// foreign is what another process holds, as far as FreeMemory tells.
	foreign      atomic.Int64
	tookHeadroom atomic.Bool
	// yielding lets other goroutines run in each call.
	yielding atomic.Bool
	// barring has events refused during a capture, as CUDA does on the default queue.
	barring  atomic.Bool
	captures atomic.Int64
	// slow has the next call that takes or maps memory outlast a brief context.
	slow atomic.Bool
	// These, if they are set, run once, inside the driver's next launch of a graph or its next copy.
	inLaunch, inCopy atomic.Pointer[func()]

	mu       sync.Mutex
	physical map[uint64]uint64      // of each mapped granule
	mappings map[uintptr]int        // of each page
	chunks   map[uint64]alloc.Chunk // by address
	unmapped uint64                 // the address of the last Unmap, unless that was to free the page
}

func runOnce(pending *atomic.Pointer[func()]) {
	if f := pending.Swap(nil); f != nil {
		(*f)()
	}
}

func newDevice(opts alloctest.SimOptions, faults *injector) *device {
	d := &device{Sim: alloctest.NewSim(opts), physical: map[uint64]uint64{}, mappings: map[uintptr]int{}, chunks: map[uint64]alloc.Chunk{}}
	d.SetHook(func(method string) error {
		if d.count(method); d.yielding.Load() {
			runtime.Gosched()
		}
		if slices.Contains(memoryMethods, method) && d.slow.Swap(false) {
			time.Sleep(2 * brief)
		}
		switch method {
		case "Executable.Launch":
			runOnce(&d.inLaunch)
		case "Stream.Copy":
			runOnce(&d.inCopy)
		}
		if method == "Stream.Record" && d.barring.Load() && d.captures.Load() > 0 {
			return alloc.ErrCapturing
		}
		err := faults.hook(method)
		if method == "Stream.BeginCapture" && err == nil {
			d.captures.Add(1)
		} else if method == "Stream.EndCapture" {
			d.captures.Add(-1)
		}
		return err
	})
	return d
}

func (d *device) count(method string) {
	switch {
	case method == "Stream.Wait":
		d.deviceWaits.Add(1)
	case method == "Mark.Wait":
		d.hostWaits.Add(1)
	case slices.Contains(memoryMethods, method):
		d.memoryCalls.Add(1)
	}
}

func (d *device) Map(addr uint64, pages []alloc.Page) error {
	if err := d.Sim.Map(addr, pages); err != nil {
		return err
	}
	d.maps.Add(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range pages {
		if d.mappings[p.Handle]++; d.mappings[p.Handle] > 1 {
			d.aliases.Add(1)
		}
		if addr == d.unmapped {
			d.replacements.Add(1)
			d.unmapped = 0
		}
		for offset := uint64(0); offset < uint64(p.Size); offset += granule {
			d.physical[addr+offset] = pageSpace + uint64(p.Handle)<<32 + offset
		}
		addr += uint64(p.Size)
	}
	return nil
}

func (d *device) Unmap(addr uint64, p alloc.Page) error {
	if err := d.Sim.Unmap(addr, p); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mappings[p.Handle]--
	d.unmapped = addr
	for offset := uint64(0); offset < uint64(p.Size); offset += granule {
		delete(d.physical, addr+offset)
	}
	return nil
}

func (d *device) NewPage(size int64) (alloc.Page, error) {
	p, err := d.Sim.NewPage(size)
	if err == nil {
		d.noteGrowth()
	}
	return p, err
}

func (d *device) FreePage(p alloc.Page) error {
	d.mu.Lock()
	d.unmapped = 0
	d.mu.Unlock()
	return d.Sim.FreePage(p)
}

func (d *device) NewChunk(config alloc.ChunkConfig) (alloc.Chunk, error) {
	return d.noteChunk(d.Sim.NewChunk(config))
}

func (d *device) NewSharedChunk(size int64) (alloc.Chunk, error) {
	return d.noteChunk(d.Sim.NewSharedChunk(size))
}

func (d *device) Import(data []byte) (alloc.Chunk, error) { return d.noteChunk(d.Sim.Import(data)) }

func (d *device) noteChunk(c alloc.Chunk, err error) (alloc.Chunk, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		if d.chunks[c.Addr] = c; c.Kind == alloc.DeviceLocal {
			d.noteGrowth()
		}
	}
	return c, err
}

func (d *device) FreeChunk(c alloc.Chunk) error {
	err := d.Sim.FreeChunk(c)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		delete(d.chunks, c.Addr)
	}
	return err
}

func (d *device) largestChunk() (bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range d.chunks {
		bytes = max(bytes, c.Size)
	}
	return bytes
}

// backingOf returns the page or the chunk in which e begins. It is empty if that chunk has gone.
func (d *device) backingOf(e extent) extent {
	if e.from >= pageSpace {
		return extent{e.from &^ (granule - 1), e.from&^(granule-1) + granule}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for addr, c := range d.chunks {
		if chunk := (extent{addr, addr + uint64(c.Size)}); chunk.overlaps(e) {
			return chunk
		}
	}
	return extent{}
}

// An extent is a range of physical addresses.
type extent struct{ from, to uint64 }

func (e extent) size() int64 { return int64(e.to - e.from) }

func (e extent) overlaps(other extent) bool { return e.from < other.to && other.from < e.to }

// translate appends the physical bytes behind a range of addresses.
func (d *device) translate(extents []extent, addr uint64, size int64) []extent {
	d.mu.Lock()
	defer d.mu.Unlock()
	for end := addr + uint64(size); addr < end; {
		start := addr &^ (granule - 1)
		n, from := min(end, start+granule)-addr, addr
		if physical, ok := d.physical[start]; ok {
			from = physical + addr - start
		}
		extents = append(extents, extent{from, from + n})
		addr += n
	}
	return extents
}
