package wire

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// Any is [Client.Do] on whichever broker answers. Successive calls ask different brokers, because one that is cut off
// from the cluster goes on answering from what it last knew.
func (c *Client) Any(ctx context.Context, req kmsg.Request, resp kmsg.Response) (err error) {
	for _, address := range c.candidates() {
		if err = c.Do(ctx, address, req, resp, 0, nil); err == nil {
			return nil
		}
		c.mu.Lock()
		c.failed[address] = time.Now()
		c.mu.Unlock()
		if ctx.Err() != nil || Lasting(err) {
			break
		}
	}
	return err
}

const (
	// informants is how many brokers take turns. More would only cost connections.
	informants = 3
	// shunFor is how long a broker that failed is asked last: each try of a frozen one costs a timeout.
	shunFor = time.Minute
)

// candidates lists every broker, in the order in which to try them.
func (c *Client) candidates() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.failed, func(_ string, at time.Time) bool { return time.Since(at) > shunFor })
	// Each client has an order of its own, which spreads their load.
	spread := func(a, b string) int { return cmp.Compare(maphash.String(c.seed, a), maphash.String(c.seed, b)) }
	known := slices.SortedFunc(maps.Values(c.brokers), spread)
	all := known
	for _, seed := range slices.SortedFunc(slices.Values(c.cfg.Brokers), spread) {
		if !slices.Contains(known, seed) {
			all = append(all, seed)
		}
	}
	healthy := 0
	for _, address := range known {
		if c.failed[address].IsZero() {
			healthy++
		}
	}
	slices.SortStableFunc(all, func(a, b string) int { return c.failed[a].Compare(c.failed[b]) })
	if c.turn++; healthy > 0 {
		first := c.turn % min(healthy, informants)
		all[0], all[first] = all[first], all[0]
	}
	return all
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
	for answers := 1; ; answers++ {
		leaders, err := c.leaders(ctx, topics)
		if !Is(err, kafkago.UnknownTopicOrPartition) {
			return leaders, err
		}
		if missingSince = cmp.Or(missingSince, time.Now()); answers >= informants && time.Since(missingSince) > missingTopicGrace {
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
