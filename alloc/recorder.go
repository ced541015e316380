package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/format/recfile"
)

const (
	recordedOps = 1_000_000 // unless Options.History says

	// A program may run out of memory all the time, and go on. Saving then takes
	// one part in savingShare of its time, after a first savingBurst.
	savingShare = 10
	savingBurst = 3 * time.Second
)

// A recorder saves the history in the file that GPUMEM_RECORD names.
type recorder struct {
	path       string
	turn       fairLock // guards the rest, and the file
	pauseUntil time.Time
	hasFailure bool // the file has
}

// recorders counts the allocators of this process that have been given each path.
var recorders = struct {
	sync.Mutex
	byPath map[string]int
}{byPath: map[string]int{}}

// newRecorder returns nil unless the environment asks for a recording. Otherwise it
// also switches on the options that one needs.
func newRecorder(opts *Options) (*recorder, error) {
	name := os.Getenv(recfile.Variable)
	if name == "" {
		return nil, nil
	}
	path, err := filepath.Abs(strings.ReplaceAll(name, "%p", strconv.Itoa(os.Getpid())))
	if err == nil {
		err = checkReplaceable(path)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %s=%s: %w", ErrInvalid, recfile.Variable, name, err)
	}
	opts.History, opts.StackRate = cmp.Or(opts.History, recordedOps), cmp.Or(opts.StackRate, 1)

	recorders.Lock()
	defer recorders.Unlock()
	if recorders.byPath[path]++; recorders.byPath[path] > 1 {
		path = withInfix(path, strconv.Itoa(recorders.byPath[path]))
	}
	return &recorder{path: path, turn: newFairLock()}, nil
}

func withInfix(path, infix string) string {
	ext := filepath.Ext(path)
	return strings.TrimSuffix(path, ext) + "." + infix + ext
}

// checkReplaceable finds a bad path when the program starts, not when it fails.
func checkReplaceable(path string) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return errors.New("not a regular file")
	}
	file, err := createBeside(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), os.Remove(file.Name()))
}

func createBeside(path string) (*os.File, error) {
	return os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.tmp")
}

// saveAfterFailure saves the history before the program, which may end at once,
// learns that memory has run out.
func (r *recorder) saveAfterFailure(d *demand) {
	a := d.queue.a
	if r == nil || a.acquire(forever, forever, r.turn) != nil {
		return
	}
	var err error
	if start := time.Now(); !a.ending.begun && !start.Before(r.pauseUntil) {
		err = r.save(a)
		if earliest := start.Add(-savingShare * savingBurst); r.pauseUntil.Before(earliest) {
			r.pauseUntil = earliest
		}
		r.pauseUntil = r.pauseUntil.Add(savingShare * time.Since(start))
	}
	r.turn.release()
	if err != nil {
		d.log(slog.LevelWarn, "gpumem: saving the recording failed", slog.Any("error", err))
	}
}

func (r *recorder) saveAtClose(a *Allocator) error {
	if r == nil {
		return nil
	}
	if err := a.acquire(forever, forever, r.turn); err != nil {
		return err
	}
	defer r.turn.release()
	return r.save(a)
}

// save replaces the file whole, or not at all.
func (r *recorder) save(a *Allocator) error {
	return a.unlocked(func() error {
		s := a.Snapshot()
		hasFailure := slices.ContainsFunc(s.History, func(op Op) bool { return op.Action == ActionFail })
		file, err := createBeside(r.path)
		if err != nil {
			return fmt.Errorf("gpumem: saving the recording: %w", err)
		}
		err = errors.Join(s.WriteRecording(file), file.Close())
		if err == nil && r.hasFailure && !hasFailure {
			_ = os.Rename(r.path, withInfix(r.path, "oom")) // the user may have moved it already
		}
		if err == nil {
			err = os.Rename(file.Name(), r.path)
		}
		if err != nil {
			return errors.Join(fmt.Errorf("gpumem: saving the recording: %w", err), os.Remove(file.Name()))
		}
		r.hasFailure = hasFailure
		return nil
	})
}
