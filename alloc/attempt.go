package alloc

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/gpumem/gpumem/internal/core/ledger"
	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// A goal is what sets one kind of request apart: a buffer, an import, a growable
// buffer, the reserve or a guarantee. All are served by [attempt.serve].
type goal interface {
	// refresh brings the demand up to date, as the lock may have been released.
	refresh(*attempt) error
	// supply takes memory from the driver, under the memory turn.
	supply(*attempt) (*block, error)
	// accept hands over what supply or a free list gave, once the ledger has agreed.
	accept(*attempt, *block)
	// putBack undoes supply instead. The block may be nil.
	putBack(*attempt, *block)
}

// bufferGoal makes a buffer of a block from the heap. Other goals embed it.
type bufferGoal struct{}

func (bufferGoal) refresh(*attempt) error { return nil }

func (bufferGoal) accept(t *attempt, b *block) { t.result = t.a.admit(b, &t.demand) }

func (bufferGoal) putBack(t *attempt, b *block) {
	if b != nil {
		if t.a.isShared(b) { // during a capture it cannot be released at once
			defer t.a.shed()
		}
		parkUnused(b, &t.demand)
		b.Data.Segment.Heap.PutBack(b)
	}
}

func (bufferGoal) supply(t *attempt) (*block, error) {
	if t.heap.PageSize != 0 && !t.lastResort {
		if b, err := t.supplyPages(); !errors.Is(err, errNoAddresses) {
			return b, err
		}
	}
	return t.supplyChunk()
}

// An allocGoal is an ordinary buffer, whose block may be larger than it asks for.
type allocGoal struct{ bufferGoal }

func (allocGoal) refresh(t *attempt) error {
	if t.heap.role == largeBlocks && !t.inspect {
		if t.need.Size = space.RoundUp(t.requested, unit); !t.need.Packs && t.stock == nil {
			t.need.Size = t.heap.BlockSize(t.need.Size)
		}
	}
	return nil
}

// An attempt is a request that the warm path did not serve.
type attempt struct {
	demand
	round
	efforts
	a    *Allocator
	ctx  context.Context
	goal goal

	served bool
	result Buffer

	place  placeInLine
	relief relief
	notice closeNotice

	// fault is the first failure of a step. It is reported only if the other steps
	// find no room, and never stands for the end of any work.
	fault error
	// horizon has the work that was submitted when the request last looked. It bounds
	// the waits while other goroutines go on freeing.
	horizon          progress.Tickets
	awaitedChunks    bool // it has waited once to replace an empty chunk
	waitedForWorkers time.Duration
}

// efforts bound what a request does to get at freed memory. They start afresh when
// it has waited for room or had something evicted, as that memory is new.
type efforts struct {
	unusable []*progress.Track // those that could not be waited for
	renewals int               // of the horizon
	wakeUps  int
	chained  int    // how often its queue was put behind others
	flushed  bool   // it has had its queue's batch committed
	catchUp  uint64 // it waits for the held-back tasks before this arrival; 0 until it first looks
	worker   *Queue // its own, for which it does not wait
}

// A round is one pass through the remedies.
type round struct {
	next         int     // in remedies
	polled       bool    // the queues have been asked which frees have finished
	lastResort   bool    // the usual placement has failed
	withinTarget bool    // it may not take more than the policy aims at
	seen         int64   // the account's version when the round looked for room
	poolLive     int64   // its pool's live bytes at that time
	cause        error   // why there is no room
	lacking      int64   // bytes of pages that a placement could not get
	headroom     reading // its latest
	busy         ticket  // goes with errBusy
}

