package orderly

import (
	"errors"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// Permanent marks a handler's error as one that no retry can mend, so the message goes to the dead letter at once. With
// no DeadLetter it is logged as an error, and its key waits for [Control.Skip] or the queue's next owner.
// Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &markedError{error: err, permanent: true}
}

// RetryAfter marks a handler's error as one that will pass, such as a throttle. The message is tried again after d,
// or a millisecond if that is more, and the call uses up no attempt. RetryAfter(nil, d) is nil.
func RetryAfter(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	return &markedError{error: err, after: max(capped(d), time.Millisecond)}
}

// markedError says what to do about an error. Of several marks, the outermost counts.
type markedError struct {
	error
	permanent bool
	after     time.Duration
}

func (e *markedError) Unwrap() error { return e.error }

// BatchError is returned by a [BatchHandler], as a pointer, to say that the messages before Index are done, that the one
// at Index failed with Err, and that the later ones were not tried. Err may be marked by [Permanent] or [RetryAfter].
type BatchError struct {
	Index int
	Err   error
}

// Error names the index and the cause.
func (e *BatchError) Error() string {
	return fmt.Sprintf("message %d of the batch: %v", e.Index, e.Err)
}

// Unwrap returns the cause.
func (e *BatchError) Unwrap() error { return e.Err }

// outcomeOf reads the error of a call that had n messages.
func outcomeOf(err error, n int, isBatch bool) schedule.Outcome {
	if isNil(err) {
		return schedule.Outcome{Err: fmt.Errorf("a nil %T was returned as an error; return a plain nil for success", err)}
	}
	outcome := schedule.Outcome{Err: err}
	if marked, ok := errors.AsType[*markedError](err); ok {
		outcome.Permanent, outcome.RetryAfter = marked.permanent, marked.after
	}
	located, _ := errors.AsType[*BatchError](err)
	switch {
	case located == nil || !isBatch:
	case located.Index < 0 || located.Index >= n:
		outcome.Err = fmt.Errorf("BatchError.Index is outside the batch of %d, so none counts as done: %w", n, err)
	default:
		outcome.Done, outcome.Located = located.Index, true
		if located.Err != nil {
			outcome.Err = located.Err
		}
	}
	return outcome
}
