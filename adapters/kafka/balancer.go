package kafka

import (
	"crypto/tls"
	"log/slog"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/assign"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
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

	// Logger gets the errors, since kafka-go gives a balancer no way to return them.
	// The default is slog.Default().
	Logger *slog.Logger
}

func (c BalancerConfig) member() assign.Config {
	return assign.Config{Zone: c.Zone, Weight: c.Weight, Name: c.Name, Logger: c.Logger}
}

// A Balancer runs an allocation strategy as a kafka-go GroupBalancer. Give each
// Reader or ConsumerGroup its own. It is safe for concurrent use.
//
// A partition's zone is the rack of its preferred replica. The previous plan is
// put together from what members report and what the leader remembers. Missing
// or unreadable history costs moves; it never gives a partition two owners or none.
type Balancer struct{ inner *assign.Balancer }

var _ kafkago.GroupBalancer = (*Balancer)(nil)

// NewBalancer returns a GroupBalancer that runs strategy. A bad configuration is
// logged at once, is returned by [Balancer.Err], and keeps the member from joining.
func NewBalancer(strategy allocate.Strategy, cfg BalancerConfig) *Balancer {
	member := cfg.member()
	member.Cluster, member.Group = client.Config{Brokers: cfg.Brokers, TLS: cfg.TLS, SASL: cfg.SASL}, cfg.Group
	return &Balancer{assign.New(strategy, member)}
}

// Err reports what is wrong with the arguments of [NewBalancer], or nil.
func (b *Balancer) Err() error { return b.inner.Err() }

// ProtocolName implements kafka-go's GroupBalancer. It is "evenkeel-" and the strategy's name.
func (b *Balancer) ProtocolName() string { return b.inner.ProtocolName() }

// UserData implements kafka-go's GroupBalancer, which calls it before each join.
func (b *Balancer) UserData() ([]byte, error) { return b.inner.UserData() }

// AssignGroups implements kafka-go's GroupBalancer, which calls it on the group's
// leader. If the strategy fails, it logs why and assigns as kafka-go's Range does.
func (b *Balancer) AssignGroups(members []kafkago.GroupMember, partitions []kafkago.Partition) kafkago.GroupMemberAssignments {
	return b.inner.AssignGroups(members, partitions)
}

// Observe records what this member was given, to report at the next join. Call
// it with each generation that ConsumerGroup.Next returns, before starting its work.
func (b *Balancer) Observe(generation *kafkago.Generation) { b.inner.Observe(generation) }

// Close cancels the balancer's requests to Brokers, and stops it from making
// more. Call it after closing the Reader. Without Brokers it does nothing.
func (b *Balancer) Close() error { return b.inner.Close() }

// FranzBalancer returns a cooperative franz-go balancer that runs strategy, for kgo.Balancers. Give each client its
// own. It speaks the protocol that a [Source] does, so the two can share a group.
//
// Of cfg it needs only Zone, Weight, Name and Logger, since franz-go knows what a member owns. A bad configuration is
// logged at once; such a member counts as having no zone, weight or name, and assigns by range when it leads.
func FranzBalancer(strategy allocate.Strategy, cfg BalancerConfig) kgo.GroupBalancer {
	return assign.New(strategy, cfg.member()).Cooperative()
}
