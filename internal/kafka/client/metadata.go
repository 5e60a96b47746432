package client

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// TopicID tells a topic from an earlier one of the same name. It is zero before Kafka 2.8.
type TopicID = [16]byte

// Topic is a topic as last seen. It never changes.
type Topic struct {
	ID         TopicID
	Partitions []Partition
	// Err is why the last look-up failed for this topic. The other fields are then those of the look-up before.
	Err error

	misses int // answers in a row that said that it does not exist
	// earlier is the topic that this one replaced. It is believed again only after several answers in a row.
	earlier        TopicID
	earlierAnswers int
}

// enoughAnswers outvotes one broker that is cut off.
const enoughAnswers = 3

// Gone reports whether several answers in a row have said that the topic does not exist.
func (t Topic) Gone() bool { return t.misses >= enoughAnswers }

// Partition is where a partition is served.
type Partition struct {
	Leader    int32 // negative while it has none
	Epoch     int32
	Preferred int32 // its first replica
}

// Metadata remembers where partitions are. One answer cannot take it back to an earlier leader or an earlier topic of the
// same name, because a broker that is cut off from its cluster goes on answering from what it last knew.
type Metadata struct {
	client *Client

	mu     sync.Mutex
	topics map[string]Topic
	racks  map[int32]string // outlasts a broker that is down, which answers leave out
}

// NewMetadata returns an empty Metadata. It never asks for a topic to be created.
func NewMetadata(client *Client) *Metadata {
	return &Metadata{client: client, topics: map[string]Topic{}, racks: map[int32]string{}}
}

// Topic returns the zero Topic for one that has not been looked up.
func (m *Metadata) Topic(name string) Topic {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.topics[name]
}

// Rack returns a broker's rack, and whether the broker has been seen.
func (m *Metadata) Rack(broker int32) (rack string, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	rack, known = m.racks[broker]
	return rack, known
}

// SpellRack returns zone as the brokers of that rack spell it, since they compare it exactly.
func (m *Metadata) SpellRack(zone string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, rack := range m.racks {
		if strings.EqualFold(strings.TrimSpace(rack), zone) {
			return rack
		}
	}
	return zone
}

// Refresh looks the topics up. Successive calls ask different brokers. A fault of one topic goes in its Err.
func (m *Metadata) Refresh(ctx context.Context, topics ...string) error {
	req := kmsg.MetadataRequest{Topics: make([]kmsg.MetadataRequestTopic, len(topics))}
	for i := range topics {
		req.Topics[i].Topic = &topics[i]
	}
	resp, err := m.ask(ctx, req)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, b := range resp.Brokers {
		m.racks[b.NodeID] = *cmp.Or(b.Rack, new(string))
	}
	for i := range resp.Topics {
		if answer := &resp.Topics[i]; answer.Topic != nil {
			m.merge(*answer.Topic, answer)
		}
	}
	return nil
}

// ask turns to further brokers while the first is silent, and returns the first outcome. Otherwise one broker that hangs
// would hold up the partitions of all the others.
func (m *Metadata) ask(ctx context.Context, req kmsg.MetadataRequest) (*kmsg.MetadataResponse, error) {
	const most, hedgeAfter = 4, 300 * time.Millisecond
	type outcome struct {
		resp *kmsg.MetadataResponse
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	outcomes := make(chan outcome, most)
	for asked := 1; ; asked++ {
		go func(own kmsg.MetadataRequest) {
			resp, err := own.RequestWith(ctx, m.client)
			outcomes <- outcome{resp, err}
		}(req)
		var silent <-chan time.Time
		if asked < most {
			silent = time.After(time.Duration(asked) * hedgeAfter)
		}
		select {
		case first := <-outcomes:
			return first.resp, first.err
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-silent:
		}
	}
}

func (m *Metadata) merge(name string, answer *kmsg.MetadataResponseTopic) {
	old := m.topics[name]
	if err := Code(answer.ErrorCode); err != nil {
		if old.Err = fmt.Errorf("topic %q: %w", name, err); Is(err, kafkago.UnknownTopicOrPartition) {
			old.Err = fmt.Errorf("topic %q does not exist: %w", name, err)
			old.misses++
		}
		m.topics[name] = old
		return
	}
	topic := Topic{ID: cmp.Or(answer.TopicID, old.ID), earlier: old.earlier, Partitions: make([]Partition, len(answer.Partitions))}
	for _, p := range answer.Partitions {
		if p.Partition >= 0 && int(p.Partition) < len(topic.Partitions) && len(p.Replicas) > 0 {
			topic.Partitions[p.Partition] = Partition{p.Leader, p.LeaderEpoch, p.Replicas[0]}
		}
	}
	switch {
	case old.ID == TopicID{}: // nothing shows that it is the same topic
	case old.earlier == topic.ID && old.earlierAnswers+1 < enoughAnswers:
		topic = old
		topic.earlierAnswers++
	case old.ID != topic.ID:
		topic.earlier = old.ID
	default:
		for i, p := range old.Partitions {
			if i == len(topic.Partitions) {
				topic.Partitions = append(topic.Partitions, p)
			} else if p.Epoch > topic.Partitions[i].Epoch {
				topic.Partitions[i] = p
			}
		}
	}
	m.topics[name] = topic
}

// A topic that was just created takes a moment to reach every broker.
const missingTopicGrace = 3 * time.Second

// Require is Refresh, but fails if any of the topics does. A topic that stays missing is a [Lasting] error.
func (m *Metadata) Require(ctx context.Context, topics ...string) error {
	pause := retry.New(20*time.Millisecond, 500*time.Millisecond)
	var missingSince time.Time
	for answers := 1; ; answers++ {
		err := m.Refresh(ctx, topics...)
		for _, name := range topics {
			topic := m.Topic(name)
			if err = cmp.Or(err, topic.Err); err == nil && len(topic.Partitions) == 0 {
				err = fmt.Errorf("topic %q: %w", name, ErrNoAnswer)
			}
		}
		if !Is(err, kafkago.UnknownTopicOrPartition) {
			return err
		}
		missingSince = cmp.Or(missingSince, time.Now())
		if answers >= enoughAnswers && time.Since(missingSince) > missingTopicGrace {
			return retry.Final(err)
		}
		if !pause.Wait(ctx) {
			return err
		}
	}
}
