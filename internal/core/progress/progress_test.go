package progress

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A submitted is a Source whose work is submitted up to that number.
type submitted uint64

func (submitted) Poll() error                         { return nil }
func (submitted) Await(context.Context, uint64) error { return nil }
func (s submitted) Awaitable(number uint64) bool      { return number <= uint64(s) }

func open(b *Book) *Track {
	t := new(Track)
	b.Open(t, submitted(1))
	return t
}

// next returns a ticket, and starts a new number.
func next(t *Track) Ticket {
	defer t.Cut()
	return t.Now()
}

type listenerFunc func()

func (f listenerFunc) TicketEnded() { f() }

func TestATicketEndsWhenItsTrackReachesIt(t *testing.T) {
	track := open(new(Book))
	first, second := next(track), next(track)
	assert.True(t, Ticket{}.Done())
	assert.False(t, first.Done())
	assert.Equal(t, first, track.Unfinished())
	assert.Equal(t, []bool{true, false}, []bool{first.Awaitable(), second.Awaitable()})

	track.Advance(first.Number)
	track.Advance(0)
	assert.Equal(t, []bool{true, false}, []bool{first.Done(), second.Done()}, "a track never goes back")
}

func TestTheBookListsOnlyTracksWithUnfinishedTickets(t *testing.T) {
	var book Book
	x, y, z := open(&book), open(&book), open(&book)
	assert.Empty(t, book.Pending())
	early, late := next(x), next(x)
	y.Now()
	z.Now()
	x.Advance(early.Number)
	assert.ElementsMatch(t, []*Track{x, y, z}, book.Pending())
	x.Advance(late.Number)
	z.Advance(z.Cut())
	assert.Equal(t, []*Track{y}, book.Pending())
	x.Now()
	y.Advance(y.Cut())
	assert.Equal(t, []*Track{x}, book.Pending())
}

func TestWhoMayHaveMemory(t *testing.T) {
	var book Book
	var host *Track
	writer, follower, stranger := open(&book), open(&book), open(&book)
	early, awaited, late := next(writer), next(writer), next(writer)
	follower.OrderAfter(awaited)
	allowed := func(by *Track) []bool { return []bool{by.Allows(early), by.Allows(awaited), by.Allows(late)} }

	assert.Equal(t, []bool{true, true, true}, allowed(writer))
	assert.Equal(t, []bool{true, true, false}, allowed(follower))
	assert.Equal(t, []bool{false, false, false}, allowed(stranger))
	assert.False(t, follower.AllowsAll(Tickets{early, stranger.Now()}))
	writer.Advance(early.Number)
	assert.Equal(t, []bool{true, false, false}, allowed(host))
}

func TestADeferredTicketStandsForItsReplacement(t *testing.T) {
	var book Book
	var outer, inner, dropped Track
	x, y := open(&book), open(&book)
	held := outer.Deferred()
	assert.False(t, held.Done() || held.Awaitable() || x.Allows(held))

	outer.Replace(x.Now(), inner.Deferred())
	assert.False(t, x.Allows(held), "a part is still deferred")
	inner.Replace(y.Now())
	var resolved Tickets
	resolved.Add(held)
	assert.ElementsMatch(t, Tickets{x.Now(), y.Now()}, resolved)
	y.Advance(y.Cut())
	assert.True(t, x.Allows(held))
	assert.False(t, held.Done() || y.Allows(held))
	x.Advance(x.Cut())
	assert.True(t, held.Done())

	dropped.Replace()
	assert.True(t, dropped.Deferred().Done())
}

func TestTicketsKeepTheLatestOfEachTrack(t *testing.T) {
	var book Book
	x, y := open(&book), open(&book)
	early, late, other := next(x), next(x), next(y)
	var set Tickets
	set.AddAll(Tickets{late, {}, other, early})
	assert.Equal(t, Tickets{late, other}, set)
	assert.True(t, set.Cover(early))
	assert.False(t, set.Cover(x.Now()))

	x.Advance(late.Number)
	assert.False(t, set.Done())
	set.Prune()
	assert.Equal(t, Tickets{other}, set)
}

