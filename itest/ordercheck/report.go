package ordercheck

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Kind is a way to depart from "every message once, in order, one at a time".
type Kind int

const (
	// Lost is a message that was sent and never handled.
	Lost Kind = iota
	// Repeated is a message that was handled again. A replayed run, such as 1,2,3,2,3,4, is this and nothing else.
	Repeated
	// Skipped is a call that began before the message before it was handled: the 3 in 1,3.
	Skipped
	// Inverted is a message that was first handled after a later one: the 2 in 1,3,2.
	Inverted
	// Stale is an inversion by a repeat. One owner went back and then jumped forward, so that an old message took
	// effect after newer ones that did not follow it: the 4 in 1,2,3,2,4.
	Stale
	// Overlapped is a call that began while another call for the key was running.
	Overlapped

	kindCount = iota
)

// String returns the kind's name in lower case.
func (k Kind) String() string {
	if k < 0 || k >= kindCount {
		return fmt.Sprintf("Kind(%d)", int(k))
	}
	return [...]string{"lost", "repeated", "skipped", "inverted", "stale", "overlapped"}[k]
}

// Finding is one departure from order.
type Finding struct {
	Kind Kind
	Key  string
	// Seq is the message concerned, and After the one of its key that was last handled before, or 0.
	Seq, After uint64
	// Owner made the call. Other made the running call if Kind is Overlapped, and otherwise handled After.
	Owner, Other int
}

// String describes the finding in a line.
func (f Finding) String() string {
	switch f.Kind {
	case Lost:
		return fmt.Sprintf("key %q: %d was never handled", f.Key, f.Seq)
	case Overlapped:
		return fmt.Sprintf("key %q: owner %d began %d during a call by owner %d", f.Key, f.Owner, f.Seq, f.Other)
	default:
		return fmt.Sprintf("key %q: %d by owner %d came after %d by owner %d", f.Key, f.Seq, f.Owner, f.After, f.Other)
	}
}

// Report is what a [Checker] has seen so far.
type Report struct {
	// Sent and Handled count distinct messages. A message counts as sent if it or a later one of its key was handled.
	Sent, Handled uint64
	// Keys counts the keys.
	Keys int

	counts   [kindCount]uint64
	examples [kindCount]Finding
}

// Report sums up the calls so far. What is still on its way counts as lost; see [Checker.Wait].
func (c *Checker) Report() Report {
	var r Report
	for s := range c.eachShard {
		r.Sent += s.sent
		r.Handled += s.handled
		r.Keys += len(s.keys)
		for _, f := range s.first {
			r.counts[f.Kind] += s.found[f.Kind]
			r.examples[f.Kind] = f
		}
		if s.handled == s.sent || r.examples[Lost].Seq != 0 {
			continue
		}
		for _, h := range s.keys {
			if seq, found := h.firstLost(); found {
				r.examples[Lost] = Finding{Kind: Lost, Key: h.key, Seq: seq, After: h.last}
				break
			}
		}
	}
	r.counts[Lost] = r.Sent - r.Handled
	return r
}

// Count returns how many findings there are of a kind.
func (r Report) Count(kind Kind) uint64 {
	if kind < 0 || kind >= kindCount {
		return 0
	}
	return r.counts[kind]
}

// Err describes the findings that are not of an allowed kind, with an example of each, or returns nil if there are
// none. Err() asks for exactly once and in order, and Err(Repeated) for at least once.
func (r Report) Err(allowed ...Kind) error {
	var errs []error
	for kind := range Kind(kindCount) {
		if r.counts[kind] > 0 && !slices.Contains(allowed, kind) {
			errs = append(errs, fmt.Errorf("ordercheck: %d %v, such as %v", r.counts[kind], kind, r.examples[kind]))
		}
	}
	return errors.Join(errs...)
}

// String gives every count in a line.
func (r Report) String() string {
	parts := []string{fmt.Sprintf("%d of %d messages of %d keys handled", r.Handled, r.Sent, r.Keys)}
	for kind := range Kind(kindCount) {
		parts = append(parts, fmt.Sprintf("%d %v", r.counts[kind], kind))
	}
	return strings.Join(parts, ", ")
}
