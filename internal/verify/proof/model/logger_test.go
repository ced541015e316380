package model

import (
	"context"
	"log/slog"
)

// A meddler is a logger that calls the allocator, and lets the other goroutines run in the midst of a request.
type meddler struct {
	slog.Handler // that discards
	m            *machine
}

func (meddler) Enabled(context.Context, slog.Level) bool { return true }

func (h meddler) Handle(context.Context, slog.Record) error {
	yield(2)
	h.m.a.Stats()
	return nil
}
