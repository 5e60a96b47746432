// Package allocate decides which member of a consumer group reads which queue.
//
// Every strategy here is a pure function: its plan depends on what the [Group] holds and not on the order it is listed
// in, and it is safe for concurrent use. No queue gets two owners, and no member gets a topic that it does not
// subscribe to. Except under [MachineRoom] and [Fixed], every queue that has a subscriber gets an owner.
//
// Choose [Sticky] where one member plans for all and knows the last plan, as on Kafka. Choose [Stable] where each member
// computes alone, as on RocketMQ. [Average], [Circle], [ConsistentHash], [Nearby] and [MachineRoom] agree with RocketMQ's
// Java client, so they can share a group with it.
//
// Queues count as equal, except under [ByLoad].
package allocate

import (
	"fmt"
	"strings"
)

// MaxWeight is the largest [Member.Weight].
const MaxWeight = 1_000_000

// Queue is a Kafka partition or a RocketMQ message queue. Its identity is Topic, Broker and ID.
// Plans hand back Zone and Load as they were given, so clear both before comparing queues from different calls with ==.
type Queue struct {
	Topic string
	// Broker is the RocketMQ broker name. It is empty on Kafka, where a partition keeps its identity when it moves.
	Broker string
	ID     int
	// Zone is the rack or machine room that holds the queue, if known.
	Zone string
	// Load is the work that the queue brings, in any unit. Zero means unknown. Only [ByLoad] reads it.
	Load float64
}

// Member is one consumer of a group.
type Member struct {
	// ID is unique in the group and not empty.
	ID string
	// Zone is where the member runs, if known. Zones match whatever their letter case and surrounding spaces.
	Zone string
	// Weight is the member's capacity relative to the others, up to MaxWeight. Zero means 1. Stable, Sticky and ByLoad read it.
	Weight int
	// Topics is what the member subscribes to. None means all.
	Topics []string
}

// Group is the input of a strategy. Members and Queues may come in any order, and are neither modified nor kept.
type Group struct {
	Members []Member
	Queues  []Queue
	// Previous is the plan in force, if known. It may name members and queues that are gone.
	Previous Plan
}

// Strategy shares the queues of a group among its members.
type Strategy interface {
	// Name identifies the strategy and its parameters: members that report the same name compute the same plan.
	// It travels between members, so the names in this package hold only lower-case letters, digits and hyphens.
	Name() string
	// Allocate returns a plan that lists every member. It fails if the group has no members, an empty or repeated
	// member ID, a repeated queue, or a weight out of range.
	Allocate(Group) (Plan, error)
}

// NeedsHistory reports whether s reads [Group.Previous], and so cannot serve members that each compute alone.
// It sees through [Nearby]. A strategy from another package says so with a method NeedsHistory() bool.
func NeedsHistory(s Strategy) bool {
	h, ok := s.(interface{ NeedsHistory() bool })
	return ok && h.NeedsHistory()
}

// NeedsLoads reports whether s reads [Queue.Load], so that a consumer should measure it.
// It sees through [Nearby]. A strategy from another package says so with a method NeedsLoads() bool.
func NeedsLoads(s Strategy) bool {
	l, ok := s.(interface{ NeedsLoads() bool })
	return ok && l.NeedsLoads()
}

// describe names a queue in an error.
func describe(q Queue) string {
	if q.Broker == "" {
		return fmt.Sprintf("queue %d of topic %q", q.ID, q.Topic)
	}
	return fmt.Sprintf("queue %d of topic %q on broker %q", q.ID, q.Topic, q.Broker)
}

// zoneKey is the form in which zones are compared.
func zoneKey(zone string) string {
	return strings.ToLower(strings.TrimSpace(zone))
}
