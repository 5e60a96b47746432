// Package ordercheck tells whether keyed messages were handled completely, once, in order and one at a time.
//
// The sender numbers each key's messages 1, 2, 3 and so on, and handlers report each call to a [Checker], directly or,
// from other processes, through a [Journal]. The checker keeps a few words per key and nothing per message, and calls
// for different keys seldom share a lock, so it can stay on during a benchmark.
//
// A key is one ordered stream. If keys repeat across topics, put the topic into the key.
package ordercheck

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
	"time"
)

const shardCount = 256

var seed = maphash.MakeSeed()

// Checker follows the handling of every key. The zero value is ready to use, and its methods may be called from many
// goroutines at once.
type Checker struct {
	// OnFinding, if set before first use, is told of every finding but [Lost] as it is made. It must not call the
	// Checker, and it runs on the goroutine that reported the call.
	OnFinding func(Finding)

	shards [shardCount]shard
}

type shard struct {
	mu      sync.Mutex
	keys    map[string]*history
	sent    uint64 // the sum of history.sent
	handled uint64 // distinct messages
	found   [kindCount]uint64
	first   []Finding // the first finding of each kind
}

// Next returns the number for the key's next message, and expects that message to be handled.
func (c *Checker) Next(key []byte) uint64 {
	s, h := c.lock(key)
	defer s.mu.Unlock()
	s.expect(h, h.sent+1)
	return h.sent
}

// Expect says that the key's messages 1 to last were sent. It is for senders that do their own numbering.
func (c *Checker) Expect(key []byte, last uint64) {
	s, h := c.lock(key)
	defer s.mu.Unlock()
	s.expect(h, last)
}

// Call is a running call of a handler.
type Call struct {
	checker *Checker
	shard   *shard
	history *history
	owner   int
	seq     uint64
}

// Begin reports that a handler starts on message seq of the key. The owner is any number that stands for the consumer.
func (c *Checker) Begin(owner int, key []byte, seq uint64) Call {
	s, h := c.lock(key)
	defer s.mu.Unlock()
	call := Call{c, s, h, owner, seq}
	if len(h.running) > 0 {
		other := h.running[0]
		if slices.Contains(h.running, owner) {
			other = owner
		}
		call.find(Overlapped, other)
	}
	if seq > h.highest+1 {
		call.find(Skipped, h.lastOwner)
	}
	h.running = append(h.running, owner)
	return call
}

// End reports that the handler is about to return, and whether it succeeded. Only a success counts as handling.
func (c Call) End(succeeded bool) {
	s, h := c.shard, c.history
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(h.running, c.owner); i >= 0 {
		h.running = slices.Delete(h.running, i, i+1)
	}
	if !succeeded {
		return
	}
	if h.lastOwner == c.owner && h.last < h.highest && c.seq > h.last+1 && !h.missing(h.last+1) && !h.lastWasLate {
		c.find(Stale, c.owner)
	}
	late := c.seq < h.highest && h.missing(c.seq)
	if late {
		c.find(Inverted, h.lastOwner)
	}
	if h.mark(c.seq) {
		s.handled++
		s.expect(h, c.seq)
	} else {
		c.find(Repeated, h.lastOwner)
	}
	h.last, h.lastOwner, h.lastWasLate = c.seq, c.owner, late
}

// Handle reports a call that succeeds at once.
func (c *Checker) Handle(owner int, key []byte, seq uint64) { c.Begin(owner, key, seq).End(true) }

// Gone reports that an owner has died, so that its unfinished calls overlap nothing from here on.
func (c *Checker) Gone(owner int) {
	for s := range c.eachShard {
		for _, h := range s.keys {
			h.running = slices.DeleteFunc(h.running, func(o int) bool { return o == owner })
		}
	}
}

// Highest returns the highest message of the key that was handled, or 0.
func (c *Checker) Highest(key []byte) uint64 {
	s, h := c.lock(key)
	defer s.mu.Unlock()
	return h.highest
}

// Progress returns how many distinct messages were handled and how many are expected. It is cheap enough to poll.
func (c *Checker) Progress() (handled, sent uint64) {
	for s := range c.eachShard {
		handled += s.handled
		sent += s.sent
	}
	return handled, sent
}

// Wait returns once every message that is expected so far has been handled, or when ctx ends.
func (c *Checker) Wait(ctx context.Context) error {
	tick := time.NewTicker(2 * time.Millisecond)
	defer tick.Stop()
	for {
		handled, sent := c.Progress()
		if handled == sent {
			return nil
		}
		select {
		case <-tick.C:
		case <-ctx.Done():
			return fmt.Errorf("ordercheck: %d of %d messages were handled: %w", handled, sent, context.Cause(ctx))
		}
	}
}

// Stamp returns a value of the given size, or of 8 bytes if that is more, from which [Seq] reads seq.
func Stamp(seq uint64, size int) []byte {
	value := make([]byte, max(size, 8))
	binary.BigEndian.PutUint64(value, seq)
	return value
}

// Seq returns the number in a value made by [Stamp], or 0, which no message has, if the value is too short.
func Seq(value []byte) uint64 {
	if len(value) < 8 {
		return 0
	}
	return binary.BigEndian.Uint64(value)
}

// lock returns the key's history with its shard locked.
func (c *Checker) lock(key []byte) (*shard, *history) {
	s := &c.shards[maphash.Bytes(seed, key)%shardCount]
	s.mu.Lock()
	h := s.keys[string(key)]
	if h == nil {
		if s.keys == nil {
			s.keys = map[string]*history{}
		}
		h = &history{key: string(key)}
		s.keys[h.key] = h
	}
	return s, h
}

// eachShard yields the shards, each while it is locked.
func (c *Checker) eachShard(yield func(*shard) bool) {
	for i := range c.shards {
		s := &c.shards[i]
		s.mu.Lock()
		more := yield(s)
		s.mu.Unlock()
		if !more {
			return
		}
	}
}

func (s *shard) expect(h *history, last uint64) {
	if last > h.sent {
		s.sent += last - h.sent
		h.sent = last
	}
}

func (c Call) find(kind Kind, other int) {
	f := Finding{Kind: kind, Key: c.history.key, Seq: c.seq, After: c.history.last, Owner: c.owner, Other: other}
	if c.shard.found[kind]++; c.shard.found[kind] == 1 {
		c.shard.first = append(c.shard.first, f)
	}
	if c.checker.OnFinding != nil {
		c.checker.OnFinding(f)
	}
}
