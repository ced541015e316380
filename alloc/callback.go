package alloc

import (
	"bytes"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
)

// A caller is a goroutine that is inside a function of the program's, for a request: a
// pressure callback, the flush of a batch, or the logger.
type caller struct {
	goroutine string
	a         *Allocator
	nested    bool   // Close waits for it
	shift     *shift // that it holds up, or nil
}

// callers has those of all allocators, as the callback of one may put another to sleep.
var callers callerSet

// A callerSet takes its own lock, which may be taken under the mutex of any allocator.
type callerSet struct {
	mu  sync.Mutex
	all []caller
}

func (s *callerSet) add(c caller) (remove func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(s.all, c)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		i := slices.Index(s.all, c)
		s.all = slices.Delete(s.all, i, i+1)
	}
}

func (s *callerSet) has(matches func(caller) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.all, matches)
}

// hasSelf is has for this goroutine, which it spends the time to identify only if there is any match.
func (s *callerSet) hasSelf(matches func(caller) bool) bool {
	if !s.has(matches) {
		return false
	}
	self := goroutineID()
	return s.has(func(c caller) bool { return c.goroutine == self && matches(c) })
}

// beginCallback makes this goroutine a caller until end. It steps out unless d is nested.
func (d *demand) beginCallback() (end func()) {
	a, stepIn := d.queue.a, func() {}
	remove := callers.add(caller{goroutineID(), a, d.nested, d.shift})
	if d.shift.tell(); !d.nested {
		stepIn = a.stepOut()
	}
	return func() {
		remove()
		stepIn()
	}
}

// callBack calls a function of the program's for the request. That function's own
// requests do not wait for room, as they would stand in line behind this one.
func (t *attempt) callBack(f func() error) error {
	t.place.waited.start()
	defer t.place.waited.stop()
	defer t.beginCallback()()
	return t.a.callProgram(f)
}

// log calls the logger for d. A shift does that once it has ended, so that the logger holds up no other.
func (d *demand) log(level slog.Level, msg string, attr slog.Attr) {
	if d.queue.a.opts.Logger == nil {
		return
	} else if s := d.shift; s != nil {
		later := demand{queue: d.queue, nested: d.nested}
		s.logs = append(s.logs, func() { later.log(level, msg, attr) })
		return
	}
	defer d.beginCallback()()
	d.queue.a.log(level, msg, attr)
}

// callProgram calls a function of the program's, and turns its panic into an error.
func (a *Allocator) callProgram(f func() error) error {
	return a.unlocked(func() (err error) {
		defer func() {
			if v := recover(); v != nil {
				err = fmt.Errorf("%w: %v", ErrPanic, v)
			}
		}()
		return f()
	})
}

func (t *attempt) inCallback() bool { return t.forCallback || t.a.inCallback() }

// inCallback reports whether this goroutine is a caller of a.
func (a *Allocator) inCallback() bool {
	return callers.hasSelf(func(c caller) bool { return c.a == a })
}

// goroutineID returns the start of the goroutine's traceback, "goroutine 7". A
// callback's requests need not carry its context, so nothing else identifies them.
func goroutineID() string {
	var traceback [32]byte
	id, _, _ := bytes.Cut(traceback[:runtime.Stack(traceback[:], false)], []byte(" ["))
	return string(id)
}
