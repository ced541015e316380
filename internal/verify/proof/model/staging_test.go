package model

import (
	"bytes"
	"errors"
	"sync"
	"testing/synctest"

	"github.com/gpumem/gpumem/alloc"
)

const (
	onePiece   = 2 * kiB // a transfer of this size is not split, unless a total limit is near
	leastPiece = 16 * kiB
	// stagingRoom is what a program has to leave of HostLimit for its transfers.
	stagingRoom = 64 * kiB
)

var (
	longTransfers      = expected("transfers in several pieces")
	crampedTransfers   = expected("transfers checked to fit in the least room")
	uploadsUnderHold   = expected("held-back uploads under a hold")
	overtakenDownloads = expected("downloads overtaken by an ordered allocation")
	crowdedOut         = expected("ordered allocations refused for the staging behind them")
)

// stage uploads or downloads the start of a buffer.
func (m *machine) stage() bool {
	download, most := m.oneIn(3), int64(onePiece)
	if m.oneIn(2) {
		most = min(m.Options.HostLimit, 512*kiB) * m.between(1, 6) / 4
	}
	// A long upload waits for its queue, and an ordered allocation must not fail meanwhile.
	if download || most > onePiece && m.allocatesInOrder() {
		m.flush()
	}
	q, b := m.ownQueue(), pick(m.dice, m.buffers)
	if q == nil || b == nil || !b.writable() {
		return false
	}
	if download {
		m.share(b, q)
	} else {
		m.acquire(b, q)
	}
	if download && m.oneIn(4) {
		m.awaitByDownload(q, b)
	}
	owed := m.alone() && m.surelyFits(alloc.Request{Queue: q.Queue, Size: leastPiece, Kind: alloc.HostVisible})
	if err := m.stageOn(q, b, min(b.Size(), most), download); m.refused(err) && owed && !m.noteFaults() {
		m.failf("a transfer had room for a piece, and got %w", err)
	}
	return true
}

// awaitByDownload checks that a download of no bytes waits for its queue like any other.
func (m *machine) awaitByDownload(q *queue, b *buffer) {
	signalled := m.signal(q)
	if m.refused(q.Download(m.ctx, nil, b.Buffer)) {
		return
	}
	if value, failure := signalled.Timeline.Value(); value < signalled.Value && failure == nil {
		m.failf("a download of no bytes has overtaken a signal of queue %d", q.id)
	}
}

// stageOn is for a queue that is ordered after the work on b.
func (m *machine) stageOn(q *queue, b *buffer, size int64, download bool) (err error) {
	m.logf("queue %d stages %d bytes of buffer %d (download: %t)", q.id, size, b.id, download)
	data := bytes.Repeat([]byte{m.newTag()}, int(size))
	b.copied = true
	total := m.a.Stats().Total
	cramped := m.mixesKinds() || total.Limit != 0 && total.Limit-max(total.Live+m.guaranteed(), m.fixed) < 4*onePiece
	if download {
		if err = q.Download(m.ctx, data, b.Buffer); err == nil {
			m.checkBytes(b, data)
		}
	} else {
		b.tag = 0
		if err = q.Upload(m.ctx, b.Buffer, data); err == nil && size == b.Size() {
			b.tag = data[0]
		}
	}
	if size > m.Options.HostLimit/4 && err == nil {
		m.seen[longTransfers]++
	}
	if cramped || size > onePiece { // it may have gone in several pieces, or in part
		m.passed = true
	} else if err == nil {
		m.host.add(size)
		m.host.remove(size)
	}
	return err
}

// stageNearLimit leaves a transfer little of HostLimit. The rest is live, or freed behind a hold.
func (m *machine) stageNearLimit() bool {
	q, b := m.ownQueue(), pick(m.dice, m.buffers)
	ballast := alloc.Request{Queue: m.scout, Size: m.left(alloc.HostVisible) - stagingRoom, Kind: alloc.HostVisible, Whole: true}
	if q == nil || b == nil || !b.writable() || len(m.waiters) > 0 || ballast.Size <= 0 || ballast.Size > miB || m.host.live > 0 ||
		m.sharesTotal() || !m.surelyFits(ballast) {
		return false
	}
	m.logf("the scout asks for %+v", ballast)
	buf, err := m.a.AllocWith(m.ctx, ballast)
	if m.refused(err) {
		return true
	}
	m.host.add(ballast.Size)
	free := func() {
		m.tolerate(m.a.Free(buf))
		m.host.remove(ballast.Size)
	}
	if m.oneIn(2) {
		defer free()
	} else {
		defer insistOn(m, m.scout.Hold)()
		free()
	}
	// Ordering may hold the queue's work back, and then all pieces are staged at once.
	m.acquire(b, q)
	owed := len(m.held) == 0
	err = m.stageOn(q, b, min(b.Size(), 4*stagingRoom), owed && m.oneIn(2))
	if m.refused(err); owed && !m.noteFaults() {
		if m.seen[crampedTransfers]++; err != nil {
			m.failf("a transfer had %d bytes of room, and got %w", stagingRoom, err)
		}
	}
	return true
}

