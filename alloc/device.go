package alloc

import (
	"context"

	"github.com/gpumem/gpumem/residency"
)

// A Device is a driver's view of one GPU. It makes driver calls and has no
// allocation policy. Programs open one from a back end and pass it to [New]; only
// the author of a back end calls or implements its methods.
//
// Every method must work from any goroutine, concurrently, and leave the calling
// thread as it found it. Errors wrap [ErrOutOfMemory] when the driver has no room,
// [ErrDeviceLost] only when the device will do no more of the queued work, and
// [errors.ErrUnsupported] for what the device cannot do.
//
// A Device may also implement [Mapper], [Importer], [Resident], [Meter] and
// [Sharer]. A type that embeds a Device hides those, unless it forwards them.
type Device interface {
	// Info describes the device. Its result never changes.
	Info() Info
	// NewChunk takes memory from the driver. A kind that the device does not
	// know is unsupported, as later releases may add kinds.
	NewChunk(ChunkConfig) (Chunk, error)
	// FreeChunk gives back a chunk that no unfinished work uses. If it fails,
	// the chunk is still held.
	FreeChunk(Chunk) error
	// NewStream creates or wraps a native queue.
	NewStream(StreamConfig) (Stream, error)
	// Close releases the device, after its allocators are closed. Host-visible
	// chunks that are still held stay mapped, as Go may hold slices of them.
	// Later calls return [ErrClosed], except Close, which does nothing.
	Close() error
}

// Info describes a [Device].
type Info struct {
	_ extensible

	Backend string // such as "cuda"
	Name    string // such as "NVIDIA H100"
	// Driver names the driver and its version, such as "CUDA 13.2", for people
	// to read. It is empty if the device has none or cannot tell.
	Driver string

	// Memory is the device's size in bytes.
	Memory int64
	// Recommended, if not 0, is the most that a program should reserve. It is
	// the default for [Options.Limit] and for the residency cap.
	Recommended int64
	// MaxChunk, if not 0, is the size of the largest single driver allocation.
	MaxChunk int64
	// PageSize is the granularity of page mapping, a power of two, or 0 if the
	// device does not map pages.
	PageSize int64
	// TransferAlign, if not 0, is a power of two up to 256 that divides the
	// offset and size of every copy and fill.
	TransferAlign int64
	// Unordered says that a stream may overlap its own commands, so that memory
	// is reused only once its work has finished.
	Unordered bool
	// Unified says that every kind of memory comes out of the computer's RAM, as on
	// Apple silicon and integrated GPUs. See [Options.TotalLimit].
	Unified bool
}

// A Kind says where memory lives and who can address it.
type Kind uint8

const (
	// DeviceLocal memory is for the GPU alone.
	DeviceLocal Kind = iota
	// HostVisible memory is pinned or shared: both Go and the GPU address it.
	HostVisible
	// Managed memory is addressed by both, and migrates to whichever uses it.
	Managed

	numKinds = iota
)

// String returns "device", "host" or "managed".
func (k Kind) String() string {
	if k >= numKinds {
		return "invalid"
	}
	return [numKinds]string{"device", "host", "managed"}[k]
}

// ChunkConfig asks a [Device] for a [Chunk].
type ChunkConfig struct {
	_ extensible

	Size int64 // positive, and at most Info.MaxChunk
	Kind Kind
}

// A Chunk is one driver allocation.
type Chunk struct {
	Addr     uint64  // the GPU's address for it, a multiple of 256
	Handle   uintptr // the driver's object, if it has one, such as an MTLBuffer
	Size     int64   // as requested
	Kind     Kind
	Bytes    []byte // the host's view, unless Kind is DeviceLocal
	Imported bool   // it came from Importer.Import
}

// A Span is the operand of a copy or fill: part of a chunk, or of a range of
// mapped pages. One side of a copy may belong to another device.
type Span struct {
	Addr   uint64  // of the first byte
	Handle uintptr // of the chunk
	Offset int64   // of the first byte within the chunk
	Size   int64   // positive
	Kind   Kind
}

// StreamConfig asks a [Device] for a [Stream]. The zero value creates a queue.
type StreamConfig struct {
	_ extensible

	// Default asks for the device's default queue, which the device keeps and
	// which closing the Stream does not destroy.
	Default bool
	// Adopt asks for the program's own queue Native, which closing the Stream
	// does not destroy and which may by then be gone.
	Adopt  bool
	Native uintptr
}

