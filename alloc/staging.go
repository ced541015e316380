package alloc

import (
	"context"
	"fmt"
	"runtime"

	"github.com/gpumem/gpumem/internal/core/space"
	"github.com/gpumem/gpumem/internal/hostcopy/uncached"
)

// Go memory is staged in pieces, so that the host copies some while the GPU moves
// the others.
const (
	// A transfer has about four pieces, within these bounds.
	minPiece, maxPiece = 512 << 10, 2 << 20
	// These bound the pieces that one transfer has in flight. It plans for minStaged
	// even if host memory is full, since a callback may make room.
	minStaged, maxStaged = 32 << 10, 16 << 20
	// The pieces of bytesPerMark share the driver calls that find out when they have
	// been sent: at least four of them, and at most 64.
	bytesPerMark = 1 << 20

	// A transfer under minShared is over before a helper has woken.
	minShared      = 1 << 20
	bytesPerHelper = 512 << 10
	maxHelpers     = 7
)

// A staging is the plan of one transfer.
type staging struct {
	size, piece int64
	room        int64 // that it has planned for
	window      int   // pieces in flight
	helpers     int   // goroutines that share the copying
}

// stagingRoom returns how many bytes a transfer may have in flight.
func (a *Allocator) stagingRoom() int64 {
	host, total := &a.accounts[hostAccount], &a.total
	left := min(host.Most()-host.Live-host.Parked, total.Capacity-total.Live-total.SetAside()-total.Parked)
	return min(maxStaged, host.Most()/2, max(minStaged, left/2))
}

func (a *Allocator) planStaging(size int64) staging {
	room := a.stagingRoom()
	s := staging{size: size, room: room, piece: max(unit, min(max(size/4, minPiece), maxPiece, room/2, a.largest)&^(unit-1))}
	s.window = int(max(1, room/s.piece))
	if size >= minShared {
		s.helpers = int(min(size/bytesPerHelper, maxHelpers, int64(runtime.GOMAXPROCS(0)-1)))
	}
	return s
}

// inPieces checks a transfer between buf and data, and has work carry it out. It
// takes the lock.
func (q *Queue) inPieces(ctx context.Context, buf Buffer, data []byte, work func(staging) error) error {
	size := int64(len(data))
	if size > buf.size {
		return fmt.Errorf("%w: %d bytes for a buffer of %d", ErrSize, size, buf.size)
	}
	if err := q.enterToSubmit(); err != nil {
		return err
	}
	defer q.leave()
	if q.capture != nil {
		return fmt.Errorf("%w: copy through a host-visible buffer instead", ErrCapturing)
	}
	err := q.checkOperand(buf.view(0, 0))
	if err == nil && size == 0 { // it implies Use all the same
		_, err = q.transfer(ctx, transfer{dst: buf.view(0, 0)})
	}
	if err != nil {
		return err
	}
	return work(q.a.planStaging(size))
}

// Upload queues a copy of src to the start of dst. It returns as soon as src has
// been staged in host-visible memory, and never touches src after that. If many
// bytes of earlier uploads are still staged, it first waits for the GPU to copy
// some, unless those uploads are held back.
func (q *Queue) Upload(ctx context.Context, dst Buffer, src []byte) error {
	return q.inPieces(ctx, dst, src, func(s staging) error {
		if err := q.a.checkTransferAlign(dst.view(0, s.size)); err != nil {
			return err
		}
		var sent []*Event
		paced := s.size > s.piece*int64(s.window)
		for from := int64(0); from < s.size; from += s.piece {
			if i := len(sent) - s.window; i >= 0 && sent[i].recorded() {
				if err := sent[i].wait(ctx); err != nil {
					return err
				}
			}
			if err := q.send(ctx, &s, dst.view(from, s.size-from), src[from:]); err != nil {
				return err
			}
			if paced && q.backlog.empty() { // nobody waits for a piece that is held back
				e, err := q.recordEvent()
				if err != nil {
					return err
				}
				sent = append(sent, e)
			}
		}
		return nil
	})
}

