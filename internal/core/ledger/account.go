// Package ledger counts an allocator's bytes, and decides what its limits,
// budgets and guarantees allow.
//
// An [Account] counts one class of memory twice. Live bytes are what the program
// has asked for, and reserved bytes are what is held from the driver; the limit
// bounds the second. A [Pool] is a share of the live bytes with a budget. A
// guaranteed pool sets the unused part of its budget aside in an account. A
// total is an account that counts and bounds several others together.
//
// The package knows nothing of blocks or queues. It takes no lock and calls no driver.
package ledger

import "cmp"

// Unbounded is more than any account or request can come to, and small enough
// that sums of sizes do not overflow.
const Unbounded = 1 << 56

// A Refusal says why a request cannot be served until something is freed.
type Refusal uint8

// The refusals.
const (
	None Refusal = iota
	OverBudget
	OverLimit
	OverDevice // there is no limit, and the device is too small
	// BehindParked is OverLimit only for as long as some freed bytes are parked.
	BehindParked
)

// Counts are the figures of an [Account]. Only this package changes them.
type Counts struct {
	Live, PeakLive int64
	Allocs, Frees  int64
	// RecentLive and RecentReserved are the peaks since [Account.ForgetRecent]. The
	// allocator's policy follows these rather than those that the program may reset. A
	// total has no RecentLive.
	RecentLive, RecentReserved int64
	Reserved, PeakReserved     int64
	// Parked bytes are freed, but behind work that nobody can wait for yet.
	Parked int64
	// Limit is 0 if there is none.
	Limit int64
	// ReservedAtLimit is the most that can have been reserved when the limit was last moved.
	ReservedAtLimit int64
	// Capacity is the limit, or else the device's size.
	Capacity int64
	// Floor is how much stays reserved when idle memory is given back.
	Floor int64
}

// An Account counts and bounds one class of memory.
type Account struct {
	// ceiling is how far live bytes may rise outside guaranteed pools. It is kept
	// up to date so that Admits is one comparison.
	ceiling int64
	total   *Account // nil unless it is part of one
	Counts

	setAside   int64 // for all guaranteed pools
	exact      int64 // the part of setAside that is for exact pools
	returning  int64 // the part of that which their own freed pages will cover
	fixed      int64 // of a total, what its frozen accounts hold
	frozen     bool
	guarantees int // open pools that have one
	deviceSize int64
}

// NewAccount returns an empty account. A limit or a device size of 0 is none.
func NewAccount(limit, deviceSize, floor int64) Account {
	c := Account{Counts: Counts{Floor: floor}, deviceSize: deviceSize}
	c.SetLimit(limit)
	return c
}

// SetLimitDuringGrowth is SetLimit while bytes that the old limit has allowed may be on their way.
func (c *Account) SetLimitDuringGrowth(limit int64) {
	most := max(c.Capacity, c.ReservedAtLimit)
	c.SetLimit(limit)
	c.ReservedAtLimit = most
}

// SetLimit moves the limit, even below what is reserved or live.
func (c *Account) SetLimit(limit int64) {
	c.Limit, c.Capacity, c.ReservedAtLimit = limit, c.capacityUnder(limit), c.Reserved
	c.renewCeiling()
}

func (c *Account) capacityUnder(limit int64) int64 {
	return min(cmp.Or(limit, c.deviceSize, Unbounded), Unbounded)
}

// Endangers reports whether limit would take room that guarantees may need.
func (c *Account) Endangers(limit int64) bool {
	return c.guarantees > 0 && c.capacityUnder(limit) < c.Capacity
}

// Shortfall returns, if it is positive, by how much limit would be too low for the
// guarantees once idle of the reserved bytes have been given back, and unparked bytes are no longer parked.
func (c *Account) Shortfall(limit, idle, unparked int64) int64 {
	if !c.Endangers(limit) {
		return 0
	}
	return max(c.Claimed()-unparked, c.Reserved-idle+c.exact-c.returning) - c.capacityUnder(limit)
}

// Overdraft returns by how much the reserved bytes pass the limit, if that is positive.
func (c *Account) Overdraft() int64 { return c.Reserved - cmp.Or(c.Limit, Unbounded) }

// Excess is Overdraft, but also leaves room for what is set aside.
func (c *Account) Excess() int64 {
	if c.setAside > 0 {
		return -c.Unclaimed()
	}
	return c.Overdraft()
}

// Join makes the empty account c part of total. From then on total counts all that
// c does, and c allows only what total does too. Nothing is charged to total directly.
func (c *Account) Join(total *Account) { c.total = total }

// Most returns the most that c can hold once the rest of its total has given back all it can.
func (c *Account) Most() int64 {
	if c.total == nil || c.frozen {
		return c.Capacity
	}
	return min(c.Capacity, c.total.Capacity-c.total.fixed)
}

func (c *Account) renewCeiling() {
	if c.ceiling = c.Capacity; c.setAside > 0 {
		c.ceiling -= c.setAside + c.Parked
	}
}

// Freeze makes what is reserved now the limit, for good.
func (c *Account) Freeze() {
	c.frozen, c.Capacity, c.Limit = true, c.Reserved, c.Reserved
	if c.renewCeiling(); c.total != nil {
		c.total.fixed += c.Reserved
	}
}

// Frozen reports whether the account neither grows nor shrinks.
func (c *Account) Frozen() bool { return c.frozen }

// Admits reports whether bytes more may be live outside any pool.
func (c *Account) Admits(bytes int64) bool {
	return c.Live+bytes <= c.ceiling && (c.total == nil || c.total.Live+bytes <= c.total.ceiling)
}

