// Package admin sends the requests behind kafka.Admin.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/core/replica"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// The controller gets this long to make a change, and then the brokers to show it.
const (
	wait       = 30 * time.Second
	waitMillis = int32(wait / time.Millisecond)
)

// Client is safe for concurrent use.
type Client struct{ *client.Client }

// CreateTopic returns once every live broker shows the topic.
func (c Client) CreateTopic(ctx context.Context, name string, layout replica.Layout, settings map[string]string) error {
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: -1, ReplicationFactor: -1}
	for p, ids := range layout {
		topic.ReplicaAssignment = append(topic.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: int32(p), Replicas: convertIDs[int32](ids)})
	}
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: new(settings[key])})
	}
	view, err := metadata(ctx, c, name)
	if err != nil {
		return err
	}
	req := kmsg.CreateTopicsRequest{TimeoutMillis: waitMillis, Topics: []kmsg.CreateTopicsRequestTopic{topic}}
	resp, err := req.RequestWith(ctx, controller{c, view})
	if err != nil {
		return err
	}
	for _, t := range resp.Topics {
		if err := refusal(t.ErrorCode, t.ErrorMessage); err != nil {
			return err
		}
	}
	return c.awaitPartitions(ctx, name, len(layout))
}

// AddPartitions grows a topic that has the given number of partitions, and returns once every live broker shows them.
func (c Client) AddPartitions(ctx context.Context, name string, has int, layout replica.Layout) error {
	view, err := metadata(ctx, c, name)
	if err != nil {
		return err
	}
	current, err := findLayout(view, name)
	if err != nil {
		return err
	}
	if len(current) != has {
		return fmt.Errorf("the topic has %d partitions, but the plan is for one with %d", len(current), has)
	}
	topic := kmsg.CreatePartitionsRequestTopic{Topic: name, Count: int32(has + len(layout))}
	for _, ids := range layout {
		topic.Assignment = append(topic.Assignment, kmsg.CreatePartitionsRequestTopicAssignment{Replicas: convertIDs[int32](ids)})
	}
	req := kmsg.CreatePartitionsRequest{TimeoutMillis: waitMillis, Topics: []kmsg.CreatePartitionsRequestTopic{topic}}
	resp, err := req.RequestWith(ctx, controller{c, view})
	if err != nil {
		return err
	}
	for _, t := range resp.Topics {
		if err := refusal(t.ErrorCode, t.ErrorMessage); err != nil {
			return err
		}
	}
	return c.awaitPartitions(ctx, name, has+len(layout))
}

// controller sends a request once: a change that was made but not acknowledged would fail its own retry.
type controller struct {
	client Client
	view   *kmsg.MetadataResponse
}

func (c controller) Request(ctx context.Context, req kmsg.Request) (resp kmsg.Response, err error) {
	// Under KRaft every broker forwards to the controller, and ControllerID is just one of them. So if that one cannot
	// be reached, another may do.
	brokers := slices.Clone(c.view.Brokers)
	if i := slices.IndexFunc(brokers, func(b kmsg.MetadataResponseBroker) bool { return b.NodeID == c.view.ControllerID }); i > 0 {
		brokers[0], brokers[i] = brokers[i], brokers[0]
	}
	err = errors.New("the cluster lists no live broker")
	for _, b := range brokers {
		if resp, err = c.client.Broker(b.NodeID).Request(ctx, req); !unreachable(err) {
			break
		}
	}
	return resp, err
}

func unreachable(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}

// reader sends a request that changes nothing a second time if its connection had gone stale. It does not wait for a
// broker that cannot be reached.
type reader struct{ to kmsg.Requestor }

func (r reader) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	resp, err := r.to.Request(ctx, req)
	if err != nil && !unreachable(err) && ctx.Err() == nil {
		return r.to.Request(ctx, req)
	}
	return resp, err
}

// awaitPartitions waits for brokers to learn of a change, so that the next plan counts it whichever broker is asked.
func (c Client) awaitPartitions(ctx context.Context, topic string, partitions int) error {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	for pause := retry.New(10*time.Millisecond, 500*time.Millisecond); ; {
		err := c.showsPartitions(ctx, topic, partitions)
		if err == nil {
			return nil
		}
		if client.Lasting(err) || !pause.Wait(ctx) {
			return fmt.Errorf("the change was accepted, but is not seen everywhere yet: %w", errors.Join(err, ctx.Err()))
		}
	}
}

func (c Client) showsPartitions(ctx context.Context, topic string, partitions int) error {
	view, err := metadata(ctx, c, topic)
	if err != nil {
		return err
	}
	for _, b := range view.Brokers {
		own, err := metadata(ctx, c.Broker(b.NodeID), topic)
		if err != nil {
			if ctx.Err() != nil || client.Lasting(err) {
				return err
			}
			continue // a broker that cannot be asked cannot mislead the next plan either
		}
		if layout, _ := findLayout(own, topic); len(layout) < partitions {
			return fmt.Errorf("broker %d shows %d partitions", b.NodeID, len(layout))
		}
	}
	return nil
}

// refusal keeps the broker's own words, which name the setting or broker at fault.
func refusal(code int16, message *string) error {
	if code == 0 || text(message) == "" {
		return client.Code(code)
	}
	return refusalError{client.Code(code), kafkago.Error(code).Title() + ": " + *message}
}

type refusalError struct {
	code    error
	message string
}

func (e refusalError) Error() string { return e.message }
func (e refusalError) Unwrap() error { return e.code }

func text(s *string) string { return *cmp.Or(s, new(string)) }

func convertIDs[To, From int | int32](ids []From) []To {
	converted := make([]To, len(ids))
	for i, id := range ids {
		converted[i] = To(id)
	}
	return converted
}
