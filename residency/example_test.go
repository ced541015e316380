package residency_test

import (
	"fmt"
	"log"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
	"github.com/gpumem/gpumem/residency"
)

// An allocator keeps its chunks resident, up to the cap.
func Example() {
	gpu := alloctest.NewSim(alloctest.SimOptions{Residency: true}) // or metal
	defer gpu.Close()
	a, err := alloc.New(gpu, alloc.Options{Residency: residency.Options{Cap: 1 << 30}})
	if err != nil {
		log.Panic(err)
	}
	if _, err := a.Alloc(nil, 64<<20); err != nil {
		log.Panic(err)
	}
	a.KeepAlive() // on each step that only computes
	fmt.Println("resident:", a.Stats().Residency.Bytes>>20, "MiB")

	fmt.Println(a.Close())
	set := a.Stats().Residency
	fmt.Println("adds:", set.Adds, "removes:", set.Removes)
	// Output:
	// resident: 64 MiB
	// gpumem: closed with live buffers: 1, of 64 MiB in all
	// adds: 1 removes: 1
}
