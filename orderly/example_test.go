package orderly_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/core/dedup"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

// A program gets its source and its sink from an adapter. The examples use a broker in memory.

// brokerWith returns a broker whose topic "orders" has the given steps of order 7.
func brokerWith(steps ...string) *orderlytest.Broker {
	broker := orderlytest.NewBroker("orders", "orders-dead")
	for _, step := range steps {
		orExit(broker.Append(orderly.Message{Topic: "orders", Key: []byte("7"), Value: []byte(step)}))
	}
	return broker
}

// sourceOf makes Consume return once all of the topic is handled.
func sourceOf(broker *orderlytest.Broker, topic string) orderly.Source {
	return broker.NewSource(orderlytest.SourceConfig{Group: "shop", Topics: []string{topic}, StopAtEnd: true})
}

func producerOf(broker *orderlytest.Broker) *orderly.Producer {
	producer, err := orderly.NewProducer(broker.NewSink(orderlytest.SinkConfig{}), orderly.ProducerConfig{})
	orExit(err)
	return producer
}

func printStep(_ context.Context, msg orderly.Message) error {
	fmt.Printf("order %s: %s\n", msg.Key, msg.Value)
	return nil
}

func orExit(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleConsume() {
	ctx, source := context.Background(), sourceOf(brokerWith("created", "paid"), "orders")
	orExit(orderly.Consume(ctx, source, func(ctx context.Context, msg orderly.Message) error {
		if string(msg.Value) == "created" && msg.Attempt == 1 {
			fmt.Println("not yet")
			return errors.New("the database is down")
		}
		return printStep(ctx, msg)
	}, orderly.ConsumerConfig{}))
	// Output:
	// not yet
	// order 7: created
	// order 7: paid
}

func ExampleConsumeBatches() {
	ctx, source := context.Background(), sourceOf(brokerWith("created", "paid", "shipped"), "orders")
	writeRows := func(_ context.Context, msgs []orderly.Message) error {
		fmt.Println("one transaction of", len(msgs))
		return nil
	}
	err := orderly.ConsumeBatches(ctx, source, func(ctx context.Context, msgs []orderly.Message) error {
		return writeRows(ctx, msgs) // all of them, or none
	}, orderly.ConsumerConfig{})
	orExit(err)
	// Output: one transaction of 3
}

func ExampleBatchError() {
	ctx, source := context.Background(), sourceOf(brokerWith("created", "paid", "shipped"), "orders")
	write := func(ctx context.Context, msg orderly.Message) error {
		if string(msg.Value) == "paid" && msg.Attempt == 1 {
			fmt.Println("paid failed")
			return errors.New("deadlock")
		}
		return printStep(ctx, msg)
	}
	orExit(orderly.ConsumeBatches(ctx, source, func(ctx context.Context, msgs []orderly.Message) error {
		for i, msg := range msgs {
			if err := write(ctx, msg); err != nil {
				return &orderly.BatchError{Index: i, Err: err}
			}
		}
		return nil
	}, orderly.ConsumerConfig{}))
	// Output:
	// order 7: created
	// paid failed
	// order 7: paid
	// order 7: shipped
}

func ExampleRetryAfter() {
	ctx, source := context.Background(), sourceOf(brokerWith("created"), "orders")
	throttled := true
	orExit(orderly.Consume(ctx, source, func(_ context.Context, msg orderly.Message) error {
		if fmt.Println("attempt", msg.Attempt); throttled {
			throttled = false
			return orderly.RetryAfter(errors.New("429 Too Many Requests"), 10*time.Millisecond)
		}
		return nil
	}, orderly.ConsumerConfig{}))
	// Output:
	// attempt 1
	// attempt 1
}

func ExampleProducer_DeadLetter() {
	ctx, broker := context.Background(), brokerWith("created", "???", "paid")
	source, producer := sourceOf(broker, "orders"), producerOf(broker)
	defer producer.Close(ctx)
	handle := func(ctx context.Context, msg orderly.Message) error {
		if strings.Contains(string(msg.Value), "?") {
			return orderly.Permanent(errors.New("no such step"))
		}
		return printStep(ctx, msg)
	}
	err := orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{
		HandlerTimeout: 5 * time.Second,
		DeadLetter:     producer.DeadLetter("orders-dead"),
	})
	orExit(err)
	for _, letter := range broker.Messages("orders-dead") {
		cause, _ := letter.Header(orderly.HeaderDeadError)
		fmt.Printf("dead letter %s: %s\n", letter.Value, cause)
	}
	// Output:
	// order 7: created
	// order 7: paid
	// dead letter ???: no such step
}

