package alloc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
)

// An inspection is what the checks need to know of a buffer once it is freed.
type inspection struct {
	size    int64 // 0 if it is not to be inspected
	guarded bool
	queued  bool // it is in inspector.due
}

// The inspector checks the guards of freed blocks and poisons them. Once all other
// work on a block has finished, the block gets a ticket on the inspector's track.
type inspector struct {
	queue    *Queue // on which the checks run; nil without poison or guards
	readback Chunk  // into which guards are copied; no account counts it
	track    progress.Track
	turn     fairLock
	due      []*block // one for each unfinished number
	overruns []error  // not yet reported
}

// start makes what poison and guards need.
func (in *inspector) start(a *Allocator) error {
	if a.opts.Debug&(DebugPoison|DebugGuards) == 0 {
		return nil
	}
	var readback Chunk
	err := a.memoryCall("allocating a chunk", func() (err error) {
		readback, err = a.dev.NewChunk(ChunkConfig{Size: guardSize + unit, Kind: HostVisible})
		return err
	})
	if err != nil {
		return err
	}
	in.readback, in.turn = readback, newFairLock()
	a.book.Open(&in.track, in)
	in.queue, err = a.openQueue(StreamConfig{})
	return err
}

// prepare adds to d what the checks need. It needs no lock.
func (in *inspector) prepare(d *demand) {
	if d.inspect = in.queue != nil && !d.shareable; !d.inspect {
		return
	}
	if a := in.queue.a; a.opts.Debug&DebugGuards != 0 && d.need.Padded()+guardSize <= a.largest {
		d.need.Size += guardSize
	}
}

// guardOf returns the part of b after its size bytes.
func (a *Allocator) guardOf(b *block, size int64) Buffer {
	size = a.transferSize(size)
	return bufferOf(b).view(size, b.Size-size)
}

// poison fills the new buffer buf, or frees it and says why not. The fill has
// finished when it returns, so it cannot land on what the program writes.
func (in *inspector) poison(ctx context.Context, buf Buffer) error {
	a := in.queue.a
	b, _ := a.live(buf)
	if b == nil || a.opts.Debug&DebugPoison == 0 || a.captures > 0 || ownerOf(b).extra.inspect.size == 0 {
		return nil
	}
	prior := space.PriorWork(b)
	if !prior.Done() && !prior.Awaitable() {
		return nil
	}
	// Its pool may be emptied meanwhile.
	writing := new(progress.Track)
	ownerOf(b).extra.work.Add(writing.Deferred())
	defer in.queue.beginSubmission(writing)()
	err := within(ctx, a.ctx, func(ctx context.Context) error {
		if err := await(ctx, prior); err != nil {
			return err
		}
		return in.fill(ctx, b)
	})
	if err != nil && isLive(b) {
		a.free(b)
	}
	return err
}

// guard writes the guard bytes of the new buffer buf.
func (in *inspector) guard(buf Buffer) (_ Buffer, err error) {
	a := in.queue.a
	b, _ := a.live(buf)
	if b == nil || a.opts.Debug&DebugGuards == 0 || ownerOf(b).extra.inspect.size == 0 {
		return buf, nil
	}
	q, x, guard := ownQueueOf(b), ownerOf(b).extra, a.guardOf(b, buf.size)
	// A block that a graph has had was not inspected, and its work may be unfinished.
	if prior := space.PriorWork(b); !prior.Done() && (buf.Kind() != DeviceLocal || !prior.Awaitable()) {
		return buf, nil
	}
	if buf.Kind() != DeviceLocal || guard.size == 0 {
		if guard.size > 0 {
			copy(guard.hostBytes(), bytes.Repeat([]byte{guardByte}, int(guard.size)))
		}
		x.inspect.guarded = true
		return buf, nil
	}
	// Its pool may be emptied meanwhile.
	writing, span := new(progress.Track), guard.span()
	x.work.Add(writing.Deferred())
	defer q.beginSubmission(writing)()
	err = q.exclusively(forever, func() error {
		if q.sealed {
			return errQueueClosed
		} else if q.explainsCapture() { // the write would join the graph, or invalidate it
			return ErrCapturing
		}
		return a.call("writing a guard", func() error { return q.stream.Fill(span, guardByte) })
	})
	switch {
	case !isLive(b), errors.Is(err, ErrCapturing):
	case err != nil:
		a.free(b)
		return Buffer{}, err
	default:
		// Other queues must not overtake the write.
		x.inspect.guarded, b.Number = true, q.taker.Now().Number
	}
	return buf, nil
}

// receive is told of each change to a waiting block that is yet to be inspected.
func (in *inspector) receive(x *extra) {
	if x.work.Empty() && !x.inspect.queued {
		x.inspect.queued, in.due = true, append(in.due, x.block)
		x.work.Add(in.track.Now())
		in.track.Cut()
	}
}

// findings waits for the submitted work on the blocks that have just been freed,
// inspects what it can, and returns the overruns not yet reported.
func (in *inspector) findings(freed ...*block) (err error) {
	a := in.queue.a
	var work progress.Tickets
	for _, b := range freed {
		if b == nil {
			continue
		}
		if x := ownerOf(b).extra; x != nil && x.inspect.size != 0 && a.captures == 0 && x.work.Every(ticket.Awaitable) && !x.parked {
			work.AddAll(x.work.Append(nil))
		}
	}
	for _, w := range work {
		err = cmp.Or(err, a.await(forever, w))
	}
	if err == nil || errors.Is(err, ErrCapturing) { // a capture that has begun meanwhile only puts the checks off
		err = a.pollPending()
	}
	overruns := in.overruns
	in.overruns = nil
	return errors.Join(append(overruns, err)...)
}

