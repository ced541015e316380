package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/uncached"
)

// Go memory is staged in pieces, so that the host copies some while the GPU moves
// the others.
const (
	pieceSize = 1 << 20
	// A small download has smaller pieces, as its caller waits for the first.
	smallDownloadPiece = 512 << 10
	// One core is slower than the bus, but a small transfer is over before another has woken.
	smallTransfer = 2 << 20
	maxStagers    = 8
	// piecesPerMark share the driver calls that find out when they have been sent.
	piecesPerMark = 4
	// maxStaged bounds the pieces that one transfer has in flight.
	maxStaged = 16 << 20
)

// A staging deals the pieces of one transfer out to its goroutines.
type staging struct {
	size, piece int64
	stagers     int
	window      int  // pieces in flight for each goroutine
	paced       bool // it is too large to be in flight all at once
	next        atomic.Int64
}

func (a *Allocator) newStaging(size, smallPiece int64) *staging {
	room := min(maxStaged, a.accounts[hostAccount].capacity/2)
	piece, stagers := smallPiece, int64(1)
	// Other goroutines would not count as inside the callback, and would call it again.
	if size > smallTransfer && !insideCallback() {
		piece, stagers = pieceSize, min(maxStagers, size/pieceSize, int64(runtime.GOMAXPROCS(0)))
	}
	piece = max(unit, min(piece, room/(2*stagers), a.largest)&^(unit-1))
	return &staging{size: size, piece: piece, stagers: int(stagers), window: int(max(1, room/piece/stagers)), paced: size > room}
}

// claim returns the next piece; it is empty if there is none.
func (s *staging) claim() (from, to int64) {
	to = s.next.Add(s.piece)
	return min(to-s.piece, s.size), min(to, s.size)
}

// inPieces checks a transfer between buf and data, and has work carry it out.
func (q *Queue) inPieces(buf Buffer, data []byte, smallPiece int64, work func(*staging) error) error {
	size := int64(len(data))
	if size > buf.size {
		return fmt.Errorf("%w: %d bytes for a buffer of %d", ErrSize, size, buf.size)
	}
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	if q.capturing() {
		return fmt.Errorf("%w: copy through a host-visible buffer instead", ErrCapturing)
	}
	if err := q.declareOperand(buf.view(0, 0)); err != nil || size == 0 {
		return err
	}

	s := q.a.newStaging(size, smallPiece)
	errs := make([]error, s.stagers)
	run := func(i int) {
		if errs[i] = work(s); errs[i] != nil {
			s.next.Store(size)
		}
	}
	var others sync.WaitGroup
	for i := 1; i < len(errs); i++ {
		others.Go(func() { run(i) })
	}
	run(0)
	others.Wait()
	return cmp.Or(errs...)
}

// Upload queues a copy of src to the start of dst. It returns as soon as src has
// been staged in host-visible memory, and never touches src after that. A large
// upload waits for its own earlier pieces, unless they are held back.
func (q *Queue) Upload(ctx context.Context, dst Buffer, src []byte) error {
	return q.inPieces(dst, src, pieceSize, func(s *staging) (err error) {
		if err := q.a.checkTransferAlign(dst.view(0, s.size)); err != nil {
			return err
		}
		var sent []*Event
		defer func() {
			for _, e := range sent {
				err = errors.Join(err, e.Close())
			}
		}()
		for from, to := s.claim(); from < to; from, to = s.claim() {
			if i := len(sent) - s.window; i >= 0 && sent[i].recorded() {
				if err := sent[i].Wait(ctx); err != nil {
					return err
				}
			}
			if q.piecesSent.Add(1)%piecesPerMark == 0 {
				if err := q.recycleStaging(); err != nil {
					return err
				}
			}
			if err := q.send(ctx, dst.view(from, to-from), src[from:to]); err != nil {
				return err
			}
			if s.paced {
				e, err := q.Record()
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
func (q *Queue) recycleStaging() error {
	if err := q.poll(false); err != nil {
		return err
	}
	return q.markStamps()
}

func (q *Queue) send(ctx context.Context, dst Buffer, src []byte) error {
	staged, err := q.stage(ctx, dst.size)
	if err != nil {
		return err
	}
	defer q.unstageSent(staged)
	uncached.Copy(staged.hostBytes(), src)
	return q.Copy(dst, staged)
}

// A downloadPiece is on its way from the GPU to dst.
type downloadPiece struct {
	dst     []byte
	staged  Buffer
	arrived *Event
	// skipped is why there was no copy. The event cannot tell, if another
	// goroutine has taken the queue's failure in between.
	skipped error
}

// Download copies the start of src to dst, behind the work queued so far, and
// waits for that. It never touches dst after it has returned.
func (q *Queue) Download(ctx context.Context, dst []byte, src Buffer) error {
	return q.inPieces(src, dst, smallDownloadPiece, func(s *staging) (err error) {
		var inFlight []*downloadPiece
		defer func() {
			for _, p := range inFlight {
				q.a.unstage(p.staged)
				err = errors.Join(err, p.arrived.Close())
			}
		}()
		for {
			// One piece arrives while the one before it is copied.
			for len(inFlight) < min(2, s.window) {
				from, to := s.claim()
				if from == to {
					break
				}
				p, err := q.fetch(ctx, src.view(from, min(q.a.transferSize(to-from), src.size-from)))
				if err != nil {
					return err
				}
				p.dst = dst[from:to]
				inFlight = append(inFlight, p)
			}
			if len(inFlight) == 0 {
				return nil
			}
			p := inFlight[0]
			if err := p.arrived.Wait(ctx); err != nil {
				return err
			} else if p.skipped != nil {
				return p.skipped
			}
			copy(p.dst, p.staged.hostBytes())
			inFlight = inFlight[1:]
			q.a.unstageFinished(p.staged)
			if err := p.arrived.Close(); err != nil {
				return err
			}
		}
	})
}

func (q *Queue) fetch(ctx context.Context, src Buffer) (p *downloadPiece, err error) {
	p = new(downloadPiece)
	if p.staged, err = q.stage(ctx, src.size); err != nil {
		return p, err
	}
	if err = q.copy(p.staged, src, func(err error) { p.skipped = err }); err == nil {
		p.arrived, err = q.Record()
	}
	if err != nil {
		q.a.unstage(p.staged)
	}
	return p, err
}

// stage allocates host-visible memory that the debug checks leave alone.
func (q *Queue) stage(ctx context.Context, size int64) (Buffer, error) {
	if err := ctx.Err(); err != nil {
		return Buffer{}, err
	}
	d := demand{heap: q.a.sharedHeap(HostVisible, size), queue: q, requested: size, size: roundUp(size, unit), align: unit}
	return q.a.allocate(ctx, &d)
}

// unstage frees staged, also if the allocator has begun to close.
func (a *Allocator) unstage(staged Buffer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.freeLocked(staged.block)
}

// unstageSent frees staged, whose copy has been queued. If that was submitted, a
// [Queue.Hold] need not keep it: the program's own work does not touch it.
func (q *Queue) unstageSent(staged Buffer) {
	a := q.a
	a.mu.Lock()
	defer a.mu.Unlock()
	if !q.backlog.empty() || q.capture != nil {
		a.freeLocked(staged.block)
		return
	}
	a.evacuateLocked(staged.block).waits.add(q.now())
	a.dropQueuesLocked(staged.block)
}

// unstageFinished frees staged, which the GPU is done with, for the next piece.
func (a *Allocator) unstageFinished(staged Buffer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.evacuateLocked(staged.block)
	a.dropQueuesLocked(staged.block)
}
