package orderly

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// LatestConfig turns on latest-only consuming, for messages that carry a key's whole state. The zero value only merges.
//
// A message that is in no handler is settled unhandled as soon as a newer one of its key is buffered, and the newer one
// takes its turn. A key's newest message is settled last, so a crash neither loses a key's final state nor ends on a
// stale one. Messages with no key are never merged, and only Pace holds them.
//
// Every hold ends at a drain, and before the broker would time out. Quiet and Damping also let a queue's oldest held
// message go early rather than stall the queue: when held messages fill three quarters of its share of the buffer (on
// RabbitMQ, of its prefetch), or when that message is half of MaxAhead behind.
type LatestConfig struct {
	// Pace is the least time between the starts of two handler calls, across all queues and workers of this consumer.
	Pace time.Duration
	// Quiet is how long a key must go without a new message before it is handled.
	Quiet time.Duration
	// MaxDelay ends the wait for Quiet, counted from the key's oldest unhandled change. Default: 10 times Quiet.
	MaxDelay time.Duration
	// Damping holds back keys that change often. Nil turns it off. A new owner of a queue starts with no penalties.
	Damping *dedup.Damping
}

// dampedKeys is the least number of keys whose penalties a consumer remembers.
const dampedKeys = 1 << 16

// startLatest prepares the consumer for cfg.Latest, which is set.
func (c *consumer) startLatest() error {
	if c.cfg.Order != ByKey {
		return errors.New("orderly: ConsumerConfig.Latest needs Order to be ByKey")
	}
	cfg := c.cfg.Latest
	timing := flap.Timing{Pace: cfg.Pace, Quiet: cfg.Quiet, MaxDelay: cfg.MaxDelay, Damping: (*flap.Damping)(cfg.Damping)}
	policy, err := flap.NewPolicy[uint64](timing, max(dampedKeys, c.cfg.Buffer))
	if err != nil {
		return fmt.Errorf("orderly: ConsumerConfig.Latest.%w", err)
	}
	c.ready.inTurn = true
	if policy.Holds() || policy.Paces() {
		c.holds = newHolds(c, policy)
	}
	return nil
}

// The rest of this file needs consumer.mu.

// supersededBy reports whether msg, which f read later, makes the item needless. Equal hashes alone do not show that.
func (it *item) supersededBy(f *feed, msg *Message) bool {
	return it.feed == f && len(msg.Key) > 0 && bytes.Equal(it.msg.Key, msg.Key)
}

// replaceable returns the buffered item whose place msg would take, or nil.
func (f *feed) replaceable(msg *Message, key uint64) *item {
	if it := f.c.tails[key]; it != nil && it.state != stateRunning && it.supersededBy(f, msg) {
		return it
	}
	return nil
}

// needsNoRoom reports whether msg may enter a full buffer, because it only replaces another message.
func (f *feed) needsNoRoom(msg *Message, key uint64) bool {
	if f.c.cfg.Latest == nil || f.ledger.read-f.savedFloor >= int64(f.c.cfg.MaxAhead) {
		return false
	}
	it := f.replaceable(msg, key)
	return it != nil && f.waitingBytes-it.size < f.c.byteShare
}

// addLatest is add for latest-only consuming. A newer message moves into the item of the one that it supersedes, and so
// keeps that one's turn, hold and back-off. At the end of the line, a key that never stops changing would never be handled.
func (c *consumer) addLatest(f *feed, msg *Message, key uint64, now time.Time) {
	it := f.replaceable(msg, key)
	if it == nil {
		c.add(f, msg, key, now)
	} else {
		f.ledger.remove(it)
		size := driver.Size(msg)
		f.waitingBytes += size - it.size
		it.msg, it.size, it.arrived, it.later = *msg, size, now, nil
		if it.trouble != nil {
			it.trouble.failures, it.trouble.cause = 0, nil
		}
		f.ledger.add(it)
		f.superseded++
		f.progressed()
		if c.holds != nil {
			c.holds.replaced(it)
		}
	}
	if c.holds != nil {
		c.holds.relieve(f)
	}
}

// obsolete reports whether a newer message came while the item was in a handler.
func (c *consumer) obsolete(it *item) bool {
	return c.cfg.Latest != nil && it.behind != nil && it.supersededBy(it.behind.feed, &it.behind.msg)
}

// failObsolete settles a failed item that a newer one supersedes. That one inherits the back-off, or a key that flaps
// would hammer whatever is failing; but it has its own attempts.
func (c *consumer) failObsolete(it *item) {
	f, newer, inherited := it.feed, it.behind, c.troubleOf(it).backoff
	f.superseded++
	c.finish(it)
	if f.lease.intake.Err() == nil {
		newer.trouble = &trouble{backoff: inherited}
		c.backOff(newer)
	}
}
