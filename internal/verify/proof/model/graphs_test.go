package model

import (
	"errors"
	"slices"

	"github.com/gpumem/gpumem/alloc"
)

const maxGraphs = 3

var (
	forks         = expected("forks of a capture")
	unjoined      = expected("captures that were not joined")
	sharedScratch = expected("buffers in the scratch of another graph")
	awaitedWork   = expected("launches that only a wait in the capture orders")
)

// A graph is the program's record of an alloc.Graph, all of whose kernels write.
type graph struct {
	*alloc.Graph
	queue    *queue
	branches []*queue // the first is queue
	users    []*queue // named by Use
	group    *group   // or nil
	declared bool     // the program captures and launches it itself
	failed   bool     // the driver could not end its capture
	result   bool     // its requests set Request.Result for now
	kernels  []kernel
	// scrap is what each branch has freed, less what it has allocated since.
	scrap map[*queue]int64
}

// A group is the program's record of an alloc.GraphGroup.
type group struct {
	*alloc.GraphGroup
	alloc.GraphGroupOptions
	declared bool
	// scratch stands for all of it where the program has to order the launches.
	scratch buffer
	state   *buffer // an older buffer that its graphs tend to share
}

func (m *machine) capturable(q *queue) bool {
	return q != nil && q.Queue != m.a.DefaultQueue() && !slices.ContainsFunc(m.waiters, func(w *waiter) bool { return w.queue == q })
}

func (m *machine) someGroup() *group {
	if m.group == nil {
		m.group = &group{GraphGroupOptions: alloc.GraphGroupOptions{ResultsInScratch: m.oneIn(2)}, declared: m.oneIn(4)}
		m.group.GraphGroup = insistOn(m, func() (*alloc.GraphGroup, error) { return m.a.NewGraphGroup(m.group.GraphGroupOptions) })
	}
	if m.oneIn(4) || slices.ContainsFunc(m.graphs, func(g *graph) bool { return g.group != nil && g.capturing() }) {
		return nil
	}
	return m.group
}

func (g *graph) begin() (*alloc.Graph, error) {
	switch {
	case g.group == nil && g.declared:
		return g.queue.DeclareCapture()
	case g.group == nil:
		return g.queue.BeginCapture()
	case g.declared:
		return g.group.DeclareCapture(g.queue.Queue)
	}
	return g.group.BeginCapture(g.queue.Queue)
}

func (m *machine) beginCapture() bool {
	q, b := m.ownQueue(), pick(m.dice, m.buffers)
	writer := pick(m.dice, []*queue{q, m.anyQueue()})
	if !m.mayBeginCapture(q) || writer == nil || b == nil || !b.stored || !b.writable() || m.oneIn(2) {
		return m.beginCaptureOn(q)
	}
	m.touch(b, writer, true)
	written := insistOn(m, writer.Record)
	if m.oneIn(2) { // that orders q, but not the graph
		m.order(writer, q)
	}
	if m.beginCaptureOn(q); q.capture != nil {
		if m.oneIn(4) {
			m.finishAll()
		}
		m.captureAfter(q.capture, b, written)
	}
	m.tolerate(written.Close())
	return true
}

// captureAfter has g wait for an earlier event that is behind all work on b. Unless that
// is refused, it orders the launches on any queue.
func (m *machine) captureAfter(g *graph, b *buffer, written *alloc.Event) {
	m.logf("the capture waits for an event of queue %d", b.writer.id)
	finished := len(m.held) == 0 && m.peer == nil && m.dev.Stats().Unfinished == 0
	if err := g.queue.Wait(written); err == nil {
		b.awaiter = g
	} else if finished || b.writer == g.queue || !errors.Is(err, alloc.ErrCapturing) {
		m.tolerate(err)
	}
	if m.captureOlder(g, b); !m.sleeping && m.oneIn(2) { // while that work is likely to be unfinished
		m.endCapture(g)
		m.launchOn(g, m.ownQueue())
	}
}

