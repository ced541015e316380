package main

const (
	model      suite = "./internal/verify/proof/model -shrink=0"
	named      suite = "./internal/verify/proof -run="
	kit        suite = "-short -run=SimPassesTheKit ./alloc/alloctest"
	concurrent suite = "-race -run=Linearizable|Goroutines ./internal/verify/proof"

	progress = "internal/core/progress/"
	ledger   = "internal/core/ledger/"
	space    = "internal/core/space/"
)

var mutations = []mutation{
	// Tickets.
	{"a warm free drops its ticket", model, space + "recent.go", "b.Number = t.Now().Number", "b.Number = 0"},
	{"a recent free is filed without its ticket", model, space + "recent.go", "Heap.PutBack(b)", "Heap.Put(b, nil, 0)"},
	{"a merged block forgets a neighbour's number", model, "internal/core/fit/arena.go", "b.Size+n.Size, max(b.Number, n.Number)", "b.Size+n.Size, b.Number"},
	{"a mark ends the number after its own", model, space + "taker.go", "if b.Number <= number {", "if b.Number <= number+1 {"},
	{"a wait covers its track's later work", model, progress + "ticket.go", "return have.Number >= t.Number", "return true"},
	{"a block waits for one queue of two", model, progress + "watch.go", " || w.first.sibling != nil", ""},
	{"host memory is reused in queue order", model, "alloc/heap.go", "Ordered: (h.kind == DeviceLocal || h.gpuFirst) && ", "Ordered: "},
	{"an unordered queue reuses its own frees", model, "alloc/heap.go", " && !a.info.Unordered}", "}"},
	{"frees change queue although the wait failed", model, space + "adopt.go", "if work := PriorWork(b); t.Allows(work) {", "if work := PriorWork(b); true {"},
	{"a failed poll passes for completion", model, "alloc/mark.go", "if done && err == nil {", "if done || err != nil {"},

	// Pages.
	{"a moved page loses its work", model, space + "page.go", "if number != 0 {", "if false {"},
	{"the warm path ignores a moved page's work", model, space + "page.go", "(m.inherited.Track == t || m.inherited.Track == nil) &&", "true &&"},
	{"the warm path moves a page from under another queue", model, space + "page.go", " && o.tickets[0].Track == t", ""},
	{"the warm path drops a page's work", model, space + "find.go", "number = max(number, m.stayWith(&t.Track, p))", "m.stayWith(&t.Track, p)"},
	{"a block does not inherit from its page", model, space + "page.go", "b.Number = max(b.Number, t.NumberAfter(m.inherited))", ""},
	{"a page moves before its work has finished", model, space + "page.go", " && (m.owner == nil || t.AllowsAll(m.owner.tickets))", ""},
	{"an idle page forgets its earlier frees", model, space + "page.go", "b = b.Prev()\n\t\tp.tickets.Add(PriorWork(b))", "b = b.Prev()"},
	{"a page at the edge of a warm free forgets its neighbours", model, space + "heap.go", "p == first && b.Offset > p.start() || ", "p == first && false || "},
	{"a page moves between heaps on the warm path", named + "PageMoving", space + "page.go", " && o.heap == p.heap", ""},
	{"host memory takes the warm free", model, "alloc/buffer.go", "tag |= waitsBit", ""},
	{"a busy page is split off", model, space + "segment.go", "last < known && s.pages[last].tickets.Done()", "last < known"},
	{"a busy part of a chunk is split off", model, space + "heap.go", "s.touched |= s.stripesOf(b)\n\t}\n\tpages", "}\n\tpages"},
	{"a failed mapping drops its ticket", model, "alloc/mapping.go", "bufferGoal{}.putBack(t, b)", "t.heap.Put(b, nil, 0)"},
	{"a mapping is replaced early", model, space + "plan.go", "plan.Busy.AddAll(p.tickets)", ""},
	{"idle memory is released early", model, "alloc/release.go", " || !m.Finished()", ""},

	// Use, holds and graphs.
	{"a free ignores Use", model, "alloc/free.go", "a.awaitUsers(b)\n\ta.awaitQueue(b, q)", "a.awaitQueue(b, q)"},
	{"Use ignores the memory's earlier owners", model, "alloc/use.go", "prior = space.PriorWork(b)", "_ = space.PriorWork(b)"},
	{"a refused copy declares a use", model, "alloc/transfer.go", "cmp.Or(q.checkOperand(t.dst), q.checkOperand(t.src))", "q.checkOperand(t.dst)"},
	{"a free ignores holds", model, "alloc/queue.go", "add(q.lastHold.track.Deferred())", "add(q.taker.Now())"},
	{"a free under a hold ignores the batch", named + "LivenessHold", "alloc/queue.go", "q.lastHold == nil || q.batch.open()", "q.lastHold == nil"},
	{"an old mark covers work that overtakes a batch", named + "Close", "alloc/queue.go", "\treturn q.aheadOfBatch()", "\treturn q.at(q.lastSubmitted())"},
	{"a hold ends with the one after it", model, "alloc/hold.go", "h.track.Replace(prev.track.Deferred())", "h.track.Replace(q.taker.Now())"},
	{"the end of a hold passes for completion", model, "alloc/hold.go", "h.track.Replace(work)", "h.track.Replace()"},
	{"a graph lets go before its launches end", model, "alloc/graph.go", "g.track.Replace(g.launches.Append(nil)...)", "g.track.Replace()"},
	{"a graph ignores what its scratch took over", named + "OrderOfAGroup", "alloc/graph.go", "g.prior.Add(g.scratch.carried())", ""},
	{"a graph ignores the memory's earlier owners", named + "OrderOfALaunch", "alloc/graph.go", "g.prior.Add(space.PriorWork(b))", "_ = space.PriorWork(b)"},
	{"a graph ignores an event of its own queue", model, "alloc/event.go", "q.capture.prior.Add(e.at)", ""},
	{"a graph counts on what its queue has waited for", model, "alloc/order.go", "q.capture == nil && q.taker.Allows(work)", "q.taker.Allows(work)"},
	{"scratch that a sleep could not release is lost", model, "alloc/sleep_scratch.go", "a.captures == 0 && !absent.Needed()", "false"},
	{"making room overlooks a failed sleep's scratch", model, "alloc/grow.go", "t.note(t.a.releaseClosedScratch())", ""},
	{"TrimTo overlooks a failed sleep's scratch", model, "alloc/trim.go", "scratchErr := a.releaseClosedScratch()", "var scratchErr error"},
	{"scratch is let go before its launches end", model, "alloc/scratch.go", "append(s.launches, s.carried())...", "s.carried()"},
	{"scratch forgets the work on a block that it takes over", model, space + "lasting.go", "n.Taker.takeOver(PriorWork(b))", "n.Taker.Now().Number"},
	{"scratch forgets the work on a page that it takes over", named + "PageMovingIntoScratch", space + "page.go", "t.takeOver(allowed)", "t.Now().Number"},
	{"a group forgets what its last capture took over", named + "OrderOfAGroup", "alloc/scratch.go", "return s.borrowed", "return ticket{}"},
	{"scratch forgets its memory's earlier owners", model, "alloc/scratch.go", "b.Number = d.queue.submitted().Number", ""},
	{"a branch takes the frees of another", model, space + "lasting.go", " && n.Taker.Allows(PriorWork(b))", ""},
	{"an event in a capture covers later frees", model, "alloc/scratch.go", "\t\tt.Cut()\n", ""},
	{"a capture reuses what another branch uses", model, "alloc/scratch.go", "!x.work.Every(t.Allows)", "false"},
	{"Use on a branch ignores the memory's earlier owners", model, "alloc/use.go", "err = capture.followEarlierOwners(q, b)", ""},
	{"a branch counts another's frees as reused", named + "EachReuseTheirOwnScratch", "alloc/scratch.go", "from.unpark(branch.Allows,", "from.unpark(func(ticket) bool { return true },"},
	{"the launches of a group overlap", model, "alloc/graphgroup.go", "g.order.last = q.taker.Now()", ""},
	{"a group forgets the launch of a closed graph", model, "alloc/graphgroup.go", "group.scratch = group.a.newScratch()", "group.scratch, group.order.last = group.a.newScratch(), ticket{}"},
	{"a result lies in the scratch", model, "alloc/demand.go", "d.mayBeScratch = !r.Result", "d.mayBeScratch = true"},

	// Peers.
	{"a free ignores a peer's queue", model, "alloc/free.go", "x.work.Add(a.mirrorOf(q).track.Now())", ""},
	{"a free ignores a peer's held work", model, "alloc/peer.go", "work = held.track.Deferred()", "work = q.committed()"},
	{"a free waits for what a peer holds back later", model, "alloc/hold.go", "h.number = q.holdsBegun.Add(1)", ""},
	{"a peer that has stopped passes for finished", model, "alloc/peer.go", "if q.a.ending.workEnded() {", "if q.a.err != nil {"},
	{"a wait for a peer covers its later work", model, "alloc/order.go", " && q.peerWait.Number >= work.Number", ""},
	{"a mark is recycled under a peer's wait", model, "alloc/order.go", "m.waiters.Add(peer.mirrorOf(q).track.Now())", ""},
	{"a wait for a stopped peer is skipped", named + "Failure", "alloc/order.go", "if work.Done() {", "if work.Done() || peer.err != nil {"},
	{"Close does not wait for a peer", model, "alloc/close.go", "return m.drain(ctx)", "_ = m\n\t\t\treturn nil"},

	// Timelines.
	{"a signal does not wait for its work", model, "alloc/signal.go", " && q.signals[0].work.Done()", ""},
	{"a signal comes after Synchronize", model, "alloc/mark.go", "q.deliverSignals()", ""},
	{"a failed timeline passes for completion", model, "alloc/ordered.go", "a.awaitQueue(b, signaller)", "_ = signaller"},
	{"an ordered free does not wait for its points", model, "alloc/ordered.go", "if err := a.awaitPoints(ctx, wait); err != nil {", "if err := a.awaitPoints(ctx, nil); err != nil {"},
	{"an ordered free forgets earlier owners", model, "alloc/ordered.go", "a.freeBehind(b, space.PriorWork(b), ", "_ = space.PriorWork(b)\n\t\t\ta.freeBehind(b, "},
	{"a fill of no bytes orders nothing", model, "alloc/transfer.go", "q.orderAfter(forever, dstPrior)", "nil"},
	{"a skipped task forgets the earlier owners", named + "Failure", "alloc/backlog.go", "l.owe(t.prior)", "l.owe(nil)"},
	{"held work runs after a failure", model, "alloc/backlog.go", "err := cmp.Or(a.err, l.failure)", "err := cmp.Or(a.err)"},

	// Limits and pools.
	{"the limit is skipped", model, ledger + "account.go", "case c.Limit == 0 && c.setAside == 0:\n\t\treturn Unbounded", "case c.setAside == 0:\n\t\treturn Unbounded"},
	{"a budget is skipped", model, ledger + "account.go", "bytes > p.Room():", "bytes > p.Budget+p.Room():"},
	{"the warm path ignores guarantees", model, ledger + "account.go", "c.ceiling -= c.setAside + c.Parked", ""},
	{"others reserve a guarantee's room", model, ledger + "account.go", "return unreserved - c.setAside\n", "return unreserved\n"},
	{"a pool's rounding is another's loss", named + "Guarantee", ledger + "account.go", "case p.exact && wholePages:", "case p.guarantor != nil:"},
	{"an error names the wrong limit", model, "alloc/oom.go", "c = d.limitInTheWay()", "c = d.tightest()"},
	{"a reserve is rounded up past the limit", model, "alloc/reserve.go", "left -= unit", ""},
	{"a closed pool keeps its guarantee", model, "alloc/pool.go", "p.counts.Close()", ""},

	// Unified memory and batches.
	{"the CPU is let in before the earlier owners have finished", kit, "alloc/ready.go", "return f(readyAt(b.block))", "return f(ticket{})"},
	{"a mark passes for the end of an open batch", kit, "alloc/batch.go", "return q.batch.from - 1", "return q.taker.Open()"},
	{"the total limit is skipped", kit, ledger + "account.go", "min(c.OwnRoom(p, wholePages), c.total.OwnRoom(p, wholePages))", "c.OwnRoom(p, wholePages)"},

	// Sharing.
	{"a buffer sleeps before its work has finished", model, "alloc/sleep.go", "work.AddAll(others)", ""},
	{"a graph sleeps before its launches end", "-run=SleepWaits ./alloc", "alloc/sleep.go", "g.addWork(open, work.Add)", ""},
	{"a part leaves its pages before it is copied", model, "alloc/sleep.go", "s.a.await(ctx, b.copied), ", ""},
	{"a wake returns before its copies end", model, "alloc/wake.go", "cmp.Or(s.finishCopies(), err)", "cmp.Or(err)"},
	{"a guarantee counts twice halfway through a sleep", model, "alloc/nap.go", "a.parkHeld(n)", ""},
	{"a guarantee counts twice halfway through a wake", model, "alloc/wake.go", "t.a.parkHeld(g.nap)", ""},
	{"a wake counts its own parts against itself", model, "alloc/wake.go", "t.takesBack = g.nap.parked", ""},
	{"a sleeping buffer can be used", model, "alloc/buffer.go", "b != nil && napOf(b) != nil", "false"},
	{"a tail forgets the work on its buffer", model, "alloc/shrink.go", "a.workOn(b, x.work.Add)", ""},
	{"an overdrawn account keeps its memory", model, "alloc/limit.go", "defer a.shed()", ""},

	// Waiting.
	{"a waiter is overtaken", model, "alloc/gate.go", " && (!t.place.inGate || t.heap.account.line[0] == t)", ""},
	{"a waiter is overtaken by another kind", model, "alloc/gate.go", " && (!t.place.inGate || t.passesOtherKind())", ""},
	{"a waiter is overtaken in its pool", model, "alloc/gate.go", "(!t.budgeted() || t.pool.line[0] == t) && ", ""},
	{"a waiter for one kind's limit holds up the other", model, "alloc/gate.go", "finishedBytes()) <= t.a.total.Capacity", "finishedBytes()) <= 0"},
	{"a waiter keeps its batch's frees", model, "alloc/remedy.go", "{earlierRequests, (*attempt).flushBatch},", "{noFreeBlock, (*attempt).flushBatch},"},
	{"a growable waiter keeps its batch's frees", model, "alloc/batch.go", "!d.guarantee && d.grownFrom == 0", "d.heap.role != private"},
	{"a chunk waits for pages during a capture", model, "alloc/shortage.go", "o.Stays = anyBacking", ""},
	{"a request gives up on pages that could move", named + "FragmentedGuarantee", "alloc/shortage.go", "return true // moving pages needs no room", ""},
	{"an aligned request gives up on running work", model, "alloc/shortage.go", "least = t.need.Size - 2*t.heap.PageSize", "least -= 2 * t.heap.PageSize"},
	{"a trim waits for another kind", model, "alloc/trim.go", "a.workOnFreesOf(c),", "a.workOnFreesOf(&a.total),"},
	{"a pool's waiter misses a lower limit", model, "alloc/limit.go", "p.line.wakeAll()", "_ = p"},
	{"a guarantee counts on idle memory", model, "alloc/limit.go", "return c.Shortfall(limit, 0, 0)", "return c.Shortfall(limit, c.idleBytes(), 0)"},
	{"a limit does not wait for a peer", model, "alloc/limit.go", "a.releasableBytes(c), c.parkedForNow())", "a.releasableBytes(c), 0)"},
	{"a limit does not wait for a peer's use of a guarantee", model, "alloc/limit.go", "parked - p.share().Regains(parked)", "parked - p.share().Regains(parked)\n\t\tif p.share().Guaranteed() {\n\t\t\tbytes -= parked - p.share().Regains(parked)\n\t\t}"},
	{"a limit overlooks a release under way", model, "alloc/limit.go", "a.pollPending(), a.finishReleases(ctx, c)", "a.pollPending()"},
	{"Synchronize overtakes the release of an import", model, "alloc/release.go", "a.evicted = victims", ""},
	{"a spent growable buffer keeps its addresses", model, "alloc/growable.go", "t.note(t.a.releaseSpent(t.heap.cannotMap))", ""},
	{"the next waiter is not woken", model, "alloc/gate.go", "(*l)[0].wakeUp()", ""},
	{"a free wakes nobody", named + "Waiting", "alloc/free.go", "a.announce(c)", ""},
	{"a pool's free wakes nobody", model, "alloc/pool.go", "requested)\n\tp.advanceLine()", "requested)"},
	{"a waiter outlives its pool", model, "alloc/pool.go", "p.sleepers.wakeAll()", ""},
	{"a request gives up on running work", model, "alloc/remedy.go", "{parkedFrees, (*attempt).awaitWork},", ""},
	{"a request with room waits for others", model, "alloc/remedy.go", "{noFreeBlock, (*attempt).takeMemory},", "{noFreeBlock, (*attempt).orderBehindOthers}, {noFreeBlock, (*attempt).takeMemory},"},
	{"a request waits for one queue of several", named + "WhicheverRoom", "alloc/gate.go", "if len(work) == 1 && ", "if len(work) > 0 && "},
	{"the callbacks are not asked", model, "alloc/remedy.go", "{liveBuffers, (*attempt).askProgram},", ""},
	{"evicting another kind is no progress", named + "AnyKindMakesRoom", "alloc/pressure.go", "total.Live, total.Claimed()}", "0, 0}"},
	{"a request does not wait for a worker", model, "alloc/remedy.go", "{liveBuffers, (*attempt).awaitWorkers},", ""},
	{"a request does not wait for an ordered free", model, "alloc/worker.go", "next.frees || ", ""},
	{"a request does not wait for a worker's launches", model, "alloc/worker.go", " || t.obstacle() <= parkedFrees && next.hold.track.Watched()", ""},
	{"a worker behind another passes for stuck", model, "alloc/event.go", " && q.stuckBehind(e.queue)", ""},
	{"closing a graph is no progress", named + "ClosesGraphs", "alloc/pressure.go", "own.Claimed(), total.Live, total.Claimed()}", "0, total.Live, 0}"},
	{"kinds compete for a fixed reserve", named + "FixedReserve", "alloc/gate.go", " || t.a.accounts[deviceAccount].Frozen()", ""},
	{"staging ignores live host memory", named + "RoomThatIsLeft", "alloc/staging.go", "host.Most()-host.Live", "host.Most()"},
	{"a piece is never made smaller", named + "FragmentedRoom", "alloc/staging.go", "!t.staging || t.requested <= least", "true"},
	{"Close drops a request that waits for work", named + "WaitsBriefly", "alloc/drop.go", ">= patience", ">= 0"},
	{"Close waits for a request that has no room", model, "alloc/drop.go", "t.queue.backlog.closing && ", "false && "},
	{"a batch keeps what its queue has waited for", named + "BatchKeepsNo", space + "lasting.go", "if t.Behind != nil {", "if false {"},
	{"growth takes the pages of a guarantee", named + "Guarantee", "alloc/mapping.go", "if h.role == private {", "if false {"},
	{"a hold inside a launch comes behind its frees", named + "HoldThatAnEarlierLaunch", "alloc/hold.go", "if q.inLaunch() {", "if false {"},
	{"a launch overtakes one that is held back", named + "GroupLaunch", "alloc/graph.go", "g.order.follow(q, t)", ""},

	// Handles and native objects.
	{"a stale handle is accepted", model, "alloc/free.go", "o.serial == buf.tag&^kindMask &&", "o.requested != 0 &&"},
	{"a mark is recycled early", model, "alloc/mark.go", "m := set.recorded[done]; m.busy", "m := set.recorded[done]; false"},
	{"Close does not wait for the GPU", model, "alloc/close.go", "return await(ctx, q.taker.Now())", "return nil"},
	{"a closed queue is kept", model, "alloc/queue.go", "a.retiring.add(q)", ""},
	{"a closed graph is kept", model, "alloc/graph.go", "a.retiring.add(g)", ""},
	{"a released chunk stays resident", model, "alloc/resident.go", "a.resident.Remove(members...)", "a.resident.Remove(members[1:]...)"},
	{"a counter changes outside the lock", concurrent, "alloc/free.go", "c.Free(o.requested)", "defer c.Free(o.requested)"},
}
