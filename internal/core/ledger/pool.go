package ledger

// A Pool counts a share of the live bytes, of any account.
type Pool struct {
	// Budget, if not 0, bounds Live.
	Budget int64

	Live, PeakLive, Buffers int64

	guarantor *Account // nil unless it is guaranteed
	// setAside is the budget, less what is live and what is parked.
	setAside, parked int64
	// busy is the freed pages that only wait for their work, and returning is as much of
	// an exact pool's setAside as they will cover.
	busy, returning int64
	// exact says that it is guaranteed, and has only ever held whole pages.
	exact bool
}

// CanGuarantee reports whether live and parked bytes leave room to set budget
// aside. Idle memory may have to go first, until [Account.Room] covers it.
func (c *Account) CanGuarantee(budget int64) bool {
	return budget <= c.Capacity-c.Claimed() && (c.total == nil || c.frozen || c.total.CanGuarantee(budget))
}

// Guarantee sets the budget of the empty pool p aside, until p is closed.
func (c *Account) Guarantee(p *Pool) {
	p.guarantor, p.exact = c, true
	c.countGuarantees(1)
	p.renew()
}

func (c *Account) countGuarantees(change int) {
	if c.guarantees += change; c.total != nil && !c.frozen {
		c.total.guarantees += change
	}
}

// SetAside returns what guaranteed pools have yet to use of their budgets.
func (c *Account) SetAside() int64 { return c.setAside }

// SetAside returns what p has yet to use of its guarantee.
func (p *Pool) SetAside() int64 { return p.setAside }

// Guaranteed reports whether p, which may be nil, has a guarantee.
func (p *Pool) Guaranteed() bool { return p != nil && p.guarantor != nil }

// Room returns how many more bytes the budget allows.
func (p *Pool) Room() int64 {
	if p.Budget == 0 {
		return Unbounded
	}
	return p.Budget - p.Live
}

// Allocate counts a new buffer. wholePages says that it loses nothing to rounding.
func (p *Pool) Allocate(bytes int64, wholePages bool) {
	if p.exact && !wholePages {
		p.guarantor.changeSetAside(0, -p.setAside, -p.returning)
		p.exact, p.returning = false, 0
	}
	p.Buffers++
	p.Enlarge(bytes)
}

// Enlarge counts bytes that a live buffer has gained.
func (p *Pool) Enlarge(bytes int64) {
	p.Live += bytes
	p.PeakLive = max(p.PeakLive, p.Live)
	p.renew()
}

// Free counts the end of a buffer.
func (p *Pool) Free(bytes int64) {
	p.Buffers--
	p.Live -= bytes
	p.renew()
}

// AwaitPages counts freed pages of p that nobody can have until their work has finished
// or, if bytes is negative, pages that no longer wait. Others need not leave p room for them twice.
func (p *Pool) AwaitPages(bytes int64) {
	p.busy += bytes
	p.renew()
}

// Owed returns the bytes that p has set aside, and that its own freed pages will not cover.
func (p *Pool) Owed() int64 { return p.setAside - p.returning }

// IsOwed reports whether p, which may be nil, is owed bytes.
func (p *Pool) IsOwed(bytes int64) bool { return p != nil && bytes <= p.Owed() }

// Regains returns how much more p, which may be nil, has set aside once bytes of it are no longer parked.
func (p *Pool) Regains(bytes int64) int64 {
	if !p.Guaranteed() {
		return 0
	}
	return max(0, p.Budget-p.Live-p.parked+bytes) - p.setAside
}

// CountsOnItsPages reports whether others have been given the room of all the pages that
// AwaitPages has counted. The end of their work then gives others nothing.
func (p *Pool) CountsOnItsPages() bool { return p.returning == p.busy }

// ResetPeak lowers the peak to the current value.
func (p *Pool) ResetPeak() { p.PeakLive = p.Live }

// Close gives up any guarantee.
func (p *Pool) Close() {
	if p.guarantor != nil {
		p.keepAside(0)
		p.guarantor.countGuarantees(-1)
		p.guarantor, p.exact = nil, false
	}
}

func (p *Pool) renew() {
	if p.guarantor != nil {
		p.keepAside(max(0, p.Budget-p.Live-p.parked))
	}
}

func (p *Pool) keepAside(bytes int64) {
	change := bytes - p.setAside
	if p.setAside = bytes; p.exact {
		before := p.returning
		p.returning = min(bytes, p.busy)
		p.guarantor.changeSetAside(change, change, p.returning-before)
	} else {
		p.guarantor.changeSetAside(change, 0, 0)
	}
}
