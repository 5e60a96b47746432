package allocate_test

import (
	"fmt"
	"log"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// show allocates, and prints each member's queue IDs.
func show(strategy allocate.Strategy, group allocate.Group) allocate.Plan {
	plan, err := strategy.Allocate(group)
	if err != nil {
		log.Fatal(err)
	}
	for member, queues := range plan.All() {
		var ids []int
		for _, q := range queues {
			ids = append(ids, q.ID)
		}
		fmt.Println(member, ids)
	}
	return plan
}

func Example() {
	group := allocate.Group{
		Members: []allocate.Member{{ID: "small"}, {ID: "large", Weight: 2}},
		Queues:  []allocate.Queue{{Topic: "orders", ID: 0}, {Topic: "orders", ID: 1}, {Topic: "bills", ID: 0}},
	}
	plan, err := allocate.Sticky().Allocate(group)
	if err != nil {
		log.Fatal(err)
	}
	for member, queues := range plan.All() {
		fmt.Println(member, len(queues))
	}
	// Output:
	// large 2
	// small 1
}

func ExampleAverage() {
	members := []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}, {ID: "d"}}
	show(allocate.Average(), allocate.Group{Members: members, Queues: queuesOf("orders", 10)})
	// Output:
	// a [0 1 2]
	// b [3 4 5]
	// c [6 7]
	// d [8 9]
}

func ExampleCircle() {
	members := []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}, {ID: "d"}}
	show(allocate.Circle(), allocate.Group{Members: members, Queues: queuesOf("orders", 10)})
	// Output:
	// a [0 4 8]
	// b [1 5 9]
	// c [2 6]
	// d [3 7]
}

func ExampleConsistentHash() {
	members := []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}}
	show(allocate.ConsistentHash(10), allocate.Group{Members: members, Queues: queuesOf("orders", 9)})
	// Output:
	// a [7 8]
	// b [2]
	// c [0 1 3 4 5 6]
}

// The south has no member, so everyone shares its queues.
func ExampleNearby() {
	group := allocate.Group{Members: []allocate.Member{{ID: "a", Zone: "east"}, {ID: "b", Zone: "west"}}}
	for id, zone := range []string{"west", "west", "west", "east", "south", "south"} {
		group.Queues = append(group.Queues, allocate.Queue{Topic: "orders", ID: id, Zone: zone})
	}
	show(allocate.Nearby(allocate.Average()), group)
	// Output:
	// a [3 4]
	// b [0 1 2 5]
}

func ExampleMachineRoom() {
	group := allocate.Group{Members: []allocate.Member{{ID: "a"}, {ID: "b"}}}
	for id, broker := range []string{"east@broker-a", "west@broker-b", "east@broker-c"} {
		group.Queues = append(group.Queues, allocate.Queue{Topic: "orders", Broker: broker, ID: id})
	}
	show(allocate.MachineRoom("east"), group)
	// Output:
	// a [0]
	// b [2]
}

func ExampleFixed() {
	queues := queuesOf("orders", 4)
	plan, err := allocate.NewPlan(map[string][]allocate.Queue{"a": queues[:3], "b": queues[3:]})
	if err != nil {
		log.Fatal(err)
	}
	show(allocate.Fixed(plan), allocate.Group{Members: []allocate.Member{{ID: "a"}, {ID: "b"}}, Queues: queues})
	// Output:
	// a [0 1 2]
	// b [3]
}

// No history is passed on, and still most queues stay where they were.
func ExampleStable() {
	group := allocate.Group{Members: []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}}, Queues: queuesOf("orders", 12)}
	show(allocate.Stable(), group)
	fmt.Println("d joins")
	group.Members = append(group.Members, allocate.Member{ID: "d"})
	show(allocate.Stable(), group)
	// Output:
	// a [1 4 5 10]
	// b [3 6 7 11]
	// c [0 2 8 9]
	// d joins
	// a [1 5 10]
	// b [6 7 11]
	// c [0 8 9]
	// d [2 3 4]
}

func ExampleSticky() {
	group := allocate.Group{Members: []allocate.Member{{ID: "a"}, {ID: "b"}, {ID: "c"}}, Queues: queuesOf("orders", 12)}
	group.Previous = show(allocate.Sticky(), group)
	fmt.Println("d joins")
	group.Members = append(group.Members, allocate.Member{ID: "d"})
	show(allocate.Sticky(), group)
	// Output:
	// a [0 3 6 9]
	// b [1 4 7 10]
	// c [2 5 8 11]
	// d joins
	// a [3 6 9]
	// b [1 4 7]
	// c [2 5 11]
	// d [0 8 10]
}
