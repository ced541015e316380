// Package model tests package alloc with random programs, through its public API.
// It has no code but its tests.
//
// A program is correct by construction: it orders its own work on each buffer and
// keeps to the documented rules, but no more than that. So any finding is the
// allocator's fault. There are three judges of safety, none of which reads the
// allocator's own records:
//
//   - the simulated device, which sees every kernel, wait and mapping, and reports
//     races on physical bytes, wrong contents and early releases;
//   - a ledger of the physical bytes under each buffer that is live, or that work
//     not yet submitted will touch, none of which may be handed out again;
//   - a recount of the counters after every operation.
//
// Programs run in a [testing/synctest] bubble, so the allocator's goroutines come to
// rest between operations, and the clock moves only while everything is blocked.
// That makes liveness a matter of fact. It is a finding if
//
//   - a call that should not wait lets time pass, or any call never returns;
//   - a request with room is refused, or waits for another queue;
//   - a request is refused room that a worker or the pressure callback is about to make;
//   - a limit is refused, but set once all work has finished and after a Trim;
//   - TrimTo waits for a stalled queue, and gives nothing back;
//   - a call waits for a peer that was synchronized after the frees;
//   - a request for more than the limits leave waits for a stalled queue;
//   - a request that can never fit, or a Grow that has room, calls the pressure callback;
//   - a request with Wait goes on waiting in an empty allocator;
//   - a refusal names another limit than the one that live bytes would pass;
//   - a batch keeps memory that was freed before it began;
//   - a queue keeps the memory of a buffer on which all its calls were refused;
//   - a transfer is refused the little staging memory that it needs;
//   - an ordered allocation waits for the staging of a transfer that is behind it;
//   - a wake takes memory although all that slept has been freed or closed;
//   - a wake is refused the room that its sleep has left;
//   - a sleep or a wake has more of its own buffers evicted than it lacks room for;
//   - the Close of a queue drops an ordered allocation that has room;
//   - a signal comes later than a Synchronize of its queue;
//   - a waiter is overtaken, misses room, or outlives its context, pool or queue;
//   - a guarantee is not kept, even halfway through the sleep or wake of another pool;
//   - an empty allocator cannot use all its memory, even after a failed sleep, or keeps
//     native objects.
//
// Some programs have a second bound: another limit, a small or unified device, a cap
// on the driver's objects, or a headroom that another process eats into. A refusal is
// then judged only against the room that both bounds leave, and guarantees are not judged.
//
// # Adding an operation
//
// Write a method of machine, and give it a line in the table everything. The method
// reports false if the program's state does not allow it. It can use:
//
//   - anyQueue, ownQueue and pick, to choose at random and repeatably;
//   - receive, touch and freeBuffer, which keep the ledger and the counts for a buffer;
//   - must, expect and failf for findings, and logf for the trace;
//   - insist, tolerate and refused for calls that an injected fault may strike.
//
// An operation that is allowed while memory is asleep also belongs in duringSleep.
// An option that a whole program shares belongs in newSetup, and cleaning up in
// giveAllBack. Declare a rare outcome with expected and count it in machine.seen: a
// run in which it never happens fails.
package model
