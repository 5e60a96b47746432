package peer

import (
	"context"
	"fmt"
	"sync"

	"github.com/cespare/xxhash/v2"
	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"
)

const keyHeader = "evenkeel-key"

// KeyHeader returns the key that a rabbit.Sink, or a [RabbitSender], has given a message.
func KeyHeader(d *amqp.Delivery) string {
	key, _ := d.Headers[keyHeader].(string)
	return key
}

// ShardQueues names the queues of a topic's group that has the topic's name.
func ShardQueues(topic string, shards int) []string {
	names := make([]string, shards)
	for i := range names {
		names[i] = fmt.Sprintf("evenkeel:shard:%s:%[1]s:%d", topic, i)
	}
	return names
}

// subscribe has use read each queue on a channel of its own, until ctx ends.
func subscribe(ctx context.Context, url string, queues []string, prefetch int, use func(*amqp.Channel, <-chan amqp.Delivery)) error {
	conn, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer conn.Close()
	group, running := errgroup.WithContext(ctx)
	defer context.AfterFunc(running, func() { _ = conn.Close() })()
	for _, queue := range queues {
		group.Go(func() error {
			ch, err := conn.Channel()
			if err != nil {
				return err
			}
			if err := ch.Qos(prefetch, 0, false); err != nil {
				return err
			}
			deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
			if err != nil {
				return err
			}
			use(ch, deliveries)
			return amqp.ErrClosed // which is also what a failed ack comes to
		})
	}
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// RabbitLoop is one goroutine, with one ack for each fifth of the window.
func RabbitLoop(ctx context.Context, url, queue string, prefetch int, handle func(amqp.Delivery)) error {
	batch := uint64(max(prefetch/5, 1))
	return subscribe(ctx, url, []string{queue}, prefetch, func(_ *amqp.Channel, deliveries <-chan amqp.Delivery) {
		for d := range deliveries {
			if ctx.Err() != nil {
				return
			}
			if handle(d); d.DeliveryTag%batch == 0 {
				_ = d.Ack(true)
			}
		}
	})
}

// RabbitLanes hashes each queue's keys over its share of the workers, whose buffers never fill.
func RabbitLanes(ctx context.Context, url string, queues []string, size Size, key func(*amqp.Delivery) string, handle func([]*amqp.Delivery)) error {
	return subscribe(ctx, url, queues, size.Buffer, func(ch *amqp.Channel, deliveries <-chan amqp.Delivery) {
		acks := &prefixAcker{ch: ch, done: make([]bool, size.Buffer), every: uint64(max(size.Buffer/16, 1))}
		lanes := make([]chan *amqp.Delivery, max(size.Workers/len(queues), 1))
		var running sync.WaitGroup
		defer running.Wait()
		for i := range lanes {
			lanes[i] = make(chan *amqp.Delivery, size.Buffer)
			defer close(lanes[i])
			running.Go(func() { runLane(lanes[i], size.Batch, handle, acks) })
		}
		for d := range deliveries {
			lanes[xxhash.Sum64String(key(&d))%uint64(len(lanes))] <- &d
		}
	})
}

func runLane(lane chan *amqp.Delivery, batchSize int, handle func([]*amqp.Delivery), acks *prefixAcker) {
	var batch []*amqp.Delivery
	for d := range lane {
		if batch = append(batch, d); len(batch) == batchSize || len(lane) == 0 {
			handle(batch)
			acks.finish(batch)
			clear(batch)
			batch = batch[:0]
		}
	}
}

// prefixAcker acks the finished prefix with one frame, each time that it has grown enough.
type prefixAcker struct {
	ch    *amqp.Channel
	every uint64

	mu              sync.Mutex
	done            []bool // a ring, by tag
	finished, acked uint64
}

func (a *prefixAcker) finish(batch []*amqp.Delivery) {
	a.mu.Lock()
	defer a.mu.Unlock()
	size := uint64(len(a.done))
	for _, d := range batch {
		a.done[d.DeliveryTag%size] = true
	}
	for a.done[(a.finished+1)%size] {
		a.finished++
		a.done[a.finished%size] = false
	}
	if a.finished-a.acked >= a.every {
		a.acked = a.finished
		_ = a.ch.Ack(a.acked, true)
	}
}
