package rocketmq

import (
	"cmp"
	"context"
	"fmt"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/sink"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SinkConfig configures a [Sink].
type SinkConfig struct {
	// NameServers lists at least one host:port.
	NameServers []string
	Client      ClientConfig

	// Layout says which queues of each topic are used, unless Layouts names the topic. One of the two is required:
	// name servers omit a broker that is down, so a count taken from them could move keys. A topic may have more.
	Layout  Layout
	Layouts map[string]Layout
	// PreviousLayouts names, for each topic whose layout this deploy changes, the one that it had. Keys then stay in
	// order although they move. Remove a topic once every producer has the new layout and every group has caught up.
	PreviousLayouts map[string]Layout

	// MaxMessageSize is the brokers' setting of that name. Default 4 MiB.
	MaxMessageSize int
}

// Sink stores messages for an [orderly.Producer]. It is safe for concurrent use.
type Sink struct{ inner *sink.Sink }

var _ driver.GrowingSink = (*Sink)(nil)

// NewSink checks cfg. It does no I/O.
func NewSink(cfg SinkConfig) (*Sink, error) {
	checked, err := cfg.check()
	if err != nil {
		return nil, fmt.Errorf("rocketmq: SinkConfig.%w", err)
	}
	return &Sink{sink.New(checked)}, nil
}

func (c SinkConfig) check() (checked sink.Config, err error) {
	if checked.Cluster, err = c.Client.check(c.NameServers); err != nil {
		return checked, err
	}
	const least, most = 1 << 10, 60 << 20 // a Source reads frames of up to 64 MiB
	if checked.MaxBytes = cmp.Or(c.MaxMessageSize, 4<<20); checked.MaxBytes < least || checked.MaxBytes > most {
		return checked, fmt.Errorf("MaxMessageSize is %d; it must be from %d to %d", checked.MaxBytes, least, most)
	}
	qualify := func(topic string) (string, error) { return checked.Cluster.Qualify(topic, cluster.MaxTopicName) }
	if checked.Layouts, err = cluster.NewLayouts("Layout", c.Layout, "Layouts", c.Layouts, qualify); err != nil {
		return checked, err
	}
	if len(c.PreviousLayouts) > 0 {
		checked.Previous, err = cluster.NewLayouts("", nil, "PreviousLayouts", c.PreviousLayouts, qualify)
	}
	return checked, err
}

// Close ends the sink's connections. Close its producers first.
func (s *Sink) Close() error {
	s.inner.Close()
	return nil
}

// Traits implements [orderly.Sink].
func (s *Sink) Traits() driver.Traits { return s.inner.Traits() }

// Queues implements [orderly.Sink]. It returns the size of the topic's layout, or an error if a live broker lacks
// some of those queues. A broker that is down still counts.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	return s.inner.Queues(ctx, topic)
}

// Writer implements [orderly.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer { return s.inner.Writer(topic, queue) }

// Growth implements [driver.GrowingSink].
func (s *Sink) Growth(topic string) driver.Growth { return s.inner.Growth(topic) }

// Written implements [driver.GrowingSink].
func (s *Sink) Written(ctx context.Context, topic string) (int64, error) {
	return s.inner.Written(ctx, topic)
}
