package orderly

import (
	"errors"
	"fmt"

	"github.com/evenkeel/evenkeel/orderly/internal/outbox"
)

// The causes that a [SendError] may hold, besides the broker's own and the context's.
var (
	// ErrClosed says that the Producer was closed first.
	ErrClosed = errors.New("orderly: the producer is closed")
	// ErrPaused says that an asynchronous send of the key has failed, and Resume has not been called since.
	ErrPaused = outbox.ErrPaused
	// ErrPredecessor says that an earlier message of the key failed, so this one was held back to keep the order.
	ErrPredecessor = outbox.ErrPredecessor
	// ErrTooLarge says that the message is larger than the sink or the broker allows.
	ErrTooLarge = outbox.ErrTooLarge
)

// Outcome is what became of a message that was sent.
type Outcome int

const (
	// NotStored means that the broker does not have the message, and never will.
	NotStored Outcome = iota
	// Stored means that the broker acknowledged it.
	Stored
	// Unknown means that the broker may have it, or may yet get it. Sending it again may store it twice.
	Unknown
)

// String returns "not stored", "stored" or "unknown".
func (o Outcome) String() string {
	switch o {
	case NotStored:
		return "not stored"
	case Stored:
		return "stored"
	default:
		return "unknown"
	}
}

// Result is one message's outcome. Err is nil only if it was stored.
type Result struct {
	Outcome Outcome
	Err     error
}

func (r Result) sendError() error {
	if r.Err == nil {
		return nil
	}
	return &SendError{Results: []Result{r}}
}

// SendError reports a send in which some message was not stored for certain.
type SendError struct {
	// Results has one entry for each message, in the order they were given.
	Results []Result
}

// Error counts the failures and gives the first one.
func (e *SendError) Error() string {
	first, failed := -1, 0
	for i, r := range e.Results {
		if r.Err != nil {
			if failed++; first < 0 {
				first = i
			}
		}
	}
	switch {
	case first < 0:
		return "orderly: send failed"
	case len(e.Results) == 1:
		return fmt.Sprintf("orderly: send failed (%v): %v", e.Results[0].Outcome, e.Results[0].Err)
	default:
		return fmt.Sprintf("orderly: %d of %d messages failed, first message %d (%v): %v",
			failed, len(e.Results), first, e.Results[first].Outcome, e.Results[first].Err)
	}
}

// Unwrap returns the causes, for errors.Is and errors.As.
func (e *SendError) Unwrap() []error {
	var causes []error
	for _, r := range e.Results {
		if r.Err != nil {
			causes = append(causes, r.Err)
		}
	}
	return causes
}
