package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// SinkConfig configures a [Sink].
type SinkConfig struct {
	// NameServers lists at least one host:port.
	NameServers []string
	Client      ClientConfig

	// Layout says where the queues of each topic are, unless Layouts names the topic. One of the two is required:
	// name servers omit a broker that is down, so a count taken from them could move keys.
	Layout  Layout
	Layouts map[string]Layout

	// MaxMessageSize is the brokers' setting of that name. Default 4 MiB.
	MaxMessageSize int
}

// Sink stores messages for an [orderly.Producer]. It is safe for concurrent use.
type Sink struct {
	cluster     cluster
	nameServers *remoting.NameServers // whose pool serves the brokers too
	layout      *queueLayout          // nil if only Layouts was given
	layouts     map[string]*queueLayout
	maxBytes    int

	routes *routeCache
}

var _ orderly.Sink = (*Sink)(nil)

var errSinkClosed = errors.New("the sink is closed")

// NewSink checks cfg. It does no I/O.
func NewSink(cfg SinkConfig) (*Sink, error) {
	cluster, err := newCluster(cfg.NameServers, cfg.Client)
	if err != nil {
		return nil, fmt.Errorf("rocketmq: SinkConfig.%w", err)
	}
	s := &Sink{cluster: cluster, layouts: map[string]*queueLayout{}, maxBytes: cfg.MaxMessageSize}
	if s.maxBytes == 0 {
		s.maxBytes = 4 << 20
	}
	const least, most = 1 << 10, 60 << 20 // a Source reads frames of up to 64 MiB
	if s.maxBytes < least || s.maxBytes > most {
		return nil, fmt.Errorf("rocketmq: SinkConfig.MaxMessageSize is %d; it must be from %d to %d", s.maxBytes, least, most)
	}
	if len(cfg.Layout) > 0 || len(cfg.Layouts) == 0 {
		if s.layout, err = newQueueLayout(cfg.Layout); err != nil {
			return nil, fmt.Errorf("rocketmq: SinkConfig.Layout: %w", err)
		}
	}
	for topic, layout := range cfg.Layouts {
		name, err := cluster.qualify(strings.TrimSpace(topic), maxTopicName)
		if err == nil {
			s.layouts[name], err = newQueueLayout(layout)
		}
		if err != nil {
			return nil, fmt.Errorf("rocketmq: SinkConfig.Layouts[%q]: %w", topic, err)
		}
	}
	s.nameServers = cluster.connect()
	s.routes = &routeCache{nameServers: s.nameServers, topics: map[string]*knownRoute{}}
	return s, nil
}

// Close ends the sink's connections. Close its producers first.
func (s *Sink) Close() error {
	s.nameServers.Pool.Close()
	s.routes.wait()
	return nil
}

// Traits implements [orderly.Sink].
func (s *Sink) Traits() driver.Traits {
	return driver.Traits{
		Selector:     route.JavaHash,
		MessageBytes: s.maxBytes,
		// With the properties that we add, a batch stays well within what the broker takes.
		BatchMessages: min(1024, s.maxBytes>>10),
		BatchBytes:    s.maxBytes / 8,
		NeedsID:       true,
		Check:         checkMessage,
	}
}

// resolve returns what brokers call the topic, and its layout.
func (s *Sink) resolve(topic string) (string, *queueLayout, error) {
	name, err := s.cluster.qualify(topic, maxTopicName)
	switch {
	case err != nil:
		return "", nil, err
	case s.layouts[name] != nil:
		return name, s.layouts[name], nil
	case s.layout == nil:
		return "", nil, errors.New("SinkConfig.Layouts does not name it, and there is no Layout")
	}
	return name, s.layout, nil
}

// Queues implements [orderly.Sink]. It returns the size of the topic's layout, or an error if a live broker
// contradicts that. A broker that is down still counts.
func (s *Sink) Queues(ctx context.Context, topic string) (int, error) {
	name, layout, err := s.resolve(topic)
	remedy := driver.GiveUp
	if err == nil {
		remedy, err = s.verify(ctx, name, layout)
	}
	if err != nil {
		if s.nameServers.Pool.Closed() {
			remedy, err = driver.GiveUp, errSinkClosed
		}
		return 0, &driver.SinkError{Err: fmt.Errorf("rocketmq: topic %.200q: %w", topic, err), Remedy: remedy}
	}
	return layout.size(), nil
}

func (s *Sink) verify(ctx context.Context, topic string, layout *queueLayout) (driver.Remedy, error) {
	// Asked first, so that a broker that starts in between is not taken for one that lacks the topic.
	masters, err := s.nameServers.Masters(ctx)
	if err != nil {
		return remedyFor(err), err
	}
	route, err := s.routes.lookUp(ctx, topic)
	if err != nil && !remoting.Refused(err, remoting.TopicNotExist) {
		return remedyFor(err), err
	}
	found, down := Layout{}, 0
	for broker, count := range layout.counts {
		if masters[broker] == "" {
			found[broker] = count
			down++
		}
	}
	if len(route) == 0 {
		if down == len(layout.counts) {
			return driver.Retry, fmt.Errorf("it has no route, and no broker of its layout is up; the name server knows %v", masters)
		}
		return driver.GiveUp, errors.New("it does not exist; create it first")
	}
	for broker, placement := range route {
		if placement.Writable || layout.counts[broker] > 0 {
			found[broker] = placement.WriteQueues
		}
		if count := layout.counts[broker]; placement.WriteQueues == count && placement.ReadQueues < count {
			return driver.GiveUp, fmt.Errorf("consumers read only %d of its %d queues on broker %q", placement.ReadQueues, count, broker)
		}
	}
	return driver.GiveUp, layout.check(found)
}

func remedyFor(err error) driver.Remedy {
	if remoting.Denied(err) {
		return driver.GiveUp
	}
	return driver.Retry
}

// Writer implements [orderly.Sink].
func (s *Sink) Writer(topic string, queue int) driver.Writer {
	name, layout, err := s.resolve(topic)
	if err == nil && (queue < 0 || queue >= layout.size()) {
		err = fmt.Errorf("its layout has no queue %d", queue)
	}
	if err != nil {
		return func(context.Context, driver.Batch) []driver.SinkError {
			return []driver.SinkError{{Err: fmt.Errorf("rocketmq: topic %.200q: %w", topic, err)}}
		}
	}
	at := layout.at(queue)
	return (&writer{sink: s, queue: remoting.Queue{Topic: name, BrokerName: at.broker, ID: at.id}}).write
}
