// Command healthz shows a consumer that an orchestrator can probe and an operator can look into. /healthz fails while
// the broker is out of reach or the member is out of its group, and /queues lists each queue's lag and failing keys.
//
//	go run ./examples/healthz -brokers localhost:9092 -topic orders
//	curl localhost:8080/healthz localhost:8080/queues
//
// Its handler fails for messages whose value is "fail".
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

var (
	brokers = flag.String("brokers", "localhost:9092", "Kafka brokers, separated by commas")
	topic   = flag.String("topic", "orders", "the topic to consume")
	group   = flag.String("group", "healthz-example", "the consumer group")
	listen  = flag.String("listen", "localhost:8080", "the address to serve on")
)

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: []string{*brokers}, Group: *group, Topics: []string{*topic}})
	if err != nil {
		return err
	}
	defer source.Close()
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}
	return serve(ctx, source, listener)
}

func serve(ctx context.Context, source orderly.Source, listener net.Listener) error {
	var monitor orderly.Monitor
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := monitor.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("GET /queues", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		for _, queue := range monitor.Snapshot() {
			fmt.Fprintf(w, "%v: lag %d\n", queue.Queue, queue.Lag)
			for _, stuck := range queue.Failing {
				fmt.Fprintf(w, "  key %q at offset %d: %q\n", stuck.Key, stuck.Offset, stuck.Err)
			}
		}
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Print(err)
		}
	}()
	return orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{Monitor: &monitor})
}

func handle(_ context.Context, msg orderly.Message) error {
	if string(msg.Value) == "fail" {
		return errors.New("asked to fail")
	}
	return nil
}