// obtain serves d, and counts and logs the outcome.
func (a *Allocator) obtain(ctx context.Context, d *demand, g goal) (Buffer, error) {
	t := takeSpare(&a.spareAttempts)
	a.arrivals++
	t.demand, t.a, t.ctx, t.goal, t.place.arrival = *d, a, ctx, g, a.arrivals
	calls := a.counts.MemoryCalls
	err := t.serve()
	if errors.Is(err, ErrOutOfMemory) {
		err = t.outOfMemory(err)
	}
	buf := t.result
	*d, *t = t.demand, attempt{}
	a.spareAttempts = append(a.spareAttempts, t)

	if a.counts.MemoryCalls != calls {
		a.rebalanceResidency()
	}
	switch {
	case err == nil && a.counts.MemoryCalls != calls:
		d.log(slog.LevelDebug, "gpumem: took memory", slog.Int64("requested", d.requested))
	case err != nil && !errors.Is(err, ErrClosed) && !errors.Is(err, errUnwanted):
		a.counts.Failures++
		a.recordFailure(d, err)
		d.log(slog.LevelWarn, "gpumem: allocation failed", slog.Any("error", err))
	}
	return buf, err
}

// serve is the one loop behind every request. It looks for a free block, and
// otherwise applies the cheapest remedy that this round has not tried.
func (t *attempt) serve() error {
	if t.wait = t.wait && !t.inCallback(); t.wait {
		t.joinLine()
		defer t.leaveLine()
	}
	for t.restart(); ; {
		if err := t.recheck(); err != nil || t.served {
			return err
		}
		if t.takeReady() {
			return nil
		}
		if err := t.applyRemedy(); err != nil || t.served {
			return err
		}
	}
}

func (t *attempt) restart() {
	t.scratchFailed = false
	if t.round = (round{seen: t.heap.account.version()}); t.pool != nil {
		t.poolLive = t.pool.counts.Live
	}
}

// stale reports whether room may have appeared since the round looked for it.
func (t *attempt) stale() bool { return t.seen != t.heap.account.version() }

// recheck returns why the request has ended, if it has.
func (t *attempt) recheck() error {
	if err := t.goal.refresh(t); err != nil {
		return err
	}
	t.followCapture()
	return t.ended()
}

// takeReady serves the request if that needs no driver call.
func (t *attempt) takeReady() bool {
	if t.heap.Layout == space.Private {
		return false
	}
	if t.refusal() == ledger.None && t.isFirst() {
		if b := t.freeBlock(); b != nil {
			t.finish(b)
		}
	}
	return t.served
}

// freeBlock takes a block that needs no driver call, or returns nil.
func (t *attempt) freeBlock() *block {
	switch {
	case t.need.Resume != nil: // it has its place
		return t.heap.TakeReady(&t.need, space.Usual)
	case !t.polled:
		b := t.heap.TakeReady(&t.need, space.Cautious)
		if b == nil && t.nearOtherHeap() {
			b = t.a.sibling(t.heap).TakeAmongLike(&t.need)
		}
		return b
	case !t.lastResort:
		return t.heap.TakeReady(&t.need, space.Usual)
	}
	b := t.heap.TakeReady(&t.need, space.Exhaustive)
	if other := t.a.sibling(t.heap); b == nil && other != nil {
		b = other.TakeReady(&t.need, space.Exhaustive)
	}
	return b
}

func (t *attempt) finish(b *block) {
	t.goal.accept(t, b)
	t.served = true
}

// applyRemedy applies the next remedy that changes something, or returns the
// request's error if none is left.
func (t *attempt) applyRemedy() error {
	in := t.obstacle()
	for t.next < len(remedies) {
		remedy := remedies[t.next]
		if t.next++; in > remedy.upTo {
			continue
		}
		if changed, err := remedy.apply(t); changed || err != nil {
			return err
		}
	}
	return cmp.Or(t.fault, t.cause, errOverLimit)
}

// obstacle returns what is in the request's way, and notes a refusal as the cause.
func (t *attempt) obstacle() obstacle {
	refusal := t.refusal()
	if refusal != ledger.None {
		t.cause = refusalErrors[refusal]
	}
	switch {
	case !t.isFirst():
		return earlierRequests
	case refusal == ledger.BehindParked:
		return parkedFrees
	case refusal != ledger.None:
		return liveBuffers
	}
	return noFreeBlock
}

// note keeps the failure of a step, so that the other steps can still be tried.
func (t *attempt) note(err error) { t.fault = cmp.Or(t.fault, err) }
