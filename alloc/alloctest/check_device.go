package alloctest

import (
	"context"
	"errors"
	"math/bits"
	"reflect"

	"github.com/gpumem/gpumem/alloc"
)

var deviceChecks = []check{
	{"device/info", checkInfo},
	{"device/chunks", checkChunks},
	{"device/out-of-memory", checkDriverRefusal},
	{"device/copy", checkCopy},
	{"device/fill", checkFill},
	{"device/managed", checkManaged},
	{"device/stream-order", checkStreamOrder},
	{"device/marks", checkMarks},
	{"device/cancelled-wait", checkCancelledMarkWait},
	{"device/wait-across-streams", checkStreamWait},
	{"device/default-stream", checkDefaultStream},
	{"device/adopted-stream", checkAdoptedStream},
	{"device/goroutines", checkDeviceGoroutines},
}

func (c *checker) chunk(size int64, kind alloc.Kind) alloc.Chunk {
	return c.keep(must(c.dev.NewChunk(alloc.ChunkConfig{Size: size, Kind: kind})), size, kind)
}

// keep checks a new chunk, and frees it when the check ends.
func (c *checker) keep(chunk alloc.Chunk, size int64, kind alloc.Kind) alloc.Chunk {
	c.later(func() error { return c.dev.FreeChunk(chunk) })
	expect(chunk.Size == size && chunk.Kind == kind,
		"asked for %d bytes of %v memory, got %d of %v", size, kind, chunk.Size, chunk.Kind)
	expect(chunk.Addr != 0 && chunk.Addr%256 == 0, "chunk address %#x is not a positive multiple of 256", chunk.Addr)
	if kind == alloc.DeviceLocal {
		size = 0
	}
	expect(int64(len(chunk.Bytes)) == size, "the host sees %d bytes of a %v chunk, want %d", len(chunk.Bytes), kind, size)
	return chunk
}

// staged returns a host-visible chunk that holds data.
func (c *checker) staged(data []byte) alloc.Chunk {
	chunk := c.chunk(int64(len(data)), alloc.HostVisible)
	copy(chunk.Bytes, data)
	return chunk
}

func part(chunk alloc.Chunk, offset, size int64) alloc.Span {
	return alloc.Span{Addr: chunk.Addr + uint64(offset), Handle: chunk.Handle, Offset: offset, Size: size, Kind: chunk.Kind}
}

func whole(chunk alloc.Chunk) alloc.Span { return part(chunk, 0, chunk.Size) }

func (c *checker) stream(cfg alloc.StreamConfig) alloc.Stream {
	s := must(c.dev.NewStream(cfg))
	c.streams = append(c.streams, s)
	c.later(s.Close)
	return s
}

func (c *checker) newStream() alloc.Stream { return c.stream(alloc.StreamConfig{}) }

func (c *checker) mark(s alloc.Stream) alloc.Mark {
	m := must(s.NewMark())
	c.later(m.Close)
	return m
}

func (c *checker) record(s alloc.Stream) alloc.Mark {
	m := c.mark(s)
	try(s.Record(m))
	return m
}

func (c *checker) finish(s alloc.Stream) { try(c.record(s).Wait(c.ctx)) }

// read returns the bytes of src after the work queued on s.
func (c *checker) read(s alloc.Stream, src alloc.Span) []byte {
	host := c.staged(make([]byte, src.Size))
	try(s.Copy(whole(host), src))
	c.finish(s)
	return host.Bytes
}

// Copies to the host are the slowest work that every device can do. These take
// a few milliseconds, which leaves what is queued behind them unfinished.
const (
	delayBytes  = 4 * mib
	delayCopies = 16
)

// delayer returns a function that keeps s busy for a while.
func (c *checker) delayer(s alloc.Stream) (delay func()) {
	src, dst := c.chunk(delayBytes, alloc.DeviceLocal), c.chunk(delayBytes, alloc.HostVisible)
	try(s.Fill(whole(src), 0))
	return func() {
		for range delayCopies {
			try(s.Copy(whole(dst), whole(src)))
		}
	}
}

