package alloctest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/alloc/alloctest"
)

// This program reads a buffer on a second queue, but forgets to wait for the write.
func ExampleSim() {
	sim := alloctest.NewSim(alloctest.SimOptions{Manual: true})
	a, err := alloc.New(sim, alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	reader, _ := a.NewQueue()
	buf, _ := a.Alloc(nil, 1<<20)
	_ = a.DefaultQueue().Fill(buf, 1)

	_ = a.Use(reader, buf)
	_ = sim.Launch(reader.Native(), alloctest.Access{Addr: buf.Addr(), Size: buf.Size(), Mode: alloctest.Read})
	_ = a.Free(buf)
	_ = a.Close()
	fmt.Println(sim.Err())
	// Output:
	// sim: Launch: race at 0x10000000000: queue 1 reads it, and is not ordered after unfinished work of queue 0 that writes it: gpumem: invalid argument
}

func ExampleCheck() {
	dev := alloctest.NewSim(alloctest.SimOptions{}) // or a Device of your own
	fmt.Println(alloctest.Check(context.Background(), dev), dev.Close())
	// Output: <nil> <nil>
}
