// Command sqlsink shows ConsumeBatches applying a stream of row changes to a SQL database: many rows in each
// transaction, each row's changes in order, and a change that can never be applied sent to a dead-letter topic.
//
//	go run .                                             # made-up changes, from a broker in memory
//	go run . -brokers localhost:9092 -db accounts.sqlite # the topic "accounts", until Ctrl-C
//
// A message's key is an account's id. Its value is {"owner": "...", "balance": 0}, or empty if the row was deleted.
// On Kafka, the topic and one of the same name with "-dead" added must exist.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strconv"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

type options struct{ brokers, topic, group, db string }

func main() {
	var opts options
	flag.StringVar(&opts.brokers, "brokers", "", "Kafka brokers, separated by commas (default: a broker in memory)")
	flag.StringVar(&opts.topic, "topic", "accounts", "the topic of changes")
	flag.StringVar(&opts.group, "group", "sqlsink", "the consumer group")
	flag.StringVar(&opts.db, "db", ":memory:", "the SQLite file")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, opts, os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, opts options, out io.Writer) error {
	if opts.brokers == "" {
		return runInMemory(ctx, opts, out)
	}
	if opts.db == ":memory:" {
		return errors.New("-brokers needs -db FILE, or the group would move past changes that are kept nowhere")
	}
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: []string{opts.brokers}})
	if err != nil {
		return err
	}
	defer sink.Close()
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: []string{opts.brokers}, Group: opts.group, Topics: []string{opts.topic}})
	if err != nil {
		return err
	}
	defer source.Close()
	return consume(ctx, source, sink, opts, out)
}

func consume(ctx context.Context, source orderly.Source, sink orderly.Sink, opts options, out io.Writer) error {
	table, err := openTable(ctx, opts.db)
	if err != nil {
		return fmt.Errorf("opening %s: %w", opts.db, err)
	}
	defer table.db.Close()
	producer, err := orderly.NewProducer(sink, orderly.ProducerConfig{})
	if err != nil {
		return err
	}
	// With no MaxAttempts, only a Permanent error makes a dead letter. While the database is down, changes wait.
	err = orderly.ConsumeBatches(ctx, source, table.apply, orderly.ConsumerConfig{
		DeadLetter: producer.DeadLetter(opts.topic + "-dead"),
	})
	ctx = context.WithoutCancel(ctx)
	return errors.Join(err, producer.Close(ctx), table.report(ctx, out))
}

// runInMemory sends 20 changes for each of 1,000 accounts, and among them one that is not JSON and one that the table refuses.
func runInMemory(ctx context.Context, opts options, out io.Writer) error {
	broker := orderlytest.NewBroker(opts.topic, opts.topic+"-dead")
	var changes []orderly.Message
	for i := range 20_000 {
		value := fmt.Appendf(nil, `{"owner": "owner-%d", "balance": %d}`, i%1000, i/1000+1)
		changes = append(changes, orderly.Message{Topic: opts.topic, Key: []byte(strconv.Itoa(i % 1000)), Value: value})
	}
	changes[5007].Value, changes[9042].Value = []byte("oops"), []byte(`{"owner": "owner-42", "balance": -1}`)
	if err := broker.Append(changes...); err != nil {
		return err
	}
	source := broker.NewSource(orderlytest.SourceConfig{Group: opts.group, Topics: []string{opts.topic}, StopAtEnd: true})
	if err := consume(ctx, source, broker.NewSink(orderlytest.SinkConfig{}), opts, out); err != nil {
		return err
	}
	for _, letter := range broker.Messages(opts.topic + "-dead") {
		cause, _ := letter.Header(orderly.HeaderDeadError)
		fmt.Fprintf(out, "dead letter for account %s: %s\n", letter.Key, cause)
	}
	return nil
}
