package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/alloc"
	"github.com/gpumem/gpumem/host"
)

func ExampleAllocator_OnPressure() {
	dev := must(host.Open(0))
	defer dev.Close()
	a := must(alloc.New(dev, alloc.Options{Limit: 64 << 20}))
	defer a.Close()

	cache := make(chan alloc.Buffer, 2) // any goroutine may run the callback
	cache <- must(a.Alloc(nil, 32<<20))
	cache <- must(a.Alloc(nil, 32<<20))
	remove := a.OnPressure(func(_ context.Context, oom *alloc.OutOfMemoryError) (retry bool) {
		select {
		case oldest := <-cache:
			fmt.Println("evicting, with", oom.Live>>20, "MiB live")
			return a.Free(oldest) == nil
		default:
			return false
		}
	})
	defer remove()

	buf := must(a.Alloc(nil, 48<<20))
	defer func() { check(a.Free(buf)) }()
	fmt.Println("got", buf.Size()>>20, "MiB")
	// Output:
	// evicting, with 64 MiB live
	// evicting, with 32 MiB live
	// got 48 MiB
}

func ExampleOptions_noGrow() {
	dev := must(host.Open(0))
	defer dev.Close()
	a := must(alloc.New(dev, alloc.Options{Reserve: 64 << 20, NoGrow: true}))
	defer a.Close()
	atStart := a.Stats().MemoryCalls

	buf := must(a.Alloc(nil, 48<<20))
	defer func() { check(a.Free(buf)) }()
	_, err := a.Alloc(nil, 48<<20)
	fmt.Println("out of memory:", errors.Is(err, alloc.ErrOutOfMemory))
	fmt.Println("driver calls for memory:", a.Stats().MemoryCalls-atStart)
	// Output:
	// out of memory: true
	// driver calls for memory: 0
}

func ExampleOptions_idleTimeout() {
	dev := must(host.Open(0))
	defer dev.Close()
	a := must(alloc.New(dev, alloc.Options{IdleTimeout: 10 * time.Millisecond}))
	defer a.Close()

	check(a.Free(must(a.Alloc(nil, 64<<20))))
	for a.Stats().Device.Reserved > 0 {
		time.Sleep(time.Millisecond) // the server is quiet
	}
	fmt.Println("gave back", a.Stats().Device.PeakReserved>>20, "MiB")
	// Output: gave back 64 MiB
}
