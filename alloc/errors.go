package alloc

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/sentinel"
)

// The causes of failure, for [errors.Is]. What a device cannot do is reported
// as [errors.ErrUnsupported].
var (
	// ErrOutOfMemory is matched by every [OutOfMemoryError].
	ErrOutOfMemory = errors.New("gpumem: out of memory")
	// ErrClosed reports the use of something that was closed.
	ErrClosed = sentinel.ErrClosed
	// ErrUnavailable reports a missing driver or device.
	ErrUnavailable = errors.New("gpumem: device unavailable")
	// ErrDeviceLost reports a fault after which the device does no more work.
	// Close the allocator. From a call that involves another allocator's event or
	// buffer, it may be that one's device.
	ErrDeviceLost = errors.New("gpumem: device lost")
	// ErrCapturing reports a call that would break a graph capture.
	ErrCapturing = errors.New("gpumem: graph capture in progress")
	// ErrPanic reports a panic in a function that the program passed in.
	ErrPanic = errors.New("gpumem: callback panicked")

	// ErrInvalid reports a bad argument. The errors below match it too.
	ErrInvalid = sentinel.ErrInvalid
	// ErrSize reports a size or range that is negative, overflows or is out of bounds.
	ErrSize = fmt.Errorf("%w: bad size", ErrInvalid)
	// ErrTooLarge reports a size above the device's largest allocation.
	ErrTooLarge = fmt.Errorf("%w: too large for one allocation", ErrInvalid)
	// ErrAlignment reports a bad alignment, or a transfer that breaks the device's.
	ErrAlignment = fmt.Errorf("%w: bad alignment", ErrInvalid)
	// ErrFreed reports a buffer that was freed, or an address that no live buffer starts at.
	ErrFreed = fmt.Errorf("%w: buffer is not live", ErrInvalid)
	// ErrBatchOpen reports a call that has to wait until the batch of a queue has ended.
	ErrBatchOpen = fmt.Errorf("%w: a batch is open on the queue", ErrInvalid)
	// ErrAsleep reports a buffer or a graph that has to be woken first.
	ErrAsleep = fmt.Errorf("%w: it is asleep", ErrInvalid)
	// ErrForeign reports a buffer, queue or pool of another allocator.
	ErrForeign = fmt.Errorf("%w: belongs to another allocator", ErrInvalid)
)

var errForeignBuffer = fmt.Errorf("%w: the buffer", ErrForeign)

// unlessClosed is for Close methods: closing what is closed already does nothing.
func unlessClosed(err error) error {
	if errors.Is(err, ErrClosed) {
		return nil
	}
	return err
}
