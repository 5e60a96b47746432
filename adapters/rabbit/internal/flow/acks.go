package flow

import "time"

// Verdict is how a finished delivery is settled.
type Verdict uint8

// The verdicts. From RabbitMQ 4.3 on, a reject counts toward a delivery limit and a nack does not.
const (
	Ack Verdict = iota
	Nack
	NackRequeue
	Reject
	RejectRequeue
)

// Requeues reports whether the verdict gives the delivery back to its queue.
func (v Verdict) Requeues() bool { return v == NackRequeue || v == RejectRequeue }

// Settlement is one ack, nack or reject to send.
type Settlement struct {
	Tag      uint64
	Multiple bool
	Verdict  Verdict
}

const (
	// Acks are gathered until they make up this part of the window, or for at most gatherFor.
	// A small window is refilled in fewer, fuller batches, because each one interrupts the process.
	batchesPerWindow, batchesPerSmallWindow, smallBatch = 8, 3, 16
	gatherFor                                           = 10 * time.Millisecond
	// Deliveries beyond a gap need an ack each, which costs a quorum queue a write each. So a batch waits this long for
	// its gap to close. After a wait in vain, as behind a stuck key, the next skippedWaits batches do not.
	gapWait, skippedWaits = 2 * time.Millisecond, 16
	// unboundedBatch is the batch for a window with no bound.
	unboundedBatch = 256
)

// acker is the state of the decisions about acks.
type acker struct {
	// ackAt is when all that is finished goes out. It is zero after an idle spell, when that happens at once.
	ackAt     time.Time
	awaitsGap bool
	skipWaits int
}

func (w *Window[T]) ackBatch() int {
	if size := w.Size(); size > 0 {
		return max(size/batchesPerWindow, min(size/batchesPerSmallWindow, smallBatch), 1)
	}
	return unboundedBatch
}

// AcksDue reports whether [Window.Acks] has something to send ahead of [Window.NextDeadline].
func (w *Window[T]) AcksDue() bool {
	return w.finished > 0 && (w.ackAt.IsZero() || w.finished >= w.ackBatch())
}

// Acks appends what to send now, lowest tag first: everything after an idle spell or once it has waited long enough,
// and otherwise only a whole batch.
func (w *Window[T]) Acks(out []Settlement, now time.Time) []Settlement {
	batch, n := w.ackBatch(), w.finished
	if now.Before(w.ackAt) {
		if n = w.readyEarly(now, batch); n == 0 {
			return out
		}
	} else if w.awaitsGap {
		w.skipWaits = skippedWaits
	}
	if w.ackAt, w.awaitsGap = (time.Time{}), false; n > 0 && batch > 1 {
		w.ackAt = now.Add(gatherFor)
	}
	return w.settle(out, now, n, false)
}

// readyEarly returns how many of the finished deliveries to settle ahead of ackAt.
func (w *Window[T]) readyEarly(now time.Time, batch int) int {
	if w.finished < batch {
		return 0
	}
	leading := 0
	for leading < len(w.entries) && w.entries[leading].state == finished {
		leading++
	}
	switch {
	case 2*leading > w.finished || leading >= batch:
		return leading // the next batch is likely to cover the rest
	case w.skipWaits > 0:
		w.skipWaits--
		return w.finished
	case !w.awaitsGap:
		w.awaitsGap, w.ackAt = true, now.Add(gapWait)
	}
	return 0
}

// LastAcks appends all that is finished, for a channel that is about to close.
func (w *Window[T]) LastAcks(out []Settlement, now time.Time) []Settlement {
	return w.settle(out, now, w.finished, true)
}

// settle removes the first n finished entries. It takes time only for the entries up to the last of them.
func (w *Window[T]) settle(out []Settlement, now time.Time, n int, closing bool) []Settlement {
	seen, kept, joinable := 0, 0, false
	for ; n > 0; seen++ {
		e := &w.entries[seen]
		if e.state == finished {
			n--
		}
		// An ack would make room for a delivery that the cancel then finds in transit.
		if e.state != finished || e.Consumer.retiring() && !closing {
			w.entries[kept] = *e
			kept++
			continue
		}
		w.finished--
		e.Consumer.settle(now)
		// An ack of many covers every lower tag, so it is safe only while nothing lower is kept.
		leading := kept == 0 && e.verdict == Ack
		if leading && joinable {
			out[len(out)-1] = Settlement{Tag: e.Tag, Multiple: true}
		} else {
			out = append(out, Settlement{Tag: e.Tag, Verdict: e.verdict})
		}
		joinable = leading
	}
	copy(w.entries[seen-kept:seen], w.entries[:kept])
	clear(w.entries[:seen-kept])
	w.entries = w.entries[seen-kept:]
	return out
}
