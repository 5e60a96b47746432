package kafka

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// member is one Source.Run: it follows the group from generation to generation.
type member struct {
	cfg         SourceConfig
	host        driver.Host
	log         *slog.Logger
	client      *wire.Client
	coordinator *coordinator
	balancer    *Balancer
	sizes       topicSizes
	id          string // in the last generation, until it has left
}

func runMember(ctx context.Context, cfg SourceConfig, host driver.Host) error {
	log := host.Logger.With("group", cfg.Group)
	client := wire.New(cfg.wire())
	defer client.Close()
	m := &member{
		cfg: cfg, host: host, log: log, client: client, coordinator: newCoordinator(client, cfg.Group),
		balancer: NewBalancer(cfg.Strategy, BalancerConfig{Zone: cfg.Zone, Weight: cfg.Weight, Logger: log}),
	}
	if err := m.balancer.Err(); err != nil {
		return err
	}
	// kafka-go would create a missing topic, or else assign nothing of any topic, without a word.
	err := m.persist(ctx, "looking up the topics", func() error {
		leaders, err := client.Leaders(ctx, cfg.Topics...)
		m.sizes.adopt(leaders)
		return err
	})
	if err != nil || ctx.Err() != nil {
		return err
	}
	return m.follow(ctx)
}

// persist repeats try until it succeeds or ctx ends. It returns only an error that will not pass.
func (m *member) persist(ctx context.Context, what string, try func() error) error {
	began := time.Now()
	// A member that waited much longer than this would hold up its group's next rebalance.
	for pause := retry.New(retry.DefaultMin, 2*time.Second); ctx.Err() == nil; pause.Wait(ctx) {
		err := try()
		if err == nil || ctx.Err() != nil {
			break
		}
		if wire.Lasting(err) {
			return err
		}
		// A broker creates a group's coordinator at the first request for it.
		if !wire.Is(err, kafkago.GroupCoordinatorNotAvailable) || time.Since(began) > wire.Timeout {
			m.log.Warn("kafka: "+what+" failed; retrying", "error", err)
		}
	}
	return nil
}

func (m *member) follow(ctx context.Context) error {
	group, err := kafkago.NewConsumerGroup(kafkago.ConsumerGroupConfig{
		ID: m.cfg.Group, Brokers: []string{theCoordinator}, Topics: m.cfg.Topics,
		Dialer: &kafkago.Dialer{ClientID: cmp.Or(m.cfg.ClientID, wire.DefaultClientID), DialFunc: m.coordinator.dial},
		// With Range as a second choice, a group can roll over from plain Readers or from another strategy.
		GroupBalancers: []kafkago.GroupBalancer{counted{m.balancer, &m.sizes}, counted{kafkago.RangeGroupBalancer{}, &m.sizes}},
		SessionTimeout: m.cfg.SessionTimeout, RebalanceTimeout: m.cfg.RebalanceTimeout, Timeout: wire.Timeout,
		// kafka-go's heartbeats stop just when a drain begins, and hide why they failed, so a generation sends its own.
		HeartbeatInterval: longestTimeout,
		JoinGroupBackoff:  retry.DefaultMin,
	})
	if err != nil {
		return err
	}
	defer m.leave(group)
	for err == nil && ctx.Err() == nil {
		var joined *kafkago.Generation
		err = m.persist(ctx, "joining the group", func() (err error) {
			joined, err = m.join(ctx, group)
			return err
		})
		if joined != nil {
			err = m.serve(ctx, joined)
		}
	}
	return err
}

func (m *member) join(ctx context.Context, group *kafkago.ConsumerGroup) (*kafkago.Generation, error) {
	for {
		joined, err := group.Next(ctx)
		switch {
		case err == nil:
			m.id = joined.MemberID
			m.balancer.Observe(joined)
			return joined, nil
		case wire.Is(err, kafkago.RebalanceInProgress):
			continue
		case ctx.Err() == nil:
			// kafka-go forgets its member id here, and the group would wait a whole session for that member.
			m.resign()
		}
		return nil, err
	}
}

// serve returns when the generation's work is done. If the member is stopping then, the generation itself lasts until
// the group is closed, or kafka-go would join once more.
func (m *member) serve(ctx context.Context, joined *kafkago.Generation) error {
	result := make(chan error, 1)
	joined.Start(func(current context.Context) {
		err := serveGeneration(ctx, m, joined)
		stopping := err != nil || ctx.Err() != nil
		if result <- err; stopping {
			<-current.Done()
		}
	})
	return <-result
}

// resignTimeout bounds leaving the group. Without it the group merely waits for the session to run out.
const resignTimeout = 2 * time.Second

// resign takes the last known member id out of the group.
func (m *member) resign() {
	if m.id != "" {
		ctx, cancel := context.WithTimeout(context.Background(), resignTimeout)
		defer cancel()
		m.coordinator.leave(ctx, m.id)
		m.id = ""
	}
}

func (m *member) leave(group *kafkago.ConsumerGroup) {
	// A member's first join has no id to resign with, and cutting it would leave a ghost that stalls the group for a
	// session. So it may wait for the others to drain.
	patience := m.host.DrainTimeout
	if m.id != "" {
		patience = resignTimeout
	}
	cutOff := time.AfterFunc(patience, m.client.Close)
	defer cutOff.Stop()
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		_ = group.Close() // it has no error to give
	}()
	m.resign() // this also ends a join that is waiting for the others
	<-closed
}
