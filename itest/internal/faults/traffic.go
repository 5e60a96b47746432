//go:build unix

package faults

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	streams     = 8
	valueSize   = 100
	mostBacklog = 50_000
)

// traffic is the sending side: streams that each send a message for each of their keys, round after round.
type traffic struct {
	keys     [streams][][]byte
	rounds   [streams]atomic.Uint64 // the latest that has begun
	paused   sync.RWMutex           // each round holds it for reading
	stopping atomic.Bool
	senders  sync.WaitGroup
}

func (r *run) startTraffic() {
	// A round takes about a second at any rate, so a faster run has more keys, and larger batches.
	keysEach := max(r.Rate/streams, 1)
	pace := rate.NewLimiter(rate.Limit(r.Rate), keysEach)
	for stream := range streams {
		keys := make([][]byte, keysEach)
		r.traffic.keys[stream] = keys
		for i := range keys {
			keys[i] = fmt.Appendf(nil, "key-%d", stream*keysEach+i)
		}
		r.traffic.senders.Go(func() {
			for !r.traffic.stopping.Load() && pace.WaitN(r.ctx, keysEach) == nil {
				if handled, sent := r.check.Progress(); sent-handled > mostBacklog {
					r.sleep(100 * time.Millisecond)
					continue
				}
				r.traffic.paused.RLock()
				r.sendRound(stream)
				r.traffic.paused.RUnlock()
			}
		})
	}
}

func (r *run) sendRound(stream int) {
	r.traffic.rounds[stream].Add(1)
	r.send(r.traffic.keys[stream])
}

// sendHot sends n messages of the hot key, and returns the last one's number.
func (r *run) sendHot(n int) uint64 { return r.send(slices.Repeat([][]byte{[]byte(hotKey)}, n)) }

func (r *run) send(keys [][]byte) (last uint64) {
	msgs := make([]orderly.Message, len(keys))
	for i, key := range keys {
		last = r.check.Next(key)
		msgs[i] = orderly.Message{Topic: r.topic, Key: key, Value: ordercheck.Stamp(last, valueSize)}
	}
	if err := r.sender.Send(r.ctx, msgs...); err != nil {
		r.abort(fmt.Errorf("sending: %w", err))
	}
	return last
}

// replaceSender closes the sender, and goes on with next. Traffic must be paused.
func (r *run) replaceSender(next Sender, err error) {
	if err == nil {
		err = r.sender.Close(r.ctx)
		r.sender = next
	}
	r.must(err)
}

// everyKeyMoves returns a condition: every key has had a message handled that is not yet sent at this moment. By then
// each queue has an owner, and that owner has finished any replay.
func (r *run) everyKeyMoves() func() bool {
	var rounds [streams]uint64
	for stream := range rounds {
		rounds[stream] = r.traffic.rounds[stream].Load()
	}
	return func() bool {
		for stream, round := range rounds {
			for _, key := range r.traffic.keys[stream] {
				if r.check.Highest(key) <= round {
					return false
				}
			}
		}
		return true
	}
}
