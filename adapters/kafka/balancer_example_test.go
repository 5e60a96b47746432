package kafka_test

import (
	"context"
	"fmt"
	"log"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/core/route"
)

// startOrdersCluster stands in for your cluster. Its topic "orders" has 4 partitions and holds order 1007.
func startOrdersCluster() (brokers []string, stop func()) {
	cluster, err := kfake.NewCluster(kfake.SeedTopics(4, "orders"))
	if err != nil {
		log.Fatal(err)
	}
	transport := &kafkago.Transport{}
	defer transport.CloseIdleConnections()
	writer := &kafkago.Writer{
		Addr: kafkago.TCP(cluster.ListenAddrs()...), Transport: transport, RequiredAcks: kafkago.RequireAll, BatchSize: 1,
		Balancer: kafka.NewSelector(route.Modulo, kafka.SelectorConfig{}),
	}
	defer writer.Close()
	if err := writer.WriteMessages(context.Background(), kafkago.Message{Topic: "orders", Key: []byte("1007")}); err != nil {
		log.Panic(err)
	}
	return cluster.ListenAddrs(), cluster.Close
}

func ExampleNewBalancer() {
	brokers, stop := startOrdersCluster()
	defer stop()

	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: brokers, GroupID: "billing", Topic: "orders",
		GroupBalancers: []kafkago.GroupBalancer{kafka.NewBalancer(allocate.Sticky(), kafka.BalancerConfig{}), kafkago.RangeGroupBalancer{}},
		MaxWait:        200 * time.Millisecond,
	})
	defer reader.Close()

	msg, err := reader.ReadMessage(context.Background())
	fmt.Println(string(msg.Key), msg.Partition, err)
	// Output: 1007 3 <nil>
}

// With the brokers' addresses, a Reader's history outlives the group's leader.
func ExampleNewBalancer_brokers() {
	brokers, stop := startOrdersCluster()
	defer stop()

	balancer := kafka.NewBalancer(allocate.Sticky(), kafka.BalancerConfig{Brokers: brokers, Group: "billing", Zone: "eu-west-1a", Weight: 2})
	defer balancer.Close()
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: brokers, GroupID: "billing", Topic: "orders", MaxWait: 200 * time.Millisecond,
		GroupBalancers: []kafkago.GroupBalancer{balancer},
	})
	defer reader.Close()

	msg, err := reader.ReadMessage(context.Background())
	fmt.Println(string(msg.Key), err)
	// Output: 1007 <nil>
}

func ExampleBalancer_Observe() {
	brokers, stop := startOrdersCluster()
	defer stop()

	balancer := kafka.NewBalancer(allocate.Sticky(), kafka.BalancerConfig{})
	group, err := kafkago.NewConsumerGroup(kafkago.ConsumerGroupConfig{
		Brokers: brokers, ID: "billing", Topics: []string{"orders"},
		GroupBalancers: []kafkago.GroupBalancer{balancer},
	})
	if err != nil {
		log.Panic(err)
	}
	defer group.Close()

	generation, err := group.Next(context.Background())
	if err != nil {
		log.Panic(err)
	}
	balancer.Observe(generation)

	fmt.Println(len(generation.Assignments["orders"]), "partitions")
	// Output: 4 partitions
}

func ExampleNewSelector() {
	writer := &kafkago.Writer{
		Topic:    "orders",
		Balancer: kafka.NewSelector(route.Modulo, kafka.SelectorConfig{}),
	}

	fmt.Println(writer.Balancer.Balance(kafkago.Message{Key: []byte("1007")}, 0, 1, 2, 3))
	// Output: 3
}