func (m *machine) mayBeginCapture(q *queue) bool {
	return m.capturable(q) && len(m.graphs) < maxGraphs && !m.Sim.Unordered
}

func (m *machine) beginCaptureOn(q *queue) bool {
	if !m.mayBeginCapture(q) {
		return false
	}
	g := &graph{queue: q, branches: []*queue{q}, group: m.someGroup(), declared: m.oneIn(3), scrap: map[*queue]int64{}}
	if g.group != nil {
		g.declared = g.group.declared
		m.regrouped = true
	}
	m.logf("queue %d begins a capture (declared: %t, in the group: %t)", q.id, g.declared, g.group != nil)
	if q.encoding() && m.oneIn(2) { // the hold can then end during the capture
		m.launchEncoded(q)
	}
	refused, err := m.beginUnlessHeld(q, func() (err error) {
		g.Graph, err = g.begin()
		return err
	})
	if refused || errors.Is(err, errInjected) {
		return true
	}
	m.must(err)
	q.capture, m.graphs = g, append(m.graphs, g)
	return true
}

func (g *graph) capturing() bool { return g.queue.capture == g }

// mayKeep reports whether g may keep the memory of b, which is freed now.
func (g *graph) mayKeep(b *buffer) bool {
	captured := func(q *queue) bool { return q.capture == g }
	return b.born == g || b.shared && g.group != nil ||
		g.capturing() && (captured(b.owner) || slices.ContainsFunc(b.users, captured) || b.copied) ||
		slices.ContainsFunc(g.kernels, func(k kernel) bool { return k.buffer == b })
}

// checkParked checks a figure that guarantees rest on. It counts only the graphs
// whose branches can reuse nothing but their own frees.
func (m *machine) checkParked(before observation, refusal error) {
	oom, ok := errors.AsType[*alloc.OutOfMemoryError](refusal)
	if !ok || oom.Kind != alloc.DeviceLocal || before.cached > 0 || m.sleeping {
		return
	}
	var least int64
	for _, g := range m.graphs {
		for _, bytes := range g.scrap {
			if g.declared && g.group == nil {
				least += bytes
			}
		}
	}
	// A capture whose pages could not be mapped counts them all, as it may keep any.
	if oom.Parked < least || !m.Faults && oom.Parked > oom.Reserved-oom.Live {
		m.failf("graphs keep at least %d freed bytes, but %d count as parked in %w", least, oom.Parked, oom)
	}
}

// noteScrap is for a buffer that has been freed or, if bytes is negative, allocated.
func (b *buffer) noteScrap(bytes int64) {
	if g := b.born; g != nil && g.capturing() && b.Kind() == alloc.DeviceLocal {
		g.scrap[b.owner] = max(0, g.scrap[b.owner]+bytes)
	}
}

// capture adds to a capture in progress, or ends it.
func (m *machine) capture() bool {
	g := pick(m.dice, m.graphs)
	if g == nil || !g.capturing() {
		return false
	}
	b := pick(m.dice, m.buffers)
	if g.group != nil && slices.Contains(m.buffers, g.group.state) && !m.oneIn(4) {
		b = g.group.state
	}
	switch {
	case m.oneIn(4):
		m.endCapture(g)
	case m.oneIn(4) && b != nil && b.stored && !b.encoded:
		m.captureOlder(g, b)
	case m.oneIn(3):
		m.fork(g)
	case m.oneIn(6):
		m.askTooMuch()
	default:
		for range 1 + m.IntN(4) {
			m.captureScratch(g)
		}
	}
	return true
}

func (m *machine) fork(g *graph) {
	q := m.ownQueue()
	if !m.capturable(q) || m.holdsWork(q) {
		return
	}
	m.seen[forks]++
	switch {
	case g.declared:
		m.logf("queue %d is declared a branch", q.id)
		m.insist(func() error { return g.DeclareBranch(q.Queue) })
	case g.group == nil && m.alone() && !m.Faults && m.oneIn(2):
		m.forkAfterUse(g, q)
		return
	default:
		m.link(pick(m.dice, g.branches), q)
	}
	q.capture, g.branches = g, append(g.branches, q)
}

