package alloc

import "context"

// A turnstile is a lock that is granted first come, first served, and whose wait
// can be cancelled. Its methods must not be called under the allocator's lock.
type turnstile chan struct{}

func newTurnstile() turnstile { return make(turnstile, 1) }

// take waits for the turn, until ctx or the allocator's context life ends.
func (t turnstile) take(ctx, life context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	default:
	}
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return whyEnded(ctx, life)
	case <-life.Done():
		return whyEnded(ctx, life)
	}
}

func (t turnstile) pass() { <-t }

// receive waits for c, until ctx or life ends.
func receive(ctx, life context.Context, c <-chan struct{}) error {
	select {
	case <-c:
	case <-ctx.Done():
	case <-life.Done():
	}
	if isClosed(c) {
		return nil
	}
	return whyEnded(ctx, life)
}

// within calls f with a context that ends when ctx or life does.
func within(ctx, life context.Context, f func(context.Context) error) error {
	either := life
	if ctx != context.Background() && ctx != life {
		var cancel context.CancelFunc
		either, cancel = context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(life, cancel)()
	}
	err := f(either)
	if err != nil && either.Err() != nil {
		return whyEnded(ctx, life)
	}
	return err
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func whyEnded(ctx, life context.Context) error {
	if life.Err() != nil {
		return context.Cause(life)
	}
	return ctx.Err()
}