func checkInfo(c *checker) {
	info := c.info
	zeroOrPowerOfTwo := func(n int64) bool { return n >= 0 && bits.OnesCount64(uint64(n)) <= 1 }
	_, maps := c.dev.(alloc.Mapper)
	expect(info.Backend != "" && info.Name != "", "Backend %q or Name %q is empty", info.Backend, info.Name)
	expect(info.Memory > 0, "Memory is %d", info.Memory)
	expect(info.Recommended >= 0 && info.MaxChunk >= 0, "Recommended is %d and MaxChunk is %d", info.Recommended, info.MaxChunk)
	expect(zeroOrPowerOfTwo(info.PageSize), "PageSize %d is not a power of two", info.PageSize)
	expect(maps || info.PageSize == 0, "PageSize is %d, but the device is no Mapper", info.PageSize)
	expect(zeroOrPowerOfTwo(info.TransferAlign) && info.TransferAlign <= 256,
		"TransferAlign %d is not a power of two up to 256", info.TransferAlign)
	expect(reflect.DeepEqual(c.dev.Info(), info), "Info changed from %+v to %+v", info, c.dev.Info())
}

func checkChunks(c *checker) {
	var chunks []alloc.Chunk
	for _, kind := range []alloc.Kind{alloc.DeviceLocal, alloc.HostVisible} {
		for _, size := range []int64{1, 256, 1000, 64*kib + 1, 3 * mib} {
			chunk := c.chunk(size, kind)
			expect(!chunk.Imported, "a new chunk claims to be imported")
			for _, other := range chunks {
				expect(disjoint(chunk.Addr, chunk.Size, other.Addr, other.Size), "the chunks at %#x and %#x overlap", chunk.Addr, other.Addr)
			}
			chunks = append(chunks, chunk)
		}
	}
	_, err := c.dev.NewChunk(alloc.ChunkConfig{Size: mib, Kind: 255})
	expect(errors.Is(err, errors.ErrUnsupported), "an unknown kind of memory gives %v, not errors.ErrUnsupported", err)
}

func disjoint(a uint64, aSize int64, b uint64, bSize int64) bool {
	return a+uint64(aSize) <= b || b+uint64(bSize) <= a
}

func checkDriverRefusal(c *checker) {
	size := 16 * c.info.Memory
	c.skipUnless(c.info.MaxChunk == 0 || c.info.MaxChunk >= size, "chunks larger than its memory")
	chunk, err := c.dev.NewChunk(alloc.ChunkConfig{Size: size})
	if err == nil {
		try(c.dev.FreeChunk(chunk))
	}
	expectError("a chunk larger than the device", err, alloc.ErrOutOfMemory)
	s, after := c.newStream(), c.chunk(kib, alloc.DeviceLocal)
	try(s.Fill(whole(after), 1))
	expectBytes("work after a refusal", c.read(s, whole(after)), repeated(1, kib))
}

// windows returns offsets and sizes, as uneven as the device allows, that lie
// apart within 1 MiB.
func (c *checker) windows() [][2]int64 {
	u := c.unit()
	return [][2]int64{{0, u}, {3 * u, 5 * u}, {4*kib - u, 2 * u}, {64*kib + u, 300*kib + u}, {mib - u, u}}
}

func checkCopy(c *checker) {
	s, data, want := c.newStream(), noise(1, mib), noise(2, mib)
	first, second := c.chunk(mib, alloc.DeviceLocal), c.chunk(mib, alloc.DeviceLocal)
	try(s.Copy(whole(first), whole(c.staged(data))))
	try(s.Copy(whole(second), whole(c.staged(want))))
	expectBytes("a copy to the device and back", c.read(s, whole(first)), data)

	for _, w := range c.windows() {
		to, size := w[0], w[1]
		from := mib - size - to
		try(s.Copy(part(second, to, size), part(first, from, size)))
		copy(want[to:to+size], data[from:])
	}
	try(s.Copy(part(second, 768*kib, 4*kib), part(second, 512*kib, 4*kib)))
	copy(want[768*kib:772*kib], want[512*kib:])
	expectBytes("copies of parts of chunks", c.read(s, whole(second)), want)
	expectBytes("a copy between host chunks", c.read(s, whole(c.staged(data))), data)
}

func checkFill(c *checker) {
	s := c.newStream()
	for _, kind := range []alloc.Kind{alloc.DeviceLocal, alloc.HostVisible} {
		chunk, want := c.chunk(mib, kind), repeated(0x11, mib)
		try(s.Fill(whole(chunk), 0x11))
		for i, w := range c.windows() {
			value := 0xF0 + byte(i)
			try(s.Fill(part(chunk, w[0], w[1]), value))
			copy(want[w[0]:], repeated(value, w[1]))
		}
		expectBytes("fills of "+kind.String()+" memory", c.read(s, whole(chunk)), want)
	}
}

func checkManaged(c *checker) {
	chunk, err := c.dev.NewChunk(alloc.ChunkConfig{Size: mib, Kind: alloc.Managed})
	c.need("managed memory", err)
	c.checkShared(c.keep(chunk, mib, alloc.Managed), chunk.Bytes)
}

