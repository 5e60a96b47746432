package kafka_test

import (
	"context"
	"log"
	"os"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

func ExampleAdmin_CreateTopic() {
	ctx := context.Background()
	admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: []string{"localhost:9092"}})
	if err != nil {
		log.Fatal(err)
	}
	defer admin.Close()
	cluster, err := admin.Cluster(ctx)
	if err != nil {
		log.Fatal(err)
	}
	plan, err := cluster.PlanTopic("orders", 16, 3)
	if err != nil {
		log.Fatal(err)
	}
	if err := admin.CreateTopic(ctx, plan, map[string]string{"min.insync.replicas": "2"}); err != nil {
		log.Fatal(err)
	}
}

func ExampleCluster_PlanDrain() {
	cluster := &kafka.Cluster{ // as read by Admin.Cluster
		Brokers: []replica.Broker{{ID: 1}, {ID: 2}, {ID: 3}},
		Topics:  map[string]replica.Layout{"orders": {{1, 2}, {2, 3}}},
	}
	moves, err := cluster.PlanDrain([]int{3})
	if err != nil {
		log.Fatal(err)
	}
	for _, step := range moves.Steps(kafka.StepLimit{Partitions: 1000}) {
		if err := step.WriteJSON(os.Stdout); err != nil {
			log.Fatal(err)
		}
	}
	// Output: {"version":1,"partitions":[{"topic":"orders","partition":1,"replicas":[2,1]}]}
}
