package rocketmq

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

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// refreshEvery is how often a heartbeat is sent, and routes and members are asked for. Brokers also announce a
	// change of members.
	refreshEvery = 5 * time.Second
	// leaveWithin is how long a stop stays in the group while it drains. Leaving last lets stock members, which try a
	// lock once per announcement, find it free. But one slow handler must not keep all the other queues idle.
	leaveWithin = time.Second
)

// member is one run of a Source. Its own goroutine does no I/O, so no broker can hold up a rebalance: a link per
// broker and one watcher of routes tell it what they learn, and it starts and stops a claim per queue.
type member struct {
	*Source
	host     driver.Host
	log      *slog.Logger
	identity remoting.Member
	strategy *Strategy
	started  time.Time

	nameServers *remoting.NameServers
	// masters has each broker's address by the newest look-up. The route of a deleted topic can be much older.
	masters sync.Map

	joined  atomic.Bool // some broker has accepted a heartbeat
	fail    context.CancelCauseFunc
	routes  atomic.Pointer[map[string]remoting.Route] // by topic; replaced, never changed
	news    chan struct{}                             // routes or members may have changed
	reroute chan struct{}                             // a broker may have moved

	// These belong to the member's goroutine.
	links             map[string]*link
	claims            map[remoting.Queue]*claim // including those that are still draining
	linking, claiming sync.WaitGroup
}

func newMember(s *Source, host driver.Host) (*member, error) {
	allocation := s.cfg.Allocation
	allocation.Logger = cmp.Or(allocation.Logger, host.Logger)
	strategy, err := NewStrategy(s.cfg.Strategy, allocation)
	if err != nil {
		return nil, err
	}
	machine, _ := os.Hostname() // only a label: the instance name is unique by itself
	machine = cmp.Or(strings.ReplaceAll(machine, "@", "-"), "unknown")
	m := &member{
		Source: s, host: host, log: host.Logger.With("group", s.group), strategy: strategy, started: time.Now(),
		identity: remoting.Member{Group: s.group, ID: machine + "@" + strategy.NewInstance()},
		news:     make(chan struct{}, 1), reroute: make(chan struct{}, 1),
		links: map[string]*link{}, claims: map[remoting.Queue]*claim{},
	}
	m.routes.Store(&map[string]remoting.Route{})
	m.nameServers = s.cluster.connect()
	return m, nil
}

func (m *member) run(ctx context.Context) error {
	defer m.nameServers.Pool.Close()
	failed, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	m.fail = fail
	active, stop := context.WithCancel(ctx)
	defer stop()
	// Connections outlive ctx, since draining queues need their locks and must save.
	connected, disconnect := context.WithCancel(context.WithoutCancel(ctx))
	defer disconnect()
	staying, leave := context.WithCancel(connected)
	defer leave()

	m.linking.Go(func() { m.watchRoutes(active) })
	for active.Err() == nil {
		select {
		case <-m.news:
			m.linkBrokers(connected, staying)
			m.rebalance(active)
		case <-failed.Done():
			stop()
		case <-active.Done():
		}
	}

	impatient := time.AfterFunc(leaveWithin, leave)
	defer impatient.Stop()
	m.claiming.Wait()
	disconnect() // which leaves the group too
	m.linking.Wait()
	return context.Cause(failed)
}

// trouble reports a fault. Being denied is final only at the start: later it may be a broker that is still loading
// its users, and the other brokers may be serving us.
func (m *member) trouble(doing string, err error, attrs ...any) {
	if remoting.Denied(err) && !m.joined.Load() {
		m.fail(fmt.Errorf("%s: %w", doing, err))
		return
	}
	m.log.Warn("rocketmq: "+doing+" failed; retrying", append(attrs, "error", err)...)
}

