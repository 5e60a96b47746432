package source

import (
	"context"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// boundsTimeout is how long a leader that does not answer holds up what the others have said.
const boundsTimeout = 2 * time.Second

// peers is [driver.Peers].
func (l *lease) peers(ctx context.Context, bounds bool) ([]driver.Peer, error) {
	ctx, cancel := context.WithTimeout(ctx, client.Timeout)
	defer cancel()
	name := l.owner.queue.Topic
	if bounds {
		// A partition that was added a moment ago may already hold what must come first.
		known := len(l.topics.Topic(name).Partitions)
		if err := l.topics.Refresh(ctx, name); err != nil {
			return nil, err
		}
		if len(l.topics.Topic(name).Partitions) != known {
			l.topics.refreshSoon()
		}
	}
	topic := l.topics.Topic(name)
	peers, ids := make([]driver.Peer, len(topic.Partitions)), make([]int32, len(topic.Partitions))
	for id := range peers {
		peers[id], ids[id] = driver.Peer{Queue: driver.Queue{Topic: name, ID: id}, Oldest: -1, Start: -1, End: -1}, int32(id)
	}
	var failure error
	err := l.commits.fetch(ctx, []kmsg.OffsetFetchRequestTopic{{Topic: name, Partitions: ids}}, func(_ string, id int32, s stored, err error) {
		if err != nil {
			failure = err
		} else if id >= 0 && int(id) < len(peers) && (s.TopicID == client.TopicID{} || s.TopicID == topic.ID) {
			peers[id].Oldest, peers[id].Routing = s.Offset(), s.Routing
		}
	})
	if err != nil {
		return nil, err
	}
	if bounds && failure == nil {
		l.addBounds(ctx, name, peers)
	}
	return peers, failure
}

func (l *lease) addBounds(ctx context.Context, topic string, peers []driver.Peer) {
	ctx, cancel := context.WithTimeout(ctx, boundsTimeout)
	defer cancel()
	// A partition that cannot be asked has -1, and is waited for.
	var starts []int64
	var asking sync.WaitGroup
	asking.Go(func() { starts, _ = l.topics.Offsets(ctx, topic, client.Oldest) })
	ends, _ := l.topics.Offsets(ctx, topic, client.Newest)
	asking.Wait()
	for id := range min(len(peers), len(starts), len(ends)) {
		peers[id].Start, peers[id].End = starts[id], ends[id]
	}
}