// Poll implements [progress.Source]. The checks wait for no work but their own, and a capture puts them off.
func (in *inspector) Poll() error {
	if len(in.due) == 0 || in.queue.a.captures > 0 {
		return nil
	}
	return within(forever, in.queue.a.ctx, func(ctx context.Context) error { return in.advance(ctx, in.track.Named(), false) })
}

// Awaitable implements [progress.Source].
func (in *inspector) Awaitable(uint64) bool { return true }

// Await implements [progress.Source]. The memory is wanted, so during a capture it goes unchecked.
func (in *inspector) Await(ctx context.Context, number uint64) error {
	return in.advance(ctx, number, true)
}

func (in *inspector) advance(ctx context.Context, number uint64, wanted bool) error {
	q := in.queue
	if err := q.a.acquire(ctx, ctx, in.turn); err != nil {
		return err
	}
	defer in.turn.release()
	for in.track.Reached() < number && (wanted || q.a.captures == 0) {
		b := in.due[0]
		if err := in.inspect(ctx, b); err != nil {
			return err
		}
		in.due, ownerOf(b).extra.inspect = in.due[1:], inspection{}
		in.track.Advance(in.track.Reached() + 1)
	}
	return nil
}

// inspect runs the checks on the freed block b. After a failure it can be called again.
func (in *inspector) inspect(ctx context.Context, b *block) error {
	q := in.queue
	if q.a.captures > 0 {
		return in.skip(ctx)
	}
	if q.a.opts.Debug&DebugPoison != 0 {
		if err := in.fill(ctx, b); err != nil {
			return err
		}
	}
	return in.checkGuard(ctx, b)
}

// skip stands for a check that a capture rules out. An earlier one that has failed may still be running.
func (in *inspector) skip(ctx context.Context) error {
	return await(ctx, in.queue.at(in.queue.taker.Named()))
}

// checkSleepers checks the guards of blocks that fall asleep, since a free cannot once they have.
func (in *inspector) checkSleepers(ctx context.Context, naps []*nap) error {
	if in.queue == nil {
		return nil
	}
	a := in.queue.a
	guarded := slices.DeleteFunc(slices.Clone(naps), func(n *nap) bool { return !ownerOf(n.block).extra.inspect.guarded })
	if err := a.acquire(ctx, a.ctx, in.turn); err != nil {
		return err
	}
	defer in.turn.release()
	for _, n := range guarded {
		if a.captures > 0 {
			return in.skip(ctx)
		}
		if err := in.checkGuard(forever, n.block); err != nil { // the copy must not outlast the memory
			return err
		}
	}
	return nil
}

// finish inspects the last freed blocks, and the guards of all the others, once all
// work has ended. After a failure it can be called again.
func (in *inspector) finish(ctx context.Context) error {
	if in.queue == nil {
		return nil
	}
	if err := retry(func() error { return in.Await(ctx, in.track.Named()) }); err != nil {
		return err
	}
	for _, b := range slices.Collect(in.queue.a.blocks()) {
		if x := ownerOf(b).extra; x != nil && (x.nap == nil || len(x.nap.parts) == 0) { // or else its sleep has checked it
			if err := retry(func() error { return in.checkGuard(ctx, b) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// run queues work on the inspector's queue, and waits for it.
func (in *inspector) run(ctx context.Context, doing string, work func(Stream) error) error {
	q := in.queue
	err := q.call(doing, func() error { return work(q.stream) })
	return errors.Join(err, await(ctx, q.taker.Now()))
}

// fill poisons the bytes of b that lie before its guard.
func (in *inspector) fill(ctx context.Context, b *block) error {
	data := bufferOf(b).view(0, in.queue.a.transferSize(ownerOf(b).extra.inspect.size)).span()
	return in.run(ctx, "poisoning a buffer", func(s Stream) error { return s.Fill(data, poisonByte) })
}

// checkGuard notes an overrun of b, once.
func (in *inspector) checkGuard(ctx context.Context, b *block) error {
	a, x := in.queue.a, ownerOf(b).extra
	size := x.inspect.size
	if !x.inspect.guarded {
		return nil
	}
	if guard := a.guardOf(b, size).span(); guard.Size > 0 {
		readback := Span{Addr: in.readback.Addr, Handle: in.readback.Handle, Size: guard.Size, Kind: HostVisible}
		if err := in.run(ctx, "reading a guard", func(s Stream) error { return s.Copy(readback, guard) }); err != nil {
			return err
		}
		if i := slices.IndexFunc(in.readback.Bytes[:guard.Size], func(c byte) bool { return c != guardByte }); i >= 0 {
			offset := a.transferSize(size) + int64(i)
			in.overruns = append(in.overruns, &OverrunError{Addr: space.Addr(b), Size: size, Offset: offset, Stack: x.sample.site.frames()})
			x.inspect.guarded = false
		}
	}
	return nil
}
