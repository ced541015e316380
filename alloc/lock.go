package alloc

import (
	"context"
	"errors"
	"fmt"
)

// Exported methods take the allocator's mutex. Every unexported function runs
// under it, unless its comment says otherwise. A driver call, a wait or a function
// of the program's runs inside [Allocator.unlocked], so whatever was read before a
// function that makes one may have changed when it returns.

var errNoAllocator = fmt.Errorf("%w: no allocator", ErrInvalid)

// valid reports whether a came from New. It needs no lock.
func (a *Allocator) valid() bool { return a != nil && a.dev != nil }

// lock takes the mutex for a call that works after the allocator has stopped too.
// The allocator is not torn down until leave.
func (a *Allocator) lock() {
	a.mu.Lock()
	a.ending.active++
}

// enter is lock for a call that fails once the allocator has stopped.
func (a *Allocator) enter() error {
	if !a.valid() {
		return errNoAllocator
	}
	a.lock()
	err := a.err
	if err != nil {
		a.leave()
	}
	return err
}

// leave undoes lock or enter.
func (a *Allocator) leave() {
	a.ending.oneLessActive()
	a.mu.Unlock()
}

// stepOut lets the allocator be torn down until stepIn, so that a function of the
// program's can close it. The caller makes no driver call once it has stopped.
func (a *Allocator) stepOut() (stepIn func()) {
	a.ending.oneLessActive()
	return func() { a.ending.active++ }
}

// unlocked releases the mutex while f runs.
func (a *Allocator) unlocked(f func() error) error {
	a.mu.Unlock()
	defer a.mu.Relock()
	return f()
}

// visit runs f under the mutex of other, which may be a. No goroutine ever holds
// the mutexes of two allocators.
func (a *Allocator) visit(other *Allocator, f func() error) error {
	if other == a {
		return f()
	}
	return a.unlocked(func() error {
		other.mu.Lock()
		defer other.mu.Unlock()
		return f()
	})
}

// spawn runs f, under the mutex, on a goroutine that Close waits for.
func (a *Allocator) spawn(f func()) {
	a.ending.active++
	go func() {
		a.mu.Lock()
		defer a.leave()
		f()
	}()
}

// call makes a driver call. It names the operation in an error, and notes a lost device.
func (a *Allocator) call(doing string, f func() error) error {
	err := a.callNamed(doing, f)
	if errors.Is(err, ErrDeviceLost) {
		a.stop(err)
		a.ending.endWork(err)
	}
	return err
}

// callNamed is call without the note.
func (a *Allocator) callNamed(doing string, f func() error) error {
	if err := a.unlocked(f); err != nil {
		return fmt.Errorf("%s: %w", doing, err)
	}
	return nil
}

// memoryCall is call for one that takes, maps or releases memory.
func (a *Allocator) memoryCall(doing string, f func() error) error {
	a.counts.MemoryCalls++
	return a.call(doing, f)
}

// eventCall is call for one that creates, records, polls or waits for an event.
func (a *Allocator) eventCall(doing string, f func() error) error {
	a.counts.EventCalls++
	return a.call(doing, f)
}

// A fairLock is granted first come, first served, and a wait for it can be
// cancelled. It stays held while the mutex is released.
type fairLock chan struct{}

func newFairLock() fairLock { return make(fairLock, 1) }

func (l fairLock) try() bool {
	select {
	case l <- struct{}{}:
		return true
	default:
		return false
	}
}

func (l fairLock) release() { <-l }

// acquire waits for l until ctx or life ends.
func (a *Allocator) acquire(ctx, life context.Context, l fairLock) error {
	if l.try() {
		return nil
	} else if ctx == a.ctx { // the result says why the allocator has stopped
		life = ctx
	}
	return a.unlocked(func() error {
		select {
		case l <- struct{}{}:
			return nil
		case <-ctx.Done():
		case <-life.Done():
		}
		return whyEnded(ctx, life)
	})
}

// receive waits for c until ctx or life ends.
func (a *Allocator) receive(ctx, life context.Context, c <-chan struct{}) error {
	return a.unlocked(func() error {
		select {
		case <-c:
		case <-ctx.Done():
		case <-life.Done():
		}
		if isClosed(c) {
			return nil
		}
		return whyEnded(ctx, life)
	})
}

// forever is the context of a wait that nothing cancels.
var forever = context.Background()

// within calls f with a context that ends when ctx or life does.
func within(ctx, life context.Context, f func(context.Context) error) error {
	either := life
	if ctx != forever && ctx != life {
		var cancel context.CancelFunc
		either, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(life, cancel)()
	}
	err := f(either)
	if err != nil && either.Err() != nil {
		return whyEnded(ctx, life)
	}
	return err
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func isOpen(c chan struct{}) bool { return !isClosed(c) }

func whyEnded(ctx, life context.Context) error {
	if life.Err() != nil {
		return context.Cause(life)
	}
	return ctx.Err()
}
