package schedule

import (
	"time"

	"golang.org/x/time/rate"
)

// This file has every reason for which work waits although a worker is free. gate gives one key's time, from its
// back-off, its quiet time and damping, and its queue's pause or drain. notBefore gives the time for all keys, from the
// pace, the rate limit and the wait for a full batch.

// gate makes an unplaced key ready, delays it until its time, or leaves it parked.
func (s *Scheduler) gate(k *key) {
	it, f := k.first, k.failure
	q := it.queue
	k.turn = it.turn
	if f != nil || it.group != 0 || s.cfg.Latest != nil {
		// In their old turns, a few keys that fail or flap could take every worker.
		k.turn = s.nextTurn()
	}
	var retryAt time.Duration
	if f != nil {
		retryAt = f.retryAt
	}
	if q.paused && (f == nil || !f.skipped) || retryAt == Never {
		return
	}
	if q.draining {
		if retryAt <= s.now && q.drainNeeds(it) {
			s.ready.add(k, true)
		}
		return
	}
	heldUntil, deadline := s.holdOf(k)
	if at := max(retryAt, heldUntil); at > s.now {
		k.state = keyDelayed
		s.delayed.add(k, at)
		if heldUntil > s.now {
			q.holds.add(k)
		}
		return
	}
	firstLetter := f != nil && f.givenUp && f.letterErr == nil
	urgent := firstLetter || deadline <= s.now
	s.ready.add(k, urgent)
	if !urgent && deadline != Never {
		s.delayed.add(k, deadline)
	}
}

// Runnable reports whether Take may have a job.
func (s *Scheduler) Runnable() bool {
	return s.nextLetter() != nil || s.ready.keys > 0 && (s.ready.urgent.len > 0 || !s.Timed() || s.notBefore() <= s.now)
}

// notBefore returns when the next job that is not urgent may start.
func (s *Scheduler) notBefore() time.Duration {
	at := max(s.limitedUntil, s.cfg.Latest.slot())
	if s.cfg.BatchWait > 0 && s.ready.messages < s.cfg.BatchSize {
		// A retry gains nothing by waiting, since new messages do not join it.
		if k := s.ready.next(); k != nil && k.first.group == 0 && !k.first.queue.isFull() {
			at = max(at, k.first.arrived+s.cfg.BatchWait)
		}
	}
	return at
}

// isFull reports whether no more of the queue's messages can come until some are handled.
func (q *Queue) isFull() bool {
	if window := q.extras.Window; window != nil {
		return window.Size() > 0 && q.ledger.items.len >= window.Size()
	}
	return q.blocked
}

// letters keeps dead letters to half of the workers, so that a dead-letter topic that is down stops nothing else.
type letters struct {
	running int
	line    list[key] // those whose turn has come
}

func (s *Scheduler) lettersAreFull() bool { return s.letters.running >= max(s.cfg.Workers/2, 1) }

// nextLetter returns the key whose dead letter has waited longest, if it may go now.
func (s *Scheduler) nextLetter() *key {
	if s.letters.line.len == 0 || s.lettersAreFull() {
		return nil
	}
	return s.letters.line.front()
}

// nextKey returns the key that the next job starts with, or nil, and the most messages that the job may have.
func (s *Scheduler) nextKey() (k *key, most int) {
	if k = s.nextLetter(); k != nil {
		return k, 1
	}
	for s.ready.keys > 0 {
		if k, most = s.ready.urgent.front(), s.cfg.BatchSize; k == nil {
			if k, most = s.ready.next(), s.allowance(); most == 0 {
				break
			}
		}
		if k.failure == nil || !k.failure.givenUp {
			return k, most
		}
		if !s.lettersAreFull() {
			return k, 1
		}
		s.unplace(k)
		k.state = keyLetter
		s.letters.line.push(&k.link, k)
		k.first.queue.ready++
	}
	return nil, 0
}

const (
	// limiterPoll is how soon a change of the rate is noticed. A batch waits no longer than this for tokens to gather.
	limiterPoll = 100 * time.Millisecond
	// limiterLead is how far ahead tokens are spent. Timers are too coarse to keep a high rate with a small burst.
	limiterLead = 2 * time.Millisecond
)

// allowance returns how many messages may start now, urgent ones aside.
func (s *Scheduler) allowance() int {
	most := s.cfg.BatchSize
	if !s.Timed() {
		return most
	}
	if s.notBefore() > s.now {
		return 0
	}
	limiter := s.cfg.Limiter
	if limiter == nil || limiter.Limit() == rate.Inf {
		return most
	}
	perSecond, burst := float64(limiter.Limit()), limiter.Burst()
	during := func(d time.Duration) int { return int(min(max(perSecond, 0)*d.Seconds(), float64(most))) }
	tokens := limiter.TokensAt(s.cfg.Epoch.Add(s.now)) + float64(during(limiterLead))
	wanted := float64(max(min(s.ready.messages, burst, during(limiterPoll)), 1))
	const rounding = 1e-6
	if burst > 0 && tokens+rounding >= wanted {
		return int(min(tokens+rounding, float64(most)))
	}
	wait := limiterPoll
	if burst > 0 && perSecond > 0 {
		wait = time.Duration(min((wanted-tokens)/perSecond*float64(time.Second), float64(limiterPoll)))
	}
	s.limitedUntil = s.now + max(wait, 1)
	return 0
}

// started charges a call of the handler to the pace and the rate limit. Urgent calls are free: their debt would stall
// the queues that stay.
func (s *Scheduler) started(messages int) {
	s.cfg.Latest.delivering(s.now)
	if limiter := s.cfg.Limiter; limiter != nil {
		now := s.cfg.Epoch.Add(s.now)
		for burst := max(limiter.Burst(), 1); messages > 0; messages -= burst {
			limiter.ReserveN(now, min(messages, burst))
		}
	}
}
