// Package outbox is a Producer's state: the messages that it has accepted, queue by queue, and the keys that are
// paused. It decides what may come in, what is written next and what a failed write means. It has no lock, clock or
// goroutine, and its caller makes one call at a time.
//
// A key's unfinished messages are all in one queue, in order, and a queue has one batch on its way at a time. When a
// message fails, so do those of its key that are queued behind it.
package outbox

import (
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Package orderly documents these.
var (
	ErrPaused      = errors.New("orderly: the key is paused until Resume")
	ErrPredecessor = errors.New("orderly: an earlier message of the key failed")
	ErrTooLarge    = errors.New("orderly: the message is too large")
)

// Config describes a [Buffer]. R is the caller's receipt for a message. The functions must not call the Buffer.
type Config[R any] struct {
	Traits           driver.Traits
	Selector         route.Selector
	Messages, Bytes  int
	KeylessUnordered bool
	IDPrefix         string

	// Ready asks for a writer, which calls [Queue.Take] and [Queue.Settle] in turn until Take has nothing.
	Ready func(*Queue[R])
	// Settled gives a message's outcome, once. With an error, inDoubt says that it may be stored all the same.
	Settled func(msg *driver.Message, receipt *R, err error, inDoubt bool)
	// Moved tells of a message that is now in another queue.
	Moved func(receipt *R, to *Queue[R])
	// Paused tells of a key that has just been paused.
	Paused func(key Key, cause error)
}

// Buffer holds all of a Producer's topics.
type Buffer[R any] struct {
	cfg    Config[R]
	topics []*Topic[R]
	paused map[Key]error
	sent   int64

	batches batchPool[R]
	// These are scratch space for choosing a batch.
	chosen []int
	keys   map[uint64]struct{}
	seed   maphash.Seed

	// held counts unfinished messages and paused keys. room.go explains the rest.
	held, limit, common, share load
	now                        time.Time // the latest that a call has brought
}

// Key is a key of a topic.
type Key struct{ Topic, Key string }

// KeyOf returns the message's key.
func KeyOf(msg *driver.Message) Key { return Key{msg.Topic, string(msg.Key)} }

// New returns an empty Buffer.
func New[R any](cfg Config[R]) *Buffer[R] {
	cfg.Traits.BatchMessages = max(cfg.Traits.BatchMessages, 1)
	return &Buffer[R]{
		cfg: cfg, paused: map[Key]error{}, limit: load{cfg.Messages, cfg.Bytes},
		keys: map[uint64]struct{}{}, seed: maphash.MakeSeed(),
	}
}

// Ordered reports whether the message has to keep its place among those of its key.
func (b *Buffer[R]) Ordered(msg *driver.Message) bool {
	return len(msg.Key) > 0 || !b.cfg.KeylessUnordered
}

// Resume ends a key's pause.
func (b *Buffer[R]) Resume(key Key) {
	if _, paused := b.paused[key]; paused {
		delete(b.paused, key)
		b.held.remove(len(key.Key))
	}
}

// AnyPaused returns the error of some paused key, or nil.
func (b *Buffer[R]) AnyPaused() error {
	for key, cause := range b.paused {
		return pausedError(key, cause)
	}
	return nil
}

func (b *Buffer[R]) pause(msg *driver.Message, cause error) {
	key := KeyOf(msg)
	if _, paused := b.paused[key]; paused || !b.Ordered(msg) {
		return
	}
	b.paused[key] = cause
	b.held.add(len(key.Key))
	b.cfg.Paused(key, cause)
}

func pausedError(key Key, cause error) error {
	return fmt.Errorf("%w (topic %q, key %.100q): %w", ErrPaused, key.Topic, key.Key, cause)
}

// Abandon fails every message. No write may be under way.
func (b *Buffer[R]) Abandon(cause error) {
	for _, t := range b.topics {
		for q := range t.used {
			cause := q.Explain(cause)
			q.requeue()
			q.failWaiting(failedKeys{}, func(*R) error { return cause })
		}
	}
}

// failedKeys holds the cause for each key whose later messages must fail.
type failedKeys map[string]error

// behind returns the error of a message that follows a failed one of its key, or nil.
func (f failedKeys) behind(msg *driver.Message) error {
	earlier, failed := f[string(msg.Key)]
	if !failed {
		return nil
	}
	// The cause is given as text: this message's own context was not cancelled, nor is it too large.
	return fmt.Errorf("%w: %s", ErrPredecessor, earlier.Error())
}
