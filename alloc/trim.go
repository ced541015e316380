package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// Trim gives all idle memory, down to [Options.Reserve], back to the driver.
// It first waits for the work on freed memory, except work that is held back on
// the host. If a step fails, it still gives back what it can. During a graph
// capture it does nothing.
func (a *Allocator) Trim(ctx context.Context) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	capturing, err := a.anyCapture(ctx)
	if !capturing && err == nil {
		a.recordTrim(0)
		err = errors.Join(a.awaitFrees(ctx, &a.total, &a.accounts[openedAccount]), a.releaseIdle(ctx, anyBacking), a.tidyAll())
	}
	defer a.stepOut()()
	a.log(slog.LevelDebug, "gpumem: trimmed")
	return err
}

// TrimTo gives idle device-local memory back to the driver, the longest idle first,
// until at most bytes are reserved or none is idle. Otherwise it is like
// [Allocator.Trim], except that it waits for the work on freed memory only for as
// long as what is idle is not enough, and only if more can then be given back.
func (a *Allocator) TrimTo(ctx context.Context, bytes int64) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	if bytes < 0 {
		return fmt.Errorf("%w: trimming to %d bytes", ErrSize, bytes)
	}
	a.recordTrim(bytes)
	c := &a.accounts[deviceAccount]
	return a.trimBy(ctx, c, func() int64 { return c.Reserved - bytes }, onRequest)
}

// A trimReason says what a trim may release, and which work is worth its wait.
type trimReason uint8

const (
	onRequest    trimReason = iota // it leaves Options.Reserve
	forLimit                       // it takes from the reserve if it must
	forGuarantee                   // it also gains from a free that releases nothing, as that may be parked
)

// trimBy gives back idle memory of c for as long as excess is positive.
func (a *Allocator) trimBy(ctx context.Context, c *account, excess func() int64, why trimReason) error {
	if excess() <= 0 {
		return nil
	}
	if capturing, err := a.anyCapture(ctx); capturing || err != nil {
		return err
	}
	t := a.errand(ctx)
	for first := true; ; first = false {
		t.polled = true
		t.note(a.pollPending())
		work := slices.DeleteFunc(a.workOnFreesOf(c), func(w ticket) bool { return !t.canAwait(w) })
		if first { // later frees may end the wait, but do not prolong it
			t.horizon = work
		}
		if why != forGuarantee {
			work = a.workOnReleasable(c, t.canAwait, why == onRequest)
		}
		next, reserved := nextSteps(work), c.Reserved
		if t.note(a.releaseExcess(ctx, c, excess, why == onRequest)); excess() <= 0 || !slices.ContainsFunc(next, t.horizon.Cover) {
			return t.fault
		}
		if c.Reserved < reserved { // what is left may be needed for the reserve
			t.restart()
		} else if err := t.awaitWorkOrRoom(next); err != nil {
			return err
		}
	}
}

// workOnReleasable returns the usable work whose end lets a backing of c go back to the driver.
func (a *Allocator) workOnReleasable(c *account, usable func(ticket) bool, aboveFloor bool) (work progress.Tickets) {
	o, spare := c.outlook(new(space.Need[owner]), usable, anyWaiting), c.aboveFloor()
	o.Obstacle = work.Add
	o.Stays = func(m *backing) bool {
		h := &a.heaps[m.Heap.ID]
		return h.account.Frozen() || aboveFloor && h.floored() && neededForFloor(m, spare)
	}
	c.idleSoon(o)
	return work
}

// nextSteps returns the earliest unfinished ticket on each track of work.
func nextSteps(work progress.Tickets) (next progress.Tickets) {
	for _, w := range work {
		next = append(next, w.Track.Unfinished())
	}
	return next
}

