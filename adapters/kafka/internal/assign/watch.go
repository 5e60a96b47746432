package assign

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = time.Second
	// Under another protocol nothing shows whether the join has arrived, so an early description is not final.
	joinTime = 3 * time.Second
	// Four times kafka-go's default rebalance timeout. It also bounds the life of a watch that nobody closes.
	watchLimit = 2 * time.Minute
)

// watcher learns the outcome of each join from DescribeGroups. It has to
// ask while the group is stable: brokers hide assignments during a rebalance.
type watcher struct {
	balancer *Balancer
	cluster  client.Config
	group    string // if not given, the running watch fills it in once found

	mu     sync.Mutex
	stop   func() // ends the running watch and waits for it
	closed bool
}

func newWatcher(balancer *Balancer, cluster client.Config, group string) (*watcher, error) {
	cluster, err := cluster.Clean()
	if err != nil {
		return nil, fmt.Errorf("BalancerConfig.%w", err)
	}
	return &watcher{balancer: balancer, cluster: cluster, group: group, stop: func() {}}, nil
}

// restart watches for the join that is about to be sent, and returns the token that it must carry.
func (w *watcher) restart() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stop()
	if w.closed {
		return 0
	}
	token := rand.Uint64() | 1
	ctx, cancel := context.WithTimeout(context.Background(), watchLimit)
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

func (w *watcher) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.stop()
}

func (w *watcher) watch(ctx context.Context, token uint64) {
	transport := &kafkago.Transport{TLS: w.cluster.TLS, SASL: w.cluster.SASL, MetadataTopics: []string{}}
	defer transport.CloseIdleConnections()
	client := &kafkago.Client{Addr: kafkago.TCP(w.cluster.Brokers...), Transport: transport}

	const failuresBeforeLog = 6 // a new cluster needs a moment to elect coordinators
	failures, started := 0, time.Now()
	for pause := retry.New(firstPause, longestPause); pause.Wait(ctx); {
		result, err := w.describe(ctx, client, token)
		if result == sawJoin || result == sawOtherProtocol && time.Since(started) > joinTime {
			w.balancer.logger.Debug("kafka: learned the group's assignments", "group", w.group)
			return
		}
		if err != nil && ctx.Err() == nil {
			if failures++; failures == failuresBeforeLog {
				w.balancer.logger.Warn("kafka: cannot describe the group, so history may not outlive its leader",
					"group", w.group, "error", err)
			}
		}
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && failures < failuresBeforeLog {
		w.balancer.logger.Warn("kafka: this member was not found in a stable group: check BalancerConfig.Brokers and Group",
			"group", w.group)
	}
}

// outcome is what a description of the group revealed.
type outcome int

const (
	sawNothing outcome = iota
	sawJoin
	sawOtherProtocol
)

func (w *watcher) describe(ctx context.Context, client *kafkago.Client, token uint64) (outcome, error) {
	groups, err := w.candidates(ctx, client)
	if err != nil || len(groups) == 0 {
		return sawNothing, err
	}
	described, err := client.DescribeGroups(ctx, &kafkago.DescribeGroupsRequest{GroupIDs: groups})
	if err != nil {
		return sawNothing, err
	}
	for _, group := range described.Groups {
		if group.GroupID == w.group && group.Error != nil {
			return sawNothing, group.Error
		}
		if result := w.learn(group, token); result != sawNothing {
			w.group = group.GroupID
			return result, nil
		}
	}
	return sawNothing, nil
}

func (w *watcher) candidates(ctx context.Context, client *kafkago.Client) ([]string, error) {
	if w.group != "" {
		return []string{w.group}, nil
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

// learn takes history from group, if it is this member's and is stable.
func (w *watcher) learn(group kafkago.DescribeGroupsResponseGroup, token uint64) outcome {
	if group.GroupState != "Stable" {
		return sawNothing
	}
	queues := map[string][]allocate.Queue{}
	var own map[string][]int
	otherProtocol := true
	for _, member := range group.Members {
		data, ours := decodeUserData(member.MemberMetadata.UserData)
		otherProtocol = otherProtocol && !ours
		id, owned := cmp.Or(data.name, member.MemberID), map[string][]int{}
		for _, topic := range member.MemberAssignments.Topics {
			owned[topic.Topic] = topic.Partitions
			for _, partition := range topic.Partitions {
				queues[id] = append(queues[id], allocate.Queue{Topic: topic.Topic, ID: partition})
			}
		}
		if data.token == token {
			own = owned
		}
	}
	var result outcome
	switch {
	case own != nil:
		// A description has no generation, so the clock orders these claims.
		w.balancer.claim(uint64(time.Now().UnixMilli()), own)
		result = sawJoin
	case otherProtocol && group.GroupID == w.group:
		// While a rolling switch keeps the group on another protocol, no token shows.
		// The whole plan still lets the switch itself move as little as it can.
		w.balancer.claim(0, nil)
		result = sawOtherProtocol
	default:
		return sawNothing
	}
	plan, _ := allocate.NewPlan(queues) // one that gives a partition two owners counts as no history
	w.balancer.remember(plan)
	return result
}
