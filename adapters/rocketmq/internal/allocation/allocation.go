// Package allocation lets each member of a group compute its own share of the queues, and agree with the others through
// nothing but their client ids. The source and the stock consumer's hook both use it.
package allocation

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// Config is public as rocketmq.StrategyConfig.
type Config struct {
	// Zone is this member's machine room.
	Zone string
	// Weight is this member's share relative to the others, up to 1,000,000. 0 means 1.
	Weight int
	// Name, if set, is the id under which the strategy sees this member, in place
	// of a client id that changes at each start. It must be unique in the group.
	Name string
	// Fallback is what the rest of the group runs. It is used until every member's
	// id names the same strategy. The default is allocate.Average(), which is also
	// the default of the Java and Go clients.
	Fallback allocate.Strategy
	// QueueZone gives a queue's machine room, and must give the same answer on
	// every member. The default reads broker names of the form "<room>@<name>".
	QueueZone func(allocate.Queue) string
	// MemberZone gives the room of a member whose client id does not carry one. It
	// is for sharing a group with Java members that run AllocateMachineRoomNearby.
	MemberZone func(clientID string) string
	// Logger hears when the fallback starts and ends, and of faults in the group.
	// The default is slog.Default().
	Logger *slog.Logger
}

// Allocator computes a member's share. It is safe for concurrent use.
type Allocator struct {
	strategy allocate.Strategy
	cfg      Config
	info     instanceInfo

	mu   sync.Mutex
	last map[shareKey]outcome
}

// shareKey is one consumer's place in one topic.
type shareKey struct{ group, clientID, topic string }

type outcome struct {
	queues []allocate.Queue
	report status
}

// status is what gets logged. The client asks every 20 s, so it is logged only when it changes.
type status struct{ strategy, faults string }

// New checks the strategy and cfg.
func New(strategy allocate.Strategy, cfg Config) (*Allocator, error) {
	if strategy == nil {
		return nil, errors.New("rocketmq: the strategy is nil")
	}
	if cfg.Fallback == nil {
		cfg.Fallback = allocate.Average()
	}
	if err := checkStrategy(strategy); err != nil {
		return nil, fmt.Errorf("rocketmq: %w", err)
	}
	if err := checkStrategy(cfg.Fallback); err != nil {
		return nil, fmt.Errorf("rocketmq: StrategyConfig.Fallback: %w", err)
	}
	info := instanceInfo{
		strategy: strategy.Name(),
		fallback: cfg.Fallback.Name(),
		zone:     strings.TrimSpace(cfg.Zone),
		name:     strings.TrimSpace(cfg.Name),
		weight:   cfg.Weight,
	}
	if err := membership.Check(info.zone, info.name, info.weight); err != nil {
		return nil, fmt.Errorf("rocketmq: StrategyConfig.%w", err)
	}
	if cfg.QueueZone == nil {
		cfg.QueueZone = brokerRoom
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	return &Allocator{strategy: strategy, cfg: cfg, info: info, last: map[shareKey]outcome{}}, nil
}

func checkStrategy(strategy allocate.Strategy) error {
	if allocate.NeedsHistory(strategy) {
		return fmt.Errorf("strategy %q needs the previous plan, which RocketMQ members do not share: use allocate.Stable()", strategy.Name())
	}
	return membership.Probe(strategy)
}

func brokerRoom(queue allocate.Queue) string {
	if room, _, ok := strings.Cut(queue.Broker, "@"); ok {
		return room
	}
	return ""
}

// NewInstance returns an instance name that announces the strategy, zone and weight, and the topics if any are given.
// No two calls return the same name, in any process.
func (a *Allocator) NewInstance(topics ...string) string {
	const tokenLength = 16 // 80 random bits
	info := a.info
	info.topics = hashTopics(topics)
	return info.format(rand.Text()[:tokenLength])
}

// Share returns the queues of one topic that the member clientID should read.
// Queues and ids may come in any order, and may repeat. Queues carry no zone.
func (a *Allocator) Share(group, clientID string, queues []allocate.Queue, clientIDs []string) []allocate.Queue {
	if len(queues) == 0 {
		return nil
	}
	key := shareKey{group, clientID, queues[0].Topic}
	a.mu.Lock()
	defer a.mu.Unlock()
	last := a.last[key]

	// An empty list is how the client passes on a broker's error. Dropping every
	// queue for that would stall them all until their locks expire.
	r := round{clientID: clientID, running: last.report.strategy}
	own := last.queues
	if len(clientIDs) == 0 {
		r.fault("the broker listed no members, so this one keeps the queues it has")
	} else {
		own = r.run(a, queues, subscribers(clientIDs, key.topic))
	}

	next := outcome{pickQueues(queues, own), status{r.running, strings.Join(r.faults, "; ")}}
	a.last[key] = next
	if next.report != last.report {
		a.log(key, next.report)
	}
	return slices.Clone(next.queues)
}

// pickQueues returns each queue of all that is in wanted, once.
func pickQueues(all, wanted []allocate.Queue) []allocate.Queue {
	pending := make(map[allocate.Queue]bool, len(wanted))
	for _, queue := range wanted {
		queue.Zone = ""
		pending[queue] = true
	}
	var picked []allocate.Queue
	for _, queue := range all {
		if pending[queue] {
			delete(pending, queue)
			picked = append(picked, queue)
		}
	}
	return picked
}

func (a *Allocator) log(key shareKey, report status) {
	logger := a.cfg.Logger.With("group", key.group, "topic", key.topic, "running", report.strategy)
	switch {
	case report.faults != "":
		logger.Warn("rocketmq: allocating queues despite a fault", "error", report.faults)
	case report.strategy != a.info.strategy:
		logger.Info("rocketmq: using a fallback until every member names the same strategy", "strategy", a.info.strategy)
	default:
		logger.Info("rocketmq: using the configured strategy")
	}
}
