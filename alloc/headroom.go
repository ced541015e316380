package alloc

import (
	"fmt"
	"math"
)

// errHeadroom refuses, as a driver that is full would, what Options.TrackHeadroom leaves to others.
var errHeadroom = fmt.Errorf("%w: it would take from the headroom", ErrOutOfMemory)

// A reading is what the device's free bytes said of the headroom. The zero reading bounds nothing.
type reading struct {
	account  *account // all that shares the device's memory
	reserved int64    // by that account, at the time
	spare    int64    // the free bytes, less the headroom
}

// room returns the most bytes that may be reserved now. It is negative inside the headroom.
func (r reading) room() int64 {
	if r.account == nil {
		return math.MaxInt64
	}
	return r.spare + r.reserved - r.account.Reserved
}

// readHeadroom renews t.headroom, if the request is subject to one. It needs the memory turn.
func (t *attempt) readHeadroom() error {
	a, c := t.a, t.heap.account
	meter, ok := a.dev.(Meter)
	if !a.opts.TrackHeadroom || !ok || c != &a.accounts[deviceAccount] {
		return nil
	}
	var free int64
	err := a.call("reading free memory", func() (err error) {
		free, err = meter.FreeMemory()
		return err
	})
	if a.info.Unified {
		c = &a.total
	}
	if err == nil {
		t.headroom = reading{c, c.Reserved, free - a.opts.Headroom}
	}
	return err
}

// checkHeadroom reads again if memory has gone back, as a device that is overcommitted gains no free bytes by that.
func (t *attempt) checkHeadroom(bytes int64) (err error) {
	if r := t.headroom; r.account != nil && r.account.Reserved != r.reserved {
		err = t.readHeadroom()
	}
	if err == nil && bytes > t.headroom.room() {
		return errHeadroom
	}
	return err
}

// refuseBeforeReleasing fails if the headroom would refuse bytes even with the useless idle memory
// gone, as that could then not be taken again. If the limit would refuse too, that is the cause.
func (t *attempt) refuseBeforeReleasing(bytes int64, useless func(*backing) bool) error {
	releasable := func(c *account) int64 { return sizeOf(c.pick(selection{bytes: maxSize, only: useless})) }
	switch err := t.readHeadroom(); {
	case err != nil || bytes <= t.headroom.room() || bytes <= t.headroom.room()+releasable(t.headroom.account):
		return err
	case bytes > t.room()+releasable(t.tightest()):
		return errOverLimit
	}
	return errHeadroom
}

// headroomSoon returns the most that the headroom leaves the request once the work that it can wait for has finished.
func (t *attempt) headroomSoon() int64 {
	c := t.headroom.account
	if c == nil {
		return t.headroom.room()
	}
	o := c.outlook(&t.need, t.canAwait, anyWaiting)
	finished, gain := c.idleSoon(o)
	var movable int64 // even inside the headroom
	for i := range c.heaps {
		if h := &c.heaps[i]; h.PageSize != 0 && h.PageSize == t.heap.PageSize && !t.shareable {
			movable += h.finishedPages() + o.Backings(&h.Heap, h.waiting.All(), maxSize, false)
		}
	}
	return max(t.headroom.room()+finished+gain, movable)
}
