package main

import (
	"errors"

	"github.com/gpumem/gpumem/alloc"
)

// depth is how many batches may be in progress: one for each stage.
const depth = 3

// A stage is a queue, and a timeline that counts the batches it has finished.
type stage struct {
	*alloc.Queue
	done *alloc.Timeline
}

func (s stage) finished(batches uint64) []alloc.Point { return []alloc.Point{s.done.At(batches)} }

type pipeline struct {
	a                         *alloc.Allocator
	kernel                    kernel
	upload, compute, download stage
	queued                    uint64
}

func newPipeline(a *alloc.Allocator, k kernel) (*pipeline, error) {
	p := &pipeline{a: a, kernel: k}
	for _, s := range []*stage{&p.upload, &p.compute, &p.download} {
		q, err := a.NewQueue()
		if err != nil {
			return nil, err
		}
		*s = stage{q, a.NewTimeline()}
	}
	return p, nil
}

// enqueue queues the whole life of one batch, and returns at once. A failure on
// the way reaches whoever waits for the download's timeline.
func (p *pipeline) enqueue(output, input alloc.Buffer) error {
	p.queued++
	n := p.queued

	src, err := p.a.AllocOrdered(alloc.Request{Queue: p.upload.Queue, Size: input.Size()},
		alloc.Order{Wait: p.download.finished(max(n, depth) - depth)})
	if err != nil {
		return err
	}
	if err := errors.Join(p.upload.Copy(src, input), p.upload.Signal(p.upload.done.At(n))); err != nil {
		return err
	}

	dst, err := p.a.AllocOrdered(alloc.Request{Queue: p.compute.Queue, Size: output.Size()},
		alloc.Order{Wait: p.upload.finished(n)})
	if err != nil {
		return err
	}
	return errors.Join(
		p.a.Use(p.compute.Queue, src),
		p.kernel(p.compute.Queue, dst, src),
		p.a.FreeOrdered(p.compute.Queue, src, alloc.Order{Signal: p.compute.finished(n)}),

		p.download.WaitFor(p.compute.done.At(n)),
		p.download.Copy(output, dst),
		p.a.FreeOrdered(p.download.Queue, dst, alloc.Order{Signal: p.download.finished(n)}),
	)
}
