package feed

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

func ignore(*amqp.Delivery) {}

func TestAcksAreJoinedOnlyBelowTheFirstUnfinished(t *testing.T) {
	var l ledger
	for tag := range uint64(9) {
		l.add(&amqp.Delivery{DeliveryTag: tag + 1}, time.Time{})
	}
	got := l.settle(driver.Progress{Next: 4, Done: []driver.Span{{From: 5, To: 7}}}, nil, ignore)
	if want := []settlement{{tag: 3, multiple: true}, {tag: 5}, {tag: 6}}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
	// Naming tag 6 again would close the channel.
	got = l.settle(driver.Progress{Next: 7}, nil, ignore)
	if want := []settlement{{tag: 4}}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// The oracle is a broker that refuses unknown tags, and records how each delivery was settled.
func TestLedgerAgainstABroker(t *testing.T) {
	const total = 60
	for seed := range uint64(300) {
		r := rand.New(rand.NewPCG(seed, 2))
		var l ledger
		var inTransit, running []uint64
		var sent, fetched uint64
		unacked, finished, settled := map[uint64]bool{}, map[uint64]Verdict{}, map[uint64]Verdict{}
		pick := func(tags *[]uint64) uint64 {
			i := r.IntN(len(*tags))
			tag := (*tags)[i]
			*tags = slices.Delete(*tags, i, i+1)
			return tag
		}
		for len(settled) < total {
			switch step := r.IntN(5); {
			case step == 0 && sent < total:
				sent++
				unacked[sent], inTransit = true, append(inTransit, sent)
			case step == 1 && len(inTransit) > 0:
				l.add(&amqp.Delivery{DeliveryTag: pick(&inTransit)}, time.Time{})
			case step == 2:
				for _, d := range l.take(nil) {
					if fetched++; d.DeliveryTag != fetched {
						t.Fatalf("seed %d: fetched tag %d, want %d", seed, d.DeliveryTag, fetched)
					}
					running = append(running, fetched)
				}
			case step == 3 && len(running) > 0:
				tag := pick(&running)
				finished[tag] = []Verdict{Ack, Ack, Ack, Ack, Requeue, Discard}[r.IntN(6)]
				i, _ := l.index(tag)
				l.entries[i].verdict = finished[tag]
			case step == 4:
				var last uint64
				for _, s := range l.settle(progressOf(finished), nil, ignore) {
					if !unacked[s.tag] || s.tag <= last {
						t.Fatalf("seed %d: %+v is unknown or out of order", seed, s)
					}
					last = s.tag
					for tag := range unacked {
						if tag == s.tag || s.multiple && tag < s.tag {
							settled[tag] = s.verdict
							delete(unacked, tag)
						}
					}
				}
				if !maps.Equal(settled, finished) {
					t.Fatalf("seed %d: settled %v, finished %v", seed, settled, finished)
				}
			}
		}
		if len(l.entries) > 0 {
			t.Fatalf("seed %d: %d entries are left", seed, len(l.entries))
		}
	}
}

func progressOf(finished map[uint64]Verdict) driver.Progress {
	p := driver.Progress{Next: 1}
	for _, tag := range slices.Sorted(maps.Keys(finished)) {
		switch offset, last := int64(tag), len(p.Done)-1; {
		case offset == p.Next:
			p.Next++
		case last >= 0 && p.Done[last].To == offset:
			p.Done[last].To++
		default:
			p.Done = append(p.Done, driver.Span{From: offset, To: offset + 1})
		}
	}
	return p
}
