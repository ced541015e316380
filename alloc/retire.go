package alloc

import (
	"cmp"
	"errors"
	"slices"
)

// A retiree is a closed queue or graph whose native objects wait for some work.
type retiree interface {
	// checkRetired polls that work, and reports whether it has all finished.
	checkRetired() (bool, error)
}

// A retiringSet has the native objects that are on their way out. A free or an
// advancing track only lists them, since destroying them takes driver calls.
type retiringSet struct {
	waiting []retiree
	dead    []*Queue
}

func (s *retiringSet) add(r retiree) { s.waiting = append(s.waiting, r) }

// tidy destroys what is no longer needed. It looks at more than one retiree, so
// that a loop which closes one each time keeps the list short.
func (a *Allocator) tidy() error { return a.tidySome(2) }

func (a *Allocator) tidyAll() error { return a.tidySome(len(a.retiring.waiting)) }

func (a *Allocator) tidySome(n int) (err error) {
	s := &a.retiring
	for n = min(n, len(s.waiting)); n > 0 && len(s.waiting) > 0; n-- {
		r := s.waiting[0]
		s.waiting[0], s.waiting = nil, s.waiting[1:]
		retired, failure := r.checkRetired()
		if err = cmp.Or(err, failure); !retired {
			s.add(r)
		}
	}
	for len(s.dead) > 0 {
		err = errors.Join(err, takeSpare(&s.dead).destroy())
	}
	return err
}

func (q *Queue) checkRetired() (bool, error) {
	err := q.poll()
	q.pollBorrowers()
	return len(q.marks.recorded)+len(q.marks.lent) == 0, err
}

func (q *Queue) unref() {
	if q.refs--; q.refs == 0 && !q.dead.Swap(true) {
		q.a.retiring.dead = append(q.a.retiring.dead, q)
	}
}

// destroy closes the marks and the stream of q, which nobody else can call on.
func (q *Queue) destroy() error {
	a, set := q.a, &q.a.queues
	last := len(set.all) - 1
	set.all[q.slot], set.all[last].slot = set.all[last], q.slot
	set.all[last], set.all = nil, set.all[:last]

	marks := slices.Concat(q.marks.recorded, q.marks.spare, q.marks.lent)
	q.marks, q.sealed = markSet{}, true
	q.dead.Store(true)
	// Its tickets point to earlier queues, which would keep those before them in turn.
	q.taker.ForgetOrder()
	q.peerWait, q.stalled, q.backlog.owed = ticket{}, ticket{}, nil
	var errs []error
	for _, m := range marks {
		errs = append(errs, a.call("closing an event", m.native.Close))
	}
	return errors.Join(append(errs, a.call("closing a queue", q.stream.Close))...)
}
