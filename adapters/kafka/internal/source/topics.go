package source

import (
	"context"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// topicCheckEvery is how soon a group begins to read partitions that were added, or leaves a silent ex-leader.
const topicCheckEvery = 2 * time.Second

// topics follows the subscribed topics. franz-go's own view will not do: it keeps the partitions of a deleted topic.
type topics struct {
	*client.Metadata
	member *member
	stale  chan struct{}

	mu         sync.Mutex
	subscribed []string       // sorted
	planned    map[string]int // if this member leads, the partition counts that it has shared out
	firstIDs   map[string]client.TopicID
	gone       map[string]bool
	failure    error // of the last refresh
}

func newTopics(m *member) *topics {
	return &topics{
		Metadata: client.NewMetadata(m.cluster), member: m, stale: make(chan struct{}, 1),
		subscribed: m.cfg.Topics, firstIDs: map[string]client.TopicID{}, gone: map[string]bool{},
	}
}

// subscribe is called before each join, which also ends this member's turn as leader.
func (t *topics) subscribe(topics []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.subscribed, t.planned = slices.Clone(topics), nil
}

// refreshSoon asks for a refresh ahead of the next regular one.
func (t *topics) refreshSoon() { wake.Up(t.stale) }

func (t *topics) watch() {
	pause := retry.New(50*time.Millisecond, time.Second)
	tick := time.NewTicker(topicCheckEvery)
	defer tick.Stop()
	t.noteChanges()
	for alive := t.member.alive; alive.Err() == nil; {
		select {
		case <-t.stale:
		case <-tick.C:
			pause.Reset()
		case <-alive.Done():
			return
		}
		if err := t.refresh(alive); err != nil {
			t.member.report("looking up the topics", err)
		}
		t.member.fetcher.place()
		// Nobody else takes the errors that franz-go queues for a poll.
		t.member.group.client.PollFetches(nil) //nolint:staticcheck // franz-go's way to not wait
		pause.Wait(alive)
	}
}

// names lists this member's topics, and if it leads, the other members' too.
func (t *topics) names() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	names := slices.AppendSeq(slices.Clone(t.subscribed), maps.Keys(t.planned))
	slices.Sort(names)
	return slices.Compact(names)
}

// covered reports whether no topic has more partitions than are assigned.
func (t *topics) covered(assigned map[string]int) bool {
	return !slices.ContainsFunc(t.names(), func(name string) bool { return assigned[name] < len(t.partitions(name)) })
}

func (t *topics) refresh(ctx context.Context) error {
	err := t.Refresh(ctx, t.names()...)
	t.mu.Lock()
	t.failure = err
	t.mu.Unlock()
	if t.noteChanges() {
		t.member.log.Info("kafka: a topic's partition count has changed; rebalancing")
		t.member.group.client.ForceRebalance()
	}
	return err
}

// noteChanges reports whether the assignment that this member made no longer fits the topics.
func (t *topics) noteChanges() (outdated bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range t.subscribed {
		topic := t.Topic(name)
		if t.firstIDs[name] == (client.TopicID{}) {
			t.firstIDs[name] = topic.ID
		}
		if topic.Gone() && !t.gone[name] {
			t.member.log.Error("kafka: a subscribed topic has been deleted; it will be read again if it comes back", "topic", name)
		}
		t.gone[name] = topic.Gone()
	}
	for name, count := range t.planned {
		if len(t.partitions(name)) != count {
			t.planned = nil
			return true
		}
	}
	return false
}

func (t *topics) fault() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.failure
}

// partitions returns none for a topic that has been deleted.
func (t *topics) partitions(name string) []client.Partition {
	if topic := t.Topic(name); !topic.Gone() {
		return topic.Partitions
	}
	return nil
}

// plan returns the partitions for this member to share out as the leader.
func (t *topics) plan(names []string) (all []kafkago.Partition) {
	ctx, cancel := context.WithTimeout(t.member.alive, min(client.Timeout, t.member.cfg.SessionTimeout)/3)
	defer cancel()
	if t.Refresh(ctx, names...) != nil {
		t.refreshSoon() // the group must not wait for the answer; it rebalances again if that differs
	}
	planned := make(map[string]int, len(names))
	total := 0
	for _, name := range names {
		total += len(t.partitions(name))
	}
	all = make([]kafkago.Partition, 0, total)
	for _, name := range names {
		partitions := t.partitions(name)
		planned[name] = len(partitions)
		for id, p := range partitions {
			preferred := kafkago.Broker{ID: int(p.Preferred)}
			if rack, known := t.Rack(p.Preferred); known {
				preferred.Rack = rack
			}
			all = append(all, kafkago.Partition{Topic: name, ID: id, Replicas: []kafkago.Broker{preferred}})
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.planned = planned
	return all
}

// digest stands for the subscribed topics and their partition counts.
func (t *topics) digest() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	sum := crc32.NewIEEE()
	for _, name := range t.subscribed {
		topic := t.Topic(name)
		fmt.Fprintf(sum, "%s %x %d\n", name, topic.ID, len(topic.Partitions))
	}
	return max(sum.Sum32(), 1)
}

// replaced reports whether the member has seen another topic of this name.
func (t *topics) replaced(name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	first := t.firstIDs[name]
	return first != client.TopicID{} && first != t.Topic(name).ID
}

// removed reports whether the topic with this id is known to be no more.
func (t *topics) removed(name string, id client.TopicID) bool {
	topic := t.Topic(name)
	return topic.Gone() || topic.ID != id
}

func (t *topics) leader(queue driver.Queue) (client.Partition, error) {
	topic := t.Topic(queue.Topic)
	switch {
	case topic.Gone() || client.Lasting(topic.Err):
		return client.Partition{}, topic.Err
	case queue.ID >= len(topic.Partitions) || topic.Partitions[queue.ID].Leader < 0:
		t.refreshSoon()
		return client.Partition{}, fmt.Errorf("partition %v has no leader", queue)
	}
	return topic.Partitions[queue.ID], nil
}