func TestAnAdvanceTellsOnlyTheWatchesThatItAffects(t *testing.T) {
	track := open(new(Book))
	tickets, watches := []Ticket{next(track), next(track), next(track)}, make([]Watch, 3)
	var told []int
	for _, i := range []int{2, 0, 1} {
		watches[i].Listener = listenerFunc(func() { told = append(told, i) })
		watches[i].Add(tickets[i])
	}
	assert.Len(t, slices.Collect(tickets[1].Listeners()), 2)
	track.Advance(tickets[1].Number)
	assert.Equal(t, []int{0, 1}, told)

	sole, ok := watches[2].Sole()
	assert.True(t, ok && sole == tickets[2])
	watches[2].Clear()
	track.Advance(tickets[2].Number)
	assert.Equal(t, []int{0, 1}, told)
}

func TestAWatchKeepsOnlyTheChosenTickets(t *testing.T) {
	w := Watch{Listener: listenerFunc(func() { t.Error("the listener was called") })}
	tickets := []Ticket{next(open(new(Book))), next(open(new(Book))), next(open(new(Book)))}
	for _, ticket := range tickets {
		w.Add(ticket)
	}
	w.Keep(func(ticket Ticket) bool { return ticket == tickets[1] })
	assert.Equal(t, Tickets{tickets[1]}, w.Append(nil))
	tickets[0].Track.Advance(tickets[0].Number)
}

func TestAListenerMayChangeOtherWatches(t *testing.T) {
	track := open(new(Book))
	now, later := next(track), next(track)
	var first, cleared, postponed Watch
	first.Listener = listenerFunc(func() {
		cleared.Clear()
		postponed.Add(later)
	})
	cleared.Listener = listenerFunc(func() { t.Error("a cleared watch was told") })
	for _, w := range []*Watch{&first, &cleared, &postponed} {
		w.Add(now)
	}
	track.Advance(now.Number)
	assert.Equal(t, Tickets{later}, postponed.Append(nil))
}

func TestAUsedWatchMakesNoHeapAllocation(t *testing.T) {
	var book Book
	var w Watch
	x, y := open(&book), open(&book)
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		w.Add(x.Now())
		w.Add(y.Now())
		x.Advance(x.Cut())
		y.Advance(y.Cut())
	}))
}

// A watch must always have what its tickets, added to an empty set now, come to.
func TestWatchesAgreeWithPlainSets(t *testing.T) {
	for seed := range uint64(100) {
		random, book := rand.New(rand.NewPCG(seed, 0)), new(Book)
		tracks := []*Track{open(book), open(book), open(book)}
		watches, added := make([]Watch, 4), make([]Tickets, 4)
		var deferred []*Track
		someTicket := func() Ticket {
			if len(deferred) > 0 && random.IntN(3) == 0 {
				return deferred[random.IntN(len(deferred))].Deferred()
			}
			track := tracks[random.IntN(len(tracks))]
			return Ticket{track, max(next(track).Number, 3) - random.Uint64N(3)}
		}
		for range 200 {
			switch i, track := random.IntN(len(watches)), tracks[random.IntN(len(tracks))]; random.IntN(8) {
			case 0:
				track.Advance(min(track.Reached()+random.Uint64N(4), track.Cut()))
			case 1:
				deferred = append(deferred, new(Track))
			case 2:
				if len(deferred) > 0 {
					track, deferred = deferred[0], deferred[1:]
					track.Replace(someTicket(), someTicket())
				}
			default:
				added[i] = append(added[i], someTicket())
				watches[i].Add(added[i][len(added[i])-1])
			}
			for i := range watches {
				var want Tickets
				want.AddAll(added[i])
				got := slices.Collect(watches[i].All())
				same := len(got) == len(want) && watches[i].Every(func(t Ticket) bool { return slices.Contains(want, t) })
				require.True(t, same && watches[i].Empty() == added[i].Done(), "seed %d", seed)
			}
		}
	}
}
