package alloc

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/gpumem/gpumem/residency"
)

// An extensible field keeps programs from comparing its struct or listing the
// values without their names, so that fields of any type can be added.
type extensible [0]func()

// Options configure an [Allocator]. The zero value suits most programs.
type Options struct {
	_ extensible

	// Limit bounds the device-local bytes reserved from the driver. If it is 0,
	// the bound is [Info.Recommended], or else what the driver will give.
	// [Allocator.SetLimit] moves it.
	Limit int64
	// Headroom, if not 0, lowers that bound so that this many bytes of the device stay
	// free for others, counted from what is free when [New] is called. CUDA, ROCm and
	// some Level Zero drivers see what other processes hold; Metal and the host device
	// do not.
	Headroom int64
	// TrackHeadroom checks Headroom each time that the allocator takes device-local
	// memory from the driver, rather than once in [New]. A request that would use the
	// headroom is treated as if the device were full.
	TrackHeadroom bool
	// HostLimit, if not 0, bounds the reserved bytes of all other kinds.
	HostLimit int64
	// TotalLimit, if not 0, bounds the reserved bytes of all kinds together, imports
	// included. Idle memory of one kind is given up for another. On a device that is
	// [Info.Unified], set it to [Info.Recommended].
	TotalLimit int64

	// Reserve is how many device-local bytes [New] takes at once. Trimming never goes
	// below it. But unless NoGrow is set, it is given up for a lowered limit, or for a
	// request that finds no other room, even if that request then fails.
	Reserve int64
	// NoGrow refuses to take any device-local memory beyond Reserve, rounded up to whole
	// pages. Host-visible memory, which stages transfers too, still grows up to HostLimit.
	NoGrow bool
	// IdleTimeout, if not 0, gives memory back once it has been idle that long.
	IdleTimeout time.Duration
	// Frugal prefers memory to time. Rather than take more memory, a queue waits on
	// the GPU for the frees of other queues, and empty chunks that fit badly are
	// replaced. Do not set it if one queue's work can wait for later work of another.
	Frugal bool
	// NoPageMapping makes every buffer part of a plain driver allocation, as the
	// drivers' own IPC handles need. It rules out growable buffers and sleep.
	NoPageMapping bool

	// Residency configures the residency set of a device that has one. Its cap
	// is by default [Info.Recommended].
	Residency residency.Options

	// Logger, if not nil, is told of growth and trimming at debug level and of
	// failures at warning level. No lock is held while it runs, and it may call the
	// allocator as an [Allocator.OnPressure] callback may.
	Logger *slog.Logger
	// StackRate, if not 0, records the stack of about one allocation in every
	// StackRate bytes, for [Snapshot.Sites]. A rate of 1 records them all.
	StackRate int64
	// History is how many of the latest operations [Snapshot.History] keeps.
	History int
	// Debug switches checks on, as does the environment variable GPUMEM_DEBUG.
	Debug Debug

	mostLimit int64 // what Headroom leaves, or 0
}

// resolve checks o and applies the defaults of the device and the environment.
func (o Options) resolve(dev Device) (Options, error) {
	if min(o.Limit, o.Headroom, o.HostLimit, o.TotalLimit, o.Reserve, o.StackRate, int64(o.History), int64(o.IdleTimeout)) < 0 {
		return o, fmt.Errorf("%w: an option is negative", ErrInvalid)
	}
	var err error
	if o.mostLimit, err = o.beyondHeadroom(dev); err != nil {
		return o, err
	}
	o.Limit = o.limitFor(o.Limit, dev.Info())
	if o.Reserve > maxSize || o.Limit != 0 && o.Reserve > o.Limit || o.TotalLimit != 0 && o.Reserve > o.TotalLimit {
		return o, fmt.Errorf("%w: Reserve of %d bytes is above the limit", ErrSize, o.Reserve)
	}
	if o.NoGrow && o.Reserve == 0 {
		return o, fmt.Errorf("%w: NoGrow needs a Reserve", ErrInvalid)
	}
	if o.Residency.Cap == 0 {
		o.Residency.Cap = dev.Info().Recommended
	}
	if o.Debug, err = o.Debug.withEnvironment(); err != nil {
		return o, err
	}
	if o.Debug&DebugLeaks != 0 {
		o.StackRate = 1
	}
	return o, nil
}

// limitFor returns the bound that a value of Limit stands for, or 0 if there is none.
func (o Options) limitFor(asked int64, info Info) int64 {
	limit := cmp.Or(asked, info.Recommended, o.mostLimit)
	return min(limit, cmp.Or(o.mostLimit, limit))
}

// beyondHeadroom returns the most of dev that Headroom leaves, or 0 if there is no Headroom.
func (o Options) beyondHeadroom(dev Device) (bytes int64, err error) {
	if o.Headroom == 0 {
		return 0, nil
	}
	free := dev.Info().Memory
	if meter, ok := dev.(Meter); ok && !o.TrackHeadroom {
		if free, err = meter.FreeMemory(); err != nil {
			return 0, fmt.Errorf("reading free memory: %w", err)
		}
	}
	if free <= o.Headroom {
		return 0, fmt.Errorf("%w: a headroom of %d bytes leaves none of the %d that are free", ErrOutOfMemory, o.Headroom, free)
	}
	return free - o.Headroom, nil
}
