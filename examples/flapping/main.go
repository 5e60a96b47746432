// Command flapping shows how a dedup queue with damping spares a router from flapping reports. It needs no broker.
//
// An agent reports 1,000 applications, of which 20 flip between up and down 10 times a second. One controller pushes
// every report to its router; another puts the queue in between. The program prints what each router receives.
//
//	go run ./examples/flapping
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
	"time"

	"github.com/evenkeel/evenkeel/core/dedup"
)

func main() {
	length := flag.Duration("for", time.Minute, "how long the applications flap; Ctrl-C ends it early")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	_, err := play(ctx, os.Stdout, *length)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// play runs both controllers on the same reports.
func play(ctx context.Context, out io.Writer, length time.Duration) (outcome, error) {
	if length < tick {
		return outcome{}, fmt.Errorf("-for is %v; it must be at least %v", length, tick)
	}
	direct, damped := newRouter(), newRouter()

	queue, err := dedup.New[string, report](dedup.Config{Damping: &dedup.Damping{}})
	if err != nil {
		return outcome{}, err
	}
	// Run gets no Ctrl-C: Close ends it, once it has delivered what is pending.
	done := make(chan error, 1)
	go func() { done <- queue.Run(context.WithoutCancel(ctx), damped.push) }()

	checks := newAgent(func(app string, r report) error {
		return errors.Join(direct.push(ctx, app, r), queue.Add(ctx, app, r))
	})
	rows := newTimeline(out, direct, damped)
	err = checks.run(ctx, length, rows.print)
	queue.Close()
	if err := errors.Join(err, <-done); err != nil {
		return outcome{}, err
	}
	rows.print("Close")
	return summarize(out, checks, direct, damped), nil
}