// checkShared checks that the device and the host see each other's writes.
func (c *checker) checkShared(chunk alloc.Chunk, host []byte) {
	s, data := c.newStream(), noise(3, chunk.Size)
	copy(host, data)
	expectBytes("the device's view of the host's writes", c.read(s, whole(chunk)), data)
	try(s.Fill(whole(chunk), 7))
	c.finish(s)
	expectBytes("the host's view of the device's writes", host, repeated(7, chunk.Size))
}

func checkStreamOrder(c *checker) {
	const steps = 100
	s := c.newStream()
	cell, log := c.chunk(256, alloc.DeviceLocal), c.chunk(steps*256, alloc.DeviceLocal)
	c.delayer(s)()
	var want []byte
	for i := range int64(steps) {
		try(s.Fill(whole(cell), byte(i)))
		try(s.Copy(part(log, i*256, 256), whole(cell)))
		want = append(want, repeated(byte(i), 256)...)
	}
	expectBytes("alternating fills and copies", c.read(s, whole(log)), want)
}

func checkMarks(c *checker) {
	s, host := c.newStream(), c.staged(make([]byte, kib))
	m, delay := c.mark(s), c.delayer(s)
	for round := byte(1); round <= 3; round++ {
		delay()
		try(s.Fill(whole(host), round))
		try(s.Record(m))
		if must(m.Done()) {
			expectBytes("work before a mark that says it is done", host.Bytes, repeated(round, kib))
		}
		c.parallel(2, func(c *checker, _ int) { try(m.Wait(c.ctx)) })
		expectBytes("work before a mark that was waited for", host.Bytes, repeated(round, kib))
		expect(must(m.Done()), "a mark is not done after Wait")
	}
}

func checkCancelledMarkWait(c *checker) {
	s, host := c.newStream(), c.staged(make([]byte, kib))
	c.delayer(s)()
	try(s.Fill(whole(host), 1))
	m := c.record(s)
	if err := m.Wait(c.cancelled()); err != nil {
		expectError("Wait with an ended context", err, context.Canceled)
		try(m.Wait(c.ctx))
	}
	expectBytes("work before a mark that was waited for", host.Bytes, repeated(1, kib))
}

func checkStreamWait(c *checker) {
	cell := c.chunk(kib, alloc.DeviceLocal)
	writer, reader := c.newStream(), c.newStream()
	delay := c.delayer(writer)
	for round := byte(1); round <= 3; round++ {
		delay()
		try(writer.Fill(whole(cell), round))
		try(reader.Wait(c.record(writer)))
		expectBytes("a read behind a wait for the write", c.read(reader, whole(cell)), repeated(round, kib))
	}
}

func checkDefaultStream(c *checker) {
	c.checkBorrowed(c.stream(alloc.StreamConfig{Default: true}), alloc.StreamConfig{Default: true})
}

func checkAdoptedStream(c *checker) {
	owner := c.newStream()
	expect(owner.Native() != c.newStream().Native(), "two new streams have the handle %#x", owner.Native())
	c.checkBorrowed(owner, alloc.StreamConfig{Adopt: true, Native: owner.Native()})
}

// checkBorrowed checks that cfg gives a second stream over the queue of owner,
// and that closing it leaves the queue alive.
func (c *checker) checkBorrowed(owner alloc.Stream, cfg alloc.StreamConfig) {
	host := c.staged(make([]byte, kib))
	c.delayer(owner)()
	try(owner.Fill(whole(host), 1))

	borrower := &checker{ctx: c.ctx, dev: c.dev, info: c.info}
	try(errors.Join(catch(func() {
		s := borrower.stream(cfg)
		expect(s.Native() == owner.Native(), "the handle is %#x, want %#x", s.Native(), owner.Native())
		borrower.finish(s)
		expectBytes("the owner's work before the borrower's mark", host.Bytes, repeated(1, kib))
	}), borrower.cleanUp()))

	try(owner.Fill(whole(host), 2))
	c.finish(owner)
	expectBytes("the owner's work after the borrower closed", host.Bytes, repeated(2, kib))
}

func checkDeviceGoroutines(c *checker) {
	c.parallel(8, func(c *checker, i int) {
		s := c.newStream()
		for round := range 4 {
			data, chunk := noise(byte(4*i+round), 64*kib), c.chunk(64*kib, alloc.DeviceLocal)
			try(s.Copy(whole(chunk), whole(c.staged(data))))
			expectBytes("one goroutine's copy", c.read(s, whole(chunk)), data)
		}
	})
}
