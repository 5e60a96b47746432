package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/segmentio/kafka-go/sasl"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/admin"
	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// AdminConfig describes an [Admin]. Only Brokers is required.
type AdminConfig struct {
	// Brokers lists some of the cluster's brokers, as host:port.
	Brokers []string

	// TLS and SASL are for secure clusters.
	TLS  *tls.Config
	SASL sasl.Mechanism
	// ClientID is the name that brokers log and apply quotas to. Default "evenkeel".
	ClientID string
	// Dial replaces the plain TCP dialer.
	Dial DialFunc
}

// Admin reads where a cluster keeps its replicas, and creates partitions where a plan says. It never moves a replica:
// see [Reassignment]. It needs Kafka 2.4 or later, and is safe for concurrent use.
type Admin struct{ client admin.Client }

// NewAdmin checks the configuration. The Admin connects at the first call, and must be closed.
func NewAdmin(cfg AdminConfig) (*Admin, error) {
	c, err := client.New(client.Config{Brokers: cfg.Brokers, TLS: cfg.TLS, SASL: cfg.SASL, ClientID: cfg.ClientID, Dial: cfg.Dial})
	if err != nil {
		return nil, fmt.Errorf("kafka: AdminConfig.%w", err)
	}
	return &Admin{admin.Client{Client: c}}, nil
}

// Close closes the connections, and fails the calls that are under way.
func (a *Admin) Close() error {
	a.client.Close()
	return nil
}

// Cluster reads the brokers and the layout of every topic that the caller may describe, internal ones included.
func (a *Admin) Cluster(ctx context.Context) (*Cluster, error) {
	s, err := a.client.Snapshot(ctx)
	if err != nil {
		return nil, fmt.Errorf("kafka: read the cluster: %w", err)
	}
	return &Cluster{Brokers: s.Brokers, Down: s.Down, Topics: s.Topics, Moving: s.Moving, movesUnknown: s.MovesUnknown}, nil
}

// Sizes reads every live broker's log directories, for [Cluster.Sizes]. A partition's size is that of its largest
// replica there. It needs Describe on the cluster.
func (a *Admin) Sizes(ctx context.Context) (map[string][]int64, error) {
	sizes, err := a.client.Sizes(ctx)
	if err != nil {
		return nil, fmt.Errorf("kafka: read the partitions' sizes: %w", err)
	}
	return sizes, nil
}

// TopicPlan says where new partitions go. [Cluster.PlanTopic] and [Cluster.PlanPartitions] make one, and so can you,
// for example from [replica.Classic].
type TopicPlan struct {
	Topic string
	// FirstPartition is the id of Layout's first partition: 0 for a new topic, the present count when growing one.
	FirstPartition int
	// Layout has the same number of replicas for every partition.
	Layout replica.Layout
}

func (p TopicPlan) validate() error {
	if err := client.CheckTopicName(p.Topic); err != nil {
		return err
	}
	if len(p.Layout) == 0 {
		return errors.New("the plan has no partitions")
	}
	for i, ids := range p.Layout {
		if len(ids) != len(p.Layout[0]) {
			return fmt.Errorf("the plan has %d replicas in row %d but %d in row 0", len(ids), i, len(p.Layout[0]))
		}
	}
	return p.Layout.Validate()
}

// CreateTopic creates the planned topic with the given settings, such as min.insync.replicas, which may be nil. It
// returns once every live broker shows the topic. Kafka's refusals wrap a kafka-go Error, such as TopicAlreadyExists.
func (a *Admin) CreateTopic(ctx context.Context, plan TopicPlan, settings map[string]string) error {
	err := plan.validate()
	if err == nil && plan.FirstPartition != 0 {
		err = fmt.Errorf("the plan starts at partition %d, so it is for AddPartitions", plan.FirstPartition)
	}
	if err == nil {
		err = a.client.CreateTopic(ctx, plan.Topic, plan.Layout, settings)
	}
	if err != nil {
		return fmt.Errorf("kafka: create topic %.300q: %w", plan.Topic, err)
	}
	return nil
}

// AddPartitions grows a topic by the planned partitions, and returns once every live broker shows them. It refuses if
// the topic's size is no longer plan.FirstPartition.
func (a *Admin) AddPartitions(ctx context.Context, plan TopicPlan) error {
	err := plan.validate()
	if err == nil {
		err = a.client.AddPartitions(ctx, plan.Topic, plan.FirstPartition, plan.Layout)
	}
	if err != nil {
		return fmt.Errorf("kafka: add partitions to %.300q: %w", plan.Topic, err)
	}
	return nil
}
