package allocate

import (
	"cmp"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/flow"
)

// quota is how many queues a member is to have: base, or one more if it may take a spare.
// The spares are the queues that remain when every member has its base.
type quota struct {
	member int32
	base   int
	// claim ranks the member's right to a spare. Zero is no right.
	claim int64
}

func (q quota) most() int { return q.base + int(min(q.claim, 1)) }

func (d *draft) totalWeight(members []int32) (total int64) {
	for _, m := range members {
		total += int64(d.members[m].Weight)
	}
	return total
}

// shares allows each member its exact share of the queues by weight, rounded down or up.
func (d *draft) shares(members []int32, queues int) []quota {
	total := d.totalWeight(members)
	quotas := make([]quota, len(members))
	for i, m := range members {
		share := int64(queues) * int64(d.members[m].Weight)
		quotas[i] = quota{member: m, base: int(share / total), claim: share % total}
	}
	return quotas
}

// leastSquares allows the counts with the least sum of count²/weight. Those are the counts at which no move narrows the
// gap in count/weight between the two members. Unlike shares, this measure holds between any two members on their own,
// so it still means something when they do not all read the same topics.
func (d *draft) leastSquares(members []int32, queues int) []quota {
	// A member's nth queue adds (2n-1)/weight to the sum, so the cheapest such steps are the ones to take.
	type fraction struct{ over, under int64 }
	stepsUpTo := func(price fraction, m int32) int {
		return int((price.over*int64(d.members[m].Weight)/price.under + 1) / 2)
	}
	// Rounding is off by at most half a queue a member, so the price of the last step taken is between these two.
	total, slack := d.totalWeight(members), int64(len(members))
	low, high := fraction{max(2*int64(queues)-slack-1, 0), total}, fraction{2*int64(queues) + slack, total}
	var steps []fraction
	for _, m := range members {
		taken := stepsUpTo(low, m)
		queues -= taken
		for n := taken + 1; n <= stepsUpTo(high, m); n++ {
			steps = append(steps, fraction{2*int64(n) - 1, int64(d.members[m].Weight)})
		}
	}
	slices.SortFunc(steps, func(a, b fraction) int { return cmp.Compare(a.over*b.under, b.over*a.under) })
	last := steps[queues-1]

	quotas := make([]quota, len(members))
	for i, m := range members {
		n, weight := stepsUpTo(last, m), int64(d.members[m].Weight)
		quotas[i] = quota{member: m, base: n}
		if (2*int64(n)-1)*last.under == last.over*weight {
			quotas[i] = quota{member: m, base: n - 1, claim: weight}
		}
	}
	return quotas
}

// tier is a part of the group that can be balanced within itself: its member classes get all the queues of its topic
// classes, and no others. Each topic class lists only member classes of the tier.
type tier struct {
	topicClasses  []topicClass
	memberClasses []int32
	quotas        []quota
}

func (t *tier) queues() (n int) {
	for _, a := range t.topicClasses {
		n += a.queues
	}
	return n
}

func (t *tier) spares() int {
	n := t.queues()
	for _, q := range t.quotas {
		n -= q.base
	}
	return n
}

// tiers divides the group so that meeting each tier's quotas gives the best balance that the subscriptions allow.
func (d *draft) tiers() []tier {
	if len(d.topicClasses) == 1 {
		a := d.topicClasses[0]
		return []tier{{d.topicClasses, a.memberClasses, d.shares(d.membersOf(a.memberClasses), a.queues)}}
	}
	var done []tier
	pending := []tier{{topicClasses: d.topicClasses, memberClasses: upTo(len(d.memberClasses))}}
	for len(pending) > 0 {
		t := pending[len(pending)-1]
		pending = pending[:len(pending)-1]
		if len(t.topicClasses) == 0 {
			continue
		}
		t.quotas = d.leastSquares(d.membersOf(t.memberClasses), t.queues())
		parts := d.split(t, quota.most)
		if parts == nil {
			parts = d.split(t, func(q quota) int { return q.base })
		}
		if parts == nil {
			done = append(done, t)
		}
		pending = append(pending, parts...)
	}
	return done
}

// split tries to give each member up to limit queues. If the subscriptions leave both queues and room unused, it returns
// the two sides of the bottleneck: the member classes that are short of work with all that they can read, and the rest.
func (d *draft) split(t tier, limit func(quota) int) []tier {
	if len(t.memberClasses) == 1 {
		return nil
	}
	var net flow.Network
	memberClassNode := make([]flow.Node, len(d.memberClasses))
	room := make([]int, len(d.memberClasses))
	for _, q := range t.quotas {
		room[d.classOf[q.member]] += limit(q)
	}
	edges := 0
	for _, a := range t.topicClasses {
		edges += len(a.memberClasses)
	}
	net.Grow(len(t.memberClasses)+len(t.topicClasses), edges)
	for _, class := range t.memberClasses {
		memberClassNode[class] = net.AddNode(-room[class], edges/len(t.memberClasses)+1)
	}
	topicClassNode := make([]flow.Node, len(t.topicClasses))
	for i, a := range t.topicClasses {
		topicClassNode[i] = net.AddNode(a.queues, len(a.memberClasses))
		for _, class := range a.memberClasses {
			net.AddEdge(topicClassNode[i], memberClassNode[class], 0, flow.Unlimited, 0)
		}
	}
	if net.Solve(flow.Unlimited) == flow.Done {
		return nil
	}

	var busy, idle tier
	isBusy := func(class int32) bool { return net.Reaches(memberClassNode[class]) }
	for _, class := range t.memberClasses {
		if isBusy(class) {
			busy.memberClasses = append(busy.memberClasses, class)
		} else {
			idle.memberClasses = append(idle.memberClasses, class)
		}
	}
	for i, a := range t.topicClasses {
		if net.Reaches(topicClassNode[i]) {
			busy.topicClasses = append(busy.topicClasses, a)
		} else {
			a.memberClasses = slices.DeleteFunc(slices.Clone(a.memberClasses), isBusy)
			idle.topicClasses = append(idle.topicClasses, a)
		}
	}
	return []tier{busy, idle}
}