// A Stream is a native in-order queue. The allocator makes one call on it at a
// time, from any goroutine, and closes it once its work has finished and all
// its marks are closed. A Stream may also implement [Capturer] and [Forker].
type Stream interface {
	// Native returns the driver's handle, such as a CUstream.
	Native() uintptr
	// NewMark creates a mark for this stream to record.
	NewMark() (Mark, error)
	// Record places m behind all work queued so far, the program's own
	// included. On a stream that is being captured it returns [ErrCapturing].
	Record(m Mark) error
	// Wait orders later work after the recorded mark of another stream. It does not wait
	// for the mark, though it may block while the native queue is full. For a mark of
	// another device it may return [errors.ErrUnsupported].
	Wait(m Mark) error
	// Copy queues a copy between spans of equal size that do not overlap.
	Copy(dst, src Span) error
	// Fill queues a write of value to every byte of dst.
	Fill(dst Span, value byte) error
	// Close releases the stream, even if it reports an error.
	Close() error
}

// A Mark is a native event. The allocator reuses marks. Before it records one again
// or closes it, it has seen it done, every stream that waited for it has passed that
// wait, and no call on it is running.
//
// Done and Wait may be called concurrently with each other and with calls on any
// stream, and must not disturb a capture.
type Mark interface {
	// Done reports, without blocking, whether the work before the mark has finished.
	Done() (bool, error)
	// Wait blocks until that work has finished or ctx ends.
	Wait(ctx context.Context) error
	// Close releases the mark, even if it reports an error.
	Close() error
}

// A Page is physical memory that has no address until it is mapped.
type Page struct {
	Handle uintptr
	Size   int64
}

// A Mapper is a [Device] that separates addresses from device-local memory. It
// is used only if [Info.PageSize] is not 0; all addresses and sizes are
// multiples of that. One page may be mapped at several addresses. A call that
// fails changes nothing.
type Mapper interface {
	// NewRange reserves addresses with no memory behind them.
	NewRange(size int64) (addr uint64, err error)
	// FreeRange gives back a whole range in which nothing is mapped.
	FreeRange(addr uint64, size int64) error
	// NewPage takes memory from the driver.
	NewPage(size int64) (Page, error)
	// FreePage gives back a page that is mapped nowhere.
	FreePage(Page) error
	// Map places pages one after another from addr, readable and writable.
	Map(addr uint64, pages []Page) error
	// Unmap removes one mapping, through which no unfinished work goes.
	Unmap(addr uint64, page Page) error
}

// An Importer is a [Device] that can address the program's own memory.
type Importer interface {
	// Import wraps data, without a copy, as a host-visible chunk. FreeChunk
	// drops the wrapper and leaves the memory alone.
	Import(data []byte) (Chunk, error)
}

// A Resident is a [Device] whose memory the system may page out unless it is in
// a residency set. An allocator with a set uses chunks, never page mapping.
type Resident interface {
	// NewResidencySet creates an empty set, or returns [errors.ErrUnsupported].
	NewResidencySet() (residency.Driver, error)
}

// A Meter is a [Device] that can say how much of its memory is free.
type Meter interface {
	// FreeMemory returns the free bytes, as far as the driver can tell. Not every
	// driver counts what other processes hold.
	FreeMemory() (int64, error)
}

// A Capturer is a [Stream] whose work can be captured as a graph.
type Capturer interface {
	// Capturing reports whether anyone is capturing the stream.
	Capturing() (bool, error)
	// BeginCapture starts a capture that any goroutine may continue and end.
	BeginCapture() error
	// EndCapture ends the capture, even if it reports an error.
	EndCapture() (Executable, error)
}

// A Forker is a [Capturer] whose capture can spread to other streams. Its EndCapture
// ends the capture on all of them, and returns [ErrCapturing] if one has work that
// the first stream is not ordered after.
type Forker interface {
	Capturer
	// RecordInCapture returns a mark behind the work captured on the stream so far.
	RecordInCapture() (CaptureMark, error)
	// WaitInCapture orders later work after a mark of a capture that is in progress
	// on the same device. The stream is in that capture, or in none and now enters it.
	// If the error is [errors.ErrUnsupported], the capture is unharmed.
	WaitInCapture(CaptureMark) error
}

// A CaptureMark is a place in a capture. The allocator closes it once the capture has ended.
type CaptureMark interface {
	// Close releases the mark, even if it reports an error.
	Close() error
}

// An Executable is a captured graph that is ready to run.
type Executable interface {
	// Launch queues one run on s, a stream of the same device.
	Launch(s Stream) error
	// Close releases the graph, even if it reports an error. No launch is unfinished.
	Close() error
}
