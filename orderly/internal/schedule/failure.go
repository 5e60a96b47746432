package schedule

import (
	"errors"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// Outcome is how a job ended. The zero Outcome is success.
type Outcome struct {
	Err error
	// Done counts the messages at the start that succeeded. Located says that the next one is at fault, and that the
	// later ones were not tried.
	Done    int
	Located bool
	// Permanent says that a retry is of no use.
	Permanent bool
	// RetryAfter, if not zero, is when to retry. The call then counts as no attempt.
	RetryAfter time.Duration
}

// Failed is a message whose call has failed.
type Failed struct {
	Queue   *Queue
	Offset  int64
	Key     []byte
	Attempt int
	// Stuck says that it is neither retried nor given up, and so waits for an operator.
	Stuck bool
}

// failure is the history of a key's first message.
type failure struct {
	attempts  int   // calls of the handler that count
	cause     error // of the last call; nil while a newer message only waits out this one's back-off
	letterErr error // of the last call of the dead letter
	givenUp   bool  // its next stop is the dead letter
	skipped   bool
	retryAt   time.Duration
	backoff   *retry.Backoff
}

func (f *failure) giveUp() {
	f.givenUp, f.retryAt = true, 0
	f.backoff.Reset()
}

// retryPlan says what becomes of the messages of a failed job, by their index in it.
type retryPlan struct {
	Outcome
	// Those from blameFrom up to blameTo are failing.
	blameFrom, blameTo int
	// Those below split go on in the first group, and the rest in the second. With 0 they stay in their own.
	split  int
	groups [2]uint32
}

func (s *Scheduler) planRetry(job *Job, outcome Outcome) retryPlan {
	plan, n := retryPlan{Outcome: outcome}, len(job.Messages)
	switch {
	case outcome.Located:
		plan.blameFrom, plan.blameTo, plan.split = outcome.Done, outcome.Done+1, outcome.Done+1
	case n == 1 || outcome.RetryAfter > 0:
		plan.blameTo, plan.split = n, n
	default:
		// Halves find the culprit. They part between keys, if there are several, so that they can run side by side.
		plan.split, plan.groups[1] = n/2, s.nextGroup()
		if len(job.runs) > 1 {
			plan.split = job.runs[0].len
			for _, r := range job.runs[1 : len(job.runs)-1] {
				if 2*plan.split+r.len > n {
					break
				}
				plan.split += r.len
			}
		}
	}
	plan.groups[0] = s.nextGroup()
	if outcome.RetryAfter == 0 && slices.ContainsFunc(job.Parts, func(part Part) bool { return part.Queue.draining }) {
		// The end of one queue may be the cause, so this is no attempt for the messages of the others either.
		plan.Permanent, plan.RetryAfter = false, s.cfg.RetryMin
	}
	return plan
}

func (s *Scheduler) nextGroup() uint32 {
	s.groups = max(s.groups+1, 1)
	return s.groups
}

// giveBack returns the key's first n messages to the buffer. The first of them has the index in the job.
func (s *Scheduler) giveBack(job *Job, k *key, n, index int, plan retryPlan) {
	for it, i := k.first, index; i < index+n; it, i = it.next, i+1 {
		it.running = false
		s.countWaiting(it, +1)
		if i < plan.split {
			it.group = plan.groups[0]
		} else if plan.groups[1] != 0 {
			it.group = plan.groups[1]
		}
	}
	if plan.blameFrom <= index && index < plan.blameTo {
		s.blame(job, k, plan.Outcome)
	}
	if s.cfg.Latest != nil && k.first.next.supersedes(k.first) {
		s.dropSuperseded(k, nil)
	}
}

// blame records that the key's first message has failed, and decides when it goes where next.
func (s *Scheduler) blame(job *Job, k *key, outcome Outcome) {
	it := k.first
	it.detach()
	if it.aside != nil {
		it.aside.flowing = false
	}
	if k.failure == nil {
		k.failure = &failure{backoff: retry.New(s.cfg.RetryMin, s.cfg.RetryMax)}
	}
	f := k.failure
	failed := Failed{Queue: it.queue, Offset: it.offset(), Key: it.msg.Key, Attempt: f.attempts + 1}
	f.retryAt = s.now + outcome.RetryAfter
	if outcome.RetryAfter == 0 {
		f.retryAt += f.backoff.Next()
	}
	switch {
	case it.queue.draining:
		// The stop or the revoke may be the cause, so this is no attempt. The next owner tries again.
		f.retryAt = Never
	case f.givenUp:
		f.letterErr, failed.Attempt = outcome.Err, f.attempts
	default:
		if f.cause = outcome.Err; outcome.RetryAfter == 0 {
			f.attempts++
		}
		exhausted := s.cfg.MaxAttempts > 0 && f.attempts >= s.cfg.MaxAttempts
		if f.skipped || s.cfg.HasDeadLetter && (outcome.Permanent || exhausted) {
			f.giveUp()
		} else if outcome.Permanent {
			f.retryAt, failed.Stuck = Never, true
		}
	}
	job.Failed = append(job.Failed, failed)
}

// Skip gives up a failing message. If it is in a call now, that happens when the call fails.
func (s *Scheduler) Skip(q *Queue, offset int64) error {
	if q.draining {
		return errors.New("the queue is being given up")
	}
	for it := range q.items() {
		if it.offset() != offset {
			continue
		}
		k := it.key
		if !it.failing() {
			return errors.New("the message has not failed")
		}
		if k.failure.skipped = true; k.state != keyRunning {
			k.failure.giveUp()
			it.group = s.nextGroup()
			s.place(k)
		}
		return nil
	}
	return errors.New("no failing message has that offset")
}

func (it *item) failing() bool {
	f := it.key.failure
	return it.key.first == it && f != nil && f.cause != nil
}
