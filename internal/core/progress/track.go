// Package progress records which GPU work has finished, and which work is
// ordered before which.
//
// A [Track] is a rising count of work, such as that of one queue. A [Ticket] is a
// number on a track, and stands for all the work up to it. Memory carries tickets
// for the work that may still touch it, and [Track.Allows] is the one rule that
// says who may have that memory.
//
// A ticket for work that is not submitted yet is deferred. It is later replaced
// by other tickets. A ticket ends only through [Track.Advance] or such a
// replacement, so that a failure can never pass for completion.
//
// The package takes no lock and calls no driver. Its caller does both.
package progress

import "context"

// A Source finds out how far a track has got, and calls [Track.Advance]. This
// package only stores it, so that whoever holds a ticket knows whom to ask.
type Source interface {
	// Poll finds out without waiting for the work.
	Poll() error
	// Await blocks until the track has reached number.
	Await(ctx context.Context, number uint64) error
	// Awaitable reports whether all the work up to number can finish with no
	// further help from the program.
	Awaitable(number uint64) bool
}

// A Track is a rising count of work. The zero Track is deferred: it has one
// ticket, [Track.Deferred], and no source. A Track must not be copied.
type Track struct {
	open    uint64 // the number that new work joins
	named   uint64 // the highest number that Now has given out
	reached uint64 // the highest number known to have finished

	source Source
	book   *Book
	slot   int // in book.pending, counted from 1

	// after has the tickets that the track's future work is ordered after.
	after Tickets

	replaced    bool
	replacement Tickets

	first, last *entry // of the watches, by rising number
}

// A Book lists the tracks that have unfinished tickets, so that nobody has to
// visit the idle ones. The zero Book is empty.
type Book struct {
	pending []*Track
}

// Open makes t a track of submitted work.
func (b *Book) Open(t *Track, source Source) { t.open, t.source, t.book = 1, source, b }

// Pending returns the tracks on which a ticket from [Track.Now] is unfinished.
// The slice is valid until a track is next changed.
func (b *Book) Pending() []*Track { return b.pending }

// Source returns whom to ask about t, or nil if t is deferred.
func (t *Track) Source() Source { return t.source }

// Now returns a ticket for all the work that t has so far.
func (t *Track) Now() Ticket {
	if t.named != t.open {
		t.name()
	}
	return Ticket{t, t.open}
}

//go:noinline
func (t *Track) name() {
	if t.named = t.open; t.slot == 0 && t.named > t.reached {
		t.book.pending = append(t.book.pending, t)
		t.slot = len(t.book.pending)
	}
}

// Open returns the number that new work joins.
func (t *Track) Open() uint64 { return t.open }

// Named returns the highest number that [Track.Now] has given out.
func (t *Track) Named() uint64 { return t.named }

// Reached returns the highest number that is known to have finished.
func (t *Track) Reached() uint64 { return t.reached }

// Unfinished returns the earliest ticket of t that is not known to have ended.
func (t *Track) Unfinished() Ticket { return Ticket{t, t.reached + 1} }

// Cut closes the open number and returns it. Later work joins the next one.
func (t *Track) Cut() uint64 {
	t.open++
	return t.open - 1
}

// Skip leaves n numbers unused before the open one, which must have no ticket yet.
func (t *Track) Skip(n uint64) { t.open += n }

// Advance records that the work up to number has finished, and tells the watches.
func (t *Track) Advance(number uint64) {
	t.reached = max(t.reached, number)
	if t.slot != 0 && t.named <= t.reached {
		pending := t.book.pending
		last := len(pending) - 1
		pending[t.slot-1], pending[last].slot = pending[last], t.slot
		pending[last], t.book.pending, t.slot = nil, pending[:last], 0
	}
	for t.first != nil && t.first.Number <= t.reached {
		w := t.first.watch
		w.remove(t.first)
		w.notify()
	}
}

// Watched reports whether any watch has a ticket of t.
func (t *Track) Watched() bool { return t.first != nil }

// Deferred returns the ticket of the deferred track t.
func (t *Track) Deferred() Ticket { return Ticket{t, 1} }

// Replace makes the deferred ticket of t stand for the given tickets from now on.
// With none, it ends.
func (t *Track) Replace(by ...Ticket) {
	for _, ticket := range by {
		t.replacement.Add(ticket)
	}
	t.replaced = true
	for t.first != nil {
		w := t.first.watch
		w.remove(t.first)
		w.Add(t.Deferred())
		w.notify()
	}
}

// OrderAfter records that the future work of t starts only after that of ticket.
func (t *Track) OrderAfter(ticket Ticket) {
	t.after.Prune()
	t.after.Add(ticket)
}

// ForgetOrder drops what OrderAfter has recorded, for a track that will have no more work.
func (t *Track) ForgetOrder() { t.after = nil }

// After returns the tickets that OrderAfter has recorded. Some may have ended.
func (t *Track) After() Tickets { return t.after }

// Allows reports whether the future work of t may touch memory that carries
// ticket: the ticket has ended, is t's own, or t is ordered after it. A nil Track
// is the host, which is ordered after nothing.
func (t *Track) Allows(ticket Ticket) bool {
	return ticket.Track == t || ticket.Track == nil || t.allowsOther(ticket)
}

func (t *Track) allowsOther(ticket Ticket) bool {
	if ticket.Track.replaced {
		return t.AllowsAll(ticket.Track.replacement)
	}
	return ticket.Number <= ticket.Track.reached || t != nil && t.after.Cover(ticket)
}

// AllowsAll reports whether t allows each of the tickets.
func (t *Track) AllowsAll(tickets Tickets) bool {
	for _, ticket := range tickets {
		if !t.Allows(ticket) {
			return false
		}
	}
	return true
}
