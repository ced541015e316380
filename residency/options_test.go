package residency

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpumem/gpumem/internal/sentinel"
)

func TestResolve(t *testing.T) {
	type options = Options
	for _, tt := range []struct {
		name, env   string
		given, want options
		err         string
	}{
		{name: "defaults", want: options{Interval: 500 * time.Millisecond, KeepAlive: 3 * time.Minute}},
		{name: "given", given: options{Cap: 1, Interval: 2, KeepAlive: 3}, want: options{Cap: 1, Interval: 2, KeepAlive: 3}},
		{name: "off", env: "off", given: options{Interval: 2, KeepAlive: 3}, want: options{Off: true, Interval: 2, KeepAlive: 3}},
		{
			name: "environment wins", env: "cap=4096, interval=1s,keepalive=1h",
			given: options{Cap: 1, Interval: 2, KeepAlive: 3}, want: options{Cap: 4096, Interval: time.Second, KeepAlive: time.Hour},
		},
		{name: "negative cap", given: options{Cap: -1}, err: "negative cap"},
		{name: "negative interval", given: options{Interval: -1}, err: "negative interval"},
		{name: "negative setting", env: "keepalive=-1s", err: "GPUMEM_RESIDENCY: negative keep-alive"},
		{name: "no unit", env: "interval=5", err: `"interval=5" in GPUMEM_RESIDENCY`},
		{name: "not a number", env: "cap=lots", err: `"cap=lots" in GPUMEM_RESIDENCY`},
		{name: "unknown", env: "of", err: "want off, cap=BYTES"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			t.Setenv("GPUMEM_RESIDENCY", tt.env)
			got, err := tt.given.resolve()
			if tt.err != "" {
				assert.ErrorIs(t, err, sentinel.ErrInvalid)
				assert.ErrorContains(t, err, tt.err)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, tt.want, got)
		})
	}
}
