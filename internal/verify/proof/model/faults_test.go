package model

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing/synctest"

	"github.com/gpumem/gpumem/alloc"
)

var (
	errInjected = errors.New("injected fault")
	errNoRoom   = fmt.Errorf("%w: %w", errInjected, alloc.ErrOutOfMemory)
)

var (
	memoryMethods = strings.Fields("NewChunk FreeChunk Import NewSharedChunk OpenChunk NewRange FreeRange NewPage FreePage Map Unmap")
	eventMethods  = strings.Fields("Stream.NewMark Stream.Record Stream.Wait Mark.Done Mark.Wait")
	otherMethods  = strings.Fields(`NewStream Stream.Close Stream.Copy Stream.Fill Mark.Close Stream.Capturing FreeMemory
		Stream.BeginCapture Stream.EndCapture Stream.RecordInCapture Stream.WaitInCapture CaptureMark.Close
		Executable.Launch Executable.Close
		Residency.Add Residency.Remove Residency.Commit`)
)

var (
	memoryFaults = expected("faults in memory calls")
	eventFaults  = expected("faults in events, records and waits")
	otherFaults  = expected("faults in other calls")
	peerFaults   = expected("faults in a peer's calls")
	recoveries   = expected("recoveries from skipped work")
	scouted      = expected("buffers taken between a failure and its recovery")
)

// An injector fails driver calls. The device goes on working.
type injector struct {
	mu         sync.Mutex
	methods    []string
	pass, fail int // how many of their calls succeed first, and how many then fail
	cause      error
	struck     []string
}

func (f *injector) arm(methods []string, pass, fail int, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.methods, f.pass, f.fail, f.cause = methods, pass, fail, cause
}

func (f *injector) disarm() { f.arm(nil, 0, 0, nil) }

func (f *injector) hook(method string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fail == 0 || !slices.Contains(f.methods, method) {
		return nil
	}
	if f.pass--; f.pass >= 0 {
		return nil
	}
	f.fail--
	f.struck = append(f.struck, method)
	return fmt.Errorf("%s: %w", method, f.cause)
}

// report returns the methods that have failed since it was last called.
func (f *injector) report() (struck []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	struck, f.struck = f.struck, nil
	return struck
}

// fault makes one or two of the next driver calls of some kind fail.
func (m *machine) fault() bool {
	if !m.Faults {
		return false
	}
	target, methods := &m.faults, pick(m.dice, [][]string{memoryMethods, eventMethods, eventMethods, otherMethods})
	if m.Churn && !m.oneIn(8) {
		methods = memoryMethods
	} else if m.oneIn(2) {
		methods = []string{pick(m.dice, methods)}
	}
	if m.peer != nil && m.oneIn(3) {
		target = &m.peer.faults
	}
	pass, fail := 1<<m.IntN(4)-1, 1+m.IntN(4)/3
	cause := pick(m.dice, []error{errInjected, errInjected, errNoRoom})
	m.logf("%d calls of %v will fail after %d (peer: %t): %v", fail, methods, pass, target != &m.faults, cause)
	target.arm(methods, pass, fail, cause)
	return true
}

// noteFaults reports whether a driver call has failed in this operation.
func (m *machine) noteFaults() bool {
	for _, method := range m.faults.report() {
		m.logf("%s has failed", method)
		m.residencyFailed = m.residencyFailed || strings.HasPrefix(method, "Residency.")
		switch m.faulted = true; {
		case slices.Contains(memoryMethods, method):
			m.seen[memoryFaults]++
		case slices.Contains(eventMethods, method):
			m.seen[eventFaults]++
		default:
			m.seen[otherFaults]++
		}
	}
	if m.peer != nil {
		for _, method := range m.peer.faults.report() {
			m.logf("the peer's %s has failed", method)
			m.faulted = true
			m.seen[peerFaults]++
		}
	}
	return m.faulted
}

func (m *machine) mendDrivers() {
	m.faults.disarm()
	if m.peer != nil {
		m.peer.faults.disarm()
	}
}

// insist repeats a call until no fault gets in its way.
func (m *machine) insist(call func() error) {
	const tries = 6 // each of two devices fails twice at most, and a queue may report that once more
	err := call()
	for try := 1; try < tries && errors.Is(err, errInjected); try++ {
		err = call()
	}
	m.must(err)
}

// insistOn is insist for a call with a result.
func insistOn[T any](m *machine, call func() (T, error)) (result T) {
	m.insist(func() (err error) {
		result, err = call()
		return err
	})
	return result
}

// tolerate takes the error of a call that has its effect even if the driver fails.
func (m *machine) tolerate(err error) {
	if !errors.Is(err, errInjected) {
		m.must(err)
	}
}

// damaged reports whether a failure that no call has returned may be making a
// queue skip its work: that of an ordered allocation, or of a driver call.
func (m *machine) damaged() bool {
	if !m.noteFaults() {
		return len(m.held) > 0 && m.a.Stats().Failures > m.failures
	}
	return len(m.held) > 0 || slices.ContainsFunc(m.queues, func(q *queue) bool {
		_, err := q.timeline.Value()
		return err != nil || q.running() && m.holdsWork(q)
	})
}

// recover gets all queues working again after some have skipped their work.
func (m *machine) recover() {
	m.logf("recover")
	m.seen[recoveries]++
	m.mendDrivers()
	loot := m.scavenge()
	m.cancelWaiters()
	m.endCaptures()
	m.eachBatch(m.endBatch)
	m.unlockGates()
	synctest.Wait()
	for _, q := range m.queues {
		if err := q.Synchronize(m.ctx); !isCause(err) {
			m.must(err)
		}
		q.timeline, q.signalled = q.a.NewTimeline(), 0
	}
	for _, buf := range loot {
		m.must(m.a.Free(buf))
		m.local.remove(buf.Size())
	}
	m.tolerate(m.scout.Synchronize(m.ctx))
	m.finishAll()
	m.rest()
	for _, t := range m.held {
		t.end()
	}
	synctest.Wait() // that may have released holds
	for _, b := range m.buffers {
		b.tag = 0
	}
	failures := m.a.Stats().Failures
	if !m.noteFaults() && (failures < m.failures || failures > m.failures+int64(len(m.held))) {
		m.failf("%d failures after %d, with %d tasks held", failures, m.failures, len(m.held))
	}
	m.failures, m.broken = failures, false
}

// isCause reports whether err is a reason for which a queue may skip its work.
func isCause(err error) bool {
	return isRefusal(err) || errors.Is(err, errAbandoned) || errors.Is(err, alloc.ErrClosed) || errors.Is(err, alloc.ErrDeviceLost)
}

// scavenge writes to as much memory as it can get. Recovery lets all work finish,
// so this is the moment at which a failure that passed for completion shows as a race.
func (m *machine) scavenge() (loot []alloc.Buffer) {
	if m.inspects() {
		return nil
	}
	for size := m.Largest; size >= 64*kiB && len(loot) < 12; {
		ctx, cancel := m.briefly()
		buf, err := m.a.AllocWith(context.WithValue(ctx, spareCache{}, true), alloc.Request{Queue: m.scout, Size: size})
		if cancel(); m.refused(err) {
			size /= 4
			continue
		}
		m.logf("the scout writes %d bytes at %#x", size, buf.Addr())
		m.seen[scouted]++
		m.local.add(size)
		m.must(kernel{handle: buf, write: m.newTag()}.run(m.dev.Sim, m.scout.Native()))
		loot = append(loot, buf)
	}
	return loot
}
