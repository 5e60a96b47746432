package replica

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
)

const (
	// A broker within this fraction of its share of the bytes is left alone.
	byteTolerance = 0.02
	// maxBytes bounds the sum of all replicas' sizes, so that no sum or difference overflows.
	maxBytes = math.MaxInt64 / 4
	// placesWeighed bounds the brokers that bestPlace compares.
	placesWeighed = 8
	// refineBudget bounds the moves and exchanges that refine weighs.
	refineBudget = 20_000_000
)

// BalanceBytes evens out the bytes that the brokers hold, going by [Topic.Bytes], and copies few. It aims to bring every
// broker within 2% of its share, which is the mean as far as the racks allow, and leaves a cluster that is there alone.
// It moves followers before leaders, and makes a topic less even only when nothing else helps. Brokers that are not
// listed are drained.
//
// The best arrangement is too costly to find, and a few very large partitions can put the 2% out of reach.
func BalanceBytes(brokers []Broker, topics []Topic) ([]Layout, error) {
	pr, err := newRebalance(brokers, topics)
	if err != nil {
		return nil, err
	}
	if err := validateBytes(topics); err != nil {
		return nil, err
	}
	pr.minimal, pr.sized = true, true
	b := newByteBalancer(pr)
	b.placeDrained()
	for _, allowed := range []func(slot, to int32) bool{b.keepsTopicAndLeader, b.keepsTopic, nil} {
		b.sweep(allowed)
	}
	b.refine()
	return pr.finish(pr.chooseLeaders(b.placed)), nil
}

func validateBytes(topics []Topic) error {
	room := int64(maxBytes)
	for t, topic := range topics {
		if len(topic.Bytes) != len(topic.Layout) {
			return inTopic(fmt.Errorf("replica: Bytes has %d sizes for %d partitions", len(topic.Bytes), len(topic.Layout)), t, len(topics))
		}
		for p, size := range topic.Bytes {
			replicas := int64(len(topic.Layout[p]))
			if size < 0 {
				return inTopic(fmt.Errorf("replica: partition %d has %d bytes", p, size), t, len(topics))
			}
			if size > room/replicas {
				return errors.New("replica: the replicas add up to more than 2 EiB")
			}
			room -= size * replicas
		}
	}
	return nil
}

type byteBalancer struct {
	*replicaRules
	size  []int64 // by partition
	topic []int32 // by partition
	// By broker: its bytes less its share, and how far that may be from zero.
	excess, tolerance []int64
	largestFirst      []int32          // partitions
	held              map[[2]int32]int // replicas by topic and broker
}

func newByteBalancer(pr *problem) *byteBalancer {
	b := &byteBalancer{
		replicaRules: pr.keepWhatFits(constraints{}), held: map[[2]int32]int{},
		excess: make([]int64, len(pr.brokers)), tolerance: make([]int64, len(pr.brokers)),
	}
	racks := newRackLimits(pr.cluster)
	next, changing := int32(0), int32(0)
	for _, topic := range pr.topics {
		if !topic.Fixed {
			changing++
		}
		for p, ids := range topic.Layout {
			size, movable := topic.Bytes[p], next < pr.firstPartition[changing] && int(pr.origin[next]) == p
			if movable {
				b.size, b.topic, b.largestFirst = append(b.size, size), append(b.topic, changing), append(b.largestFirst, next)
				racks.addMovable(len(ids), size)
				next++
			}
			for _, id := range ids {
				if at := pr.indexOf(id); at != nowhere {
					if b.excess[at] += size; !movable {
						racks.addFixed(pr.rack[at], size)
					}
					if !topic.Fixed {
						b.held[[2]int32{changing, at}]++
					}
				}
			}
		}
	}
	slices.SortFunc(b.largestFirst, func(p, q int32) int { return cmp.Or(cmp.Compare(b.size[q], b.size[p]), cmp.Compare(p, q)) })
	shares := racks.shares()
	for at, rack := range pr.rack {
		b.excess[at] -= shares[rack]
		b.tolerance[at] = int64(byteTolerance * float64(shares[rack]))
	}
	return b
}

func (b *byteBalancer) off(broker int32) bool {
	return max(b.excess[broker], -b.excess[broker]) > b.tolerance[broker]
}

func (b *byteBalancer) move(slot, to int32) {
	p := b.placed.partition(slot)
	if from := b.placed.at[slot]; from != nowhere {
		b.excess[from] -= b.size[p]
		b.held[[2]int32{b.topic[p], from}]--
	}
	b.placed.at[slot] = to
	b.excess[to] += b.size[p]
	b.held[[2]int32{b.topic[p], to}]++
}

func (b *byteBalancer) keepsTopic(slot, to int32) bool {
	topic := b.topic[b.placed.partition(slot)]
	return b.held[[2]int32{topic, to}] < b.held[[2]int32{topic, b.placed.at[slot]}]
}

func (b *byteBalancer) keepsTopicAndLeader(slot, to int32) bool {
	return !b.leads(slot) && b.keepsTopic(slot, to)
}

