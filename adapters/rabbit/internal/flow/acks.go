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
	batchesPerWindow, batchesPerSmallWindow, smallBatch = 6, 3, 16
	gatherFor                                           = 10 * time.Millisecond
	// unboundedBatch is the batch for a window with no bound.
	unboundedBatch = 256
)

func (w *Window[T]) ackBatch() int {
	if size := w.Size(); size > 0 {
		return max(size/batchesPerWindow, min(size/batchesPerSmallWindow, smallBatch), 1)
	}
	return unboundedBatch
}

// AcksDue reports whether [Window.Acks] has something to send ahead of [Window.NextDeadline].
func (w *Window[T]) AcksDue() bool {
	return w.finished > 0 && (w.gatherUntil.IsZero() || w.finished >= w.ackBatch())
}

// Acks appends what to send now, lowest tag first: everything after an idle spell or once it has waited long enough,
// and otherwise only a whole batch.
func (w *Window[T]) Acks(out []Settlement, now time.Time) []Settlement {
	batch := w.ackBatch()
	if !now.Before(w.gatherUntil) {
		if w.gatherUntil = (time.Time{}); w.finished > 0 && batch > 1 {
			w.gatherUntil = now.Add(gatherFor)
		}
		return w.settle(out, now, w.finished, false)
	}
	if w.finished < batch {
		return out
	}
	leading := 0
	for leading < len(w.entries) && w.entries[leading].state == finished {
		leading++
	}
	// Those beyond a gap need an ack each, and the next batch is likely to cover them.
	if 2*leading > w.finished {
		return w.settle(out, now, leading, false)
	}
	return w.settle(out, now, w.finished, false)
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
