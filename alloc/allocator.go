package alloc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"

	"github.com/gpumem/gpumem/internal/core/progress"
	"github.com/gpumem/gpumem/internal/core/space"
	"github.com/gpumem/gpumem/internal/hostcopy/workers"
	"github.com/gpumem/gpumem/internal/mutex"
	"github.com/gpumem/gpumem/residency"
)

// An Allocator hands out the memory of one [Device]. Its methods, and those of
// all that it returns, may be called from any goroutine.
type Allocator struct {
	// mu guards every field that changes, here and in the allocator's queues,
	// pools, graphs and blocks. lock.go says how it is used.
	mu mutex.Mutex
	// These three spare the warm path from reading the options.
	unchecked  bool // it works, with no debug check
	plain      bool // and with no stack to record
	observed   bool // buffers go into the history or the table of addresses
	addresses  addressTable
	smallBelow [numKinds]int64    // the size from which a block goes to the large heap
	space      space.Space[owner] // its clock numbers the allocations
	accounts   [numAccounts]account
	total      account // of the device's and the host's
	heaps      [numHeaps]heap
	book       progress.Book

	dev          Device
	info         Info
	opts         Options
	mapper       Mapper         // nil without page mapping
	resident     *residency.Set // nil without residency
	defaultQueue *Queue
	largest      int64 // the largest size that may be requested

	// memoryTurn is held around every driver call that takes, maps or releases
	// memory. So the limit needs no account of growth in progress.
	memoryTurn fairLock
	mapping    mappingScratch
	evicted    []*backing // on their way back to the driver, under the turn

	queues      queueSet
	mirrors     map[*Queue]*mirror
	mirrorsKept int // by the last sweep
	retiring    retiringSet
	captures    int // in progress
	graphs      map[*Graph]struct{}
	pools       map[*Pool]struct{}
	sleep       sleepState
	shedding    bool // see shed

	onPressure []*pressureFunc // replaced, never changed in place

	arrivals      uint64 // numbers the attempts
	spareAttempts []*attempt
	spareExtras   []*extra

	counts   Stats // all but the accounts and residency
	sites    siteTable
	history  history
	recorder *recorder // nil without GPUMEM_RECORD
	debug    inspector
	copiers  workers.Group // of transfers

	// err is why the allocator has stopped; ctx ends with it.
	err    error
	ctx    context.Context
	cancel context.CancelCauseFunc
	ending shutdown
}

// New returns an allocator over dev. Close the allocator before the device.
func New(dev Device, opts Options) (*Allocator, error) {
	if v := reflect.ValueOf(dev); dev == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, fmt.Errorf("%w: nil device", ErrInvalid)
	}
	opts, err := opts.resolve(dev)
	if err != nil {
		return nil, err
	}
	recorder, err := newRecorder(&opts)
	if err != nil {
		return nil, err
	}
	info := dev.Info()
	a := &Allocator{
		dev:        dev,
		info:       info,
		opts:       opts,
		largest:    maxSize,
		memoryTurn: newFairLock(),
		queues:     queueSet{byNative: map[uintptr]*Queue{}},
		mirrors:    map[*Queue]*mirror{},
		graphs:     map[*Graph]struct{}{},
		pools:      map[*Pool]struct{}{},
		history:    newHistory(opts.History),
	}
	a.mu.Init()
	a.ctx, a.cancel = context.WithCancelCause(context.Background())
	a.ending.init()
	if info.MaxChunk != 0 {
		a.largest = info.MaxChunk
	}
	if a.resident, err = residency.New(residencyOf(dev), opts.Residency); err != nil {
		return nil, err
	}
	if info.PageSize != 0 && a.resident == nil && !opts.NoPageMapping {
		a.mapper, _ = dev.(Mapper)
	}
	a.lock()
	if err = a.start(); err == nil {
		a.recorder = recorder
	}
	a.leave()
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// residencyOf returns what opens a native residency set on dev.
func residencyOf(dev Device) func() (residency.Driver, error) {
	if resident, ok := dev.(Resident); ok {
		return resident.NewResidencySet
	}
	return func() (residency.Driver, error) { return nil, errors.ErrUnsupported }
}

func (a *Allocator) start() (err error) {
	a.openHeaps()
	a.replan()
	a.resident.ReportIdle(a.idleMembers)
	if a.defaultQueue, err = a.openQueue(StreamConfig{Default: true}); err != nil {
		return err
	}
	if err := a.debug.start(a); err != nil {
		return err
	}
	if err := a.reserve(); err != nil {
		return err
	}
	if a.opts.IdleTimeout > 0 {
		a.spawn(a.trimWhenIdle)
	}
	return nil
}

// Info describes the allocator's device. PageSize is 0 unless pages are mapped.
func (a *Allocator) Info() Info {
	if !a.valid() {
		return Info{}
	}
	info := a.info
	if a.mapper == nil {
		info.PageSize = 0
	}
	return info
}

// KeepAlive tells the residency heartbeat that the program is still at work.
// Allocations and queue operations do so too. It costs one atomic load.
func (a *Allocator) KeepAlive() {
	if a != nil && a.resident != nil {
		a.resident.Touch()
	}
}

// replan must follow any change to what it reads.
func (a *Allocator) replan() {
	a.unchecked = a.err == nil && a.opts.Debug == 0
	a.plain = a.unchecked && a.opts.StackRate == 0
	a.observed = a.opts.History != 0 || a.addresses.first != nil
}

// stop refuses all further work and releases all that wait. It says nothing about
// the work that is submitted, which may still be running. The first cause stands,
// until the program closes the allocator.
func (a *Allocator) stop(cause error) {
	if a.err == nil || errors.Is(cause, ErrClosed) {
		a.err = cause
	}
	a.replan()
	a.cancel(cause)
}

// loseTrack stops the allocator because the driver will not say when some work has finished.
func (a *Allocator) loseTrack(doing string, cause error) {
	if errors.Is(cause, ErrOutOfMemory) { // later calls must not seem merely to lack room
		cause = errors.New(cause.Error())
	}
	if a.err == nil {
		a.stop(fmt.Errorf("%s: %w: %w", doing, ErrDeviceLost, cause))
	}
}

// log writes a record with the current counters. No fairLock may be held.
func (a *Allocator) log(level slog.Level, msg string, attrs ...slog.Attr) {
	logger := a.opts.Logger
	if logger == nil {
		return
	}
	stats := a.stats()
	// A panic in the logger has nowhere to be reported.
	_ = a.callProgram(func() error {
		logger.LogAttrs(context.Background(), level, msg, append(attrs, slog.Any("stats", stats))...)
		return nil
	})
}