// endWithTransferBehindWaiter has an empty allocator stage a transfer behind an ordered allocation that
// waits for host memory, perhaps second in line. Once nothing is live, that must be served or refused.
func (m *machine) endWithTransferBehindWaiter() bool {
	if m.Options.Debug != 0 || m.Options.TotalLimit != 0 || m.mixesKinds() {
		return false
	}
	q, limit := m.queues[0].Queue, m.Options.HostLimit&^(unit-1)
	r := alloc.Request{Queue: m.scout, Size: limit, Kind: alloc.HostVisible, Whole: m.oneIn(2)}
	if !r.Whole { // all will share the chunk that this leaves
		m.must(m.a.Free(insistOn(m, func() (alloc.Buffer, error) { return m.a.AllocWith(m.ctx, r) })))
		m.must(m.scout.Synchronize(m.ctx))
	}
	r.Size = limit / 4
	inTheWay := insistOn(m, func() (alloc.Buffer, error) { return m.a.AllocWith(m.ctx, r) })
	r.Queue, r.Size, r.Wait = q, limit-limit/8-m.between(0, unit), true
	var earlier sync.WaitGroup
	if r.Whole && m.oneIn(2) {
		earlier.Go(func() { // it only has to return
			first, _ := m.a.AllocWith(m.ctx, alloc.Request{Queue: m.scout, Size: r.Size, Kind: r.Kind, Whole: true, Wait: true})
			_ = m.a.Free(first)
		})
		synctest.Wait()
	}
	buf, err := m.a.AllocOrdered(r, alloc.Order{})
	if m.must(err); m.oneIn(2) {
		synctest.Wait()
	}
	data, transferred := make([]byte, m.between(1, limit/4)), make(chan error, 1)
	if m.oneIn(2) {
		go func() { transferred <- q.Download(m.ctx, data, buf) }()
		synctest.Wait()
	} else {
		transferred <- q.Upload(m.ctx, buf, data)
	}
	m.must(m.a.Free(inTheWay))
	m.refused(<-transferred)
	if m.refused(q.Synchronize(m.ctx)) {
		m.seen[crowdedOut]++
	}
	earlier.Wait()
	m.checkDevices()
	m.abandon()
	return true
}

// endWithUploadsUnderHold has an empty allocator upload more than HostLimit, a part at a time, each
// of which is held back. An open hold must not keep their staging.
func (m *machine) endWithUploadsUnderHold() bool {
	if m.Options.Debug != 0 || m.Options.TotalLimit != 0 || m.mixesKinds() || m.Options.HostLimit > miB {
		return false
	}
	q, data := m.queues[0].Queue, make([]byte, m.Options.HostLimit/4)
	buf := insistOn(m, func() (alloc.Buffer, error) {
		return m.a.AllocWith(m.ctx, alloc.Request{Queue: q, Size: int64(len(data)), Kind: alloc.HostVisible, Whole: true})
	})
	gate, release := m.a.NewTimeline(), insistOn(m, q.Hold)
	for i := range uint64(4) {
		m.must(errors.Join(q.WaitFor(gate.At(i+1)), q.Upload(m.ctx, buf, data), gate.Signal(i+1), q.Synchronize(m.ctx)))
	}
	m.seen[uploadsUnderHold]++
	release()
	m.checkDevices()
	m.abandon()
	return true
}

// endWithOvertakenDownload has an empty allocator queue an allocation of all host memory while the driver
// has the copy of a download. In either order, both end.
func (m *machine) endWithOvertakenDownload() bool {
	if m.Options.Debug != 0 || m.Options.TotalLimit != 0 || m.mixesKinds() {
		return false
	}
	q := m.queues[0].Queue
	src := insistOn(m, func() (alloc.Buffer, error) { return m.a.Alloc(q, onePiece) })
	overtake := func() {
		_, err := m.a.AllocOrdered(alloc.Request{Queue: q, Size: m.Options.HostLimit, Kind: alloc.HostVisible, Wait: true}, alloc.Order{})
		m.must(err)
	}
	m.dev.inCopy.Store(&overtake)
	m.refused(q.Download(m.ctx, make([]byte, onePiece), src))
	m.refused(q.Synchronize(m.ctx))
	m.seen[overtakenDownloads]++
	m.checkDevices()
	m.abandon()
	return true
}
