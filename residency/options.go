package residency

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gpumem/gpumem/internal/sentinel"
)

const (
	envName = "GPUMEM_RESIDENCY"

	// macOS unwires memory about a second after the last request.
	defaultInterval  = 500 * time.Millisecond
	defaultKeepAlive = 180 * time.Second
)

// Options configures a [Set]. The zero value gives the defaults.
//
// The variable GPUMEM_RESIDENCY overrides them. It is a comma-separated list of
// "off", "cap=BYTES", "interval=DURATION" and "keepalive=DURATION".
type Options struct {
	_ [0]func() // so that fields of any type can be added

	// Off keeps all memory out of the set.
	Off bool
	// Cap, if not 0, bounds the bytes in the set.
	Cap int64
	// Interval is the time between requests for residency. 0 means 500 ms.
	Interval time.Duration
	// KeepAlive is how long requests go on after the last use. 0 means 180 s.
	KeepAlive time.Duration
}

// resolve applies the environment and the defaults.
func (o Options) resolve() (Options, error) {
	if err := o.validate(); err != nil {
		return Options{}, fmt.Errorf("%w: residency: %w", sentinel.ErrInvalid, err)
	}
	for setting := range strings.SplitSeq(os.Getenv(envName), ",") {
		if err := o.apply(strings.TrimSpace(setting)); err != nil {
			return Options{}, fmt.Errorf("%w: %q in %s: %w", sentinel.ErrInvalid, setting, envName, err)
		}
	}
	o.Interval, o.KeepAlive = cmp.Or(o.Interval, defaultInterval), cmp.Or(o.KeepAlive, defaultKeepAlive)
	return o, nil
}

func (o *Options) apply(setting string) (err error) {
	switch key, value, _ := strings.Cut(setting, "="); {
	case setting == "":
	case setting == "off":
		o.Off = true
	case key == "cap":
		if o.Cap, err = strconv.ParseInt(value, 10, 64); err != nil {
			err = errors.New("want a plain number of bytes")
		}
	case key == "interval":
		o.Interval, err = time.ParseDuration(value)
	case key == "keepalive":
		o.KeepAlive, err = time.ParseDuration(value)
	default:
		err = errors.New("want off, cap=BYTES, interval=DURATION or keepalive=DURATION")
	}
	if err != nil {
		return err
	}
	return o.validate()
}

func (o Options) validate() error {
	switch {
	case o.Cap < 0:
		return fmt.Errorf("negative cap %d", o.Cap)
	case o.Interval < 0:
		return fmt.Errorf("negative interval %v", o.Interval)
	case o.KeepAlive < 0:
		return fmt.Errorf("negative keep-alive %v", o.KeepAlive)
	}
	return nil
}
