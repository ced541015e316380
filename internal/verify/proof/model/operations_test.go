package model

import "slices"

// An operation is one step of a program. A feature joins the model with a line in
// everything, and a method that reports false if the machine's state does not allow it.
type operation struct {
	name   occurrence
	weight int
	run    func(*machine) bool
	pace   pace
}

// A pace says whether an operation may wait for a stalled GPU.
type pace bool

const (
	prompt  pace = false
	mayWait pace = true
)

var everything = weighted(eachExpected([]operation{
	{"alloc", 230, (*machine).alloc, mayWait},
	{"free", 200, (*machine).free, prompt},
	{"kernel", 150, (*machine).kernel, prompt},
	{"progress", 90, (*machine).progress, prompt},
	{"transfer", 24, (*machine).transfer, prompt},
	{"stage", 8, (*machine).stage, mayWait},
	{"stage near limit", 8, (*machine).stageNearLimit, mayWait},
	{"await", 8, (*machine).await, mayWait},
	{"stall", 4, (*machine).stall, prompt},
	{"gate", 8, (*machine).gate, prompt},
	{"open gate", 70, (*machine).openGate, prompt},
	{"fail gate", 1, (*machine).failGate, prompt},
	{"fail timeline", 1, (*machine).failTimeline, prompt},
	{"alloc ordered", 8, (*machine).allocOrdered, prompt},
	{"free ordered", 14, (*machine).freeOrdered, prompt},
	{"encode", 12, (*machine).encode, prompt},
	{"hold", 4, (*machine).hold, prompt},
	{"overlap", 6, (*machine).overlap, mayWait},
	{"commit", 70, (*machine).commit, prompt},
	{"begin batch", 8, (*machine).beginBatch, prompt},
	{"batch", 140, (*machine).continueBatch, mayWait},
	{"new queue", 10, (*machine).newQueue, prompt},
	{"close queue", 4, (*machine).closeQueue, mayWait},
	{"close behind request", 6, (*machine).closeBehindRequest, mayWait},
	{"new peer", 10, (*machine).newPeer, mayWait},
	{"stop peer", 3, (*machine).stopPeer, mayWait},
	{"borrow", 40, (*machine).borrow, mayWait},
	{"pass peer", 12, (*machine).passPeer, mayWait},
	{"pool", 8, (*machine).changePools, mayWait},
	{"growable", 8, (*machine).newGrowable, mayWait},
	{"grow", 24, (*machine).grow, mayWait},
	{"replace growable", 2, (*machine).replaceGrowable, mayWait},
	{"shrink", 16, (*machine).shrink, mayWait},
	{"share", 3, (*machine).shareBuffer, mayWait},
	{"sleep", 3, (*machine).sleep, mayWait},
	{"sleep with graphs", 8, (*machine).sleepWithGraphs, mayWait},
	{"sleep in parts", 16, (*machine).sleepInParts, mayWait},
	{"import", 2, (*machine).importMemory, mayWait},
	{"unmap import", 2, (*machine).unmapImport, mayWait},
	{"wait for room", 10, (*machine).startWaiter, mayWait},
	{"crowd pool", 30, (*machine).crowdPool, mayWait},
	{"cancel wait", 16, (*machine).cancelWaiter, prompt},
	{"serve waiters", 12, (*machine).serveWaiters, mayWait},
	{"cache", 4, (*machine).cacheBuffer, prompt},
	{"bystander", 4, (*machine).passBystander, mayWait},
	{"ask too much", 8, (*machine).askTooMuch, mayWait},
	{"ask for the rest", 6, (*machine).askForTheRest, mayWait},
	{"contest", 20, (*machine).contest, mayWait},
	{"begin capture", 6, (*machine).beginCapture, prompt},
	{"race capture", 6, (*machine).raceCapture, mayWait},
	{"capture", 120, (*machine).capture, mayWait},
	{"launch", 50, (*machine).launchGraph, prompt},
	{"close graph", 30, (*machine).closeGraph, prompt},
	{"misuse", 16, (*machine).misuse, prompt},
	{"trim", 3, (*machine).trim, mayWait},
	{"trim to", 3, (*machine).trimTo, mayWait},
	{"trim beside stall", 3, (*machine).trimBesideStall, mayWait},
	{"move limit", 4, (*machine).moveLimit, mayWait},
	{"move neighbour", 8, (*machine).moveNeighbour, prompt},
	{"squeeze", 16, (*machine).squeeze, mayWait},
	{"crowd reserve", 12, (*machine).crowdReserve, mayWait},
	{"idle", 8, (*machine).idle, mayWait},
	{"fault", 16, (*machine).fault, prompt},
	{"snapshot", 1, (*machine).snapshot, prompt},
	{"reset peak", 8, (*machine).resetPeak, prompt},
}))

// churn does nothing but keep pages moving under a GPU that is far behind.
var churn = weighted([]operation{
	{"alloc", 100, (*machine).alloc, mayWait},
	{"free", 70, (*machine).free, prompt},
	{"kernel", 5, (*machine).kernel, prompt},
	{"progress", 5, (*machine).progress, prompt},
	{"contest", 10, (*machine).contest, mayWait},
	{"begin batch", 2, (*machine).beginBatch, prompt},
	{"batch", 40, (*machine).continueBatch, mayWait},
	{"fault", 20, (*machine).fault, prompt},
})

func eachExpected(operations []operation) []operation {
	for i, op := range operations {
		operations[i].name = expected("operation: " + string(op.name))
	}
	return operations
}

func weighted(operations []operation) (table []*operation) {
	for i, op := range operations {
		table = append(table, slices.Repeat([]*operation{&operations[i]}, op.weight)...)
	}
	return table
}
