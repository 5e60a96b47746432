package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// adminWait is how long the controller gets to make a change, and then the brokers to show it.
const adminWait = 30 * time.Second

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
type Admin struct{ client *wire.Client }

// NewAdmin checks the configuration. The Admin connects at the first call.
func NewAdmin(cfg AdminConfig) (*Admin, error) {
	brokers, err := wire.Addresses(cfg.Brokers)
	if err != nil {
		return nil, fmt.Errorf("kafka: AdminConfig.Brokers: %w", err)
	}
	return &Admin{wire.New(wire.Config{Brokers: brokers, TLS: cfg.TLS, SASL: cfg.SASL, ClientID: cfg.ClientID, Dial: cfg.Dial})}, nil
}

// Close closes the connections, and fails the calls that are under way.
func (a *Admin) Close() error {
	a.client.Close()
	return nil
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
	if err := checkTopicName(p.Topic); err != nil {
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
	if err := a.createTopic(ctx, plan, settings); err != nil {
		return fmt.Errorf("kafka: create topic %.300q: %w", plan.Topic, err)
	}
	return nil
}

func (a *Admin) createTopic(ctx context.Context, plan TopicPlan, settings map[string]string) error {
	if err := plan.validate(); err != nil {
		return err
	}
	if plan.FirstPartition != 0 {
		return fmt.Errorf("the plan starts at partition %d, so it is for AddPartitions", plan.FirstPartition)
	}
	topic := kmsg.CreateTopicsRequestTopic{Topic: plan.Topic, NumPartitions: -1, ReplicationFactor: -1}
	for p, ids := range plan.Layout {
		topic.ReplicaAssignment = append(topic.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: int32(p), Replicas: convertBrokerIDs[int32](ids)})
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: new(settings[name])})
	}
	view, err := a.metadata(ctx, plan.Topic)
	if err != nil {
		return err
	}
	req := kmsg.CreateTopicsRequest{Version: 4, TimeoutMillis: int32(adminWait.Milliseconds()), Topics: []kmsg.CreateTopicsRequestTopic{topic}}
	var resp kmsg.CreateTopicsResponse
	if err := a.askController(ctx, view, &req, &resp); err != nil {
		return err
	}
	for _, t := range resp.Topics {
		if err := adminRefusal(t.ErrorCode, t.ErrorMessage); err != nil {
			return err
		}
	}
	return a.awaitPlan(ctx, plan)
}

// AddPartitions grows a topic by the planned partitions, and returns once every live broker shows them. It refuses if
// the topic's size is no longer plan.FirstPartition.
//
// Growing a topic sends most keys to a different partition, so their order does not hold across the change.
func (a *Admin) AddPartitions(ctx context.Context, plan TopicPlan) error {
	if err := a.addPartitions(ctx, plan); err != nil {
		return fmt.Errorf("kafka: add partitions to %.300q: %w", plan.Topic, err)
	}
	return nil
}

func (a *Admin) addPartitions(ctx context.Context, plan TopicPlan) error {
	if err := plan.validate(); err != nil {
		return err
	}
	view, err := a.metadata(ctx, plan.Topic)
	if err != nil {
		return err
	}
	current, err := layoutInMetadata(view, plan.Topic)
	if err != nil {
		return err
	}
	if len(current) != plan.FirstPartition {
		return fmt.Errorf("the topic has %d partitions, but the plan is for one with %d", len(current), plan.FirstPartition)
	}
	topic := kmsg.CreatePartitionsRequestTopic{Topic: plan.Topic, Count: int32(len(current) + len(plan.Layout))}
	for _, ids := range plan.Layout {
		topic.Assignment = append(topic.Assignment, kmsg.CreatePartitionsRequestTopicAssignment{Replicas: convertBrokerIDs[int32](ids)})
	}
	req := kmsg.CreatePartitionsRequest{Version: 1, TimeoutMillis: int32(adminWait.Milliseconds()), Topics: []kmsg.CreatePartitionsRequestTopic{topic}}
	var resp kmsg.CreatePartitionsResponse
	if err := a.askController(ctx, view, &req, &resp); err != nil {
		return err
	}
	for _, t := range resp.Topics {
		if err := adminRefusal(t.ErrorCode, t.ErrorMessage); err != nil {
			return err
		}
	}
	return a.awaitPlan(ctx, plan)
}

// askController sends a request once: a change that was made but not acknowledged would fail its own retry.
func (a *Admin) askController(ctx context.Context, view *kmsg.MetadataResponse, req kmsg.Request, resp kmsg.Response) error {
	// Under KRaft every broker forwards to the controller, and ControllerID is just one of them. So if that one cannot
	// be reached, another may do.
	isController := func(b kmsg.MetadataResponseBroker) bool { return b.NodeID == view.ControllerID }
	brokers := slices.Clone(view.Brokers)
	if i := slices.IndexFunc(brokers, isController); i > 0 {
		brokers[0], brokers[i] = brokers[i], brokers[0]
	}
	err := errors.New("the cluster lists no live broker")
	for _, b := range brokers {
		if err = a.client.Do(ctx, wire.Address(b.Host, b.Port), req, resp, adminWait, nil); !wire.Unsent(err) {
			break
		}
	}
	return err
}

// awaitPlan waits for brokers to learn of a change, so that the next plan counts it whichever broker is asked.
func (a *Admin) awaitPlan(ctx context.Context, plan TopicPlan) error {
	ctx, cancel := context.WithTimeout(ctx, adminWait)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, 500*time.Millisecond); ; {
		err := a.showsPlan(ctx, plan)
		if err == nil {
			return nil
		}
		if wire.Lasting(err) || !pause.Wait(ctx) {
			return fmt.Errorf("the change was accepted, but is not seen everywhere yet: %w", errors.Join(err, ctx.Err()))
		}
	}
}

func (a *Admin) showsPlan(ctx context.Context, plan TopicPlan) error {
	view, err := a.metadata(ctx, plan.Topic)
	if err != nil {
		return err
	}
	for _, b := range view.Brokers {
		var own kmsg.MetadataResponse
		err := a.client.Do(ctx, wire.Address(b.Host, b.Port), adminMetadataRequest(plan.Topic), &own, 0, nil)
		if err != nil && ctx.Err() == nil {
			continue // a broker that cannot be asked cannot mislead the next plan either
		}
		if layout, _ := layoutInMetadata(&own, plan.Topic); len(layout) < plan.FirstPartition+len(plan.Layout) {
			return fmt.Errorf("broker %d shows %d partitions", b.NodeID, len(layout))
		}
	}
	return nil
}

// adminRefusal keeps the broker's own words, which name the setting or broker at fault.
func adminRefusal(code int16, message *string) error {
	if code == 0 || message == nil || *message == "" {
		return wire.Code(code)
	}
	return adminRefusalError{kafkago.Error(code), *message}
}

type adminRefusalError struct {
	code    kafkago.Error
	message string
}

func (e adminRefusalError) Error() string { return e.code.Title() + ": " + e.message }
func (e adminRefusalError) Unwrap() error { return e.code }

func convertBrokerIDs[To, From int | int32](ids []From) []To {
	converted := make([]To, len(ids))
	for i, id := range ids {
		converted[i] = To(id)
	}
	return converted
}
