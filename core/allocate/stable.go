package allocate

import (
	"math"

	"github.com/cespare/xxhash/v2"

	"github.com/evenkeel/evenkeel/core/allocate/internal/minheap"
)

// Stable is exactly even by weight, needs no history, and moves few queues when a member comes or goes.
// Its name is "stable".
func Stable() Strategy { return stable{} }

type stable struct{}

func (stable) Name() string { return "stable" }

func (stable) Allocate(g Group) (Plan, error) {
	return allocateWith(g, func(d *draft) {
		for _, a := range d.audiences {
			d.match(a)
		}
	})
}

func (d *draft) match(a audience) {
	quotas := d.shares(d.membersOf(a.teams), a.queues)
	spares := a.queues
	hashes := make([]uint64, len(quotas))
	for i, q := range quotas {
		spares -= q.base
		hashes[i] = xxhash.Sum64String(d.members[q.member].ID)
	}
	counts := make([]int, len(quotas))
	best := func(row int32) (int, int64) {
		h, at, least := queueHash(d.queue(row)), 0, int64(math.MaxInt64)
		for i, q := range quotas {
			if counts[i] < q.base || spares > 0 && counts[i] < q.most() {
				if s := int64(mix(h^hashes[i])>>2) / int64(d.members[q.member].Weight); s < least {
					at, least = i, s
				}
			}
		}
		return at, least
	}
	var pending minheap.Heap
	for _, t := range a.topics {
		for i := t.from; i < t.to; i++ {
			pending.Push(minheap.Entry{Item: i})
		}
	}
	for len(pending) > 0 {
		e := pending.Pop()
		i, score := best(e.Item)
		if score > e.Key {
			pending.Push(minheap.Entry{Key: score, Item: e.Item})
			continue
		}
		d.owner[e.Item] = quotas[i].member
		if counts[i]++; counts[i] > quotas[i].base {
			spares--
		}
	}
}

func queueHash(q Queue) uint64 {
	return mix(mix(xxhash.Sum64String(q.Topic)) + xxhash.Sum64String(q.Broker) + uint64(q.ID))
}

// mix is the finalizer of SplitMix64: a one-to-one scramble in which every bit affects every other.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
