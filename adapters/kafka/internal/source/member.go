// Package source is a member of a Kafka consumer group.
//
// franz-go keeps the connections, joins the group and unpacks batches. Its fetch loop is not used, because that unpacks
// a whole answer at once, which no setting can bound, and has only one cursor for a partition.
//
// Each assigned partition has a goroutine that finds its position (position.go) and serves a lease (lease.go). The
// goroutines' requests are merged (merge.go), and their reading shares one budget (fetcher.go).
package source

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/assign"
	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Config is a kafka.SourceConfig that has been checked, with its defaults filled in.
type Config struct {
	Cluster    client.Config
	Group      string
	Topics     []string
	Pattern    *regexp.Regexp
	Start      orderly.Start
	Strategy   allocate.Strategy
	Zone       string
	Weight     int
	InstanceID string

	SessionTimeout, HeartbeatInterval, RebalanceTimeout time.Duration
}

// member is one call of [Run].
type member struct {
	cfg  Config
	host driver.Host
	log  *slog.Logger

	// running ends when the member should stop, and alive once it has drained.
	running, alive context.Context
	stop           context.CancelCauseFunc
	background     sync.WaitGroup
	owners         sync.WaitGroup

	cluster  *client.Client // for metadata and offsets, so that those never hold up a heartbeat
	balancer *assign.Balancer
	topics   *topics
	logs     *logs
	commits  *commits
	fetcher  *fetcher
	group    *group
	loads    *loadWatch // nil unless the strategy reads loads

	backlogWarning rate.Sometimes
	warnings       sync.Map // of *rate.Sometimes, by what failed
}

// Run is driver.Source's Run.
func Run(ctx context.Context, cfg Config, host driver.Host) error {
	m := &member{cfg: cfg, host: host, log: host.Logger.With("group", cfg.Group)}
	m.backlogWarning.Interval = warnEvery
	m.balancer = assign.New(cfg.Strategy, assign.Config{Zone: cfg.Zone, Weight: cfg.Weight, Name: cfg.InstanceID, Logger: m.log})
	if err := m.balancer.Err(); err != nil {
		return err
	}
	if allocate.NeedsLoads(cfg.Strategy) {
		m.loads = &loadWatch{member: m}
		m.balancer.UseLoads(m.loads)
	}
	var endAlive context.CancelFunc
	m.alive, endAlive = context.WithCancel(context.WithoutCancel(ctx))
	m.running, m.stop = context.WithCancelCause(ctx)
	if err := m.run(endAlive); err != nil {
		return err
	}
	if cause, failed := errors.AsType[fault](context.Cause(m.running)); failed {
		return cause.error
	}
	return nil
}

func (m *member) run(endAlive context.CancelFunc) (err error) {
	var clients []*client.Client
	defer func() {
		m.stop(nil)
		endAlive()
		for _, c := range clients {
			c.Close()
		}
		m.background.Wait()
	}()
	if m.cluster, err = client.New(m.cfg.Cluster, append(records.DecoderOptions(), kgo.WithContext(m.alive))...); err != nil {
		return err
	}
	clients = append(clients, m.cluster)
	busy, err := m.cluster.Sibling(m.cfg.Cluster, kgo.WithContext(m.alive))
	if err != nil {
		return err
	}
	clients = append(clients, busy)
	m.topics, m.logs, m.commits, m.group = newTopics(m), newLogs(m), newCommits(m), newGroup(m)

	m.persist(m.running, "looking up the topics", func() error {
		err := m.topics.Require(m.running, m.cfg.Topics...)
		if err != nil && m.running.Err() == nil {
			m.host.Health(err)
		}
		return err
	})
	if m.running.Err() != nil {
		return nil
	}
	m.fetcher = newFetcher(m)
	if err := m.group.join(); err != nil {
		return err
	}
	clients = append(clients, m.group.client)
	// A client has one connection to a broker for fetches, and each lane needs its own.
	m.fetcher.clients = [lanes]*client.Client{idleLane: m.cluster, busyLane: busy, rereadLane: m.group.client}
	close(m.group.ready)
	if m.loads != nil {
		m.background.Go(m.loads.run)
	}
	m.background.Go(m.topics.watch)
	m.background.Go(m.group.watchSession)
	m.background.Go(m.fetcher.watchEnds)

	<-m.running.Done()
	m.group.leave()
	return nil
}

// fault is a cause of running's end that Run returns.
type fault struct{ error }

// fail stops the member.
func (m *member) fail(err error) {
	if m.alive.Err() == nil {
		m.stop(fault{err})
	}
}

const warnEvery = 10 * time.Second

// report stops the member if err will not pass, and otherwise logs it now and then.
func (m *member) report(what string, err error) {
	if client.Lasting(err) {
		m.fail(err)
	} else if m.alive.Err() == nil {
		stored, _ := m.warnings.LoadOrStore(what, &rate.Sometimes{Interval: warnEvery})
		sometimes, _ := stored.(*rate.Sometimes)
		sometimes.Do(func() { m.log.Warn("kafka: "+what+" failed; retrying", "error", err) })
	}
}

// persist repeats try until it succeeds, ctx ends, or it fails for good, which stops the member.
func (m *member) persist(ctx context.Context, what string, try func() error) {
	if err := retry.New(retry.DefaultMin, 2*time.Second).Persist(ctx, try, func(err error) { m.report(what, err) }); err != nil {
		m.fail(err)
	}
}
