package alloc

import (
	"errors"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core/space"
	"github.com/gpumem/gpumem/internal/format/recfile"
)

// An Action is what an [Op] did.
type Action uint8

// The actions. A [Growable] that grows or shrinks is freed, and allocated again under the same ID.
// So is a buffer that falls asleep and wakes.
const (
	ActionAlloc Action = iota
	ActionFree
	ActionUse  // Queue began to work on the buffer too
	ActionFail // a request got no memory; it has no ID and no Addr

	// The rest concern no buffer.
	ActionTrim       // idle memory was given back, down to Size bytes reserved
	ActionLimit      // the limit moved from Previous to Size
	ActionTotalLimit // the total limit did
)

// String returns "alloc", "free", "use", "fail", "trim", "limit" or "total_limit".
func (a Action) String() string {
	return nameOf(a, recfile.Alloc, recfile.Free, recfile.Use, recfile.Fail, recfile.Trim, recfile.Limit, recfile.TotalLimit)
}

// An Op is an entry of [Snapshot.History].
type Op struct {
	Action Action
	ID     uint64 // as in Block
	Addr   uint64
	Size   int64
	Kind   Kind
	Queue  int
	Pool   string
	Site   int           // of the allocation, as in Block
	Time   time.Duration // since New

	Previous int64             // of a limit that moved
	Refusal  *OutOfMemoryError // of a failure for want of memory, without its Pools
}

// A history is a ring of the latest operations.
type history struct {
	ops     []Op
	limit   int
	oldest  int
	dropped int64
	start   time.Time
}

func newHistory(limit int) history { return history{limit: limit, start: time.Now()} }

func (h *history) record(action Action, b *block, q *Queue) {
	if h.limit == 0 {
		return
	}
	// Field by field, as a whole Op would be built first and then copied.
	o, op := ownerOf(b), h.next()
	op.Action, op.ID, op.Addr, op.Size, op.Kind = action, o.serial, space.Addr(b), o.requested, o.a.heapOf(b).kind
	op.Queue, op.Pool, op.Site, op.Time = q.id, o.pool.name(), siteOf(b).number(), time.Since(h.start)
	op.Previous, op.Refusal = 0, nil
}

// recordFailure adds a request that ended with err to the history.
func (a *Allocator) recordFailure(d *demand, err error) {
	if a.history.limit == 0 {
		return
	}
	op := Op{Action: ActionFail, Size: d.requested, Kind: d.heap.kind, Queue: d.queue.id, Pool: d.pool.name(), Site: -1}
	if oom, ok := errors.AsType[*OutOfMemoryError](err); ok {
		op.Refusal = new(*oom) // the program may change its own
		op.Refusal.Pools = nil
	}
	if a.history.add(op); op.Refusal != nil {
		a.recorder.saveAfterFailure(d)
	}
}

// recordTrim adds a trim of device-local memory, which stops at Options.Reserve.
func (a *Allocator) recordTrim(target int64) {
	if a.history.limit != 0 && a.captures == 0 {
		a.history.add(Op{Action: ActionTrim, Size: max(target, a.opts.Reserve), Site: -1})
	}
}

func (h *history) recordLimit(action Action, from, to int64) {
	if h.limit != 0 && from != to {
		h.add(Op{Action: action, Previous: from, Size: to, Site: -1})
	}
}

func (h *history) add(op Op) {
	op.Time = time.Since(h.start)
	*h.next() = op
}

// next returns the place of a new operation, which may hold the oldest.
func (h *history) next() *Op {
	if len(h.ops) < h.limit {
		h.ops = append(h.ops, Op{})
		return &h.ops[len(h.ops)-1]
	}
	op := &h.ops[h.oldest]
	if h.oldest++; h.oldest == h.limit {
		h.oldest = 0
	}
	h.dropped++
	return op
}

func (h *history) inOrder() []Op { return slices.Concat(h.ops[h.oldest:], h.ops[:h.oldest]) }
