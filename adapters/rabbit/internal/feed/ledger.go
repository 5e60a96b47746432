package feed

import (
	"cmp"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Verdict is how a finished delivery is settled.
type Verdict uint8

// The verdicts. Only a handler of raw deliveries gives any but Ack.
const (
	Ack Verdict = iota
	Requeue
	Discard
)

type entry struct {
	tag      uint64
	delivery *amqp.Delivery
	arrived  time.Time
	verdict  Verdict
	failed   bool
}

// settlement is one ack or reject to send.
type settlement struct {
	tag      uint64
	multiple bool
	verdict  Verdict
}

// ledger holds a channel's unsettled deliveries.
type ledger struct {
	entries []entry // by rising tag
	// fetched is the last tag that was handed out. Tags are handed out without gaps, so that an ack of many can never
	// cover a delivery that has not been seen.
	fetched uint64
	failing int // the entries that have failed
}

func (l *ledger) index(tag uint64) (int, bool) {
	return slices.BinarySearchFunc(l.entries, tag, func(e entry, tag uint64) int { return cmp.Compare(e.tag, tag) })
}

// add takes deliveries in any order, since two consumers share the channel during a resize.
func (l *ledger) add(d *amqp.Delivery, now time.Time) {
	at := len(l.entries)
	if at > 0 && l.entries[at-1].tag > d.DeliveryTag {
		at, _ = l.index(d.DeliveryTag)
	}
	l.entries = slices.Insert(l.entries, at, entry{tag: d.DeliveryTag, delivery: d, arrived: now})
}

// take appends the deliveries that are next to be handed out.
func (l *ledger) take(out []*amqp.Delivery) []*amqp.Delivery {
	for i, _ := l.index(l.fetched + 1); i < len(l.entries) && l.entries[i].tag == l.fetched+1; i++ {
		out = append(out, l.entries[i].delivery)
		l.fetched++
	}
	return out
}

// fail reports whether this is the delivery's first failure.
func (l *ledger) fail(tag uint64) bool {
	i, ok := l.index(tag)
	if !ok || l.entries[i].failed {
		return false
	}
	l.entries[i].failed = true
	l.failing++
	return true
}

// finished counts the entries that the progress covers from the first on, and beyond a gap.
func (l *ledger) finished(p driver.Progress) (leading, scattered int) {
	leading, _ = l.index(uint64(p.Next))
	for _, span := range p.Done {
		from, _ := l.index(uint64(span.From))
		to, _ := l.index(uint64(span.To))
		scattered += to - from
	}
	return leading, scattered
}

// settle removes what is finished, tells visit of each, and appends what to send, lowest tag first. It takes time for
// the entries up to the last finished one only.
func (l *ledger) settle(p driver.Progress, out []settlement, visit func(*amqp.Delivery)) []settlement {
	end := p.Next
	if len(p.Done) > 0 {
		end = p.Done[len(p.Done)-1].To
	}
	n, _ := l.index(uint64(end))
	done, kept, joinable := p.Done, 0, false
	for _, e := range l.entries[:n] {
		offset := int64(e.tag)
		for len(done) > 0 && done[0].To <= offset {
			done = done[1:]
		}
		if offset >= p.Next && (len(done) == 0 || offset < done[0].From) {
			l.entries[kept] = e
			kept++
			continue
		}
		visit(e.delivery)
		if e.failed {
			l.failing--
		}
		// An ack of many covers every lower tag, so it is safe only while nothing lower is kept.
		leading := kept == 0 && e.verdict == Ack
		if leading && joinable {
			out[len(out)-1] = settlement{tag: e.tag, multiple: true}
		} else {
			out = append(out, settlement{tag: e.tag, verdict: e.verdict})
		}
		joinable = leading
	}
	copy(l.entries[n-kept:n], l.entries[:kept])
	clear(l.entries[:n-kept])
	l.entries = l.entries[n-kept:]
	return out
}
