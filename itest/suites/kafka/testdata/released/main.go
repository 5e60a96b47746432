// This is a group member for the upgrade test, which builds it inside a copy of the released code.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

func main() {
	broker, topic, path := os.Args[1], os.Args[2], os.Args[3]
	journal, err := ordercheck.OpenJournal(path)
	if err != nil {
		log.Fatal(err)
	}
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: []string{broker}, Group: topic, Topics: []string{topic}})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	err = orderly.Consume(ctx, source, func(_ context.Context, m orderly.Message) error {
		if string(m.Key) == "stuck" {
			return errors.New("stuck")
		}
		event := ordercheck.Event{Step: ordercheck.Began, Owner: os.Getpid(), Key: string(m.Key), Seq: ordercheck.Seq(m.Value)}
		err := journal.Record(event)
		event.Step = ordercheck.Succeeded
		return errors.Join(err, journal.Record(event))
	}, orderly.ConsumerConfig{})
	if err != nil {
		log.Fatal(err)
	}
}