// recycleStaging frees the pieces that have been sent. It polls before it marks,
// as the new mark would not be done.
func (q *Queue) recycleStaging(piece int64) error {
	if q.unmarked += min(max(piece, bytesPerMark/64), bytesPerMark/4); q.unmarked < bytesPerMark {
		return nil
	}
	q.unmarked = 0
	if err := q.poll(); err != nil {
		return err
	}
	return q.markTickets()
}

// send queues the copy of one piece from the start of src.
func (q *Queue) send(ctx context.Context, s *staging, dst Buffer, src []byte) error {
	if err := q.recycleStaging(min(s.piece, dst.size)); err != nil {
		return err
	}
	staged, err := q.stage(ctx, s, dst.size, false)
	if err != nil {
		return err
	}
	q.a.copyOnHost(staged.hostBytes(), src[:staged.size], s.helpers, uncached.Copy)
	held, err := q.transfer(ctx, transfer{dst: dst.view(0, staged.size), src: staged})
	if held != nil {
		q.keepPiece(staged, dst.promise())
	}
	q.freePiece(staged, held)
	return err
}

// keepPiece is for a piece whose transfer is held back, to or from the ordered buffer p or, if that is
// nil, another. It wakes the allocations that the transfer waits for, as the piece may crowd them out.
func (q *Queue) keepPiece(staged Buffer, p *promise) {
	x := q.a.extraOf(staged.block)
	q.a.arrivals++
	x.awaits, x.arrival = p, q.a.arrivals
	if q.backlog.request.wakeUp(); p != nil && p.queue.a == q.a {
		p.queue.backlog.request.wakeUp()
	}
}

// freePiece frees staged behind its copy, which is submitted unless held is its task. No graph,
// no work behind a Hold and no later task touches it.
func (q *Queue) freePiece(staged Buffer, held *task) {
	if held == nil {
		q.a.freeBehind(staged.block, q.committed())
	} else {
		q.a.freeBehind(staged.block, held.own.Deferred())
	}
}

func (a *Allocator) copyOnHost(dst, src []byte, helpers int, copyPart func(dst, src []byte)) {
	_ = a.unlocked(func() error {
		a.copiers.Copy(dst, src, helpers, copyPart)
		return nil
	})
}

// A downloadPiece is on its way from the GPU to dst.
type downloadPiece struct {
	dst     []byte
	staged  Buffer
	arrived *Event
	// held is the copy's task, if it was held back. The event cannot tell that it was skipped,
	// if another goroutine has taken the queue's failure in between.
	held *task
}

// Download copies the start of src to dst, behind the work queued so far, and
// waits for that. It never touches dst after it has returned.
func (q *Queue) Download(ctx context.Context, dst []byte, src Buffer) error {
	return q.inPieces(ctx, src, dst, func(s staging) error {
		if s.size == 0 {
			e, err := q.recordEvent()
			if err != nil {
				return err
			}
			return e.wait(ctx)
		}
		var inFlight []*downloadPiece
		defer func() {
			for _, p := range inFlight {
				q.freePiece(p.staged, p.held)
			}
		}()
		for from := int64(0); ; {
			// One piece arrives while the one before it is copied.
			for ; len(inFlight) < min(2, s.window) && from < s.size; from += s.piece {
				staged, err := q.stage(ctx, &s, min(q.a.transferSize(s.size), src.size)-from, len(inFlight) > 0)
				if err != nil {
					return err
				} else if staged.block == nil {
					s.window = 1
					break
				}
				p, err := q.fetch(ctx, staged, src.view(from, staged.size))
				if err != nil {
					return err
				}
				p.dst = dst[from:min(from+s.piece, s.size)]
				inFlight = append(inFlight, p)
			}
			if len(inFlight) == 0 {
				return nil
			}
			p := inFlight[0]
			if err := p.arrived.wait(ctx); err != nil {
				return err
			} else if p.held != nil && p.held.err != nil {
				return p.held.err
			}
			q.a.copyOnHost(p.dst, p.staged.hostBytes()[:len(p.dst)], s.helpers, func(dst, src []byte) { copy(dst, src) })
			inFlight = inFlight[1:]
			q.a.freeBehind(p.staged.block) // the GPU is done with it
		}
	})
}

