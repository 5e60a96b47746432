package schedule

import "math/bits"

// amount is messages by count and by size.
type amount struct{ count, bytes int }

// over returns how far a goes past limit.
func (a amount) over(limit amount) amount {
	return amount{max(a.count-limit.count, 0), max(a.bytes-limit.bytes, 0)}
}

// buffer bounds the messages that wait for a handler. Half of it is reserved for the queues in equal parts, so that none
// can shut another out. The rest is a pool, so that one busy queue among a thousand has room too.
type buffer struct {
	dividedBy int    // about the number of queues
	reserve   amount // of each queue
	pool      amount
	pooled    amount // what waits beyond the reserves
	// held counts the items of all ledgers, running or not. A message that fails goes back to wait without asking for
	// room, so maxHeld bounds them too.
	held, maxHeld int

	// inputs counts the queues that have input. Some of those wait for room, and some until more is wanted, which is when
	// fewer than lowWater messages are ready.
	inputs, lowWater  int
	blocked, deferred list[Queue]
	// passedOver says that a blocked queue would get room once workers are free, though the pool has none.
	passedOver bool
}

// divideBuffer sizes the reserves after a queue came or went.
func (s *Scheduler) divideBuffer() {
	// Large counts are rounded up, so that thousands of queues coming one by one cause few changes.
	step := 1 << max(bits.Len(uint(s.queues.len))-5, 0)
	queues := max((s.queues.len+step-1)/step*step, 1)
	if queues == s.dividedBy {
		s.refill()
		return
	}
	s.dividedBy = queues
	parts := 2 * queues
	if s.cfg.Latest != nil {
		parts = queues // latest-only mode holds messages by choice, up to a fixed part of the reserve
	}
	s.reserve = amount{max(s.cfg.Buffer/parts, 1), s.cfg.BufferBytes / parts}
	s.pool = amount{s.cfg.Buffer - queues*s.reserve.count, max(s.cfg.BufferBytes-queues*s.reserve.bytes, 1)}
	if parts > queues {
		s.pool.count = max(s.pool.count, s.cfg.Buffer/2)
	}
	s.pooled = amount{}
	for q := range s.queues.all() {
		beyond := q.waiting.over(s.reserve)
		s.pooled.count += beyond.count
		s.pooled.bytes += beyond.bytes
	}
	s.refillAll()
}

func (s *Scheduler) setWaiting(q *Queue, waiting amount) {
	before, after := q.waiting.over(s.reserve), waiting.over(s.reserve)
	s.pooled.count += after.count - before.count
	s.pooled.bytes += after.bytes - before.bytes
	q.waiting = waiting
}

// countWaiting adds the item to what waits, or with a sign of -1 takes it off.
func (s *Scheduler) countWaiting(it *item, sign int) {
	if q := it.queue; it.aside == nil && !q.closed {
		s.setWaiting(q, amount{q.waiting.count + sign, q.waiting.bytes + sign*it.size})
	}
}

func (s *Scheduler) enterLedger(it *item) {
	q := it.queue
	q.ledger.items.push(&it.link, it)
	s.held++
	s.countWaiting(it, +1)
	if it.readAt = q.bytesRead; q.attached == nil {
		q.attached = it
	}
}

func (s *Scheduler) leaveLedger(it *item) {
	q := it.queue
	if q.attached == it {
		q.attached = it.link.next.element()
	}
	q.ledger.items.remove(&it.link)
	s.held--
	if !it.running {
		s.countWaiting(it, -1)
	}
}

// detachStragglers keeps what the queue's messages pin of the source's buffers in proportion to their own size.
func (s *Scheduler) detachStragglers(q *Queue) {
	limit := int64(s.reserve.bytes/8) + 4*int64(q.waiting.bytes)
	for it := q.attached; it != nil && q.bytesRead-it.readAt > limit; it = q.attached {
		if !it.running {
			it.detach()
		}
		q.attached = it.link.next.element()
	}
}

// poolRoom returns what is free of the pool. Keys that are set aside take their bytes from it.
func (s *Scheduler) poolRoom() amount {
	return amount{s.pool.count - s.pooled.count, s.pool.bytes - s.pooled.bytes - s.asides.bytes}
}

// idle reports whether a worker is free and has nothing to take.
func (s *Scheduler) idle() bool { return s.ready.keys == 0 && s.running < s.cfg.Workers }

// full reports whether some input waits for room.
func (s *Scheduler) full() bool { return s.blocked.len > 0 }

func (s *Scheduler) hasRoom(q *Queue, size int) bool {
	if q.extras.Window != nil {
		return true
	}
	room := s.poolRoom()
	switch {
	case q.waiting.count >= s.reserve.count && room.count <= 0:
		return false
	case s.held >= s.maxHeld && q.ledger.items.len >= s.reserve.count:
		s.passedOver = true
		return false
	case q.waiting.bytes+size <= s.reserve.bytes || room.bytes > 0:
		return true
	case q.waiting.count > 0:
		return false
	}
	// The message is larger than the reserve. It may come in if it can go straight to a worker.
	s.passedOver = s.passedOver || !s.idle()
	return s.idle()
}

// refillChunk is about how many messages are admitted at a time. Going from queue to queue for each single one would cost
// more than a quick handler does.
const refillChunk = 256

// hasEnough reports whether admission can wait because that many messages are ready. While workers keep up, and other
// input is at hand, a full buffer gains nothing, and a short one stays in the processor's cache.
func (s *Scheduler) hasEnough(ready int) bool {
	return s.ready.messages >= ready && s.inputs > 1 && s.running < s.cfg.Workers && s.cfg.Latest == nil && !s.Timed()
}

// refill admits from the queues that wait, in turn.
func (s *Scheduler) refill() {
	if s.hasEnough(s.lowWater) {
		return
	}
	if s.passedOver && s.full() && s.idle() && s.held < s.maxHeld {
		s.refillAll()
	}
	for turns := s.blocked.len; turns > 0 && s.held < s.maxHeld && !s.hasEnough(s.lowWater); turns-- {
		room := s.poolRoom()
		if room.count <= 0 || room.bytes <= 0 || room.count < min(refillChunk, s.pool.count/4) && s.ready.keys > 0 {
			break
		}
		s.admit(s.blocked.front())
	}
	for s.deferred.len > 0 && !s.hasEnough(s.lowWater) {
		s.admit(s.deferred.front())
	}
}

func (s *Scheduler) refillAll() {
	s.passedOver = false
	for turns := s.blocked.len; turns > 0; turns-- {
		s.admit(s.blocked.front())
	}
}

// topUp admits more of a queue that is running low, unless it is deferred.
func (s *Scheduler) topUp(q *Queue) {
	if q.input != nil && (q.blocked || !q.inputLink.linked()) && (q.ready == 0 || q.waiting.count <= s.reserve.count*3/4) {
		s.admit(q)
	}
}
