package alloc

import (
	"fmt"
	"slices"
)

// Free gives buf up and returns at once. The work queued so far on its own
// queue, and on those named in [Allocator.Use], may still touch it; its memory
// goes only to work that is ordered after that. Freeing the zero Buffer does nothing.
func (a *Allocator) Free(buf Buffer) error {
	if b := buf.block; b != nil && b.Data.Owner.a == a {
		a.mu.Lock()
		// Any flag in the tag makes it differ from the serial.
		if o := &b.Data.Owner; o.serial == buf.tag&^kindMask && o.extra == nil && a.unchecked {
			if q := ownQueueOf(b); q.plain {
				c := &a.accounts[deviceAccount]
				if buf.Kind() != DeviceLocal {
					c = &a.accounts[hostAccount]
				}
				if a.observed {
					a.observe(ActionFree, b, q)
				}
				if o.pool != nil {
					o.pool.remove(b, o.requested)
				}
				c.Free(o.requested)
				o.requested, o.serial = 0, 0
				q.refs--
				if q.taker.Free(b); len(c.shared.sleepers) > 0 {
					a.announce(c)
				}
				a.check()
				a.mu.Unlock()
				return nil
			}
		}
		a.mu.Unlock()
	}
	return a.freeSlow(buf)
}

// freeSlow takes the lock.
func (a *Allocator) freeSlow(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	if err := a.checkOwner(buf); err != nil {
		return err
	}
	a.lock()
	defer a.leave()
	b, err := a.freeable(buf)
	switch {
	case err != nil:
		return err
	case b == nil:
		buf.promise().free()
	default:
		a.free(b)
	}
	if a.err != nil || a.debug.queue == nil {
		return a.err
	}
	return a.debug.findings(b)
}

// checkOwner reports whether buf is a's to free. It needs no lock.
func (a *Allocator) checkOwner(buf Buffer) error {
	switch {
	case buf.allocator() != a:
		return errForeignBuffer
	case buf.tag&viewBit != 0:
		return fmt.Errorf("%w: a slice of a buffer cannot be freed", ErrInvalid)
	}
	return nil
}

// freeable returns the block to free for buf, or nil if it has no storage.
func (a *Allocator) freeable(buf Buffer) (*block, error) {
	// After the device is lost a free still counts, so that Close blames nobody.
	if a.ending.begun {
		return nil, ErrClosed
	}
	b, err := buf.liveBlock()
	switch p := buf.promise(); {
	case err != nil:
		return nil, err
	case p != nil && p.doomed, b != nil && isDoomed(b):
		return nil, fmt.Errorf("%w: its free is already queued", ErrFreed)
	}
	return b, nil
}

func isDoomed(b *block) bool { return ownerOf(b).extra != nil && ownerOf(b).extra.doomed }

// free frees b behind all the work queued so far on its queues.
func (a *Allocator) free(b *block) {
	q := ownQueueOf(b)
	a.awaitUsers(b)
	a.awaitQueue(b, q)
	a.freeBehind(b)
}

// awaitUsers gives b a ticket for each queue that Use has named.
func (a *Allocator) awaitUsers(b *block) {
	for _, q := range a.extraOf(b).users {
		a.awaitQueue(b, q)
	}
}

// workOn adds the work queued so far on the queues of the live block b.
func (a *Allocator) workOn(b *block, add func(ticket)) {
	ownQueueOf(b).queued(add)
	a.workOfUsers(a.extraOf(b).users, add)
}

// workOfUsers adds the work queued so far on the queues, which may be a peer's.
func (a *Allocator) workOfUsers(users []*Queue, add func(ticket)) {
	for _, q := range users {
		if q.a == a {
			q.queued(add)
		} else {
			add(a.mirrorOf(q).track.Now())
		}
	}
}

// awaitQueue gives b a ticket for the work queued so far on q.
func (a *Allocator) awaitQueue(b *block, q *Queue) {
	x := a.extraOf(b)
	if q.a != a {
		if !x.nap.hasNoWork() { // Close waits for every ticket of a mirror
			x.work.Add(a.mirrorOf(q).track.Now())
		}
		return
	}
	// No graph may touch a sleeping buffer, and one that kept it would have it woken.
	if q.queued(x.work.Add); q.capture != nil && x.nap == nil {
		q.capture.retain(b)
	}
}

// freeBehind frees b behind the tickets that it has, and the given ones.
func (a *Allocator) freeBehind(b *block, work ...ticket) {
	o, x := ownerOf(b), a.extraOf(b)
	for _, w := range work {
		x.work.Add(w)
	}
	x.forgetLaterWork()
	x.sample.free()
	x.doomed, x.freedSize, x.freedFrom = false, counted(b), o.pool
	a.endLife(b)
	x.users = slices.Delete(x.users, 0, len(x.users))
	a.heapOf(b).waiting.Add(b)
	if x.capture == nil || !x.capture.recycle(b) {
		a.settle(b)
	}
	a.check()
}

// endLife stops counting b as a buffer.
func (a *Allocator) endLife(b *block) {
	o := ownerOf(b)
	if isUncounted(b) {
		a.sleep.bytes -= o.requested
	} else {
		a.history.record(ActionFree, b, ownQueueOf(b))
	}
	if o.pool != nil {
		o.pool.remove(b, counted(b))
	}
	a.addresses.remove(b)
	a.heapOf(b).account.Free(counted(b))
	o.requested = 0
	ownQueueOf(b).unref()
}
