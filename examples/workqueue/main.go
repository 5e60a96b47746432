// Command workqueue shows how the prefetch decides who gets which job on RabbitMQ. It gives the same jobs to a slow and
// a fast worker, once for each way of setting the prefetch, and prints who handled what. It makes and removes its own
// queues.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/orderly"
)

type mode struct {
	name       string
	slow, fast rabbit.Prefetch
}

var modes = []mode{
	{"round robin", rabbit.RoundRobin, rabbit.RoundRobin},
	{"fair", rabbit.Fair, rabbit.Fair},
	{"2 and 4", 2, 4},
	{"adaptive", rabbit.Adaptive, rabbit.Adaptive},
}

type options struct {
	url        string
	jobs       int
	slow, fast time.Duration
}

func main() {
	var opts options
	flag.StringVar(&opts.url, "addr", "amqp://guest:guest@localhost:5672/", "the broker's URL")
	flag.IntVar(&opts.jobs, "jobs", 10, "how many jobs")
	flag.DurationVar(&opts.slow, "slow", 300*time.Millisecond, "how long a job takes the slow worker")
	flag.DurationVar(&opts.fast, "fast", 20*time.Millisecond, "how long a job takes the fast worker")
	flag.Parse()
	slog.SetLogLoggerLevel(slog.LevelWarn)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, opts, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "workqueue:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, opts options, out io.Writer) error {
	if opts.jobs < 1 {
		return fmt.Errorf("-jobs is %d; it must be at least 1", opts.jobs)
	}
	url := strings.TrimSpace(opts.url)
	if !strings.Contains(url, "://") {
		url = "amqp://" + url
	}
	// The client's own error would quote the URL, password and all.
	if _, err := amqp.ParseURI(url); err != nil {
		return errors.New("-addr is not a URL like amqp://user:password@host:5672/")
	}
	conn, err := amqp.Dial(url)
	if err != nil {
		return fmt.Errorf("connecting to RabbitMQ (see -addr): %w", err)
	}
	defer conn.Close()
	for _, m := range modes {
		r := &round{options: opts, conn: conn, queue: "evenkeel-workqueue-" + rand.Text()}
		if err := r.play(ctx, m); err != nil {
			return err
		}
		fmt.Fprintf(out, "%-11s  %6v  slow: %-24s  fast: %s\n", m.name, r.took.Round(10*time.Millisecond), list(r.bySlow), list(r.byFast))
	}
	return nil
}

func list(jobs []string) string {
	if len(jobs) > 12 {
		return fmt.Sprintf("%d jobs", len(jobs))
	}
	return fmt.Sprintf("%d jobs %v", len(jobs), jobs)
}

// round is one mode's turn.
type round struct {
	options
	conn  *amqp.Connection
	queue string

	handled        atomic.Int64
	finish         context.CancelFunc
	bySlow, byFast []string
	took           time.Duration
}

func (r *round) play(ctx context.Context, m mode) error {
	ch, err := r.conn.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	// An exclusive queue goes when its connection does.
	if _, err := ch.QueueDeclare(r.queue, false, false, true, false, nil); err != nil {
		return err
	}
	working, finish := context.WithCancel(ctx)
	defer finish()
	r.finish = finish
	group, working := errgroup.WithContext(working)
	group.Go(func() error { return r.work(working, m.slow, r.slow, &r.bySlow) })
	group.Go(func() error { return r.work(working, m.fast, r.fast, &r.byFast) })
	var began time.Time
	group.Go(func() error {
		err := r.awaitWorkers(working, ch)
		began = time.Now()
		for job := 1; job <= r.jobs && err == nil; job++ {
			err = ch.PublishWithContext(working, "", r.queue, false, false, amqp.Publishing{Body: []byte(strconv.Itoa(job))})
		}
		return err
	})
	err = group.Wait()
	r.took = time.Since(began)
	return errors.Join(err, ctx.Err())
}

func (r *round) work(ctx context.Context, prefetch rabbit.Prefetch, perJob time.Duration, done *[]string) error {
	queue, err := rabbit.NewWorkQueue(rabbit.WorkQueueConfig{Connection: r.conn, Queue: r.queue, Prefetch: prefetch})
	if err != nil {
		return err
	}
	defer queue.Close()
	return queue.Consume(ctx, func(_ context.Context, d amqp.Delivery) error {
		time.Sleep(perJob)
		*done = append(*done, string(d.Body))
		if r.handled.Add(1) == int64(r.jobs) {
			r.finish()
		}
		return nil
	}, orderly.ConsumerConfig{})
}

// awaitWorkers gives both workers an equal start.
func (r *round) awaitWorkers(ctx context.Context, ch *amqp.Channel) error {
	for ctx.Err() == nil {
		queue, err := ch.QueueDeclarePassive(r.queue, false, false, true, false, nil)
		if err != nil || queue.Consumers == 2 {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return ctx.Err()
}
