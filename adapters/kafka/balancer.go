package kafka

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// BalancerConfig configures a [Balancer]. The zero value is ready to use.
type BalancerConfig struct {
	// Zone is this member's zone, to be matched with brokers' racks without regard
	// to letter case or surrounding spaces.
	Zone string
	// Weight is this member's share relative to the others, up to 1,000,000. 0 means 1.
	Weight int
	// Name, if set, is the id under which the strategy sees this member, in place
	// of a member id that changes at each start. It must be unique in the group.
	Name string

	// Brokers lets the member of a Reader ask the cluster what it was given, which
	// the Reader does not tell it. History then outlives the group's leader.
	// A ConsumerGroup needs no Brokers: call [Balancer.Observe].
	Brokers []string
	// Group is the Reader's GroupID. Without it, the member finds its group by
	// describing every group that it can see, once.
	Group string
	// TLS and SASL secure the connections to Brokers.
	TLS  *tls.Config
	SASL sasl.Mechanism

	// Logger hears of faults, which kafka-go gives a balancer no way to return.
	// The default is slog.Default().
	Logger *slog.Logger
}

// A Balancer runs an allocation strategy as a kafka-go GroupBalancer. Give each
// Reader or ConsumerGroup its own. It is safe for concurrent use.
//
// A partition's zone is the rack of its preferred replica. The previous plan is
// put together from what members report and what the leader remembers. Missing
// or unreadable history costs moves; it never gives a partition two owners or none.
type Balancer struct {
	strategy allocate.Strategy
	logger   *slog.Logger
	err      error
	watcher  *balancerWatcher // nil unless history has to be asked for

	mu    sync.Mutex
	self  balancerUserData
	plan  allocate.Plan  // the latest plan that this member made or saw
	racks map[int]string // by broker id; metadata omits a broker that is down
}

var _ kafkago.GroupBalancer = (*Balancer)(nil)

// NewBalancer returns a GroupBalancer that runs strategy. A bad configuration is
// logged at once, is returned by [Balancer.Err], and keeps the member from joining.
func NewBalancer(strategy allocate.Strategy, cfg BalancerConfig) *Balancer {
	b := &Balancer{
		strategy: strategy,
		logger:   cmp.Or(cfg.Logger, slog.Default()),
		self:     balancerUserData{zone: strings.TrimSpace(cfg.Zone), name: strings.TrimSpace(cfg.Name), weight: cfg.Weight},
		racks:    map[int]string{},
	}
	if err := b.configure(cfg); err != nil {
		b.err = fmt.Errorf("kafka: %w", err)
		b.logger.Error("kafka: the balancer cannot be used", "error", err)
	}
	return b
}

func (b *Balancer) configure(cfg BalancerConfig) error {
	if b.strategy == nil {
		return errors.New("the balancer's strategy is nil")
	}
	if err := membership.Probe(b.strategy); err != nil {
		return err
	}
	if err := membership.Check(b.self.zone, b.self.name, b.self.weight); err != nil {
		return fmt.Errorf("BalancerConfig.%w", err)
	}
	if len(cfg.Brokers) == 0 {
		if cfg.Group != "" {
			return errors.New("BalancerConfig.Group is set, but is of no use without BalancerConfig.Brokers")
		}
		return nil
	}
	watcher, err := newBalancerWatcher(b, cfg)
	if allocate.NeedsHistory(b.strategy) {
		b.watcher = watcher
	}
	return err
}

// Err reports what is wrong with the arguments of [NewBalancer], or nil.
func (b *Balancer) Err() error { return b.err }

// ProtocolName implements kafka-go's GroupBalancer. It is "evenkeel-" and the strategy's name.
func (b *Balancer) ProtocolName() string {
	if b.strategy == nil {
		return "evenkeel"
	}
	return "evenkeel-" + b.strategy.Name()
}

