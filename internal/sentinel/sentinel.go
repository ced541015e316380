// Package sentinel holds the errors that package alloc exports and package
// residency, which it imports, returns too.
package sentinel

import "errors"

// See package alloc for their meaning.
var (
	ErrClosed  = errors.New("gpumem: closed")
	ErrInvalid = errors.New("gpumem: invalid argument")
)