func ExampleRedrive() {
	ctx, broker := context.Background(), brokerWith("refunded")
	producer := producerOf(broker)
	defer producer.Close(ctx)
	orExit(orderly.Consume(ctx, sourceOf(broker, "orders"), func(context.Context, orderly.Message) error {
		return orderly.Permanent(errors.New("no such step"))
	}, orderly.ConsumerConfig{DeadLetter: producer.DeadLetter("orders-dead")}))

	// Later, with a handler that knows of refunds:
	deadLetters := sourceOf(broker, "orders-dead")
	handle := func(_ context.Context, msg orderly.Message) error {
		fmt.Printf("%s, from offset %d of %v\n", msg.Value, msg.Origin.Offset, msg.Queue())
		return nil
	}
	err := orderly.Consume(ctx, deadLetters, orderly.Redrive(handle), orderly.ConsumerConfig{})
	orExit(err)
	// Output: refunded, from offset 0 of orders/0
}

func ExampleSendError() {
	ctx, producer := context.Background(), producerOf(brokerWith())
	defer producer.Close(ctx)
	msgs := []orderly.Message{
		{Topic: "orders", Key: []byte("7"), Value: make([]byte, 2<<20)},
		{Topic: "orders", Key: []byte("7"), Value: []byte("paid")},
		{Topic: "orders", Key: []byte("8"), Value: []byte("paid")},
	}
	if failure, ok := errors.AsType[*orderly.SendError](producer.Send(ctx, msgs...)); ok {
		for i, result := range failure.Results {
			fmt.Printf("%s: %v (%v)\n", msgs[i].Key, result.Outcome, result.Err)
		}
	}
	// Output:
	// 7: not stored (orderly: the message is too large: its key, value and headers have 2097153 bytes, and the sink's limit is 1048576)
	// 7: not stored (orderly: an earlier message of the key failed)
	// 8: stored (<nil>)
}

func ExampleMonitor() {
	ctx, source := context.Background(), sourceOf(brokerWith("???", "paid"), "orders")
	var monitor orderly.Monitor
	var control orderly.Control
	done := make(chan error)
	go func() {
		done <- orderly.Consume(ctx, source, func(ctx context.Context, msg orderly.Message) error {
			if string(msg.Value) == "???" {
				return orderly.Permanent(errors.New("no such step"))
			}
			return printStep(ctx, msg)
		}, orderly.ConsumerConfig{Monitor: &monitor, Control: &control})
	}()
	for monitor.Totals().Failures == 0 || len(monitor.Snapshot()[0].Failing) == 0 {
		time.Sleep(time.Millisecond)
	}

	for _, queue := range monitor.Snapshot() {
		fmt.Printf("%v: lag %d\n", queue.Queue, queue.Lag)
		for _, stuck := range queue.Failing {
			fmt.Printf("key %q is stuck at offset %d: %v\n", stuck.Key, stuck.Offset, stuck.Err)
		}
	}
	err := control.Skip(orderly.Queue{Topic: "orders", ID: 0}, 0)
	orExit(errors.Join(err, <-done))
	// Output:
	// orders/0: lag 2
	// key "7" is stuck at offset 0: no such step
	// order 7: paid
}

func ExampleControl() {
	ctx, source := context.Background(), sourceOf(brokerWith("created", "paid"), "orders")
	var control orderly.Control
	control.Pause()
	time.AfterFunc(20*time.Millisecond, func() {
		fmt.Println("maintenance is over")
		control.Resume()
	})
	orExit(orderly.Consume(ctx, source, printStep, orderly.ConsumerConfig{
		Control: &control,
		Limiter: rate.NewLimiter(100, 1), // messages a second; SetLimit changes it at any time
	}))
	// Output:
	// maintenance is over
	// order 7: created
	// order 7: paid
}

func ExampleDraining() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	orExit(orderly.Consume(ctx, sourceOf(brokerWith("export"), "orders"), func(ctx context.Context, _ orderly.Message) error {
		stop() // as a deploy would, in the middle of a long job
		select {
		case <-orderly.Draining(ctx):
			fmt.Println("saving a checkpoint")
			return errors.New("to be continued by the queue's next owner")
		case <-time.After(time.Hour):
			return nil
		}
	}, orderly.ConsumerConfig{}))
	// Output: saving a checkpoint
}

func ExampleLatestConfig() {
	source, push := sourceOf(brokerWith("created", "paid", "shipped"), "orders"), printStep
	err := orderly.Consume(context.Background(), source, push, orderly.ConsumerConfig{
		Latest: &orderly.LatestConfig{Quiet: 100 * time.Millisecond, Damping: &dedup.Damping{}},
	})
	orExit(err)
	// Output: order 7: shipped
}
