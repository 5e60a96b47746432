package allocate

import (
	"hash/fnv"
	"strings"

	"github.com/evenkeel/evenkeel/core/allocate/internal/minheap"
)

// Stable is for members that each compute alone. It needs no history, gives every member its exact share by weight,
// rounded down or up, and still moves few queues when a member comes or goes: on average 1.2 to 2.5 times that member's
// share, rising to 3 or 4 times in a group of dozens of members with only a few queues each.
//
// Topics that have the same subscribers are balanced together. The spare queues go to members that depend on the queues'
// names, so they do not pile up even if each topic is allocated by a call of its own. Stable ignores zones; wrap it in
// [Nearby] for those.
//
// Its name is "stable". Its result is the same in every release and on every architecture.
func Stable() Strategy { return stable{} }

type stable struct{}

func (stable) Name() string { return "stable" }

func (s stable) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (stable) assign(d *draft) error {
	hashes := d.queueHashes()
	for _, a := range d.topicClasses {
		d.match(a, hashes)
	}
	return nil
}

// match pairs queues and members by hash, the closest pair first, and passes over members that are full.
// It never lists the pairs. Each queue waits at the score of its best offer, and looks again if that is gone by its turn:
// offers only get worse, so the order is the same.
//
// Every number here and in ring.go decides owners, and so is part of the format in docs/formats.md.
func (d *draft) match(a topicClass, hashes []uint64) {
	members := d.membersOf(a.memberClasses)
	quotas, totalWeight := d.shares(members, a.queues), d.totalWeight(members)
	seats := make([]seat, len(quotas))
	for i, q := range quotas {
		m := d.members[q.member]
		seats[i] = seat{quota: q, hash: hashText(m.ID), weight: int64(m.Weight), delay: spareDelay(q, totalWeight)}
	}
	s := newSeating(seats, a.queues)

	waiting := make(minheap.Heap, 0, a.queues)
	wait := func(row int32, o offer) {
		d.owner[row] = o.seat // stands in until the match is made
		waiting.Push(minheap.Entry{Key: o.score, Item: row})
	}
	for _, t := range a.topics {
		for row := t.from; row < t.to; row++ {
			wait(row, s.best(hashes[row]))
		}
	}
	for len(waiting) > 0 {
		next := waiting.Pop()
		row, o := next.Item, offer{next.Key, d.owner[next.Item]}
		st := &seats[o.seat]
		if !st.has(basePlace) {
			if now := s.best(hashes[row]); now != o {
				wait(row, now)
				continue
			}
		}
		d.owner[row] = st.member
		s.take(st)
	}
}

// spareDelay is added to the distance of an offer for a spare. Where members have few queues each, a spare that is taken
// early pushes a chain of other queues aside, and it does so anew after each change of members. So a member with a small
// claim waits for what is left over. The delay fades as the claim nears a whole queue, so that there is no jump when the
// spare becomes part of the base. The constants gave the fewest moves in simulation.
func spareDelay(q quota, totalWeight int64) int64 {
	if q.base == 0 {
		return 0
	}
	const whole, longest = 1 << 10, ringSize / ringCount * 3 / 16
	lack := (totalWeight - q.claim) * whole / totalWeight
	return longest / (whole * whole) * lack * lack / int64(q.base)
}

func (t *table) queueHashes() []uint64 {
	hashes := make([]uint64, t.rows())
	for s, sp := range t.spans {
		h := hashText(sp.topic, sp.broker)
		for i := t.start[s]; i < t.start[s+1]; i++ {
			hashes[i] = mix(h + uint64(t.id(i)))
		}
	}
	return hashes
}

// hashText is FNV-1a of the parts joined by zero bytes, scrambled so that similar texts end up far apart.
func hashText(parts ...string) uint64 {
	h := fnv.New64a()
	h.Write([]byte(strings.Join(parts, "\x00")))
	return mix(h.Sum64())
}

// mix is the finalizer of SplitMix64: a one-to-one scramble in which every bit affects every other.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
