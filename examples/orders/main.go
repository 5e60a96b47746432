// Command orders shows order per key on any of the three brokers. It sends each order's three steps to four queues, by
// order id modulo 4, and has two consumers handle them. It prints who handled what, and checks that every order's steps
// were handled once and in turn.
//
// With no flags it uses the Kafka adapter on a broker that runs inside the process; -broker and -addr name a real one.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
)

const queues = 4

// cluster is a broker with a new topic on it.
type cluster struct {
	newSink   func() (sink, error)
	newSource func() (source, error)
	// close removes the topic.
	close func() error
}

type sink interface {
	orderly.Sink
	io.Closer
}

type source interface {
	orderly.Source
	io.Closer
}

// brokers has, for each -broker, a function that makes a topic of four queues for a group of the same name.
var brokers = map[string]func(ctx context.Context, addr, topic string) (cluster, error){
	"kafka":    openKafka,
	"rabbitmq": openRabbit,
	"rocketmq": openRocketMQ,
}

type options struct {
	broker, addr string
	orders       int
	work         time.Duration
}

func main() {
	var opts options
	flag.StringVar(&opts.broker, "broker", "kafka", "one of "+brokerNames())
	flag.StringVar(&opts.addr, "addr", "", "a real broker's address, on which a topic is made and removed (default: an embedded Kafka)")
	flag.IntVar(&opts.orders, "orders", 10, "how many orders; past 100, progress is shown instead of each step")
	flag.DurationVar(&opts.work, "work", time.Millisecond, "how long one step takes")
	flag.Parse()
	slog.SetLogLoggerLevel(slog.LevelWarn)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, opts, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(1)
	}
}

func brokerNames() string { return strings.Join(slices.Sorted(maps.Keys(brokers)), ", ") }

func run(ctx context.Context, opts options, out io.Writer) (err error) {
	open, known := brokers[strings.ToLower(strings.TrimSpace(opts.broker))]
	if !known {
		return fmt.Errorf("-broker is %q; use one of %s", opts.broker, brokerNames())
	}
	if opts.orders < 1 {
		return fmt.Errorf("-orders is %d; it must be at least 1", opts.orders)
	}
	topic := fmt.Sprintf("evenkeel-orders-%d", time.Now().UnixNano())
	c, err := open(ctx, strings.TrimSpace(opts.addr), topic)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.close()) }()
	s := &shop{options: opts, cluster: c, topic: topic, out: out}
	return s.run(ctx)
}