// watchRoutes keeps a topic's last route when it gets none, so consuming goes on while name servers are down.
func (m *member) watchRoutes(ctx context.Context) {
	pause := retry.New(retry.DefaultMin, refreshEvery)
	for {
		wait := refreshEvery
		for topic, subscription := range m.topics {
			route, err := m.nameServers.Route(ctx, topic)
			switch {
			case ctx.Err() != nil:
				return
			case err == nil:
				m.setRoute(topic, route)
			case !subscription.retries: // which does not exist before the first heartbeat
				m.trouble("looking up topic "+topic, err)
				wait = 0
			}
		}
		if wait == 0 {
			wait = pause.Next()
		} else {
			pause.Reset()
		}
		select {
		case <-ctx.Done():
			return
		case <-m.reroute:
		case <-time.After(wait):
		}
	}
}

func (m *member) setRoute(topic string, route remoting.Route) {
	for broker, placement := range route {
		m.masters.Store(broker, placement.Master)
	}
	if routes := *m.routes.Load(); !maps.Equal(routes[topic], route) {
		for broker := range routes[topic] {
			if _, ok := route[broker]; !ok {
				m.log.Warn("rocketmq: a broker has left the route; its queues wait", "topic", topic, "broker", broker)
			}
		}
		routes = maps.Clone(routes)
		routes[topic] = route
		m.routes.Store(&routes)
		wake.Up(m.news)
		for broker, placement := range route {
			if placement.Master == "" || !placement.Readable {
				m.log.Warn("rocketmq: a broker has no live master, or forbids reading; its queues wait", "topic", topic, "broker", broker)
			}
		}
	}
}

// master returns the broker's address, or nothing if no route has it.
func (m *member) master(broker string) string {
	for _, route := range *m.routes.Load() {
		if _, ok := route[broker]; ok {
			newest, _ := m.masters.Load(broker)
			addr, _ := newest.(string)
			return addr
		}
	}
	return ""
}

func (m *member) linkBrokers(connected, staying context.Context) {
	for _, route := range *m.routes.Load() {
		for broker := range route {
			if m.links[broker] == nil {
				l := newLink(m, broker)
				m.links[broker] = l
				m.linking.Go(func() { l.run(connected, staying) })
			}
		}
	}
}

func (m *member) rebalance(ctx context.Context) {
	wanted := map[remoting.Queue]bool{}
	for topic, route := range *m.routes.Load() {
		for _, queue := range m.share(topic, route) {
			wanted[queue] = true
		}
	}
	var gained, lost []string
	for queue, c := range m.claims {
		if !wanted[queue] && c.wanted {
			c.wanted = false
			c.revoke()
			lost = append(lost, c.name.String())
		}
		if !c.wanted && c.finished.Load() {
			delete(m.claims, queue)
		}
	}
	for queue := range wanted {
		// One that is still draining is claimed anew once it has finished, so that its unlock cannot undo the new lock.
		if l := m.links[queue.BrokerName]; m.claims[queue] == nil && l != nil {
			m.claims[queue] = m.startClaim(ctx, l, queue)
			gained = append(gained, m.claims[queue].name.String())
		}
	}
	if len(gained)+len(lost) > 0 {
		slices.Sort(gained)
		slices.Sort(lost)
		m.log.Info("rocketmq: assignment changed", "member", m.identity.ID, "gained", gained, "lost", lost)
	}
}

// share returns the queues of a topic that this member should hold.
func (m *member) share(topic string, route remoting.Route) (own []remoting.Queue) {
	var queues []allocate.Queue
	var members []string
	// Every member asks the first broker by name that it can reach, so they agree even while the brokers do not.
	for _, broker := range slices.Sorted(maps.Keys(route)) {
		if l := m.links[broker]; l != nil && members == nil {
			members = l.state.Load().members
		}
		if route[broker].Readable {
			for id := range route[broker].ReadQueues {
				queues = append(queues, allocate.Queue{Topic: topic, Broker: broker, ID: id})
			}
		}
	}
	if members == nil {
		// Nothing is known, so nothing changes. The claims stay, to unlock their queues if those go to another member.
		for queue, c := range m.claims {
			if queue.Topic == topic && c.wanted {
				own = append(own, queue)
			}
		}
		return own
	}
	for _, queue := range m.strategy.share(m.group, m.identity.ID, queues, members) {
		own = append(own, remoting.Queue{Topic: topic, BrokerName: queue.Broker, ID: queue.ID})
	}
	return own
}
