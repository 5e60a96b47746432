package allocate

import (
	"math"
	"math/bits"
	"slices"
)

// Stable gives each queue and each member a position on every one of several rings. The distance of a pair is the
// shortest way forward from the queue to the member on any of them. That is about as random as a hash of the pair
// would be, but the closest member can be found without trying them all.
const (
	ringCount = 16
	ringBits  = 32
	ringSize  = 1 << ringBits
	// scoreScale keeps the division by a weight from losing precision.
	scoreScale = 1 << 20
)

// position places a hash on ring n. The step is that of SplitMix64.
func position(hash uint64, n int) uint32 {
	return uint32(mix(hash+uint64(n)*0x9e3779b97f4a7c15) >> (64 - ringBits))
}

// seat is a member as Stable sees it.
type seat struct {
	quota
	hash          uint64
	weight, delay int64
	taken         int
	band          *band
}

// placeKind tells a member's base places from its spare one.
type placeKind int

const (
	basePlace placeKind = iota
	sparePlace
	placeKinds
)

// offer is a place for a queue. The lower score is the better, and on a tie the lower seat.
type offer struct {
	score int64
	seat  int32
}

// seating finds the best offer for a queue as the seats fill up.
type seating struct {
	bands  []*band // heaviest first, because that one likely has the best offer
	spares int
}

// band is the seats of similar weight. A search goes as far round the rings as the heaviest seat could win from, so one
// very heavy seat among light ones would have it visit them all. Bands save time, and have no effect on the result.
type band struct {
	seats     []seat // of all bands
	rings     [ringCount]ring
	open      [placeKinds]int // seats that have such a place
	minDelay  [placeKinds]int64
	maxWeight int64
}

type ring struct {
	points []point // by position
	// The ring is cut into equal arcs of 1<<arcBits positions. firstIn holds the first point in or after each.
	firstIn []int32
	arcBits int
}

type point struct {
	position uint32
	seat     int32
	// skip leads towards the next point whose seat has a place of that kind, once this one is known to have none.
	// Until then it leads to the point itself.
	skip [placeKinds]int32
}

func newSeating(seats []seat, queues int) *seating {
	const bandBits = 3 // weights in a band are within a factor of 8
	s := &seating{spares: queues}
	bandOf := make([]int32, len(seats))
	for i := range seats {
		s.spares -= seats[i].base
		bandOf[i] = int32((bits.LeadingZeros32(uint32(seats[i].weight)) + 1) / bandBits)
	}
	count := slices.Max(bandOf) + 1
	seatsIn := groupBy(bandOf, int(count))
	for n := range count {
		if own := seatsIn.of(n); len(own) > 0 {
			s.bands = append(s.bands, newBand(seats, own))
		}
	}
	return s
}

func newBand(seats []seat, own []int32) *band {
	b := &band{seats: seats}
	b.minDelay[sparePlace] = math.MaxInt64
	for _, i := range own {
		st := &seats[i]
		st.band = b
		b.maxWeight = max(b.maxWeight, st.weight)
		b.minDelay[sparePlace] = min(b.minDelay[sparePlace], st.delay)
		for kind := range placeKinds {
			if st.has(kind) {
				b.open[kind]++
			}
		}
	}
	keys := make([]uint64, len(own))
	for n := range b.rings {
		for k, i := range own {
			keys[k] = uint64(position(seats[i].hash, n))<<32 | uint64(i)
		}
		slices.Sort(keys)
		b.rings[n] = newRing(keys)
	}
	return b
}

// newRing takes sorted keys that hold a position above a seat.
func newRing(keys []uint64) ring {
	r := ring{points: make([]point, len(keys)), arcBits: ringBits - bits.Len(uint(len(keys)))}
	r.firstIn = make([]int32, int64(ringSize)>>r.arcBits)
	arc := 0
	for i, key := range keys {
		p := point{position: uint32(key >> 32), seat: int32(uint32(key)), skip: [...]int32{int32(i), int32(i)}}
		for r.points[i] = p; arc <= int(p.position>>r.arcBits); arc++ {
			r.firstIn[arc] = int32(i)
		}
	}
	fill(r.firstIn[arc:], int32(len(keys)))
	return r
}

// has reports whether a place of that kind is still to be had. A spare counts while the base is filling: its offer is
// never the better one then.
func (st *seat) has(kind placeKind) bool {
	if kind == basePlace {
		return st.taken < st.base
	}
	return st.claim > 0 && st.taken <= st.base
}

// take gives a seat one more queue.
func (s *seating) take(st *seat) {
	switch st.taken++; st.taken {
	case st.base:
		st.band.open[basePlace]--
	case st.base + 1:
		st.band.open[sparePlace]--
		s.spares--
	}
}

func (s *seating) best(queueHash uint64) offer {
	best := offer{score: math.MaxInt64}
	for _, b := range s.bands {
		var probes [ringCount]probe
		for n := range probes {
			probes[n] = b.rings[n].probe(position(queueHash, n))
		}
		if best = b.improve(best, &probes, basePlace); s.spares > 0 {
			best = b.improve(best, &probes, sparePlace)
		}
	}
	return best
}

// probe is a queue's position on a ring, and the first point from there on, or else the end of the points.
type probe struct {
	position uint32
	point    int32
}

func (r *ring) probe(position uint32) probe {
	i := r.firstIn[position>>r.arcBits]
	for int(i) < len(r.points) && r.points[i].position < position {
		i++
	}
	return probe{position, i}
}

// improve returns the best among best and the offers of one kind.
func (b *band) improve(best offer, probes *[ringCount]probe, kind placeKind) offer {
	reach := b.reach(best.score, kind)
	for n := 0; n < ringCount && reach >= 0; n++ {
		r, from, i := &b.rings[n], probes[n].position, probes[n].point
		for left := b.open[kind]; left > 0; i++ {
			i = r.next(i, kind)
			p := &r.points[i]
			distance := int64(p.position - from)
			if distance > reach {
				break
			}
			st := &b.seats[p.seat]
			if !st.has(kind) {
				p.skip[kind] = (i + 1) % int32(len(r.points))
				continue
			}
			left--
			if kind == sparePlace {
				distance += st.delay
			}
			if score := distance * scoreScale / st.weight; score < best.score || score == best.score && p.seat < best.seat {
				best, reach = offer{score, p.seat}, b.reach(score, kind)
			}
		}
	}
	return best
}

// reach is a distance beyond which not even the heaviest member can match score.
func (b *band) reach(score int64, kind placeKind) int64 {
	return min(score/scoreScale+1, 2*ringSize)*b.maxWeight - b.minDelay[kind]
}

// next returns the first point from i on, round the ring, that is not known to be full. There must be one.
func (r *ring) next(i int32, kind placeKind) int32 {
	if int(i) == len(r.points) {
		i = 0
	}
	for p := &r.points[i]; p.skip[kind] != i; p = &r.points[i] {
		p.skip[kind] = r.points[p.skip[kind]].skip[kind]
		i = p.skip[kind]
	}
	return i
}
