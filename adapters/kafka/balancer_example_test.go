package kafka_test

import (
	"context"
	"fmt"
	"log"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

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

	balancer := kafka.NewBalancer(allocate.Sticky(), kafka.BalancerConfig{Brokers: brokers, Group: "billing"})
	defer balancer.Close()
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers: brokers, GroupID: "billing", Topic: "orders",
		GroupBalancers: []kafkago.GroupBalancer{balancer, kafkago.RangeGroupBalancer{}},
		MaxWait:        200 * time.Millisecond,
	})
	defer reader.Close()

	msg, err := reader.ReadMessage(context.Background())
	fmt.Println(string(msg.Key), msg.Partition, err)
	// Output: 1007 3 <nil>
}

func ExampleFranzBalancer() {
	brokers, stop := startOrdersCluster()
	defer stop()

	client, err := kgo.NewClient(
		kgo.SeedBrokers(brokers...), kgo.ConsumerGroup("billing"), kgo.ConsumeTopics("orders"),
		kgo.Balancers(kafka.FranzBalancer(allocate.Sticky(), kafka.BalancerConfig{Weight: 2}), kgo.CooperativeStickyBalancer()),
	)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	client.PollFetches(context.Background()).EachRecord(func(r *kgo.Record) { fmt.Println(string(r.Key)) })
	// Output: 1007
}

func ExampleFranzPartitioner() {
	brokers, stop := startOrdersCluster()
	defer stop()

	client, err := kgo.NewClient(
		kgo.SeedBrokers(brokers...), kgo.DefaultProduceTopic("orders"),
		kgo.RecordPartitioner(kafka.FranzPartitioner(route.Modulo, kafka.SelectorConfig{})),
	)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	results := client.ProduceSync(context.Background(), kgo.KeyStringRecord("1006", "paid"))
	fmt.Println(results[0].Record.Partition, results[0].Err)
	fmt.Println(client.ProduceSync(context.Background(), kgo.KeyStringRecord("no number", "paid")).FirstErr() != nil)
	// Output:
	// 2 <nil>
	// true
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
		Balancer: kafka.NewSelector(route.KafkaGoFNV, kafka.SelectorConfig{}), // in place of &kafkago.Hash{}
	}

	msg := kafkago.Message{Key: []byte("1007")}
	fmt.Println(writer.Balancer.Balance(msg, 0, 1, 2, 3) == new(kafkago.Hash).Balance(msg, 0, 1, 2, 3))
	// Output: true
}
