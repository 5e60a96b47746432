package orderly

import (
	"slices"
	"sync"
)

// backlog is messages that a Producer has accepted, in order. They lie side by side, apart from their tickets, so that a
// whole backlog becomes a batch without a copy.
type backlog struct {
	msgs    []Message
	tickets []ticket
	bytes   int
}

// ticket is what a Producer keeps about a message.
type ticket struct {
	size   int
	cohort *cohort
	// Who hears of the outcome: a Send that still waits, or the caller of SendAsync.
	call  *call
	index int
	done  func(error)
	async bool
	// inDoubt says that some attempt may have stored the message.
	inDoubt bool
}

func (t *ticket) failure(cause error) Result {
	if t.inDoubt {
		return Result{Unknown, cause}
	}
	return Result{NotStored, cause}
}

func (b *backlog) add(msg *Message, t *ticket) {
	b.msgs, b.tickets = append(b.msgs, *msg), append(b.tickets, *t)
	b.bytes += t.size
}

// retain asks keep about each message in turn, and drops those that it refuses.
func (b *backlog) retain(keep func(index int, msg *Message, t *ticket) bool) {
	kept := 0
	for i := range b.msgs {
		if !keep(i, &b.msgs[i], &b.tickets[i]) {
			b.bytes -= b.tickets[i].size
			continue
		}
		if kept < i {
			b.msgs[kept], b.tickets[kept] = b.msgs[i], b.tickets[i]
		}
		kept++
	}
	b.msgs, b.tickets = slices.Delete(b.msgs, kept, len(b.msgs)), slices.Delete(b.tickets, kept, len(b.tickets))
}

// takeFront moves the messages at the indexes, which rise, to the end of into. Its cost does not depend on what lies
// beyond the last of them.
func (b *backlog) takeFront(indexes []int, into *backlog) {
	for _, i := range indexes {
		into.add(&b.msgs[i], &b.tickets[i])
		b.bytes -= b.tickets[i].size
	}
	// What was passed over moves up against the rest.
	taken := len(indexes)
	for from, gap := indexes[taken-1], 0; from >= 0; from-- {
		if gap < taken && from == indexes[taken-1-gap] {
			gap++
		} else {
			b.msgs[from+gap], b.tickets[from+gap] = b.msgs[from], b.tickets[from]
		}
	}
	clear(b.msgs[:taken])
	clear(b.tickets[:taken])
	b.msgs, b.tickets = b.msgs[taken:], b.tickets[taken:]
}

// absorb moves all of next, which is then no longer to be used, to the end of b.
func (b *backlog) absorb(next *backlog) {
	b.msgs, b.tickets = append(b.msgs, next.msgs...), append(b.tickets, next.tickets...)
	b.bytes += next.bytes
	next.free()
}

// backlogs lets busy queues reuse their room, and idle ones keep none.
var backlogs = sync.Pool{New: func() any { return new(backlog) }}

func newBacklog() *backlog {
	b, _ := backlogs.Get().(*backlog)
	return b
}

func (b *backlog) free() {
	clear(b.msgs)
	clear(b.tickets)
	*b = backlog{msgs: b.msgs[:0], tickets: b.tickets[:0]}
	backlogs.Put(b)
}
