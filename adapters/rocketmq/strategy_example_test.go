package rocketmq_test

import (
	"fmt"
	"log"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/core/route"
)

func ExampleNewStrategy() {
	strategy, err := rocketmq.NewStrategy(allocate.Nearby(allocate.Stable()), rocketmq.StrategyConfig{Zone: "east"})
	if err != nil {
		log.Fatal(err)
	}
	west, err := rocketmq.NewStrategy(allocate.Nearby(allocate.Stable()), rocketmq.StrategyConfig{Zone: "west"})
	if err != nil {
		log.Fatal(err)
	}

	// This is the call that the client makes at each rebalance.
	queues := []*primitive.MessageQueue{{Topic: "orders", BrokerName: "east@a"}, {Topic: "orders", BrokerName: "west@b"}}
	members := []string{"10.0.0.1@" + west.NewInstance(), "10.0.0.2@" + strategy.NewInstance()}
	for _, queue := range strategy.Allocate("billing", members[1], queues, members) {
		fmt.Println(queue.BrokerName, queue.QueueId)
	}
	// Output: east@a 0
}

func ExampleStrategy_Option() {
	strategy, err := rocketmq.NewStrategy(allocate.Stable(), rocketmq.StrategyConfig{})
	if err != nil {
		log.Fatal(err)
	}
	c, err := consumer.NewPushConsumer(
		consumer.WithNameServer([]string{"127.0.0.1:9876"}),
		consumer.WithGroupName("billing"),
		strategy.Option(),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = c.Shutdown() }()
}

func ExampleNewSelector() {
	selector, err := rocketmq.NewSelector(route.Modulo, rocketmq.SelectorConfig{Layout: rocketmq.Layout{"broker-a": 2, "broker-b": 2}})
	if err != nil {
		log.Fatal(err)
	}

	// This is the call that the client makes for each send. Here broker-a is down.
	queues := []*primitive.MessageQueue{{BrokerName: "broker-b", QueueId: 0}, {BrokerName: "broker-b", QueueId: 1}}
	queue := selector.Select(primitive.NewMessage("orders", nil).WithShardingKey("1006"), queues, "")
	fmt.Println(queue.BrokerName, queue.QueueId)
	// Output: broker-b 0
}

func ExampleSelector_Option() {
	selector, err := rocketmq.NewSelector(route.JavaHash, rocketmq.SelectorConfig{Layout: rocketmq.Layout{"broker-a": 8, "broker-b": 8}})
	if err != nil {
		log.Fatal(err)
	}
	p, err := producer.NewDefaultProducer(
		producer.WithNameServer([]string{"127.0.0.1:9876"}),
		selector.Option(),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = p.Shutdown() }()
}
