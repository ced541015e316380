package progress

import "iter"

// A Listener is told each time that a ticket of its [Watch] ends or is replaced.
// It may change any watch or track.
type Listener interface {
	TicketEnded()
}

// A Watch is a set of unfinished tickets that keeps itself up to date. A track
// that advances visits only the watches that it affects.
//
// A Watch recycles its records, so it makes no heap allocation once it has been
// used. It must not be copied.
type Watch struct {
	Listener Listener // may be nil

	first, spare *entry
}

// An entry is one ticket of a watch, linked into the list of its track.
type entry struct {
	Ticket
	watch      *Watch
	sibling    *entry // the next of the same watch
	prev, next *entry // on the same track
}

// Add is [Tickets.Add] for a watch. It does not call the listener.
func (w *Watch) Add(t Ticket) {
	if t.Done() {
		return
	}
	if t.Track.replaced {
		for _, by := range t.Track.replacement {
			w.Add(by)
		}
		return
	}
	for e := w.first; e != nil; e = e.sibling {
		if e.Track == t.Track {
			if e.Number < t.Number {
				e.unlink()
				e.link(t)
			}
			return
		}
	}
	e := w.spare
	if e == nil {
		e = &entry{watch: w}
	}
	w.spare, e.sibling, w.first = e.sibling, w.first, e
	e.link(t)
}

// Empty reports whether all the tickets have ended.
func (w *Watch) Empty() bool { return w.first == nil }

// Sole returns the ticket of a watch that has exactly one.
func (w *Watch) Sole() (t Ticket, ok bool) {
	if w.first == nil || w.first.sibling != nil {
		return Ticket{}, false
	}
	return w.first.Ticket, true
}

// All yields the unfinished tickets.
func (w *Watch) All() iter.Seq[Ticket] {
	return func(yield func(Ticket) bool) {
		for e := w.first; e != nil && yield(e.Ticket); {
			e = e.sibling
		}
	}
}

// Append appends the unfinished tickets to s.
func (w *Watch) Append(s Tickets) Tickets {
	for e := w.first; e != nil; e = e.sibling {
		s = append(s, e.Ticket)
	}
	return s
}

// Every reports whether ok holds for each unfinished ticket.
func (w *Watch) Every(ok func(Ticket) bool) bool {
	for e := w.first; e != nil; e = e.sibling {
		if !ok(e.Ticket) {
			return false
		}
	}
	return true
}

// Clear forgets all the tickets, without calling the listener.
func (w *Watch) Clear() {
	for w.first != nil {
		w.remove(w.first)
	}
}

// Keep forgets the tickets for which ok does not hold, without calling the listener.
func (w *Watch) Keep(ok func(Ticket) bool) {
	for e := w.first; e != nil; {
		next := e.sibling
		if !ok(e.Ticket) {
			w.remove(e)
		}
		e = next
	}
}

// Listeners yields the listeners of the watches that have t or an earlier ticket
// on its track. The loop may clear the watch of the one that it is given.
func (t Ticket) Listeners() iter.Seq[Listener] {
	return func(yield func(Listener) bool) {
		for e := t.Track.first; e != nil && e.Number <= t.Number; {
			following := e.next
			if !yield(e.watch.Listener) {
				return
			}
			e = following
		}
	}
}

func (w *Watch) notify() {
	if w.Listener != nil {
		w.Listener.TicketEnded()
	}
}

func (w *Watch) remove(e *entry) {
	e.unlink()
	link := &w.first
	for *link != e {
		link = &(*link).sibling
	}
	*link, e.sibling, w.spare = e.sibling, w.spare, e
}

// link searches from the end, where nearly every new ticket belongs.
func (e *entry) link(t Ticket) {
	e.Ticket, e.prev = t, t.Track.last
	for e.prev != nil && e.prev.Number > t.Number {
		e.prev, e.next = e.prev.prev, e.prev
	}
	*e.fromPrev(), *e.fromNext() = e, e
}

func (e *entry) unlink() {
	*e.fromPrev(), *e.fromNext() = e.next, e.prev
	e.Ticket, e.prev, e.next = Ticket{}, nil, nil
}

func (e *entry) fromPrev() **entry {
	if e.prev == nil {
		return &e.Track.first
	}
	return &e.prev.next
}

func (e *entry) fromNext() **entry {
	if e.next == nil {
		return &e.Track.last
	}
	return &e.next.prev
}
