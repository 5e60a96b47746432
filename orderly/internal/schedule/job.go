package schedule

import "github.com/evenkeel/evenkeel/orderly/driver"

// Job is one call of the handler, or of the dead letter. A worker reuses its own.
type Job struct {
	// Messages have Attempt set. Each key's are a run in order.
	Messages []driver.Message
	// Parts lists the queues that the messages come from.
	Parts []Part
	// GivenUp is the cause if the one message goes to the dead letter, and not to the handler.
	GivenUp error
	// Skipped says that an operator gave it up.
	Skipped bool
	// Unreadable is the cause if the one message fails for good without a call.
	Unreadable error
	// Failed lists, once the job is settled, the messages that are now failing.
	Failed []Failed

	runs []run
}

// Part is one queue's share of a job.
type Part struct {
	Queue    *Queue
	Messages int
}

// run is the first messages of a key.
type run struct {
	key *key
	len int
}

// Take fills the job, and reports false if nothing may start now. If job.Messages is nil, the job gets a new slice.
func (s *Scheduler) Take(job *Job) bool {
	job.Messages, job.Parts, job.runs = job.Messages[:0], job.Parts[:0], job.runs[:0]
	job.GivenUp, job.Skipped, job.Unreadable = nil, false, nil
	k, most := s.nextKey()
	if k == nil {
		s.refill()
		k, most = s.nextKey()
	}
	if k == nil {
		s.reviewEarly()
		return false
	}
	first, urgent := k.first, k.state == keyUrgent
	if f := k.failure; f != nil && f.givenUp {
		job.GivenUp, job.Skipped = f.cause, f.skipped
		s.letters.running++
	} else if first.group != 0 {
		job.Unreadable = first.queue.unreadable[first.offset()]
	}
	if job.Messages == nil && first.group == 0 {
		job.Messages = make([]driver.Message, 0, min(most, s.ready.messages))
	}
	for {
		s.takeRun(job, k, most)
		if len(job.Messages) == most {
			break
		}
		if k = s.ready.urgent.front(); !urgent {
			k = s.ready.next()
		}
		if k == nil || k.first.group != first.group {
			break
		}
	}
	s.running++
	if s.Timed() && !urgent && job.GivenUp == nil && job.Unreadable == nil {
		s.started(len(job.Messages))
	}
	s.refill()
	for _, part := range job.Parts {
		part.Queue.part = 0
		s.topUp(part.Queue)
	}
	return true
}

// takeRun adds the key's first messages to the job, until that has most.
func (s *Scheduler) takeRun(job *Job, k *key, most int) {
	s.unplace(k)
	k.state = keyRunning
	q, group, start := k.first.queue, k.first.group, len(job.Messages)
	for it := k.first; it != nil && len(job.Messages) < most; it = it.next {
		if it.queue != q || it.group != group || q.draining && !q.drainNeeds(it) {
			break
		}
		s.countWaiting(it, -1)
		it.running, it.msg.Attempt = true, 1
		job.Messages = append(job.Messages, it.msg)
	}
	if f := k.failure; f != nil {
		if job.Messages[start].Attempt = f.attempts; !f.givenUp {
			job.Messages[start].Attempt++
		}
	}
	n := len(job.Messages) - start
	job.runs = append(job.runs, run{k, n})
	if q.part == 0 {
		job.Parts = append(job.Parts, Part{Queue: q})
		q.part = len(job.Parts)
	}
	job.Parts[q.part-1].Messages += n
	q.running += n
}

// Settle acts on the outcome of a job.
func (s *Scheduler) Settle(job *Job, outcome Outcome) {
	s.running--
	if job.GivenUp != nil {
		s.letters.running--
	}
	job.Failed = job.Failed[:0]
	var plan retryPlan
	if outcome.Err != nil {
		plan = s.planRetry(job, outcome)
	}
	index := 0
	for _, r := range job.runs {
		k := r.key
		q := k.first.queue
		k.state = keyParked
		q.running -= r.len
		finished := r.len
		if outcome.Err != nil && !q.closed {
			finished = min(max(outcome.Done-index, 0), r.len)
		}
		for range finished {
			s.finish(k)
		}
		if finished < r.len {
			s.giveBack(job, k, r.len-finished, index+finished, plan)
		}
		index += r.len
		s.place(k)
	}
	for _, part := range job.Parts {
		if q := part.Queue; q.draining {
			s.signalDrain(q)
		} else if q.ready == 0 {
			s.refill()
			s.topUp(q)
		}
	}
}

// finish lets go of the key's first message, which needs no more handling.
func (s *Scheduler) finish(k *key) {
	q, a := k.first.queue, k.first.aside
	q.highestDone = max(q.highestDone, k.first.offset())
	k.failure = nil
	k.sample.served++
	s.remove(k, nil)
	if q.closed {
		return
	}
	if a != nil {
		s.asideServed(q, a)
	}
	s.progressed(q)
}

func (s *Scheduler) signalDrain(q *Queue) {
	if q.draining && !q.closed && q.ready == 0 && q.running == 0 {
		s.signal(q, WantsDrain)
	}
}
