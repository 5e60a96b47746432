//go:build containers

// Package rabbit_test runs the RabbitMQ adapter against a real broker.
package rabbit_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

const user, password = "app", "s3cret-of-the-app"

var (
	image  = flag.String("rabbitmq-image", "", "the broker's image, such as evenkeel-itest/rabbitmq-3.13.7")
	broker *itest.RabbitMQ
)

func TestMain(m *testing.M) {
	// The tests mostly wait, so the number of cores is no guide. The command line still overrides this.
	_ = flag.Set("test.parallel", "12")
	flag.Parse()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	broker, err = itest.StartRabbitMQ(ctx, itest.RabbitMQConfig{
		Image: *image, TLS: true, Plugins: []string{"rabbitmq_consistent_hash_exchange"},
		Credentials: itest.Credentials{User: user, Password: password},
		Settings:    map[string]string{"max_message_size": "16777216"}, // the default from 4.0 on
	})
	if err != nil {
		return err
	}
	defer broker.Close()
	if err := itest.RequireLoopback(broker.URL(), broker.SecureURL()); err != nil {
		return err
	}
	before := goleak.IgnoreCurrent()
	if m.Run() != 0 {
		return fmt.Errorf("tests failed")
	}
	return goleak.Find(before, goleak.IgnoreAnyFunction("net/http.(*persistConn).readLoop"), goleak.IgnoreAnyFunction("net/http.(*persistConn).writeLoop"))
}

// The cases all run at once and saturate the broker, so no other test runs beside them. Those on delivery limits and
// windows need a broker that answers within seconds.
func TestConformance(t *testing.T) {
	t.Run("Source", func(t *testing.T) {
		onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
			conformance.Run(t, harness.RabbitAt(broker.URLs(), kind))
		})
	})
	// The quorum queues have a single active consumer, and the classic ones do not.
	t.Run("QueueSource", func(t *testing.T) {
		onBothTypes(t, func(t *testing.T, kind rabbit.QueueType) {
			conformance.Run(t, harness.RabbitQueuesAt(broker.URLs(), kind, kind == rabbit.Quorum))
		})
	})
}
