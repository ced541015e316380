package host_test

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/host"
)

const mib = 1 << 20

func open(t *testing.T, opts host.Options) *host.Device {
	t.Helper()
	d, err := host.OpenWith(opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

func newChunk(t *testing.T, d *host.Device, size int64, kind alloc.Kind) alloc.Chunk {
	t.Helper()
	c, err := d.NewChunk(alloc.ChunkConfig{Size: size, Kind: kind})
	require.NoError(t, err)
	return c
}

func newStream(t *testing.T, d *host.Device) alloc.Stream {
	t.Helper()
	s, err := d.NewStream(alloc.StreamConfig{})
	require.NoError(t, err)
	return s
}

func record(t *testing.T, s alloc.Stream) alloc.Mark {
	t.Helper()
	m, err := s.NewMark()
	require.NoError(t, err)
	require.NoError(t, s.Record(m))
	return m
}

func view(t *testing.T, d *host.Device, addr uint64, size int64) []byte {
	t.Helper()
	data, err := d.Bytes(addr, size)
	require.NoError(t, err)
	return data
}

// block stalls s until the returned function is called.
func block(t *testing.T, d *host.Device, s alloc.Stream) (release func()) {
	t.Helper()
	gate := make(chan struct{})
	require.NoError(t, d.Launch(s.Native(), func() { <-gate }))
	return func() { close(gate) }
}

func whole(c alloc.Chunk) alloc.Span { return alloc.Span{Addr: c.Addr, Size: c.Size, Kind: c.Kind} }

func TestOpen(t *testing.T) {
	infos, err := host.Devices()
	require.NoError(t, err)
	d, err := host.Open(0)
	require.NoError(t, err)
	assert.Equal(t, []alloc.Info{d.Info()}, infos)
	assert.Greater(t, d.Info().Memory, int64(64*mib))
	require.NoError(t, d.Close())

	for opts, want := range map[*host.Options]error{
		{Index: 1}:   alloc.ErrUnavailable,
		{Index: -1}:  alloc.ErrInvalid,
		{Memory: -1}: alloc.ErrSize,
	} {
		_, err := host.OpenWith(*opts)
		assert.ErrorIs(t, err, want, "%+v", opts)
	}
}

func TestMemoryIsBounded(t *testing.T) {
	d := open(t, host.Options{Memory: 3 * mib})
	c := newChunk(t, d, 2*mib, alloc.DeviceLocal)
	free, err := d.FreeMemory()
	require.NoError(t, err)
	assert.EqualValues(t, mib, free)

	for want, cfg := range map[error]alloc.ChunkConfig{
		alloc.ErrOutOfMemory:  {Size: mib + 1},
		alloc.ErrSize:         {Size: 0},
		errors.ErrUnsupported: {Size: 1, Kind: 9},
	} {
		_, err := d.NewChunk(cfg)
		assert.ErrorIs(t, err, want, "%+v", cfg)
	}
	require.NoError(t, d.FreeChunk(c))
	assert.ErrorIs(t, d.FreeChunk(c), alloc.ErrInvalid)
	newChunk(t, d, 3*mib, alloc.DeviceLocal)
}

func TestBytesRefusesOtherAddresses(t *testing.T) {
	d := open(t, host.Options{})
	c := newChunk(t, d, 1000, alloc.DeviceLocal)
	assert.Equal(t, 10, cap(view(t, d, c.Addr+900, 10)))
	for _, span := range []alloc.Span{{Addr: 0, Size: 1}, {Addr: c.Addr, Size: 1001}, {Addr: c.Addr, Size: -1}, {Addr: ^uint64(0), Size: 2}} {
		_, err := d.Bytes(span.Addr, span.Size)
		assert.ErrorIs(t, err, alloc.ErrInvalid, "%+v", span)
	}
	require.NoError(t, d.FreeChunk(c))
	_, err := d.Bytes(c.Addr, 1)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestImport(t *testing.T) {
	d := open(t, host.Options{})
	data := make([]byte, mib) // large objects start on a page
	_, err := d.Import(data[1:])
	require.ErrorIs(t, err, alloc.ErrAlignment)
	_, err = d.Import(nil)
	require.ErrorIs(t, err, alloc.ErrSize)

	first, err := d.Import(data)
	require.NoError(t, err)
	second, err := d.Import(data)
	require.NoError(t, err)
	require.NoError(t, d.FreeChunk(first))

	s := newStream(t, d)
	require.NoError(t, s.Fill(whole(second), 7))
	require.NoError(t, record(t, s).Wait(t.Context()))
	require.NoError(t, d.FreeChunk(second))
	assert.Equal(t, mib, bytes.Count(data, []byte{7}))
	assert.ErrorIs(t, s.Fill(whole(second), 8), alloc.ErrInvalid)
}

// synctest also fails these tests if a goroutine outlives Close.
func TestQueuesRunAsynchronouslyAndInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, other := open(t, host.Options{}), open(t, host.Options{})
		src, dst := newChunk(t, d, 999, alloc.DeviceLocal), newChunk(t, other, 999, alloc.Managed)
		producer, consumer := newStream(t, d), newStream(t, other)

		release := block(t, d, producer)
		for value := range byte(100) {
			require.NoError(t, producer.Fill(whole(src), value))
		}
		require.NoError(t, consumer.Wait(record(t, producer)))
		require.NoError(t, consumer.Copy(whole(dst), whole(src)))
		copied := record(t, consumer)

		synctest.Wait()
		done, err := copied.Done()
		require.NoError(t, err)
		assert.False(t, done)
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		assert.ErrorIs(t, copied.Wait(cancelled), context.Canceled)

		release()
		require.NoError(t, copied.Wait(t.Context()))
		assert.Equal(t, bytes.Repeat([]byte{99}, 999), dst.Bytes)
	})
}

func TestCloseWaitsForWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := open(t, host.Options{})
		c, s := newChunk(t, d, 8, alloc.HostVisible), newStream(t, d)
		release := block(t, d, s)
		require.NoError(t, s.Fill(whole(c), 'x'))
		require.NoError(t, s.Close())
		closed := make(chan error, 1)
		go func() { closed <- d.Close() }()
		synctest.Wait()
		assert.Empty(t, closed)

		release()
		require.NoError(t, <-closed)
		assert.Equal(t, "xxxxxxxx", string(c.Bytes), "host-visible memory outlives the device")
		assert.ErrorIs(t, d.Launch(0, func() {}), alloc.ErrClosed)
		assert.ErrorIs(t, d.FreeChunk(c), alloc.ErrClosed)
		_, err := d.Bytes(c.Addr, 1)
		assert.ErrorIs(t, err, alloc.ErrClosed)
	})
}

func TestKernelFaultLosesTheDevice(t *testing.T) {
	for want, kernel := range map[string]func(){
		"out of tea":     func() { panic("out of tea") },
		"runtime.Goexit": runtime.Goexit,
	} {
		synctest.Test(t, func(t *testing.T) {
			d := open(t, host.Options{})
			s, busy := newStream(t, d), newStream(t, d)
			releaseBusy, release := block(t, d, busy), block(t, d, s)
			require.NoError(t, d.Launch(s.Native(), kernel))
			require.NoError(t, d.Launch(s.Native(), func() { t.Error("ran after a fault") }))
			release()

			err := record(t, s).Wait(t.Context())
			assert.ErrorIs(t, err, alloc.ErrPanic)
			assert.ErrorIs(t, err, alloc.ErrDeviceLost)
			assert.ErrorContains(t, err, want)
			assert.ErrorIs(t, d.Launch(0, func() {}), alloc.ErrDeviceLost)

			behindKernel := record(t, busy)
			done, err := behindKernel.Done()
			assert.False(t, done)
			assert.NoError(t, err, "its kernel is still using memory")
			releaseBusy()
			assert.ErrorIs(t, behindKernel.Wait(t.Context()), alloc.ErrDeviceLost)
		})
	}
}

func TestLostDeviceKeepsMemoryUnderRunningKernels(t *testing.T) {
	for _, chunks := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			d := open(t, host.Options{NoPageMapping: chunks})
			a, err := alloc.New(d, alloc.Options{})
			require.NoError(t, err)
			busy, err := a.NewQueue()
			require.NoError(t, err)
			b, err := a.Alloc(busy, 8*mib)
			require.NoError(t, err)
			gate := make(chan struct{})
			require.NoError(t, d.Launch(busy.Native(), func() {
				<-gate
				_, err := d.Bytes(b.Addr(), b.Size())
				assert.NoError(t, err)
			}))
			require.NoError(t, a.Free(b))
			require.NoError(t, d.Launch(0, func() { panic("out of tea") }))
			require.ErrorIs(t, a.DefaultQueue().Synchronize(t.Context()), alloc.ErrDeviceLost)

			closed := make(chan error, 1)
			go func() { closed <- a.Close() }()
			synctest.Wait()
			assert.Empty(t, closed)
			close(gate)
			assert.NoError(t, <-closed)
		})
	}
}

func TestQueueHandles(t *testing.T) {
	d := open(t, host.Options{})
	owner := newStream(t, d)
	adopted, err := d.NewStream(alloc.StreamConfig{Adopt: true, Native: owner.Native()})
	require.NoError(t, err)
	require.NoError(t, adopted.Close())
	require.NoError(t, d.Launch(owner.Native(), func() {}))

	assert.ErrorIs(t, d.Launch(owner.Native(), nil), alloc.ErrInvalid)
	assert.ErrorIs(t, open(t, host.Options{}).Launch(owner.Native(), func() {}), alloc.ErrInvalid)
	assert.ErrorIs(t, owner.Wait(struct{ alloc.Mark }{}), errors.ErrUnsupported)
	require.NoError(t, owner.Close())
	assert.ErrorIs(t, d.Launch(owner.Native(), func() {}), alloc.ErrInvalid)
}

func TestResidencyIsOptIn(t *testing.T) {
	_, err := open(t, host.Options{}).NewResidencySet()
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}
