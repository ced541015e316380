package alloc

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"runtime"
	"slices"
	"time"
)

const (
	// maxIdleRetries is how often callbacks may ask for a retry without having
	// brought live bytes to a new low.
	maxIdleRetries = 3
	// recheckInterval is for room that no free of this allocator announces, and is
	// the least time between a waiting request's calls for relief.
	recheckInterval = 50 * time.Millisecond
)

type pressureFunc func(context.Context, *OutOfMemoryError) (retry bool)

// OnPressure registers f to be called, on the requesting goroutine and with no
// lock held, when a request is about to fail or to wait for room. If f has freed
// something, it returns true to have the request tried again. The result
// unregisters f.
//
// The context is the request's, and also ends with the allocator; f should then
// return. f may call the allocator, but its own requests neither wait for room nor
// reach the callbacks. For [Allocator.AllocOrdered] it runs in that queue's turn,
// and must not wait for the queue.
func (a *Allocator) OnPressure(f func(context.Context, *OutOfMemoryError) (retry bool)) (remove func()) {
	if !a.valid() {
		return func() {}
	}
	entry := (*pressureFunc)(&f)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pressure = append(slices.Clip(a.pressure), entry)
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.pressure = slices.DeleteFunc(slices.Clone(a.pressure), func(e *pressureFunc) bool { return e == entry })
	}
}

// obtain calls try, under the memory turn, until it succeeds or everything that
// could make room for d has been done.
func (a *Allocator) obtain(ctx context.Context, d *demand, try func() error) error {
	var calls int64
	if a.opts.Logger != nil {
		calls = a.Stats().MemoryCalls
	}
	var err error
	if d.wait && !d.hopeless() && !insideCallback() {
		life := a.ctx
		if d.pool != nil {
			life = d.pool.life
		}
		err = within(ctx, life, func(ctx context.Context) error { return a.obtainInTurn(ctx, d, try) })
	} else {
		err = a.obtainUnderPressure(ctx, d, try)
	}
	if err != nil {
		return a.noteFailure(d, err)
	}
	if a.opts.Logger != nil && a.Stats().MemoryCalls != calls {
		a.log(slog.LevelDebug, "gpumem: took memory", slog.Int64("requested", d.requested))
	}
	return nil
}

func (a *Allocator) noteFailure(d *demand, err error) error {
	if errors.Is(err, ErrClosed) {
		return err
	}
	if errors.Is(err, ErrOutOfMemory) {
		err = a.outOfMemory(d, err)
	}
	a.mu.Lock()
	a.counts.Failures++
	a.history.recordFailure(d)
	a.mu.Unlock()
	a.log(slog.LevelWarn, "gpumem: allocation failed", slog.Any("error", err))
	return err
}

// obtainUnderPressure scavenges, and asks the program's callbacks for help.
func (a *Allocator) obtainUnderPressure(ctx context.Context, d *demand, try func() error) error {
	lowest, idleRetries := int64(maxSize), 0
	for {
		err := a.scavenge(ctx, d, try)
		a.mu.Lock()
		callbacks := a.pressure
		a.mu.Unlock()
		if !errors.Is(err, ErrOutOfMemory) || len(callbacks) == 0 || d.hopeless() || insideCallback() {
			return err
		}
		oom := a.outOfMemory(d, err)
		if oom.Live < lowest {
			lowest, idleRetries = oom.Live, 0
		} else if idleRetries++; idleRetries == maxIdleRetries {
			return err
		}
		if retry, failure := askForRelief(ctx, a.ctx, callbacks, oom); failure != nil {
			return failure
		} else if !retry {
			return err
		}
	}
}

// askForRelief calls the callbacks in turn until one asks for a retry.
//
//go:noinline
func askForRelief(ctx, life context.Context, callbacks []*pressureFunc, oom *OutOfMemoryError) (retry bool, err error) {
	err = within(ctx, life, func(ctx context.Context) error {
		return protect(func() error {
			retry = slices.ContainsFunc(callbacks, func(f *pressureFunc) bool { return *f != nil && (*f)(ctx, oom) })
			return nil
		})
	})
	return retry, err
}

// insideCallback reports whether this goroutine is running a pressure callback.
// Its stack is the only state that a goroutine has of its own.
func insideCallback() bool {
	var pcs [256]uintptr
	entry := reflect.ValueOf(askForRelief).Pointer()
	return slices.ContainsFunc(pcs[:runtime.Callers(1, pcs[:])], func(pc uintptr) bool {
		f := runtime.FuncForPC(pc - 1)
		return f != nil && f.Entry() == entry
	})
}

// obtainInTurn waits in two lines, so that a pool that is at its budget holds up
// only its own requests. A guaranteed pool's room is its own, and needs no second line.
func (a *Allocator) obtainInTurn(ctx context.Context, d *demand, try func() error) error {
	a.addWaiting(1)
	defer a.addWaiting(-1)
	if d.pool != nil {
		if err := d.pool.line.take(ctx, a.ctx); err != nil {
			return err
		}
		defer d.pool.line.pass()
	}
	line, inLine := d.heap.account.line, false
	defer func() {
		if inLine {
			line.pass()
		}
	}()
	var asked time.Time
	for {
		a.mu.Lock()
		roomMade := a.listenForRoomLocked()
		// The callbacks' own frees, if only of staging, must not get them asked without pause.
		tooSoon := len(a.pressure) > 0 && time.Since(asked) < recheckInterval
		needsLine := !d.guaranteed() && !errors.Is(d.refusal(), errOverBudget)
		a.mu.Unlock()
		if needsLine && !inLine {
			if err := line.take(ctx, a.ctx); err != nil {
				return err
			}
			inLine = true
			continue
		}
		if !needsLine && inLine {
			line.pass()
			inLine = false
		}
		var err error
		if tooSoon {
			err = a.scavenge(ctx, d, try)
		} else {
			err, asked = a.obtainUnderPressure(ctx, d, try), time.Now()
		}
		if !errors.Is(err, ErrOutOfMemory) {
			return err
		}
		if err := a.sleepUntilRoom(ctx, roomMade, tooSoon || refuserOf(err) == RefusedByDriver); err != nil {
			return err
		}
	}
}

func (a *Allocator) addWaiting(n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.waiting += n; a.waiting == 0 {
		a.announceRoomLocked()
	}
}

func (a *Allocator) sleepUntilRoom(ctx context.Context, roomMade <-chan struct{}, recheck bool) error {
	a.mu.Lock()
	recheck = recheck || len(a.peerUses) > 0
	a.mu.Unlock()
	if recheck {
		timer := time.AfterFunc(recheckInterval, func() {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.announceRoomLocked()
		})
		defer timer.Stop()
	}
	if err := receive(ctx, a.ctx, roomMade); err != nil {
		return err
	}
	return ctx.Err()
}

func (a *Allocator) listenForRoomLocked() <-chan struct{} {
	if a.roomMade == nil {
		a.roomMade = make(chan struct{})
		a.replanLocked()
	}
	return a.roomMade
}

func (a *Allocator) announceRoomLocked() {
	if a.roomMade != nil {
		close(a.roomMade)
		a.roomMade = nil
		a.replanLocked()
	}
}
