package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	// The first pause lets the join arrive, so that the group is not seen as it was before.
	balancerFirstPause   = 100 * time.Millisecond
	balancerLongestPause = time.Second
	// Four times kafka-go's default rebalance timeout. It also bounds the life of a watch that nobody closes.
	balancerWatchLimit = 2 * time.Minute
)

// balancerWatcher learns the outcome of each join from DescribeGroups. It has to
// ask while the group is stable: brokers hide assignments during a rebalance.
type balancerWatcher struct {
	balancer *Balancer
	cfg      BalancerConfig // Group is filled in once found, by the one running watch

	mu     sync.Mutex
	stop   func() // ends the running watch and waits for it
	closed bool
}

func newBalancerWatcher(balancer *Balancer, cfg BalancerConfig) (*balancerWatcher, error) {
	for _, broker := range cfg.Brokers {
		if _, _, err := net.SplitHostPort(broker); err != nil {
			return nil, fmt.Errorf("BalancerConfig.Brokers: %w", err)
		}
	}
	return &balancerWatcher{balancer: balancer, cfg: cfg, stop: func() {}}, nil
}

// restart watches for the join that is about to be sent, and returns the token that it must carry.
func (w *balancerWatcher) restart() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stop()
	if w.closed {
		return 0
	}
	token := rand.Uint64() | 1
	ctx, cancel := context.WithTimeout(context.Background(), balancerWatchLimit)
	var running sync.WaitGroup
	running.Go(func() {
		defer cancel()
		w.watch(ctx, token)
	})
	w.stop = func() {
		cancel()
		running.Wait()
	}
	return token
}

func (w *balancerWatcher) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.stop()
}

func (w *balancerWatcher) watch(ctx context.Context, token uint64) {
	transport := &kafkago.Transport{TLS: w.cfg.TLS, SASL: w.cfg.SASL, MetadataTopics: []string{}}
	defer transport.CloseIdleConnections()
	client := &kafkago.Client{Addr: kafkago.TCP(w.cfg.Brokers...), Transport: transport}

	const failuresBeforeLog = 5 // a new cluster needs a moment to elect coordinators
	failures := 0
	for pause := retry.New(balancerFirstPause, balancerLongestPause); pause.Wait(ctx); {
		done, err := w.look(ctx, client, token)
		if done {
			return
		}
		if err != nil && ctx.Err() == nil {
			if failures++; failures == failuresBeforeLog {
				w.balancer.logger.Warn("kafka: cannot describe the group, so history may not outlive its leader",
					"group", w.cfg.Group, "error", err)
			}
		}
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && failures < failuresBeforeLog {
		w.balancer.logger.Warn("kafka: this member was not found in a stable group: check BalancerConfig.Brokers and Group",
			"group", w.cfg.Group)
	}
}

// look reports whether there is nothing more to learn about this join.
func (w *balancerWatcher) look(ctx context.Context, client *kafkago.Client, token uint64) (done bool, err error) {
	groups, err := w.candidates(ctx, client)
	if err != nil || len(groups) == 0 {
		return false, err
	}
	described, err := client.DescribeGroups(ctx, &kafkago.DescribeGroupsRequest{GroupIDs: groups})
	if err != nil {
		return false, err
	}
	for _, group := range described.Groups {
		if group.GroupID == w.cfg.Group && group.Error != nil {
			return false, group.Error
		}
		if group.GroupState == "Stable" && w.learn(group, token) {
			w.cfg.Group = group.GroupID
			return true, nil
		}
	}
	return false, nil
}

func (w *balancerWatcher) candidates(ctx context.Context, client *kafkago.Client) ([]string, error) {
	if w.cfg.Group != "" {
		return []string{w.cfg.Group}, nil
	}
	listed, err := client.ListGroups(ctx, &kafkago.ListGroupsRequest{})
	if err != nil {
		return nil, err
	}
	var groups []string
	for _, group := range listed.Groups {
		if group.ProtocolType == "consumer" {
			groups = append(groups, group.GroupID)
		}
	}
	return groups, listed.Error
}

// learn takes history from a stable group, and reports whether the group is the outcome of the join.
func (w *balancerWatcher) learn(group kafkago.DescribeGroupsResponseGroup, token uint64) bool {
	shares := make(map[string][]allocate.Queue, len(group.Members))
	joined, otherProtocol := false, true
	for _, member := range group.Members {
		data, ours := decodeBalancerUserData(member.MemberMetadata.UserData)
		otherProtocol = otherProtocol && !ours
		id, owned := cmp.Or(data.name, member.MemberID), map[string][]int{}
		for _, topic := range member.MemberAssignments.Topics {
			owned[topic.Topic] = topic.Partitions
			for _, partition := range topic.Partitions {
				shares[id] = append(shares[id], allocate.Queue{Topic: topic.Topic, ID: partition})
			}
		}
		if data.token == token {
			// A description has no generation, so the clock orders these claims.
			w.balancer.claim(uint64(time.Now().UnixMilli()), owned)
			joined = true
		}
	}
	// While a rolling switch keeps the group on another protocol, no token shows. The
	// whole plan is kept instead, so that the switch itself moves as little as it can.
	if !joined && (!otherProtocol || group.GroupID != w.cfg.Group) {
		return false
	}
	if !joined {
		w.balancer.claim(0, nil)
	}
	if plan, err := allocate.NewPlan(shares); err == nil {
		w.balancer.remember(plan)
	}
	return true
}
