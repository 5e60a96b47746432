package source

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/allocation"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// refreshEvery is how often a heartbeat is sent, and routes and members are asked for. Brokers also announce a
	// change of members.
	refreshEvery = cluster.RefreshEvery
	// leaveWithin is how long a stopping member stays in the group. Leaving last lets stock members, which try a
	// lock once per announcement, find it free. But one slow handler must not keep all the other queues idle.
	leaveWithin = time.Second
)

// member is one run of a Source.
type member struct {
	cfg       Config
	host      driver.Host
	log       *slog.Logger
	identity  remoting.Member
	allocator *allocation.Allocator
	started   time.Time
	topics    map[string]*subscription // by the names that brokers know

	routes        *cluster.Routes
	routeErr      atomic.Pointer[error] // why the last look-up of a topic failed
	view          atomic.Pointer[view]
	login         retry.Login
	fail          context.CancelCauseFunc
	changed       chan struct{} // routes, sessions or claims may have changed
	refreshRoutes chan struct{} // a broker may have moved
	leases        atomic.Int64  // being served
	// searchRefused says that the credentials may not look offsets up by time.
	searchRefused atomic.Bool

	// startLock is held while a new group's first offsets are saved. groupExists says that the group is not new.
	startLock   chan struct{}
	groupExists atomic.Bool

	// claims includes those that are still draining. Only the member's goroutine changes it, under claimsMu.
	claims   map[remoting.Queue]*claim
	claimsMu sync.Mutex

	// These belong to the member's goroutine.
	lastRoutes                 map[string]remoting.Route
	sessions                   map[string]*session // by address
	histories                  map[remoting.Queue]*history
	connections, runningClaims sync.WaitGroup
}

func newMember(cfg Config, host driver.Host) (*member, error) {
	cfg.Allocation.Logger = cmp.Or(cfg.Allocation.Logger, host.Logger)
	allocator, err := allocation.New(cfg.Strategy, cfg.Allocation)
	if err != nil {
		return nil, err
	}
	m := &member{
		cfg: cfg, host: host, log: host.Logger.With("group", cfg.Group), allocator: allocator, started: time.Now(),
		topics: map[string]*subscription{}, changed: make(chan struct{}, 1), refreshRoutes: make(chan struct{}, 1),
		claims: map[remoting.Queue]*claim{}, lastRoutes: map[string]remoting.Route{}, sessions: map[string]*session{},
		histories: map[remoting.Queue]*history{}, startLock: make(chan struct{}, 1),
	}
	for name, topic := range cfg.Topics {
		m.topics[name] = newSubscription(topic, false)
	}
	m.topics[cluster.RetryPrefix+cfg.Group] = newSubscription(Topic{Name: cluster.RetryPrefix + cfg.Cluster.Unqualify(cfg.Group)}, true)
	machine, _ := os.Hostname() // only a label: the instance name is unique by itself
	machine = cmp.Or(strings.ReplaceAll(machine, "@", "-"), "unknown")
	m.identity = remoting.Member{Group: cfg.Group, ID: machine + "@" + allocator.NewInstance(slices.Collect(maps.Keys(m.topics))...)}
	m.cfg.Cluster.Dialer.Listener = m
	m.routes = m.cfg.Cluster.NewRoutes()
	m.view.Store(&view{replaced: make(chan struct{})})
	return m, nil
}

func (m *member) run(ctx context.Context) error {
	defer m.routes.Close()
	failed, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	m.fail = fail
	active, stop := context.WithCancel(ctx)
	defer stop()
	// Connections outlive ctx, since draining queues need their locks and must save.
	connected, disconnect := context.WithCancel(context.WithoutCancel(ctx))
	defer disconnect()
	inGroup, leave := context.WithCancel(connected)
	defer leave()

	m.connections.Go(func() { m.watchRoutes(active) })
	for active.Err() == nil {
		select {
		case <-m.changed:
			m.updateView(connected, inGroup)
			m.rebalance(active)
			m.reportHealth()
		case <-failed.Done():
			stop()
		case <-active.Done():
		}
	}

	leaveEarly := time.AfterFunc(leaveWithin, leave)
	defer leaveEarly.Stop()
	m.runningClaims.Wait()
	disconnect() // which leaves the group too
	m.connections.Wait()
	return context.Cause(failed)
}

