package alloc

import (
	"cmp"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// shed makes sure that the memory which the allocator owes goes back to the driver
// as it comes free. That takes a goroutine, since Free makes no driver call.
func (a *Allocator) shed() {
	if a.err != nil || !a.owesMemory() {
		return
	} else if a.shedding {
		a.announce(&a.accounts[deviceAccount])
		return
	}
	a.shedding = true
	a.spawn(func() {
		defer func() { a.shedding = false }()
		// It waits at the gate like a request, but holds no place in line.
		for t := a.errand(a.ctx); a.err == nil && a.owesMemory(); {
			t.shedOnce()
		}
	})
}

// owesMemory reports whether a limit is passed, or memory that other processes may
// be waiting for has been freed.
func (a *Allocator) owesMemory() bool {
	return a.overdrawn() || a.heap(DeviceLocal, private).hasFreedChunk() || a.openedHeap().hasFreedChunk()
}

func (a *Allocator) overdrawn() bool {
	return a.accounts[deviceAccount].Overdraft() > 0 || a.total.Overdraft() > 0
}

// hasFreedChunk reports whether the private heap h has one that waits for no hold or graph.
func (h *heap) hasFreedChunk() bool {
	for b := range h.waiting.All() {
		if !b.Data.Segment.IsRange() && ownerOf(b).extra.work.Every(func(w ticket) bool { return w.Track.Source() != nil }) {
			return true
		}
	}
	for m := range space.Idle(&h.Heap) {
		if m.Chunk != nil {
			return true
		}
	}
	return false
}

// releaseOwed gives back the finished part of what owesMemory looks at.
func (a *Allocator) releaseOwed() (err error) {
	sharedChunks := selection{
		bytes: maxSize,
		heaps: func(h *heap) bool { return h.kind == DeviceLocal && h.role == private },
		only:  func(m *backing) bool { return m.Chunk != nil },
	}
	for _, c := range [...]*account{&a.accounts[openedAccount], &a.accounts[deviceAccount], &a.total} {
		err = cmp.Or(err, a.releaseSelected(a.ctx, c, sharedChunks), a.releaseExcess(a.ctx, c, c.Overdraft, false))
	}
	return err
}

// shedOnce gives back what it can, and sleeps until there may be more. Nobody is
// there to be told of a failure, so it tries again later.
func (t *attempt) shedOnce() {
	a := t.a
	t.restart()
	t.polled, t.unusable = true, nil
	capturing, err := a.anyCapture(a.ctx)
	if !capturing && err == nil {
		err = cmp.Or(a.pollPending(), a.releaseOwed())
	}
	if !a.owesMemory() {
		return
	}
	var work progress.Tickets
	if !capturing && err == nil {
		work = nextSteps(a.workOnFreesOf(&a.total, &a.accounts[openedAccount]))
	}
	unannounced := err != nil || capturing && a.captures == 0 || len(a.mirrors) > 0
	_ = t.sleep(work, wakeOn{room: true, timer: unannounced}) // it fails only if the allocator has stopped
	if len(t.unusable) > 0 {
		_ = t.sleep(nil, wakeOn{timer: true})
	}
}
