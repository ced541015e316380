package alloc

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/core/space"
)

// A transfer is a copy or, if src is the zero Buffer, a fill.
type transfer struct {
	dst, src Buffer
	value    byte
	capture  *Graph // that it is meant for, or nil
	heldBack bool
}

// Fill queues a write of value to every byte of dst. It implies [Allocator.Use].
func (q *Queue) Fill(dst Buffer, value byte) error {
	if err := q.enterToSubmit(); err != nil {
		return err
	}
	defer q.leave()
	_, err := q.transfer(q.a.ctx, transfer{dst: dst, value: value, capture: q.settledCapture()})
	return err
}

// Copy queues a copy between buffers of equal size that do not overlap, of any
// kind and of any allocator over the same back end. It implies [Allocator.Use].
func (q *Queue) Copy(dst, src Buffer) error {
	switch {
	case dst.size != src.size:
		return fmt.Errorf("%w: a copy of %d bytes to %d", ErrSize, src.size, dst.size)
	case dst.block == src.block && dst.addr < src.addr+uint64(src.size) && src.addr < dst.addr+uint64(dst.size):
		return fmt.Errorf("%w: the two sides of a copy overlap", ErrInvalid)
	}
	if err := q.enterToSubmit(); err != nil {
		return err
	}
	defer q.leave()
	_, err := q.transfer(q.a.ctx, transfer{dst: dst, src: src, capture: q.settledCapture()})
	return err
}

// transfer queues t, and returns its task if it is held back. ctx ends a wait on the host
// for the memory's earlier owners.
func (q *Queue) transfer(ctx context.Context, t transfer) (*task, error) {
	// Both first, so that a transfer which is refused declares no use.
	if err := cmp.Or(q.checkOperand(t.dst), q.checkOperand(t.src)); err != nil {
		return nil, err
	} else if q.capture != t.capture {
		return nil, ErrCapturing
	}
	dstPrior, err := q.declareUse(t.dst)
	if err != nil {
		return nil, err
	}
	srcPrior, err := q.declareUse(t.src)
	if err != nil {
		return nil, err
	} else if t.dst.size == 0 { // it implies Use all the same
		return nil, cmp.Or(q.orderAfter(ctx, dstPrior), q.orderAfter(ctx, srcPrior))
	}
	if err := q.usable(); err != nil {
		return nil, err
	}
	if q.a.KeepAlive(); !q.holdsBack() {
		return nil, q.submitTransfer(ctx, t)
	}
	t.heldBack = true
	var asleep error
	checked := make(chan struct{})
	defer close(checked)
	held := &task{prior: []ticket{dstPrior, srcPrior}, run: func(ctx context.Context) error {
		if _ = q.a.receive(forever, forever, checked); asleep != nil {
			return nil
		}
		return q.submitTransfer(ctx, t)
	}}
	q.push(held)
	// A Sleep fails from here on, but one may have begun while a peer's operand was declared.
	asleep = cmp.Or(q.checkAwake(t.dst), q.checkAwake(t.src))
	return held, asleep
}

func (q *Queue) submitTransfer(ctx context.Context, t transfer) error {
	return q.withOperand(ctx, t.dst, t.capture, func(dst Span) error {
		if t.src.block == nil {
			return q.callAwake(t, "filling", func() error { return q.stream.Fill(dst, t.value) })
		}
		return q.withOperand(ctx, t.src, t.capture, func(src Span) error {
			return q.callAwake(t, "copying", func() error { return q.stream.Copy(dst, src) })
		})
	})
}

// callAwake makes the driver call for t, unless a Sleep has begun since t was declared.
// One that begins later gets its mark after the call, and one that finds t held back fails.
func (q *Queue) callAwake(t transfer, doing string, f func() error) error {
	return q.submitting(t.capture, func() error {
		if !t.heldBack && cmp.Or(q.checkAwake(t.dst), q.checkAwake(t.src)) != nil {
			return ErrAsleep
		}
		return q.callAcross(t.dst.allocator() != q.a || t.src.block != nil && t.src.allocator() != q.a, doing, f)
	})
}

func (q *Queue) checkAwake(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	return q.a.visit(buf.allocator(), func() error {
		if b, _ := buf.liveBlock(); b != nil && napOf(b) != nil {
			return ErrAsleep
		}
		return nil
	})
}

func (q *Queue) checkOperand(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	a, capture := buf.allocator(), q.capture
	if a.info.Backend != q.a.info.Backend {
		return fmt.Errorf("%w: a %s queue cannot reach a %s buffer", ErrForeign, q.a.info.Backend, a.info.Backend)
	}
	err := q.a.visit(a, func() error {
		_, err := q.checkUse(buf, capture)
		return err
	})
	return cmp.Or(err, q.a.checkTransferAlign(buf))
}

// checkTransferAlign allows an odd size only at the end of a buffer, where the
// transfer can be rounded up into the padding.
func (a *Allocator) checkTransferAlign(buf Buffer) error {
	if a.transferSize(int64(buf.addr)) == int64(buf.addr) && (a.transferSize(buf.size) == buf.size || a.reachesEnd(buf)) {
		return nil
	}
	return fmt.Errorf("%w: %s transfers multiples of %d bytes", ErrAlignment, a.info.Backend, a.info.TransferAlign)
}

// transferSize needs no lock.
func (a *Allocator) transferSize(n int64) int64 {
	return space.RoundUp(n, max(a.info.TransferAlign, 1))
}

func (a *Allocator) reachesEnd(buf Buffer) (reaches bool) {
	if p := buf.promise(); p != nil {
		return int64(buf.addr)+buf.size == p.size
	}
	_ = a.visit(buf.allocator(), func() error {
		if b := buf.block; buf.held() {
			offset := int64(buf.addr - space.Addr(b))
			reaches = offset+buf.size == ownerOf(b).requested && offset+a.transferSize(buf.size) <= b.Size
		}
		return nil
	})
	return reaches
}

// withOperand orders q after the earlier owners of buf, and calls submit with its
// span. The allocator of buf is not torn down meanwhile.
func (q *Queue) withOperand(ctx context.Context, buf Buffer, capture *Graph, submit func(Span) error) error {
	a := buf.allocator()
	var prior ticket
	var span Span
	err := q.a.visit(a, func() error {
		buf, err := buf.stored()
		switch {
		case err != nil:
			return err
		case a.err != nil:
			return a.err
		case !buf.held():
			return fmt.Errorf("%w: it was freed before work on it was submitted", ErrFreed)
		}
		prior, span = space.PriorWork(buf.block), buf.view(0, q.a.transferSize(buf.size)).span()
		a.ending.active++
		return nil
	})
	if err != nil {
		return err
	}
	defer func() {
		_ = q.a.visit(a, func() error {
			a.ending.oneLessActive()
			return nil
		})
	}()
	// A graph waits when it is launched.
	if capture == nil {
		if err := q.orderAfter(ctx, prior); err != nil {
			return err
		}
	}
	return submit(span)
}
