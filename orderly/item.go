package orderly

import "time"

// item is a buffered message. It is on up to three lists at once: its queue's, its key's and the ready list.
type item struct {
	msg     Message
	feed    *feed
	key     uint64 // see feed.keyOf
	seq     int64  // its place among the messages read from the feed, which unlike offsets has no holes
	size    int
	arrived time.Time
	trouble *trouble // nil until it has failed
	hold    *hold    // nil unless consumer.holds is set
	state   itemState
	// borrowed says that it counts against consumer.borrowed, not against its feed's share.
	borrowed bool

	earlier, later       *item // the ledger
	ahead, behind        *item // the same key; only an item with nothing ahead leaves stateQueued
	readyPrev, readyNext *item
}

type itemState uint8

const (
	stateQueued  itemState = iota // behind another of its key
	stateReady                    // on the ready list
	stateRunning                  // with a worker, which reads msg without the lock
	stateFailed                   // waiting out a back-off, or the end of a drain
	stateParked                   // could run, but the drain does not need it
	stateHeld                     // could run, but its timing does not allow it yet
)

// readyList holds the items that wait only for a worker.
type readyList struct {
	first, last *item
	// inTurn lets no item go ahead. Superseding renews an item's seq, so age by seq would starve a key that flaps.
	inTurn bool
}

// add keeps the list roughly oldest first, at constant cost: old messages hold the saved position back, and a busy key
// must not starve the others.
func (l *readyList) add(it *item) {
	switch {
	case l.first == nil:
		l.first, l.last = it, it
	case !l.inTurn && it.trouble == nil && it.feed == l.first.feed && it.seq < l.first.seq:
		it.readyNext, l.first.readyPrev, l.first = l.first, it, it
	default:
		it.readyPrev, l.last.readyNext, l.last = l.last, it, it
	}
}

func (l *readyList) remove(it *item) {
	if it.readyPrev == nil {
		l.first = it.readyNext
	} else {
		it.readyPrev.readyNext = it.readyNext
	}
	if it.readyNext == nil {
		l.last = it.readyPrev
	} else {
		it.readyNext.readyPrev = it.readyPrev
	}
	it.readyPrev, it.readyNext = nil, nil
}
