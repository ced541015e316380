package alloc

import (
	"context"
	"fmt"
)

// Fill queues a write of value to every byte of dst. It implies [Allocator.Use].
func (q *Queue) Fill(dst Buffer, value byte) error {
	return q.transfer("filling", []Buffer{dst}, func(s []Span) error { return q.stream.Fill(s[0], value) }, nil)
}

// Copy queues a copy between buffers of equal size that do not overlap, of any
// kind and of any allocator over the same back end. It implies [Allocator.Use].
func (q *Queue) Copy(dst, src Buffer) error { return q.copy(dst, src, nil) }

func (q *Queue) copy(dst, src Buffer, skipped func(error)) error {
	switch {
	case dst.size != src.size:
		return fmt.Errorf("%w: a copy of %d bytes to %d", ErrSize, src.size, dst.size)
	case dst.block == src.block && dst.addr < src.addr+uint64(src.size) && src.addr < dst.addr+uint64(dst.size):
		return fmt.Errorf("%w: the two sides of a copy overlap", ErrInvalid)
	}
	return q.transfer("copying", []Buffer{dst, src}, func(s []Span) error { return q.stream.Copy(s[0], s[1]) }, skipped)
}

// transfer queues a driver call on buffers of equal size. If that is held back
// and then fails or is skipped, it tells skipped, which may be nil.
func (q *Queue) transfer(doing string, bufs []Buffer, call func([]Span) error, skipped func(error)) error {
	if err := q.enter(); err != nil {
		return err
	}
	defer q.leave()
	for _, buf := range bufs {
		if err := q.declareOperand(buf); err != nil {
			return err
		}
	}
	if bufs[0].size == 0 {
		return nil
	}
	return q.do(&task{skip: skipped, run: func(ctx context.Context) (err error) {
		spans := make([]Span, len(bufs))
		for i, buf := range bufs {
			if spans[i], err = q.operand(ctx, buf); err != nil {
				return err
			}
		}
		return q.call(doing, func() error { return call(spans) })
	}})
}

func (q *Queue) declareOperand(buf Buffer) error {
	if buf.block == nil {
		return nil
	}
	if a := buf.allocator(); a.info.Backend != q.a.info.Backend {
		return fmt.Errorf("%w: a %s queue cannot reach a %s buffer", ErrForeign, q.a.info.Backend, a.info.Backend)
	}
	if _, err := q.declareUse(buf); err != nil {
		return err
	}
	return q.a.checkTransferAlign(buf)
}

// checkTransferAlign allows an odd size only at the end of a buffer, where the
// transfer can be rounded up into the padding.
func (a *Allocator) checkTransferAlign(buf Buffer) error {
	if a.transferSize(int64(buf.addr)) == int64(buf.addr) && (a.transferSize(buf.size) == buf.size || buf.reachesEnd()) {
		return nil
	}
	return fmt.Errorf("%w: %s transfers multiples of %d bytes", ErrAlignment, a.info.Backend, a.info.TransferAlign)
}

func (a *Allocator) transferSize(n int64) int64 { return roundUp(n, max(a.info.TransferAlign, 1)) }

func (b Buffer) reachesEnd() bool {
	if p := b.promise(); p != nil {
		return int64(b.addr)+b.size == p.size
	}
	a := b.allocator()
	a.mu.Lock()
	defer a.mu.Unlock()
	if !b.heldLocked() {
		return false
	}
	offset := int64(b.addr - addrOf(b.block))
	return offset+b.size == b.block.Data.requested && offset+a.transferSize(b.size) <= b.block.Size
}

// operand returns the span of buf, at the moment when work on it is submitted.
func (q *Queue) operand(ctx context.Context, buf Buffer) (Span, error) {
	a := buf.allocator()
	a.mu.Lock()
	buf, err := buf.storedLocked()
	var prior point
	var span Span
	switch {
	case err != nil:
	case a.err != nil:
		err = a.err
	case !buf.heldLocked():
		err = fmt.Errorf("%w: it was freed before work on it was submitted", ErrFreed)
	default:
		prior, span = q.priorWorkLocked(buf.block), buf.view(0, q.a.transferSize(buf.size)).span()
	}
	a.mu.Unlock()
	if err != nil {
		return Span{}, err
	}
	return span, q.orderAfter(ctx, prior)
}
