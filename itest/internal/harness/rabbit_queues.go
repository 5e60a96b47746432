package harness

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// RabbitQueuesAt returns the harness for a QueueSource on queues that a plain amqp091 client declares and publishes to.
// A topic is a direct exchange, with queues of each group bound by their numbers.
func RabbitQueuesAt(brokers []string, queueType rabbit.QueueType, singleActive bool) conformance.Harness {
	var sizes sync.Map // of topics
	names := func(topic, group string) []string {
		size, _ := sizes.LoadOrStore(topic, 1)
		var names []string
		for id := range size.(int) {
			names = append(names, fmt.Sprintf("%s.%s.%d", topic, group, id))
		}
		return names
	}
	sources := func(timeout time.Duration) SourceFunc {
		return func(via *proxy.Network, group, topic string) (conformance.Source, error) {
			queues := names(topic, group)
			source, err := rabbit.NewQueueSource(rabbit.QueueSourceConfig{
				Brokers: brokers, Client: rabbitClient(via, timeout), Queues: queues, Key: rabbit.KeyFromHeader(plainKeyHeader),
				Group: group + topic, HeartbeatTimeout: timeout, HeartbeatInterval: Session / 10, WarmUp: 500 * time.Millisecond,
			})
			return asTopic{source, topic, queues}, err
		}
	}
	return conformance.Harness{
		CreateTopic: func(ctx context.Context, topic string, queues int, groups []string) (err error) {
			sizes.Store(topic, queues)
			args := amqp.Table{amqp.QueueTypeArg: string(queueType), amqp.SingleActiveConsumerArg: singleActive}
			if queueType == rabbit.Quorum {
				args["x-delivery-limit"] = 1000
			}
			for _, group := range groups {
				// A busy broker may let the forming of a quorum queue time out.
				_, groupErr := backoff.Retry(ctx, func() (bool, error) {
					return true, declarePlain(brokers[0], topic, names(topic, group), args)
				}, backoff.WithMaxTries(4))
				err = errors.Join(err, groupErr)
			}
			return err
		},
		NewSink: func(_ *proxy.Network, queues int) (conformance.Sink, error) {
			return newPlainPublisher(brokers[0], queues)
		},
		NewSource:            sources(Session),
		NewLongSessionSource: sources(LongSession),
		LosesLastAcks:        queueType != rabbit.Classic,
		SavesGaps:            true,
		Outage:               2 * Session,
		SourceOnly:           true,
		Session:              Session,
	}
}

func declarePlain(url, exchange string, queues []string, args amqp.Table) error {
	p, err := newPlainPublisher(url, len(queues))
	if err != nil {
		return err
	}
	err = p.ch.ExchangeDeclare(exchange, amqp.ExchangeDirect, true, false, false, false, nil)
	for id, name := range queues {
		_, declareErr := p.ch.QueueDeclare(name, true, false, false, false, args)
		err = errors.Join(err, declareErr, p.ch.QueueBind(name, strconv.Itoa(id), exchange, false, nil))
	}
	return errors.Join(err, p.Close())
}

// asTopic names a source's queues as the numbered queues of one topic, which is what the suite expects.
type asTopic struct {
	*rabbit.QueueSource
	topic  string
	queues []string
}

func (s asTopic) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(lease driver.Lease) {
		id, fetch := slices.Index(s.queues, lease.Queue.Topic), lease.Fetch
		lease.Queue = driver.Queue{Topic: s.topic, ID: id}
		lease.Fetch = func(ctx context.Context) (driver.Fetched, error) {
			fetched, err := fetch(ctx)
			for i := range fetched.Messages {
				fetched.Messages[i].Topic, fetched.Messages[i].Origin.Queue = s.topic, id
			}
			return fetched, err
		}
		serve(lease)
	}
	return s.QueueSource.Run(ctx, host)
}

const plainKeyHeader = "entity"

// plainPublisher stands in for a program that knows nothing of this library.
type plainPublisher struct {
	*amqp.Connection
	ch     *amqp.Channel
	queues int
}

func newPlainPublisher(url string, queues int) (*plainPublisher, error) {
	conn, err := amqp.DialConfig(url, amqp.Config{Heartbeat: time.Minute})
	if err != nil {
		return nil, err
	}
	ch, err := conn.Channel()
	if err == nil {
		err = ch.Confirm(false)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &plainPublisher{conn, ch, queues}, nil
}

func (p *plainPublisher) Traits() driver.Traits {
	return driver.Traits{Selector: route.Murmur2, MessageBytes: 1 << 20, BatchMessages: 256, BatchBytes: 1 << 20}
}

func (p *plainPublisher) Queues(context.Context, string) (int, error) { return p.queues, nil }

func (p *plainPublisher) Writer(topic string, queue int) driver.Writer {
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		var confirms []*amqp.DeferredConfirmation
		for _, msg := range batch.Messages {
			headers := amqp.Table{plainKeyHeader: msg.Key}
			for _, h := range msg.Headers {
				headers[h.Key] = h.Value
			}
			confirm, err := p.ch.PublishWithDeferredConfirm(topic, strconv.Itoa(queue), false, false,
				amqp.Publishing{Headers: headers, DeliveryMode: amqp.Persistent, Timestamp: msg.Time, Body: msg.Value})
			if err != nil {
				return []driver.SinkError{{Err: err, MaybeStored: true}}
			}
			confirms = append(confirms, confirm)
		}
		for _, confirm := range confirms {
			if stored, err := confirm.WaitContext(ctx); !stored {
				return []driver.SinkError{{Err: errors.Join(errors.New("not confirmed"), err), MaybeStored: true}}
			}
		}
		return nil
	}
}