// UserData implements kafka-go's GroupBalancer, which calls it before each join.
func (b *Balancer) UserData() ([]byte, error) {
	if b.err != nil {
		return nil, b.err
	}
	var token uint64
	if b.watcher != nil {
		token = b.watcher.restart()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.self.token = token
	return b.self.encode(), nil
}

// Observe records what this member was given, to report at the next join. Call
// it with each generation that ConsumerGroup.Next returns, before starting its work.
func (b *Balancer) Observe(generation *kafkago.Generation) {
	if generation == nil || b.err != nil || !allocate.NeedsHistory(b.strategy) {
		return
	}
	owned := make(map[string][]int, len(generation.Assignments))
	for topic, assignments := range generation.Assignments {
		for _, assignment := range assignments {
			owned[topic] = append(owned[topic], assignment.ID)
		}
	}
	b.claim(uint64(max(generation.ID, 0)), owned)
}

func (b *Balancer) claim(epoch uint64, owned map[string][]int) {
	claims := encodeBalancerClaims(owned)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.self.epoch, b.self.claims = epoch, claims
}

func (b *Balancer) remember(plan allocate.Plan) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.plan = plan
}

// AssignGroups implements kafka-go's GroupBalancer, which calls it on the group's
// leader. If the strategy fails, it logs why and assigns as kafka-go's Range does.
func (b *Balancer) AssignGroups(members []kafkago.GroupMember, partitions []kafkago.Partition) kafkago.GroupMemberAssignments {
	if len(members) == 0 {
		return kafkago.GroupMemberAssignments{}
	}
	if len(partitions) == 0 {
		topics := map[string]bool{}
		for _, member := range members {
			for _, topic := range member.Topics {
				topics[topic] = true
			}
		}
		b.logger.Error("kafka: nothing to assign: kafka-go finds no partitions at all when any subscribed topic is missing",
			"topics", slices.Sorted(maps.Keys(topics)))
		return kafkago.GroupMemberAssignments{}
	}
	assignments, err := membership.Guard(func() (kafkago.GroupMemberAssignments, error) { return b.assign(members, partitions) })
	if err != nil {
		b.logger.Error("kafka: the strategy failed, so partitions are assigned by range", "protocol", b.ProtocolName(), "error", err)
		return kafkago.RangeGroupBalancer{}.AssignGroups(members, partitions)
	}
	return assignments
}

func (b *Balancer) assign(members []kafkago.GroupMember, partitions []kafkago.Partition) (kafkago.GroupMemberAssignments, error) {
	if b.err != nil {
		return nil, b.err
	}
	roster := newBalancerRoster(members)
	if len(roster.unreadable) > 0 {
		b.logger.Warn("kafka: members sent unreadable user data, and count as having no zone, weight or history",
			"members", len(roster.unreadable), "first", roster.unreadable[0])
	}
	if len(roster.repeated) > 0 {
		b.logger.Warn("kafka: a member name is not unique, so its members go by their member ids", "name", roster.repeated[0])
	}

	b.mu.Lock()
	remembered, racks := b.plan, maps.Clone(b.racks)
	b.mu.Unlock()
	rebalance, err := roster.rebalance(b.strategy, partitions, racks, remembered)
	if err != nil {
		return nil, err
	}
	plan, err := rebalance.Allocate(b.strategy)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	b.plan, b.racks = plan, racks
	b.mu.Unlock()

	shares, assigned := rebalance.IDs(plan)
	if assigned < len(partitions) {
		b.logger.Warn("kafka: the strategy leaves partitions unread", "protocol", b.ProtocolName(), "unread", len(partitions)-assigned)
	}
	return roster.assignments(shares), nil
}

// Close ends any question that the balancer is putting to Brokers, and stops it
// from asking again. Call it after closing the Reader. Without Brokers it does nothing.
func (b *Balancer) Close() error {
	if b.watcher != nil {
		b.watcher.close()
	}
	return nil
}