// emptiestFirst returns the brokers by ascending excess.
func (b *byteBalancer) emptiestFirst() []int32 {
	order := make([]int32, len(b.brokers))
	for at := range order {
		order[at] = int32(at)
	}
	slices.SortStableFunc(order, func(x, y int32) int { return cmp.Compare(b.excess[x], b.excess[y]) })
	return order
}

// sort restores that order by insertion, because a move puts only two brokers out of it.
func (b *byteBalancer) sort(order []int32) {
	for i := 1; i < len(order); i++ {
		for j := i; j > 0 && b.excess[order[j]] < b.excess[order[j-1]]; j-- {
			order[j], order[j-1] = order[j-1], order[j]
		}
	}
}

func (b *byteBalancer) placeDrained() {
	order := b.emptiestFirst()
	for _, p := range b.largestFirst {
		for slot := b.placed.first(p); slot < b.placed.first(p+1); slot++ {
			if b.placed.at[slot] == nowhere {
				b.move(slot, b.bestPlace(slot, order))
				b.sort(order)
			}
		}
	}
}

// bestPlace returns the broker with least of the slot's topic, among the few emptiest that may take it and have room.
// If none has room, it returns the emptiest.
func (b *byteBalancer) bestPlace(slot int32, order []int32) int32 {
	p, best, weighed := b.placed.partition(slot), int32(nowhere), 0
	for _, to := range order {
		if best != nowhere && (weighed == placesWeighed || b.excess[to]+b.size[p] > 0) {
			break
		}
		if !b.Allows(slot, to) {
			continue
		}
		if weighed++; best == nowhere || b.held[[2]int32{b.topic[p], to}] < b.held[[2]int32{b.topic[p], best}] {
			best = to
		}
	}
	return best
}

// sweep moves replicas, largest first, from brokers above their share to the emptiest. Neither broker passes its share
// by more than the tolerance, so no byte is copied that would have to be made up for.
func (b *byteBalancer) sweep(allowed func(slot, to int32) bool) {
	order := b.emptiestFirst()
	for _, p := range b.largestFirst {
		size := b.size[p]
		for slot := b.placed.first(p); size > 0 && slot < b.placed.first(p+1); slot++ {
			from := b.placed.at[slot]
			if b.excess[from] <= 0 || b.excess[from]-size < -b.tolerance[from] {
				continue
			}
			for _, to := range order {
				if b.excess[to] >= 0 || size >= b.excess[from]-b.excess[to] || !b.off(from) && !b.off(to) {
					break
				}
				if b.excess[to]+size <= b.tolerance[to] && b.Allows(slot, to) && (allowed == nil || allowed(slot, to)) {
					b.move(slot, to)
					b.sort(order)
					break
				}
			}
		}
	}
}

// refine helps the brokers that are still off their share, which happens where partitions are large. It narrows the gap
// between such a broker and another by a move, or by an exchange of two replicas, for as long as it can.
func (b *byteBalancer) refine() {
	slots := make([][]int32, len(b.brokers))
	for slot, at := range b.placed.at {
		slots[at] = append(slots[at], int32(slot))
	}
	relocate := func(slot, to int32) {
		from := b.placed.at[slot]
		slots[from] = slices.DeleteFunc(slots[from], func(s int32) bool { return s == slot })
		slots[to] = append(slots[to], slot)
		b.move(slot, to)
	}
	budget := refineBudget
	for improved := true; improved; {
		improved = false
		order := b.emptiestFirst()
		for i := len(order) - 1; i > 0; i-- {
			for _, to := range order[:i] {
				from := order[i]
				if budget--; budget < 0 {
					return
				}
				if b.excess[from] <= b.tolerance[from] && b.excess[to] >= -b.tolerance[to] {
					continue
				}
				if out, back := b.bestExchange(slots, from, to, &budget); out != nowhere {
					if relocate(out, to); back != nowhere {
						relocate(back, from)
					}
					improved = true
				}
			}
		}
	}
}

// bestExchange returns the slot to move from one broker to the other, and the slot, or nowhere, to move back. It returns
// nowhere twice if nothing narrows their gap enough to be worth a copy.
func (b *byteBalancer) bestExchange(slots [][]int32, from, to int32, budget *int) (out, back int32) {
	out, back = nowhere, nowhere
	gap := b.excess[from] - b.excess[to]
	sizeOf := func(slot int32) int64 { return b.size[b.placed.partition(slot)] }
	// gain is how much the fuller of the two ends up below the fuller of now.
	gain := func(shifted int64) int64 { return min(shifted, gap-shifted) }
	var best int64
	var movable []int32
	*budget -= len(slots[from])
	for _, slot := range slots[from] {
		if !b.Allows(slot, to) {
			continue
		}
		movable = append(movable, slot)
		if g := gain(sizeOf(slot)); g > best && g > min(sizeOf(slot)/2, b.tolerance[from]/2) {
			best, out = g, slot
		}
	}
	if out != nowhere {
		return out, nowhere
	}
	best = b.tolerance[from] / 2
	for _, other := range slots[to] {
		if *budget -= len(movable) + 1; *budget < 0 {
			break
		}
		if !b.Allows(other, from) {
			continue
		}
		for _, slot := range movable {
			if g := gain(sizeOf(slot) - sizeOf(other)); g > best {
				best, out, back = g, slot, other
			}
		}
	}
	return out, back
}
