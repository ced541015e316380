//go:build gpu

package cuda_test

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/alloc"
)

// A contender queues one operation, and waits for all that it has queued.
type contender struct{ queue, wait func() }

// race times alternating rounds of n operations, and returns the median seconds
// for one. It reports our speed as a share of the driver's.
func race(b *testing.B, n int, ours, driver contender) (oursTakes, driverTakes float64) {
	round := func(c contender) float64 {
		start := time.Now()
		for range n {
			c.queue()
		}
		c.wait()
		return time.Since(start).Seconds() / float64(n)
	}
	round(ours)
	round(driver)
	var oursTook, driverTook []float64
	for b.Loop() {
		oursTook, driverTook = append(oursTook, round(ours)), append(driverTook, round(driver))
	}
	median := func(all []float64) float64 { return slices.Sorted(slices.Values(all))[len(all)/2] }
	oursTakes, driverTakes = median(oursTook), median(driverTook)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(driverTakes/oursTakes, "speed/driver's")
	return oursTakes, driverTakes
}

func raceBandwidth(b *testing.B, size, total int64, ours, driver contender) {
	oursTakes, driverTakes := race(b, int(total/size), ours, driver)
	b.ReportMetric(float64(size)/oursTakes/1e9, "GB/s")
	b.ReportMetric(float64(size)/driverTakes/1e9, "driver-GB/s")
}

func (r *rig) ours(q *alloc.Queue, queue func() error) contender {
	return contender{
		func() { require.NoError(r.t, queue()) },
		func() { require.NoError(r.t, q.Synchronize(r.t.Context())) },
	}
}

// drivers calls the driver for each operation, and then its own wait.
func (r *rig) drivers(q *alloc.Queue, name string, args ...uintptr) contender {
	return contender{func() { r.call(name, args...) }, func() { r.call("cuStreamSynchronize", q.Native()) }}
}

func BenchmarkTransfer(b *testing.B) {
	for _, size := range []int64{4 << 10, 64 << 10, mib, 4 * mib, 16 * mib, 256 * mib} {
		b.Run(fmt.Sprint(size>>10, "KiB"), func(b *testing.B) {
			r := newRig(b, alloc.Options{})
			q, slice := r.queue(), bytes.Repeat([]byte{1}, int(size))
			var pin runtime.Pinner
			pin.Pin(&slice[0])
			defer pin.Unpin()
			buf, pinned := r.buffer(q, size, alloc.DeviceLocal), r.buffer(q, size, alloc.HostVisible)
			theirs, theirsPinned := uintptr(r.chunk(size, alloc.DeviceLocal).Addr), uintptr(r.chunk(size, alloc.HostVisible).Addr)
			pageable, n := uintptr(unsafe.Pointer(&slice[0])), uintptr(size)

			upload := func(total int64) func(*testing.B) {
				return func(b *testing.B) {
					raceBandwidth(b, size, total, r.ours(q, func() error { return q.Upload(b.Context(), buf, slice) }),
						r.drivers(q, "cuMemcpyHtoDAsync_v2", theirs, pageable, n, q.Native()))
				}
			}
			round := min(1024*size, gib)
			b.Run("upload-slice", upload(round))
			b.Run("upload-slice-and-wait", upload(size))
			b.Run("download-slice", func(b *testing.B) {
				raceBandwidth(b, size, round, r.ours(q, func() error { return q.Download(b.Context(), slice, buf) }),
					r.drivers(q, "cuMemcpyDtoHAsync_v2", pageable, theirs, n, q.Native()))
			})
			b.Run("upload-pinned", func(b *testing.B) {
				raceBandwidth(b, size, 4*round, r.ours(q, func() error { return q.Copy(buf, pinned) }),
					r.drivers(q, "cuMemcpyHtoDAsync_v2", theirs, theirsPinned, n, q.Native()))
			})
		})
	}
}

// The rates count bytes read and bytes written.
func BenchmarkKernelBandwidth(b *testing.B) {
	r := newRig(b, alloc.Options{})
	q := r.queue()
	between := func(dst, src uint64) contender {
		require.NoError(b, r.kernels.Write(q.Native(), src, gib, 0))
		return contender{
			func() { require.NoError(b, r.kernels.Stream(q.Native(), dst, src, gib)) },
			func() { r.call("cuStreamSynchronize", q.Native()) },
		}
	}
	raceBandwidth(b, 2*gib, 128*gib,
		between(r.buffer(q, gib, alloc.DeviceLocal).Addr(), r.buffer(q, gib, alloc.DeviceLocal).Addr()),
		between(r.chunk(gib, alloc.DeviceLocal).Addr, r.chunk(gib, alloc.DeviceLocal).Addr))
}

func BenchmarkSynchronize(b *testing.B) {
	r := newRig(b, alloc.Options{})
	q := r.queue()
	for _, d := range []time.Duration{50 * time.Microsecond, 500 * time.Microsecond, 5 * time.Millisecond} {
		b.Run(d.String(), func(b *testing.B) {
			ours := r.ours(q, func() error { return r.kernels.Spin(q.Native(), d) })
			oursTakes, driverTakes := race(b, 1, ours, contender{ours.queue, func() { r.call("cuStreamSynchronize", q.Native()) }})
			b.ReportMetric((oursTakes-d.Seconds())*1e6, "us-late")
			b.ReportMetric((driverTakes-d.Seconds())*1e6, "driver-us-late")
		})
	}
}
