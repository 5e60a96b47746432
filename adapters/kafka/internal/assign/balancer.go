// Package assign runs an allocation strategy in a Kafka group, for the Source and for both clients' drop-ins.
package assign

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Config describes one member. Errors name its fields as kafka.BalancerConfig does.
type Config struct {
	Zone, Name string
	Weight     int
	Logger     *slog.Logger
	// Cluster, if it has brokers, is asked what the member was given. Group is optional then.
	Cluster client.Config
	Group   string
}

// A Balancer is one member's part in assigning: what it tells the group's leader, and what it does as the leader. It is
// a kafka-go GroupBalancer as it stands, and a franz-go one through a [Protocol]. It is safe for concurrent use.
type Balancer struct {
	strategy allocate.Strategy
	logger   *slog.Logger
	err      error
	watcher  *watcher // nil unless history has to be asked for
	loads    Loads    // nil unless this member measures

	mu    sync.Mutex
	self  userData
	plan  allocate.Plan  // the latest plan that this member made or saw
	racks map[int]string // by broker id; metadata omits a broker that is down

	synced map[string][]int32 // under franz-go, the last assignment, until it is claimed

	// The last plan that this member made was for these members and loads.
	members  []allocate.Member
	measured map[partitionKey]float64
	// A cooperative rebalance takes two rounds. withheld is set from the first's plan to its sync, and secondRound from then to the next.
	withheld, secondRound bool
}

var _ kafkago.GroupBalancer = (*Balancer)(nil)

// New returns a Balancer that runs strategy. A bad configuration is
// logged at once, is returned by [Balancer.Err], and keeps the member from joining.
func New(strategy allocate.Strategy, cfg Config) *Balancer {
	b := &Balancer{
		strategy: strategy,
		logger:   cmp.Or(cfg.Logger, slog.Default()),
		self:     userData{zone: strings.TrimSpace(cfg.Zone), name: strings.TrimSpace(cfg.Name), weight: cfg.Weight},
		racks:    map[int]string{},
	}
	if err := b.configure(cfg); err != nil {
		b.err = fmt.Errorf("kafka: %w", err)
		b.logger.Error("kafka: the balancer cannot be used", "error", err)
	}
	return b
}

func (b *Balancer) configure(cfg Config) error {
	if b.strategy == nil {
		return errors.New("the balancer's strategy is nil")
	}
	if err := membership.Probe(b.strategy); err != nil {
		return err
	}
	if err := membership.Check(b.self.zone, b.self.name, b.self.weight); err != nil {
		return fmt.Errorf("BalancerConfig.%w", err)
	}
	if len(cfg.Cluster.Brokers) == 0 {
		if cfg.Group != "" {
			return errors.New("BalancerConfig.Group is set, but is of no use without BalancerConfig.Brokers")
		}
		return nil
	}
	watcher, err := newWatcher(b, cfg.Cluster, cfg.Group)
	if allocate.NeedsHistory(b.strategy) {
		b.watcher = watcher
	}
	return err
}

// Err reports what is wrong with the arguments of [New], or nil.
func (b *Balancer) Err() error { return b.err }

// ProtocolName implements kafka-go's GroupBalancer. It is "evenkeel-" and the strategy's name.
func (b *Balancer) ProtocolName() string {
	if b.strategy == nil {
		return "evenkeel"
	}
	// Only the leader computes, so members need not agree on which Nearby they run, and the group would refuse a new name.
	return "evenkeel-" + strings.ReplaceAll(b.strategy.Name(), "nearby2-stable", "nearby-stable")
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
	claims := encodeClaims(owned)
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
	view := newGroupView(members)
	if len(view.unreadable) > 0 {
		b.logger.Warn("kafka: members sent unreadable user data, and count as having no zone, weight or history",
			"members", len(view.unreadable), "first", view.unreadable[0])
	}
	if len(view.repeated) > 0 {
		b.logger.Warn("kafka: a member name is not unique, so its members go by their member ids", "name", view.repeated[0])
	}

	b.mu.Lock()
	remembered, racks, measured := b.plan, maps.Clone(b.racks), b.measured
	view.secondRound, b.members = b.secondRound, nil
	b.mu.Unlock()
	rebalance, err := view.rebalance(b.strategy, partitions, racks, remembered)
	if err != nil {
		return nil, err
	}
	if allocate.NeedsLoads(b.strategy) {
		if !view.secondRound { // newer loads could revoke more, and so need a third round
			var seen []allocate.Queue
			if b.loads != nil {
				seen = b.loads.Seen()
			}
			measured = view.gatherLoads(seen)
		}
		addLoads(rebalance, measured)
	}
	plan, err := rebalance.Allocate(b.strategy)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	b.plan, b.racks, b.members, b.measured = plan, racks, view.members, measured
	b.mu.Unlock()

	shares, assigned := rebalance.IDs(plan)
	if assigned < len(partitions) {
		b.logger.Warn("kafka: the strategy leaves partitions unread", "protocol", b.ProtocolName(), "unread", len(partitions)-assigned)
	}
	return view.assignments(shares, assigned), nil
}

// Close stops the watcher, if there is one.
func (b *Balancer) Close() error {
	if b.watcher != nil {
		b.watcher.close()
	}
	return nil
}
