package alloc

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/core/space"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// SetLimit moves [Options.Limit]; 0 means what it means there. Raising it wakes the
// requests that wait for room. Lowering it gives idle memory back before it
// returns, as [Allocator.TrimTo] does. If that part fails, the limit is still set,
// unless a guaranteed pool may need that room.
//
// A limit below what is live harms no buffer. Until reserved bytes are under it, no
// request takes more memory, and a goroutine gives back what is freed.
//
// It changes nothing, and fails with [ErrInvalid] for a limit below
// [Options.Reserve], or with [ErrOutOfMemory] if guaranteed pools would not fit.
func (a *Allocator) SetLimit(ctx context.Context, bytes int64) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	c, limit := &a.accounts[deviceAccount], a.opts.limitFor(bytes, a.info)
	switch {
	case bytes < 0 || limit != 0 && limit < a.leastLimit():
		return fmt.Errorf("%w: a limit of %d bytes, with a reserve of %d", ErrSize, bytes, a.leastLimit())
	case c.Frozen():
		return nil // it never holds more than the reserve
	}
	return a.moveLimit(ctx, c, limit, ActionLimit)
}

// SetTotalLimit is [Allocator.SetLimit] for [Options.TotalLimit].
func (a *Allocator) SetTotalLimit(ctx context.Context, bytes int64) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.leave()
	if bytes < 0 || bytes != 0 && bytes < a.leastLimit() {
		return fmt.Errorf("%w: a total limit of %d bytes, with a reserve of %d", ErrSize, bytes, a.leastLimit())
	}
	return a.moveLimit(ctx, &a.total, bytes, ActionTotalLimit)
}

// leastLimit returns Options.Reserve or, if it can never be given back, the whole pages that it has taken.
func (a *Allocator) leastLimit() int64 {
	if c := &a.accounts[deviceAccount]; c.Frozen() {
		return c.Reserved
	}
	return a.opts.Reserve
}

// shareGate has any free wake the requests of c from now on.
func (a *Allocator) shareGate(c *account) {
	if c.shared != &a.total {
		a.announce(c)
		a.total.announcements += c.version() // so that no version comes twice
		c.shared = &a.total
	}
}

func (a *Allocator) moveLimit(ctx context.Context, c *account, limit int64, action Action) error {
	// A guarantee cannot count on idle memory, which any request may start on. So that
	// goes first, if it is enough. The program may free more meanwhile.
	shortfall := func() int64 { return c.Shortfall(limit, 0, 0) }
	for try := 0; try < maxTries && shortfall() > 0; try++ {
		err := cmp.Or(a.pollPending(), a.finishReleases(ctx, c))
		if c.Shortfall(limit, a.releasableBytes(c), c.parkedForNow()) <= 0 {
			err = cmp.Or(err, a.trimBy(ctx, c, shortfall, forGuarantee))
		}
		if err != nil && shortfall() > 0 {
			return err
		}
	}
	// Growth that the old limit has allowed may be under way. No guarantee's room may go to that.
	late := a.acquire(ctx, a.ctx, a.memoryTurn)
	if late == nil {
		a.memoryTurn.release()
	} else if a.err != nil || c.Endangers(limit) {
		return late
	}
	if shortfall() > 0 {
		return fmt.Errorf("%w: %s live, %s freed but not reusable yet, and %s set aside for guaranteed pools do not fit a limit of %s",
			ErrOutOfMemory, bytesize.Format(c.Live), bytesize.Format(c.Parked), bytesize.Format(c.SetAside()), bytesize.Format(limit))
	}
	a.history.recordLimit(action, c.Limit, limit)
	before, excess := c.Capacity, c.Overdraft
	if late == nil {
		c.SetLimit(limit)
	} else {
		c.SetLimitDuringGrowth(limit)
	}
	if c.Capacity < before {
		excess = c.Excess
	}
	for i := range a.accounts[:openedAccount] {
		if a.total.Limit != 0 {
			a.shareGate(&a.accounts[i])
		}
		a.accounts[i].line.wakeAll() // any of them may now be first, or never fit
	}
	for p := range a.pools {
		p.line.wakeAll()
	}
	a.announceAll()
	defer a.shed()
	return cmp.Or(late, a.trimBy(ctx, c, excess, forLimit))
}

// finishReleases sees to the memory that is on its way back to the driver, and so on no idle list.
func (a *Allocator) finishReleases(ctx context.Context, c *account) error {
	if capturing, err := a.anyCapture(ctx); capturing || err != nil {
		return err
	}
	return a.releaseExcess(ctx, c, func() int64 { return 0 }, true)
}

// releasableBytes returns how much of c is idle once the submitted work has finished.
func (a *Allocator) releasableBytes(c *account) int64 {
	a.flushRecent()
	finished, gain := c.idleSoon(c.outlook(new(space.Need[owner]), ticket.Awaitable, (*extra).helpsOthers))
	return finished + gain
}

// parkedForNow returns the parked bytes that only wait for a peer's submitted work, less those
// that are then set aside again.
func (c *account) parkedForNow() (bytes int64) {
	byPool, passes := map[*Pool]int64{}, func(work ticket) bool { return !parks(work) || work.Awaitable() }
	for i := range c.heaps {
		for b := range c.heaps[i].waiting.All() {
			if x := ownerOf(b).extra; x.parked && x.work.Every(passes) {
				byPool[x.freedFrom] += x.freedSize
			}
		}
	}
	for p, parked := range byPool {
		bytes += parked - p.share().Regains(parked)
	}
	return bytes
}
