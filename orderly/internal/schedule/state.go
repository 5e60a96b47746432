package schedule

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"
)

// State describes a queue. orderly.QueueState describes the fields.
type State struct {
	Buffered, InFlight, Window int
	Saved, Superseded, Lag     int64
	SetAside                   int
	Paused                     bool
	Oldest                     *Unfinished
	Failing                    []Unfinished
}

// Unfinished is the same as orderly.Unfinished.
type Unfinished struct {
	Key      []byte
	Offset   int64
	Age      time.Duration
	Failures int
	Err      error
}

// maxFailing bounds State.Failing.
const maxFailing = 100

// State describes the queue as it is now.
func (s *Scheduler) State(q *Queue) State {
	state := State{
		Buffered: q.waiting.count, InFlight: q.running, Window: s.reserve.count + s.pool.count,
		Saved: q.saved, Superseded: q.superseded, Lag: q.lag(), SetAside: len(q.asides), Paused: q.paused,
	}
	if q.extras.Window != nil {
		state.Window = q.extras.Window.Size()
	}
	var oldest *item
	var failing []*item
	for it := range q.items() {
		if oldest == nil || it.offset() < oldest.offset() {
			oldest = it
		}
		if it.failing() {
			failing = append(failing, it)
		}
	}
	if oldest != nil {
		state.Oldest = new(s.describe(oldest))
	}
	slices.SortFunc(failing, func(a, b *item) int { return cmp.Compare(a.offset(), b.offset()) })
	for _, it := range failing[:min(len(failing), maxFailing)] {
		state.Failing = append(state.Failing, s.describe(it))
	}
	return state
}

// Stalled reports whether the queue can read no further, and all that it holds waits behind failing messages.
func (q *Queue) Stalled() bool {
	if !q.flows() || q.input == nil && !q.isFull() {
		return false
	}
	keys := q.keys()
	return len(keys) > 0 && !slices.ContainsFunc(keys, func(k *key) bool { return !k.first.failing() })
}

func (s *Scheduler) describe(it *item) Unfinished {
	u := Unfinished{Key: bytes.Clone(it.msg.Key), Offset: it.offset(), Age: s.now - it.arrived}
	if it.failing() {
		f := it.key.failure
		if u.Failures, u.Err = f.attempts, f.cause; f.letterErr != nil {
			u.Err = fmt.Errorf("dead letter: %w; handler: %w", f.letterErr, f.cause)
		}
	}
	return u
}

// lag counts what is still to handle, less what an earlier owner finished of that which is not yet read.
func (q *Queue) lag() int64 {
	var unread int64
	if q.extras.Unread != nil {
		unread = q.extras.Unread()
	}
	if q.input != nil {
		unread += int64(len(q.input.Messages) - q.admitted)
	}
	for _, span := range q.ledger.inherited {
		unread -= span.To - max(span.From, q.ledger.position)
	}
	lag := max(unread, 0) + int64(q.ledger.items.len)
	for _, a := range q.asides {
		lag += int64(a.items.len) + a.missing
	}
	return lag
}