// forkAfterUse has q name a buffer of the capture before it waits for a fork that is older than that buffer.
func (m *machine) forkAfterUse(g *graph, q *queue) {
	fork := insistOn(m, g.queue.Record)
	m.captureScratch(g)
	b := m.allocOn(g.queue)
	if b != nil {
		m.must(m.a.Use(q.Queue, b.Buffer))
		b.encoded, b.users = true, append(b.users, q)
	}
	m.must(errors.Join(q.Wait(fork), fork.Close()))
	if q.capture, g.branches = g, append(g.branches, q); b != nil {
		m.captureKernel(q, b)
	}
}

// link orders the later captured work of to after that of from.
func (m *machine) link(from, to *queue) {
	m.logf("queue %d waits for queue %d in a capture", to.id, from.id)
	e := insistOn(m, from.Record)
	m.insist(func() error { return to.Wait(e) })
	m.tolerate(e.Close())
}

// captureOlder keeps to the first branch, so that the kernels on one buffer are in order.
func (m *machine) captureOlder(g *graph, b *buffer) {
	m.logf("queue %d captures buffer %d", g.queue.id, b.id)
	if m.oneIn(2) {
		m.insist(func() error { return g.Retain(b.Buffer) })
	} else {
		m.insist(func() error { return m.a.Use(g.queue.Queue, b.Buffer) })
	}
	if m.captureKernel(g.queue, b); g.group != nil {
		g.group.state = b
	}
}

func (m *machine) captureScratch(g *graph) {
	if !g.capturing() { // a recovery has ended it
		return
	}
	q, other := pick(m.dice, g.branches), pick(m.dice, g.branches)
	g.result = m.oneIn(6)
	b := m.allocOn(q)
	if b == nil || !g.capturing() {
		if slices.Contains(m.buffers, b) { // a launch may write to it, and no kernel says so
			m.freeBuffer(b)
		}
		return
	}
	b.encoded = true
	if !g.declared && m.oneIn(4) { // only earlier owners have work on it
		q = other
		m.use(b, q)
	}
	if m.captureKernel(q, b); !g.declared && m.oneIn(3) {
		if m.link(q, other); m.oneIn(2) {
			m.use(b, other)
			m.captureKernel(other, b)
		}
	}
	if !m.oneIn(3) {
		m.freeBuffer(b)
	}
}

func (m *machine) captureKernel(q *queue, b *buffer) {
	g, k := q.capture, b.reading()
	k.write = m.newTag()
	g.kernels = append(g.kernels, k)
	if !g.declared {
		m.must(k.run(m.dev.Sim, q.Native()))
	}
}

func (m *machine) endCapture(g *graph) {
	m.logf("queue %d ends its capture", g.queue.id)
	for _, b := range slices.Clone(m.buffers) {
		if b.born == g && b.shared && !g.group.ResultsInScratch {
			if b.extents == nil { // a recovery has come just as it was allocated
				m.enter(b)
			}
			m.freeBuffer(b)
		}
	}
	joins := g.declared || !m.oneIn(3)
	for _, q := range g.branches[1:] {
		if joins && !g.declared {
			m.link(q, g.queue)
		}
	}
	err := g.End()
	if !joins && errors.Is(err, alloc.ErrCapturing) {
		m.seen[unjoined]++
	} else {
		m.tolerate(err)
	}
	for _, q := range g.branches {
		q.capture = nil
	}
	g.failed = err != nil
	for _, k := range g.kernels {
		if k.buffer.born == g && !k.buffer.shared { // only graphs may touch what they share
			k.buffer.encoded = false
		}
	}
}