// Refusal returns why bytes more may not be live in p, which may be nil.
func (c *Account) Refusal(bytes int64, p *Pool) Refusal {
	own := c.OwnRefusal(bytes, p)
	// A frozen account takes no more of its total, even of one that is overdrawn.
	if c.total == nil || c.frozen || own != None && own != BehindParked {
		return own
	}
	return cmp.Or(c.total.OwnRefusal(bytes, p), own)
}

// OwnRefusal is Refusal without regard to the total.
func (c *Account) OwnRefusal(bytes int64, p *Pool) Refusal {
	others := c.OwedToOthers(bytes, p)
	spare := c.Capacity - c.Live - others - bytes
	switch {
	case bytes == 0: // even in an account that is overdrawn
		return None
	case p != nil && bytes > p.Room():
		return OverBudget
	case spare >= 0 && others > 0 && spare < c.Parked:
		return BehindParked
	case spare >= 0:
		return None
	case c.Limit == 0 && c.setAside == 0:
		return OverDevice
	}
	return OverLimit
}

// OwedToOthers returns what a request for bytes in p must leave to guaranteed pools.
func (c *Account) OwedToOthers(bytes int64, p *Pool) int64 {
	switch {
	case p == nil:
		return c.setAside
	case p.guarantor != nil && bytes <= p.setAside:
		return 0
	}
	return c.setAside - p.setAside
}

// Room returns how many more bytes may be reserved for a request in p, which may
// be nil. It is negative if idle memory has to go first. wholePages says that the
// request loses nothing to rounding, and that p is owed all of it.
//
// What one pool loses to rounding and fragmentation must not be another's loss.
// So every request leaves the other pools their room, except that an exact pool,
// which has caused no such loss, leaves room only to those like it.
func (c *Account) Room(p *Pool, wholePages bool) int64 {
	if c.total == nil {
		return c.OwnRoom(p, wholePages)
	}
	return min(c.OwnRoom(p, wholePages), c.total.OwnRoom(p, wholePages))
}

// OwnRoom is Room without regard to the total.
func (c *Account) OwnRoom(p *Pool, wholePages bool) int64 {
	unreserved := c.Capacity - c.Reserved + c.returning
	if p != nil {
		unreserved -= p.returning
	}
	switch {
	case c.frozen:
		return 0
	case c.Limit == 0 && c.setAside == 0:
		return Unbounded
	case p == nil:
		return unreserved - c.setAside
	case p.exact && wholePages:
		return unreserved - (c.exact - p.setAside)
	}
	return unreserved - (c.setAside - p.setAside)
}

// Claimed returns the bytes that are live, parked or set aside.
func (c *Account) Claimed() int64 { return c.Live + c.Parked + c.setAside }

// Unclaimed returns the part of the capacity that is neither reserved nor set aside.
func (c *Account) Unclaimed() int64 {
	own := c.Capacity - c.Reserved - c.setAside + c.returning
	if c.total == nil {
		return own
	}
	return min(own, c.total.Unclaimed())
}

// Allocate counts a new buffer. If it is in a pool, the pool counts it too.
func (c *Account) Allocate(bytes int64) {
	c.Allocs++
	if c.gain(bytes); c.total != nil {
		c.total.Allocs++
		c.total.gain(bytes)
	}
	c.RecentLive = max(c.RecentLive, c.Live)
}

// Enlarge counts bytes that a live buffer has gained.
func (c *Account) Enlarge(bytes int64) {
	if c.gain(bytes); c.total != nil {
		c.total.gain(bytes)
	}
	c.RecentLive = max(c.RecentLive, c.Live)
}

func (c *Counts) gain(bytes int64) {
	c.Live += bytes
	c.PeakLive = max(c.PeakLive, c.Live)
}

// Free counts the end of a buffer.
func (c *Account) Free(bytes int64) {
	if c.lose(bytes); c.total != nil {
		c.total.lose(bytes)
	}
}

func (c *Counts) lose(bytes int64) {
	c.Frees++
	c.Live -= bytes
}

// Park counts freed bytes of p, which may be nil, as parked or, if they are
// negative, as no longer parked. A guarantee does not cover them meanwhile.
func (c *Account) Park(bytes int64, p *Pool) {
	for ; c != nil; c = c.total {
		c.Parked += bytes
		c.renewCeiling()
	}
	if p != nil {
		p.parked += bytes
		p.renew()
	}
}

// Reserve counts bytes taken from the driver or, if they are negative, given back.
func (c *Account) Reserve(bytes int64) {
	for ; c != nil; c = c.total {
		c.Reserved += bytes
		c.PeakReserved = max(c.PeakReserved, c.Reserved)
		c.RecentReserved = max(c.RecentReserved, c.Reserved)
	}
}

// changeSetAside adds to what is set aside, and to the parts of it.
// A frozen account has reserved all of that already, so its total owes it no more.
func (c *Account) changeSetAside(all, exact, returning int64) {
	c.setAside += all
	c.exact += exact
	c.returning += returning
	if c.renewCeiling(); c.total != nil && !c.frozen {
		c.total.changeSetAside(all, exact, returning)
	}
}

// ResetPeak lowers the peaks that the program sees.
func (c *Account) ResetPeak() { c.PeakLive, c.PeakReserved = c.Live, c.Reserved }

// ForgetRecent lowers the peaks that the policy follows.
func (c *Account) ForgetRecent() { c.RecentLive, c.RecentReserved = c.Live, c.Reserved }
