package orderly

import (
	"context"
	"slices"
)

type callKey struct{}

// callInfo is what a handler's context tells of its call.
type callInfo struct {
	draining <-chan struct{}
	attempt  int
}

func withCall(ctx context.Context, draining <-chan struct{}, attempt int) context.Context {
	return context.WithValue(ctx, callKey{}, callInfo{draining, attempt})
}

// Draining returns a channel that is closed when the handler's queue is being given up, at a stop or a rebalance. The
// context itself lives on until the drain timeout, so a long handler can use the time to end in good order. For a batch
// it is closed when any of its queues is given up. Outside a handler it is nil, and so never closed.
func Draining(ctx context.Context) <-chan struct{} {
	info, _ := ctx.Value(callKey{}).(callInfo)
	return info.draining
}

// Attempt returns Message.Attempt, for handlers that get no Message. For a batch it is that of the first message.
// Outside a handler it is 0.
func Attempt(ctx context.Context) int {
	info, _ := ctx.Value(callKey{}).(callInfo)
	return info.attempt
}

// batchRun is the context of a call that has messages of several queues. It drains or ends when any of them does.
type batchRun struct {
	ctx      context.Context
	cancel   context.CancelCauseFunc
	draining chan struct{}
}

// newBatchRun and the methods of batchRun need the consumer's lock.
func newBatchRun(values context.Context, leases []*lease) *batchRun {
	b := &batchRun{draining: make(chan struct{})}
	b.ctx, b.cancel = context.WithCancelCause(context.WithoutCancel(values))
	b.ctx = withCall(b.ctx, b.draining, 1)
	for _, l := range leases {
		l.batches = append(l.batches, b)
		if l.q.Draining() {
			b.drain()
		}
	}
	return b
}

func (b *batchRun) drain() {
	if !isClosed(b.draining) {
		close(b.draining)
	}
}

func (b *batchRun) end(leases []*lease) {
	b.cancel(nil)
	for _, l := range leases {
		l.batches = slices.DeleteFunc(l.batches, func(other *batchRun) bool { return other == b })
	}
}
