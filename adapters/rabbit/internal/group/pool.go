package group

import "github.com/evenkeel/evenkeel/core/allocate"

// Pool returns the strategy for a group whose topics have one queue each. Average and Circle share out each topic by
// itself, which would give them all to the first member, so they are shown the queues as one topic.
func Pool(strategy allocate.Strategy) allocate.Strategy {
	if name := strategy.Name(); name == allocate.Average().Name() || name == allocate.Circle().Name() {
		return pooled{strategy}
	}
	return strategy
}

type pooled struct{ allocate.Strategy }

func (p pooled) Allocate(group allocate.Group) (allocate.Plan, error) {
	var one allocate.Group
	for _, m := range group.Members {
		if len(m.Topics) != len(group.Queues) { // as while a deploy adds a queue
			return allocate.Stable().Allocate(group)
		}
		one.Members = append(one.Members, allocate.Member{ID: m.ID})
	}
	for id := range group.Queues {
		one.Queues = append(one.Queues, allocate.Queue{Topic: "pool", ID: id})
	}
	plan, err := p.Strategy.Allocate(one)
	if err != nil {
		return allocate.Plan{}, err
	}
	shares := map[string][]allocate.Queue{}
	for member, queues := range plan.All() {
		shares[member] = nil
		for _, q := range queues {
			shares[member] = append(shares[member], group.Queues[q.ID])
		}
	}
	return allocate.NewPlan(shares)
}
