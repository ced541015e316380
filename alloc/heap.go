package alloc

import (
	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A role says what a heap's segments are for.
type role uint8

const (
	smallBlocks role = iota
	largeBlocks
	wholeChunks // a chunk for each buffer, reused only at the very same size
	private     // a segment for each imported or growable buffer, never reused
	numRoles
)

// Each kind has a heap for each role. The kinds that the host can address have a
// second set for [Request.GPUFirst], so that staging never waits for such memory.
const (
	gpuFirstHeaps = int(numRoles) * (numKinds - 1)
	ownHeaps      = int(numRoles)*numKinds + gpuFirstHeaps
	numHeaps      = ownHeaps + 1 // the last is for the memory of other processes
)

// A heap is the memory of one kind and role.
type heap struct {
	space.Heap[owner]
	account  *account
	kind     Kind
	role     role
	gpuFirst bool
	waiting  blockList // freed, but not yet in a free list
}

const (
	deviceAccount = iota
	hostAccount   // all other kinds
	openedAccount // what other processes have exported; nothing bounds or reports it
	numAccounts
)

// An account counts and bounds the memory of several heaps.
type account struct {
	ledger.Account
	// shared is the account at whose gate its requests wait: the total if that has a
	// limit, as any free may then make room, and otherwise this one.
	shared *account
	gate
	heaps  []heap
	paged  bool
	frugal bool
	// pinned says that a capture is in progress, so that nothing may be released.
	pinned bool
}

func (a *Allocator) heap(kind Kind, r role) *heap { return &a.heaps[int(kind)*int(numRoles)+int(r)] }

func (h *heap) hasImports() bool { return h.role == private && h.kind != DeviceLocal }

// pageBytes returns the reserved bytes of h that are not in chunks.
func (h *heap) pageBytes() int64 {
	bytes := h.Reserved()
	for s := range h.Segments() {
		if !s.IsRange() {
			bytes -= s.Size
		}
	}
	return bytes
}

func (a *Allocator) openedHeap() *heap { return &a.heaps[ownHeaps] }

// sharedHeap returns the heap for an ordinary block.
func (a *Allocator) sharedHeap(kind Kind, size int64) *heap {
	if size < a.smallBelow[kind] {
		return a.heap(kind, smallBlocks)
	}
	return a.heap(kind, largeBlocks)
}

// forGPUFirst returns the heap like h whose memory is reused in queue order.
func (a *Allocator) forGPUFirst(h *heap) *heap {
	if h.kind == DeviceLocal {
		return h
	}
	return &a.heaps[int(h.ID)+gpuFirstHeaps]
}

// sibling returns the heap for the other sizes of ordinary blocks, or nil.
func (a *Allocator) sibling(h *heap) *heap {
	if h.Layout != space.Shared {
		return nil
	}
	return &a.heaps[role(h.ID)-h.role+(largeBlocks-h.role)]
}

func (a *Allocator) openHeaps() {
	device, host := &a.accounts[deviceAccount], &a.accounts[hostAccount]
	device.Account, device.heaps = ledger.NewAccount(a.opts.Limit, a.info.Memory, a.opts.Reserve), a.heaps[:numRoles]
	host.Account, host.heaps = ledger.NewAccount(a.opts.HostLimit, 0, 0), a.heaps[numRoles:ownHeaps]
	a.total.Account, a.total.heaps = ledger.NewAccount(a.opts.TotalLimit, 0, 0), a.heaps[:ownHeaps]
	opened := &a.accounts[openedAccount]
	opened.Account, opened.heaps, opened.shared = ledger.NewAccount(0, 0, 0), a.heaps[ownHeaps:], opened
	for _, c := range [...]*account{device, host} {
		c.Join(&a.total.Account)
		if c.shared = c; a.opts.TotalLimit != 0 {
			c.shared = &a.total
		}
	}
	device.paged = a.mapper != nil && !a.info.Unordered && device.Most()/a.info.PageSize >= minPagesInLimit

	device.frugal, host.frugal = a.opts.Frugal, a.opts.Frugal

	for id := range a.heaps {
		h := &a.heaps[id]
		h.kind, h.role, h.account = Kind(id/int(numRoles)), role(id%int(numRoles)), host
		switch {
		case id == ownHeaps:
			h.kind, h.role, h.account = DeviceLocal, private, opened
		case h.kind == DeviceLocal:
			h.account = device
		case h.kind >= numKinds:
			h.kind, h.gpuFirst = a.heaps[id-gpuFirstHeaps].kind, true
		}
		if a.space.Open(&h.Heap, a.configOf(h)); h.role == largeBlocks {
			h.Avoids, a.smallBelow[h.kind] = h.avoids, h.smallBelow()
		}
	}
}

func (a *Allocator) configOf(h *heap) space.Config {
	config := space.Config{Ordered: (h.kind == DeviceLocal || h.gpuFirst) && !a.info.Unordered}
	chunk, page := int64(largeChunkSize), int64(largePageSize)
	switch h.role {
	case wholeChunks:
		config.Layout = space.Whole
		return config
	case private:
		config = space.Config{Layout: space.Private}
		if h.kind == DeviceLocal && a.mapper != nil {
			config.PageSize = a.info.PageSize
		}
		return config
	case smallBlocks:
		chunk, page = smallChunkSize, smallChunkSize
	}
	most := h.account.Most()
	if a.opts.NoGrow && h.kind == DeviceLocal {
		most = a.opts.Reserve
	}
	config.KeepsRecent, config.ChunkSize = config.Ordered, chunkSizeFor(most, chunk)
	if h.account.paged {
		config.PageSize = pageSizeFor(most, a.info.PageSize, page)
		if config.PageSize > smallChunkSize && h.account.Floor == 0 {
			config.GatherBelow = config.PageSize / 4
		}
	}
	return config
}

func (c *account) idleBytes() (bytes int64) {
	for i := range c.heaps {
		bytes += c.heaps[i].IdleBytes()
	}
	return bytes
}

// finishedBytes returns the idle bytes that could be released now.
func (c *account) finishedBytes() int64 { return sizeOf(c.pick(selection{bytes: maxSize})) }
