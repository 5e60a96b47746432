package wire

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// Any is [Client.Do] on whichever broker answers: the one that did last time, or else any that is known.
func (c *Client) Any(ctx context.Context, req kmsg.Request, resp kmsg.Response) error {
	c.mu.Lock()
	preferred := c.lastAny
	addresses := slices.AppendSeq(slices.Clone(c.cfg.Brokers), maps.Values(c.brokers))
	c.lastAny = "" // if it hangs until ctx ends, the next call must start elsewhere
	c.mu.Unlock()
	slices.Sort(addresses)
	addresses = slices.Compact(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	if i := slices.Index(addresses, preferred); i > 0 {
		addresses[0], addresses[i] = addresses[i], addresses[0]
	}
	var err error
	for _, address := range addresses {
		if err = c.Do(ctx, address, req, resp, 0, nil); err == nil {
			c.mu.Lock()
			c.lastAny = address
			c.mu.Unlock()
			return nil
		}
		if ctx.Err() != nil || Lasting(err) {
			break
		}
	}
	return err
}

// Leader is where a partition is served. Address is empty while it has no leader.
type Leader struct {
	Address string
	Epoch   int32
}

// Address joins a broker's host and port.
func Address(host string, port int32) string { return net.JoinHostPort(host, strconv.Itoa(int(port))) }

// A topic that was just created takes a moment to reach every broker.
const missingTopicGrace = 3 * time.Second

// Leaders returns each topic's partitions' leaders. A missing topic is a [Lasting] error, and is never created.
func (c *Client) Leaders(ctx context.Context, topics ...string) (map[string][]Leader, error) {
	pause := retry.New(20*time.Millisecond, 500*time.Millisecond)
	var missingSince time.Time
	for {
		leaders, err := c.leaders(ctx, topics)
		if !Is(err, kafkago.UnknownTopicOrPartition) {
			return leaders, err
		}
		if missingSince = cmp.Or(missingSince, time.Now()); time.Since(missingSince) > missingTopicGrace {
			return nil, lastingError{err}
		}
		if !pause.Wait(ctx) {
			return nil, err
		}
	}
}

func (c *Client) leaders(ctx context.Context, topics []string) (map[string][]Leader, error) {
	req, resp := kmsg.MetadataRequest{Version: 7}, kmsg.MetadataResponse{}
	for i := range topics {
		req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &topics[i]})
	}
	if err := c.Any(ctx, &req, &resp); err != nil {
		return nil, err
	}
	brokers := map[int32]string{}
	for _, b := range resp.Brokers {
		brokers[b.NodeID] = Address(b.Host, b.Port)
	}
	c.mu.Lock()
	c.brokers = brokers
	c.mu.Unlock()

	leaders := map[string][]Leader{}
	for _, t := range resp.Topics {
		name := *cmp.Or(t.Topic, new(string))
		if Is(Code(t.ErrorCode), kafkago.UnknownTopicOrPartition) {
			return nil, fmt.Errorf("topic %q does not exist: %w", name, Code(t.ErrorCode))
		} else if t.ErrorCode != 0 {
			return nil, fmt.Errorf("topic %q: %w", name, Code(t.ErrorCode))
		}
		partitions := make([]Leader, len(t.Partitions))
		for _, p := range t.Partitions {
			if p.Partition >= 0 && int(p.Partition) < len(partitions) {
				partitions[p.Partition] = Leader{brokers[p.Leader], p.LeaderEpoch}
			}
		}
		leaders[name] = partitions
	}
	return leaders, nil
}
