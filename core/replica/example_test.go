package replica_test

import (
	"fmt"
	"log"

	"github.com/evenkeel/evenkeel/core/replica"
)

func ExampleClassic() {
	brokers := []replica.Broker{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}}
	layout, err := replica.Classic(brokers, replica.Spec{Partitions: 16, Replicas: 3})
	if err != nil {
		log.Fatal(err)
	}
	for p := 0; p < len(layout); p += 4 {
		fmt.Println(layout[p : p+4])
	}
	// Output:
	// [[0 1 2] [1 2 3] [2 3 0] [3 0 1]]
	// [[0 2 3] [1 3 0] [2 0 1] [3 1 2]]
	// [[0 3 1] [1 0 2] [2 1 3] [3 2 0]]
	// [[0 1 2] [1 2 3] [2 3 0] [3 0 1]]
}

func ExamplePlace() {
	brokers := []replica.Broker{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}}
	existing := replica.Layout{{0, 1}, {1, 0}}
	layout, err := replica.Place(brokers, replica.Spec{Partitions: 2, Replicas: 2}, existing)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(layout)
	// Output: [[3 0] [2 1]]
}

func ExampleRebalance() {
	current := replica.Layout{{0, 1}, {1, 2}, {2, 0}, {0, 2}, {1, 0}, {2, 1}}
	brokers := []replica.Broker{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}} // 3 is new
	target, err := replica.Rebalance(brokers, current)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(replica.Copies(current, target), "replicas to copy")
	// Output: 3 replicas to copy
}

func ExampleInspect() {
	brokers := []replica.Broker{{ID: 0, Rack: "a"}, {ID: 1, Rack: "a"}, {ID: 2, Rack: "b"}}
	report, err := replica.Inspect(brokers, replica.Layout{{0, 1}, {1, 2}, {2, 0}})
	if err != nil {
		log.Fatal(err)
	}
	outage, err := report.Outage(0, 1)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.RackViolations, outage.Offline, outage.Failovers)
	// Output: [0] [0] [{1 2 [1]}]
}