// releaseExcess is trimBy for the memory that is known to be finished. Unless
// aboveFloor is set, it takes from Options.Reserve if nothing else is enough.
func (a *Allocator) releaseExcess(ctx context.Context, c *account, excess func() int64, aboveFloor bool) error {
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	a.flushRecent()
	reserved := c.Reserved
	scratchErr := a.releaseClosedScratch()
	err := a.release(c.pick(selection{bytes: excess(), aboveFloor: true}))
	if !aboveFloor && err == nil {
		err = a.release(c.pick(selection{bytes: excess()}))
	}
	if c.Reserved != reserved {
		c.ForgetRecent()
	}
	return cmp.Or(scratchErr, err)
}

// awaitFrees waits for the submitted work on the freed memory of the accounts.
func (a *Allocator) awaitFrees(ctx context.Context, accounts ...*account) error {
	err := a.pollPending()
	for _, w := range a.workOnFreesOf(accounts...) {
		if failure := a.await(ctx, w); !errors.Is(failure, ErrCapturing) && !errors.Is(failure, errNotSubmitted) {
			err = cmp.Or(err, failure)
		}
	}
	return cmp.Or(err, a.debug.Poll())
}

// workOnFreesOf returns the submitted work on the freed memory of the accounts.
func (a *Allocator) workOnFreesOf(accounts ...*account) (work progress.Tickets) {
	a.flushRecent()
	for _, c := range accounts {
		c.workOnFrees(ticket.Awaitable, anyWaiting, work.Add)
	}
	return work
}

func anyWaiting(*extra) bool { return true }

// trimWhenIdle gives back, every half timeout, what was idle two ticks before.
func (a *Allocator) trimWhenIdle() {
	ticker := time.NewTicker(max(a.opts.IdleTimeout/2, time.Millisecond))
	defer ticker.Stop()
	tick := func() error {
		select {
		case <-a.ctx.Done():
		case <-ticker.C:
		}
		return a.ctx.Err()
	}
	for older, old := uint64(0), uint64(0); a.unlocked(tick) == nil; {
		a.space.Clock++
		before := older
		older, old = old, a.space.Clock

		// What fails is still idle at the next tick.
		if capturing, err := a.anyCapture(a.ctx); !capturing && err == nil {
			_ = a.pollPending()
			c := &a.accounts[deviceAccount]
			reserved := c.Reserved
			_ = a.releaseIdle(a.ctx, func(m *backing) bool { return m.IdleSince < before })
			if c.Reserved < reserved {
				a.recordTrim(c.Reserved)
			}
			_ = a.tidy()
		}
	}
}

// releaseIdle gives back the chosen backings of every account, down to its floor.
func (a *Allocator) releaseIdle(ctx context.Context, chosen func(*backing) bool) error {
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	var reserved [len(a.accounts)]int64
	for i := range a.accounts {
		reserved[i] = a.accounts[i].Reserved
	}
	err := a.releaseSpent(anyBacking)
	for i := range a.accounts {
		c := &a.accounts[i]
		err = cmp.Or(err, a.release(c.pick(selection{bytes: maxSize, only: chosen, aboveFloor: true})))
		if c.Reserved != reserved[i] {
			c.ForgetRecent()
		}
	}
	return err
}

// releaseImports gives back the freed imports whose work has finished.
func (a *Allocator) releaseImports(ctx context.Context) error {
	h := a.heap(HostVisible, private)
	// The program cannot synchronize a closed queue, and a peer's does not report here.
	var work progress.Tickets
	for b := range h.waiting.All() {
		for w := range ownerOf(b).extra.work.All() {
			work.Add(w)
		}
	}
	// One that another goroutine is releasing has not gone yet either.
	isImport := func(m *backing) bool { return m.Heap == &h.Heap }
	if err := pollEach(work); err != nil || h.IdleBytes() == 0 && !slices.ContainsFunc(a.evicted, isImport) {
		return err
	}
	if capturing, err := a.anyCapture(ctx); capturing || err != nil {
		return err
	}
	if err := a.acquire(ctx, a.ctx, a.memoryTurn); err != nil {
		return err
	}
	defer a.memoryTurn.release()
	return a.releaseSpent(func(m *backing) bool { return m.Chunk != nil })
}