func (q *Queue) fetch(ctx context.Context, staged, src Buffer) (p *downloadPiece, err error) {
	p = &downloadPiece{staged: staged}
	if p.held, err = q.transfer(ctx, transfer{dst: staged, src: src}); err == nil {
		p.arrived, err = q.recordEvent()
	}
	if err != nil {
		q.freePiece(staged, p.held)
	} else if !p.arrived.recorded() { // even if the copy was just in time
		q.keepPiece(staged, src.promise())
	}
	return p, err
}

// stage allocates a piece for the bytes that are left, which the debug checks leave
// alone. If only a smaller one fits, that is the size of the pieces from now on.
func (q *Queue) stage(ctx context.Context, s *staging, left int64, optional bool) (Buffer, error) {
	if err := ctx.Err(); err != nil {
		return Buffer{}, err
	}
	if s.room < maxStaged && q.a.stagingRoom() > 2*s.room { // a callback may have made it
		*s = q.a.planStaging(s.size)
	}
	d, size := demand{queue: q, nested: true, staging: true, optional: optional}, min(s.piece, left)
	d.aimPiece(size)
	staged, err := q.a.allocate(ctx, &d)
	if d.requested < size {
		s.piece = d.requested
	}
	return staged, err
}

func isStaging(b *block) bool { return ownerOf(b).extra != nil && ownerOf(b).extra.staged }

func (d *demand) aimPiece(size int64) {
	d.requested = size
	d.aim(d.queue.a.sharedHeap(HostVisible, size), space.RoundUp(size, unit), unit)
}

// stageLess halves a piece that has found no room, or does without an optional one.
// The plan goes by live bytes, and cannot tell how the rest is split up.
func (t *attempt) stageLess() (bool, error) {
	const least = minStaged / 2
	switch {
	case t.optional:
		t.served = true
	case !t.staging || t.requested <= least:
		return false, nil
	default:
		t.aimPiece(max(least, t.requested/2&^(unit-1)))
		t.efforts = efforts{}
		t.restart()
	}
	return true, nil
}

// crowdedOut reports whether an ordered allocation can never fit beside the staging of the transfers
// that wait for it: those that come later on its queue, or are on its buffer or a later one of that queue.
func (t *attempt) crowdedOut() bool {
	a, host := t.a, &t.a.accounts[hostAccount]
	room := a.total.Capacity - t.leastMemory()
	if t.heap.account == host {
		room = host.Most() - t.leastMemory()
	}
	if t.promise == nil || host.Reserved <= room || t.heap.account.Frozen() {
		return false
	}
	var live int64
	fitsInGap := false
	for _, h := range [...]*heap{a.heap(HostVisible, smallBlocks), a.heap(HostVisible, largeBlocks)} {
		for chunk := range h.Segments() {
			var gap int64
			for b := range chunk.Blocks() {
				if gap += b.Size; t.promise.holdsUp(b) {
					gap, live = 0, live+ownerOf(b).requested
				}
				fitsInGap = fitsInGap || gap >= t.need.Padded() && (h == t.heap || h == a.sibling(t.heap))
			}
			if gap < chunk.Size {
				room -= chunk.Size
			}
		}
	}
	if fitsInGap { // its chunk may be from before a lower limit
		return live+t.requested > host.Most()
	}
	return room < 0
}

// holdsUp reports whether b is a piece that is kept by a transfer which waits for p.
func (p *promise) holdsUp(b *block) bool {
	x := ownerOf(b).extra
	return isStaging(b) && (isLive(b) || x.parked) && (ownQueueOf(b) == p.queue && x.arrival > p.arrival ||
		x.awaits != nil && x.awaits.queue == p.queue && x.awaits.arrival >= p.arrival)
}

// awaitsStaging reports whether a piece should wait for its queue to send earlier
// ones rather than take more memory.
func (t *attempt) awaitsStaging() bool {
	q := t.queue
	if !t.staging || !q.stalled.Done() || t.a.captures > 0 {
		return false
	}
	var staged int64
	for listener := range q.at(q.taker.Named()).Listeners() {
		if x, ok := listener.(*extra); ok && x.staged && !x.parked {
			if staged += x.block.Size; staged >= maxStagedOnQueue {
				t.busy = q.taker.Unfinished()
				return true
			}
		}
	}
	return false
}