// report logs a fault, or ends the run if it is final.
func (m *member) report(doing string, err error, attrs ...any) {
	if err = m.login.Failed(err, remoting.Denied(err)); retry.IsFinal(err) {
		m.fail(fmt.Errorf("%s: %w", doing, err))
		return
	}
	m.log.Warn("rocketmq: "+doing+" failed; retrying", append(attrs, "error", err)...)
}

// reportHealth counts a broker only while the route has it. One that is down for everybody is no fault of this member.
func (m *member) reportHealth() {
	joined := false
	for _, addr := range slices.Sorted(maps.Keys(m.sessions)) {
		state := m.sessions[addr].state.Load()
		if state.err != nil {
			m.host.Health(fmt.Errorf("rocketmq: the broker at %s: %w", addr, state.err))
			return
		}
		joined = joined || state.members != nil
	}
	if joined {
		m.host.Health(nil)
	} else if err := m.routeErr.Load(); err != nil {
		m.host.Health(fmt.Errorf("rocketmq: %w", *err))
	} else if len(m.sessions) == 0 {
		m.host.Health(fmt.Errorf("rocketmq: no broker of group %s's topics has a live master", m.cfg.Group))
	}
}

func (m *member) rebalance(ctx context.Context) {
	wanted := map[remoting.Queue]bool{}
	for topic, route := range m.lastRoutes {
		m.addShare(wanted, topic, route)
	}
	m.claimsMu.Lock()
	var gained, lost []string
	for queue, c := range m.claims {
		if !wanted[queue] && c.wanted {
			c.wanted = false
			c.revoke()
			lost = append(lost, c.name.String())
		}
		if !c.wanted && c.finished {
			delete(m.claims, queue)
		}
	}
	for queue, ours := range wanted {
		// One that is still draining is claimed anew once it has finished, so that its unlock cannot undo the new lock.
		if ours && m.claims[queue] == nil {
			m.claims[queue] = m.startClaim(ctx, queue)
			gained = append(gained, m.claims[queue].name.String())
		} else if h := m.histories[queue]; !ours && h != nil {
			h.owned.Store(false)
		}
	}
	m.claimsMu.Unlock()
	if len(gained)+len(lost) > 0 {
		slices.Sort(gained)
		slices.Sort(lost)
		m.log.Info("rocketmq: assignment changed", "member", m.identity.ID, "gained", gained, "lost", lost)
	}
}

// addShare records, for each queue of a topic whose owner is known, whether that is this member.
func (m *member) addShare(wanted map[remoting.Queue]bool, topic string, route remoting.Route) {
	var queues []allocate.Queue
	var members []string
	// Every member asks the first broker by name that it can reach, so they agree even while the brokers do not.
	for _, name := range slices.Sorted(maps.Keys(route)) {
		if members == nil {
			members = m.view.Load().brokers[name].members
		}
		if route[name].Readable {
			for id := range route[name].ReadQueues {
				queues = append(queues, allocate.Queue{Topic: topic, Broker: name, ID: id})
			}
		}
	}
	if members == nil {
		// Nothing is known, so nothing changes. The claims stay, to unlock their queues if those go to another member.
		for queue, c := range m.claims {
			if queue.Topic == topic && c.wanted {
				wanted[queue] = true
			}
		}
		return
	}
	for _, queue := range queues {
		wanted[remoting.Queue{Topic: topic, BrokerName: queue.Broker, ID: queue.ID}] = false
	}
	for _, queue := range m.allocator.Share(m.cfg.Group, m.identity.ID, queues, members) {
		wanted[remoting.Queue{Topic: topic, BrokerName: queue.Broker, ID: queue.ID}] = true
	}
}

// subscriptions lists the topics as brokers are told them.
func (m *member) subscriptions() (all []remoting.Subscription) {
	for name, s := range m.topics {
		all = append(all, remoting.Subscription{Topic: name, Filter: s.Filter})
	}
	return all
}
