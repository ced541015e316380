package alloc

import (
	"cmp"
	"context"
	"slices"
	"time"
)

// maxIdleRetries is how often callbacks may ask for a retry without having
// brought the bytes in use to a new low.
const maxIdleRetries = 3

type pressureFunc func(context.Context, *OutOfMemoryError) (retry bool)

// relief is what an attempt remembers of its calls to the program.
type relief struct {
	asked     time.Time
	postponed bool // it was too soon to ask again
	retried   bool
	declined  bool // none has asked for a retry, so only the frees of others get it a last look
	// lowest has the least that each measure has been since the first retry.
	lowest      holdings
	idleRetries int
}

// OnPressure registers f to be called, on the requesting goroutine and with no lock
// held, when a request is about to fail or to wait for room. If f has freed
// something, it returns true to have the request tried again. The result unregisters
// f.
//
// The context is the request's, and also ends with the allocator; f should then
// return. f may call the allocator, but its own requests there neither wait for room
// nor reach the callbacks. During [Allocator.AllocOrdered] the queue's later work
// waits for f, so f must neither wait for that queue nor close it: [Queue.Close]
// would wait for f. Nor may f wait for a request with [Request.Wait], or for a queue that has
// one, as that may stand in line behind the request that f is called for.
func (a *Allocator) OnPressure(f func(context.Context, *OutOfMemoryError) (retry bool)) (remove func()) {
	if !a.valid() {
		return func() {}
	}
	entry := (*pressureFunc)(&f)
	a.lock()
	defer a.leave()
	a.onPressure = append(slices.Clip(a.onPressure), entry)
	return func() {
		a.lock()
		defer a.leave()
		a.onPressure = slices.DeleteFunc(slices.Clone(a.onPressure), func(e *pressureFunc) bool { return e == entry })
	}
}

// askProgram calls the callbacks in turn until one asks for a retry.
func (t *attempt) askProgram() (changed bool, err error) {
	a, r, callbacks := t.a, &t.relief, t.a.onPressure
	if len(callbacks) == 0 || r.declined || t.hopeless() || t.inCallback() {
		return false, nil
	}
	// The callbacks' own frees, if only of staging, must not get them asked without pause.
	if !r.retried && time.Since(r.asked) < recheckInterval {
		r.postponed = true
		return false, nil
	}
	if !t.makesProgress() {
		return false, nil
	}
	oom, retry := t.outOfMemory(cmp.Or(t.cause, errOverLimit)), false
	err = t.callBack(func() error {
		return within(cmp.Or(t.untilClosed, t.ctx), a.ctx, func(ctx context.Context) error {
			retry = slices.ContainsFunc(callbacks, func(f *pressureFunc) bool { return *f != nil && (*f)(ctx, oom) })
			return nil
		})
	})
	if r.asked, r.declined = time.Now(), !retry; retry || !t.wait && t.outdated() {
		t.efforts, t.need.Frugal = efforts{}, t.stock != nil
		t.restart()
		return true, err
	}
	return false, err
}

// makesProgress counts a call of the callbacks, and reports whether it is worth making.
func (t *attempt) makesProgress() bool {
	r := &t.relief
	r.idleRetries++
	for measure, amount := range t.holdings() {
		if !r.retried || amount < r.lowest[measure] {
			r.lowest[measure], r.idleRetries = amount, 0
		}
	}
	r.retried = true
	return r.idleRetries < maxIdleRetries
}

// holdings measure what a callback can give up. It may make room by freeing another kind,
// by moving buffers to one, or by closing a graph or a guarantee.
type holdings [numMeasures]int64

const (
	ownLive = iota
	ownClaimed
	totalLive
	totalClaimed
	poolLive
	asleep     // a wake needs that room, and any other request may be a few evictions further on
	openGraphs // one of a group, or one that sleeps, gives no bytes back yet
	numMeasures
)

func (t *attempt) holdings() holdings {
	own, total := t.heap.account, &t.a.total
	h := holdings{ownLive: own.Live, ownClaimed: own.Claimed(), totalLive: total.Live, totalClaimed: total.Claimed()}
	if t.budgeted() {
		h[poolLive] = t.pool.counts.Live
	}
	h[asleep] = t.a.sleep.bytes
	for g := range t.a.graphs {
		if !g.closed {
			h[openGraphs]++
		}
	}
	return h
}
