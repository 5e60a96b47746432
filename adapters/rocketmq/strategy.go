package rocketmq

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// StrategyConfig configures a [Strategy]. The zero value is ready to use.
//
// Zones are compared without regard to letter case or surrounding spaces.
type StrategyConfig struct {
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

// A Strategy allocates queues for a rocketmq-client-go consumer.
//
// Each member of a RocketMQ group computes its own share, so members that run
// different strategies leave queues unread. A Strategy therefore announces itself
// in the consumer's instance name, and runs its fallback until every member
// announces the same.
//
// It is safe for concurrent use, and several consumers can share one.
type Strategy struct {
	strategy allocate.Strategy
	cfg      StrategyConfig
	info     instanceInfo

	mu   sync.Mutex
	last map[strategySeat]strategyOutcome
}

// strategySeat is one consumer's place in one topic.
type strategySeat struct{ group, clientID, topic string }

type strategyOutcome struct {
	queues []allocate.Queue
	report strategyReport
}

// strategyReport is what gets logged. The client asks every 20 s, so it is logged only when it changes.
type strategyReport struct{ strategy, faults string }

// NewStrategy returns an allocation hook that runs strategy. It refuses a
// strategy that needs history, because RocketMQ members share none.
func NewStrategy(strategy allocate.Strategy, cfg StrategyConfig) (*Strategy, error) {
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
	return &Strategy{strategy: strategy, cfg: cfg, info: info, last: map[strategySeat]strategyOutcome{}}, nil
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

// Option installs the strategy in a push or pull consumer, with an instance name
// of its own. Do not pass consumer.WithInstance after it.
func (s *Strategy) Option() consumer.Option {
	return bothOptions(consumer.WithStrategy(s.Allocate), eachTime(func() consumer.Option {
		return consumer.WithInstance(s.NewInstance())
	}))
}

// eachTime makes an option anew for every consumer that it is applied to.
func eachTime[Options any, Option ~func(Options)](newOption func() Option) Option {
	return func(options Options) { newOption()(options) }
}

// NewInstance returns a name for consumer.WithInstance that announces the
// strategy, zone and weight. No two calls return the same name, in any process.
func (s *Strategy) NewInstance() string {
	const tokenLength = 16 // 80 random bits
	return s.info.format(rand.Text()[:tokenLength])
}

// Allocate is the hook for consumer.WithStrategy. It returns the queues, of those
// given, that the member clientID should read.
func (s *Strategy) Allocate(group, clientID string, queues []*primitive.MessageQueue, clientIDs []string) []*primitive.MessageQueue {
	given := make(map[allocate.Queue]*primitive.MessageQueue, len(queues))
	all := make([]allocate.Queue, 0, len(queues))
	for _, queue := range queues {
		if queue != nil {
			plain := allocate.Queue{Topic: queue.Topic, Broker: queue.BrokerName, ID: queue.QueueId}
			given[plain], all = queue, append(all, plain)
		}
	}
	var own []*primitive.MessageQueue
	for _, queue := range s.share(group, clientID, all, clientIDs) {
		own = append(own, given[queue])
	}
	return own
}

// share returns the queues of one topic that the member clientID should read.
// Queues and ids may come in any order, and may repeat. Queues carry no zone.
func (s *Strategy) share(group, clientID string, queues []allocate.Queue, clientIDs []string) []allocate.Queue {
	if len(queues) == 0 {
		return nil
	}
	seat := strategySeat{group, clientID, queues[0].Topic}
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.last[seat]

	// An empty list is how the client passes on a broker's error. Dropping every
	// queue for that would stall them all until their locks expire.
	round := strategyRound{clientID: clientID, running: last.report.strategy}
	own := last.queues
	if len(clientIDs) == 0 {
		round.fault("the broker listed no members, so this one keeps the queues it has")
	} else {
		own = round.run(s, queues, clientIDs)
	}

	next := strategyOutcome{pickQueues(queues, own), strategyReport{round.running, strings.Join(round.faults, "; ")}}
	s.last[seat] = next
	if next.report != last.report {
		s.log(seat, next.report)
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

func (s *Strategy) log(seat strategySeat, report strategyReport) {
	logger := s.cfg.Logger.With("group", seat.group, "topic", seat.topic, "running", report.strategy)
	switch {
	case report.faults != "":
		logger.Warn("rocketmq: allocating queues despite a fault", "error", report.faults)
	case report.strategy != s.info.strategy:
		logger.Info("rocketmq: using a fallback until every member names the same strategy", "strategy", s.info.strategy)
	default:
		logger.Info("rocketmq: using the configured strategy")
	}
}