func (m *machine) endCaptures() {
	for _, g := range m.graphs {
		if g.capturing() {
			m.endCapture(g)
		}
	}
}

// toOrder returns the buffers whose work the program must order before a launch of g.
func (g *graph) toOrder() (buffers []*buffer) {
	for _, k := range g.kernels {
		if !k.buffer.shared {
			buffers = append(buffers, k.buffer)
		}
	}
	if g.group != nil && g.declared {
		buffers = append(buffers, &g.group.scratch)
	}
	return buffers
}

func (m *machine) launchGraph() bool {
	g := pick(m.dice, m.graphs)
	launched := m.launchOn(g, m.ownQueue())
	if launched && g.group != nil && m.oneIn(8) {
		m.replaceGraph(g)
	}
	return launched
}

// replaceGraph closes g, which may be the last of its group, and launches a new graph at once.
func (m *machine) replaceGraph(g *graph) {
	m.dropGraph(g)
	q, b := m.ownQueue(), g.group.state
	if !slices.Contains(m.buffers, b) || b.encoded || !m.beginCaptureOn(q) || q.capture == nil {
		return
	}
	g = q.capture
	m.captureOlder(g, b)
	m.endCapture(g)
	m.launchOn(g, q)
}

// prepareLaunch orders q for a launch of g, if that is allowed. The launch has to follow.
func (m *machine) prepareLaunch(g *graph, q *queue) bool {
	if g == nil || q == nil || g.capturing() || g.failed || slices.ContainsFunc(g.toOrder(), func(b *buffer) bool {
		// An ordered free must cover all work on its buffer, and would not cover this.
		return !b.writable() || b.givenUp && !b.freed
	}) {
		return false
	}
	m.logf("queue %d launches the graph of queue %d", q.id, g.queue.id)
	for _, b := range g.toOrder() {
		ordered := g.group != nil && !g.declared && len(m.held) == 0 && !m.holdsWork(q)
		if b.awaiter == g {
			m.seen[awaitedWork]++
		}
		if ordered && b.launched || b.awaiter == g { // the group orders its launches, or the graph itself
			b.touchers = b.touchers[:0]
		}
		m.acquire(b, q)
		b.tag, b.launched = 0, ordered
	}
	return true
}

func (m *machine) launchOn(g *graph, q *queue) bool {
	if !m.prepareLaunch(g, q) {
		return false
	}
	if !g.declared {
		m.insist(func() error { return g.Launch(q.Queue) })
		return true
	}
	if !slices.Contains(g.users, q) { // once is enough, even if q has failed since
		m.insist(func() error { return g.Use(q.Queue) })
		g.users = append(g.users, q)
	}
	for _, k := range g.kernels {
		k.buffer.claims.Add(1)
		m.launch(q, k)
	}
	return true
}

// launchBesideSleepers launches a declared graph that touches no pool, with no further call of Use.
func (m *machine) launchBesideSleepers() bool {
	g := pick(m.dice, m.graphs)
	if m.sleepsWhole || g == nil || !g.declared || g.group != nil || slices.ContainsFunc(g.kernels, func(k kernel) bool { return k.buffer.pool != nil }) {
		return false
	}
	q := pick(m.dice, g.users)
	return q != nil && !q.closed && q.running() && m.launchOn(g, q)
}

func (m *machine) closeGraph() bool {
	g := pick(m.dice, m.graphs)
	// A graph of the group mostly waits for others to share its scratch with.
	if g == nil || g.capturing() || g.group != nil && len(m.graphs) < maxGraphs && !m.oneIn(8) {
		return false
	}
	m.dropGraph(g)
	return true
}

func (m *machine) dropGraph(g *graph) {
	m.logf("the graph of queue %d is closed", g.queue.id)
	for _, k := range g.kernels {
		k.buffer.claims.Add(-1)
	}
	m.graphs = without(m.graphs, g)
	m.tolerate(g.Close())
}
