// Package compact lets the Kafka balancer reach the form in which package allocate keeps a group. That gives the same
// plans as an allocate.Group, several times faster on large groups, because no Queue values are made.
//
// Only the balancer needs it, so it is no part of allocate's API. The type parameters stand for allocate's types of the
// same names: allocate imports this package, and so cannot be imported by it.
package compact

import "iter"

// Run is Count queues of a topic that have consecutive IDs from First, the same Zone, and no Broker.
type Run struct {
	Topic        string
	First, Count int
	Zone         string
}

// Maker is implemented by allocate.Sticky(), the strategy that the form was made for. Its groups take any strategy.
type Maker[Member, Plan, Strategy any] interface {
	// Compact checks a group as a strategy does. The runs may come in any order. There is no history at first.
	Compact(members []Member, runs iter.Seq[Run]) (Group[Plan, Strategy], error)
}

// Group knows a member by its index in the list that it was made from. It is not safe for concurrent use.
type Group[Plan, Strategy any] interface {
	// Topics returns the topics that have queues, sorted.
	Topics() []string
	// Recall adds to the history what plan gives to the members for which trust is true, or to all if trust is nil.
	Recall(plan Plan, trust func(member int) bool)
	// Claim adds to the history that a member owned these queues of Topics()[topic]. It overrides what was said of
	// them before. An ID that the topic does not have is ignored.
	Claim(member, topic int, ids ...int)
	// SetLoad sets the load of a queue of Topics()[topic], if there is one with this ID.
	SetLoad(topic, id int, load float64)
	// Previous returns the history so far.
	Previous() Plan
	// Allocate runs the strategy.
	Allocate(Strategy) (Plan, error)
	// IDs reads plan as Kafka clients take it. The function returns the sorted queue IDs of each topic that a member has
	// any of, as the caller's own, and is safe for concurrent use. queues is how many all members have.
	IDs(plan Plan) (of func(member int) map[string][]int, queues int)
}
