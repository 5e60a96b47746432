package itest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/evenkeel/evenkeel/itest"
)

func ExampleStartKafka() {
	ctx := context.Background()
	cluster, err := itest.StartKafka(ctx, itest.KafkaConfig{Racks: []string{"a", "b", "c"}})
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()

	if err := cluster.CreateTopic(ctx, itest.KafkaTopic{Name: "orders", Partitions: 4, Replicas: 3}); err != nil {
		log.Print(err)
		return
	}
	fmt.Println("bootstrap from", cluster.Addrs())

	if err := cluster.Nodes()[1].Kill(ctx); err != nil { // the other two carry on
		log.Print(err)
	}
}
