package alloc_test

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/host"
)

// A buffer passes from one queue to another, and is freed while the second reads it.
func ExampleAllocator_Use() {
	ctx := context.Background()
	dev := must(host.Open(0))
	defer dev.Close()
	a := must(alloc.New(dev, alloc.Options{}))
	defer a.Close()
	producer, consumer := must(a.NewQueue()), must(a.NewQueue())
	batch, result := must(a.Alloc(producer, 8)), must(a.Alloc(consumer, 4))
	defer func() { check(a.Free(result)) }()

	check(producer.Upload(ctx, batch, []byte("headtail")))
	written := must(producer.Record())
	defer written.Close()

	check(consumer.Wait(written)) // orders the work
	check(a.Use(consumer, batch)) // makes the free wait; your own kernels need it, Copy implies it
	check(consumer.Copy(result, must(batch.Slice(4, 4))))
	check(a.Free(batch))

	got := make([]byte, 4)
	check(consumer.Download(ctx, got, result))
	fmt.Printf("%s\n", got)
	// Output: tail
}

func ExampleAllocator_ResetPeak() {
	dev := must(host.Open(0))
	defer dev.Close()
	a := must(alloc.New(dev, alloc.Options{}))
	defer a.Close()

	for _, size := range []int64{8 << 20, 2 << 20} {
		a.ResetPeak()
		check(a.Free(must(a.Alloc(nil, size))))
		fmt.Println("this request peaked at", a.Stats().Device.PeakLive>>20, "MiB")
	}
	// Output:
	// this request peaked at 8 MiB
	// this request peaked at 2 MiB
}
