package source

import (
	"context"
	"fmt"
	"reflect"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
)

// rejoinWithin is how long the other members may take to notice that a master has moved or restarted, and to join it.
const rejoinWithin = 2 * refreshEvery

// view is what the member knows of the brokers, by name. It never changes; replaced is closed when there is a newer one.
type view struct {
	brokers  map[string]broker
	replaced chan struct{}
}

type broker struct {
	conn     *remoting.Conn // to the master, or nil
	members  []string       // nil without a fresh list
	replicas []string

	lastConn *remoting.Conn
	// rejoinDeadline is when the others have had time to rejoin. A new or restarted master has no locks and lists only the
	// members that have found it, so until then a queue that it grants may still be in another member's hands.
	rejoinDeadline time.Time
}

// awaitBroker returns the broker once its master is connected, or false when ctx ends.
func (m *member) awaitBroker(ctx context.Context, name string) (broker, bool) {
	for ctx.Err() == nil {
		v := m.view.Load()
		if b := v.brokers[name]; alive(b.conn) {
			return b, true
		}
		select {
		case <-v.replaced:
		case <-ctx.Done():
		}
	}
	return broker{}, false
}

func alive(conn *remoting.Conn) bool { return conn != nil && conn.Alive().Err() == nil }

func (m *member) watchRoutes(ctx context.Context) {
	pause := retry.New(retry.DefaultMin, refreshEvery)
	for {
		var failure *error
		for topic, err := range m.lookUpRoutes(ctx) {
			failure = new(fmt.Errorf("looking up topic %s: %w", topic, err))
			m.report("looking up topic "+topic, err)
		}
		m.routeErr.Store(failure)
		wake.Up(m.changed)
		wait := pause.Next()
		if failure == nil {
			wait = refreshEvery
			pause.Reset()
		}
		next := time.After(wait)
		if !retry.Sleep(ctx, retry.DefaultMin) { // however many queues ask at once
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-m.refreshRoutes:
		case <-next:
		}
	}
}

// lookUpRoutes asks about all topics at once, and returns the failures.
func (m *member) lookUpRoutes(ctx context.Context) map[string]error {
	began := time.Now()
	for topic := range m.topics {
		m.routes.Peek(topic, 0)
	}
	failures := map[string]error{}
	for topic, s := range m.topics {
		maxAge := time.Since(began) + time.Millisecond
		if s.retries { // it does not exist before the first heartbeat, and only the slowest name server can settle that
			limited, cancel := context.WithTimeout(ctx, time.Second)
			m.routes.Get(limited, topic, maxAge)
			cancel()
		} else if err := m.routes.Get(ctx, topic, maxAge).Err; err != nil && ctx.Err() == nil {
			failures[topic] = err
		}
	}
	return failures
}

// readRoutes keeps a topic's last route for allocation, so that consuming goes on while name servers are down or have
// just restarted. It returns each broker's placement by the newest route that has its master.
func (m *member) readRoutes() map[string]remoting.Placement {
	placements, found := map[string]remoting.Placement{}, map[string]time.Time{}
	for topic, s := range m.topics {
		cached := m.routes.Last(topic)
		for name, placement := range cached.Current() {
			if placements[name].Master == "" || placement.Master != "" && cached.Found.After(found[name]) {
				placements[name], found[name] = placement, cached.Found
			}
		}
		if last := m.lastRoutes[topic]; !reflect.DeepEqual(last, cached.Route) {
			m.lastRoutes[topic] = cached.Route
			s.rememberQueues(cached.Route)
			m.logRoute(topic, last, cached.Route)
		}
	}
	return placements
}

func (m *member) logRoute(topic string, last, route remoting.Route) {
	for name := range last {
		if _, ok := route[name]; !ok {
			m.log.Warn("rocketmq: a broker has left the route; its queues wait", "topic", topic, "broker", name)
		}
	}
	for name, placement := range route {
		if placement.Master == "" || !placement.Readable {
			m.log.Warn("rocketmq: a broker has no live master, or forbids reading; its queues wait", "topic", topic, "broker", name)
		}
	}
}

// updateView keeps one session for each master's address, which a proxy has for all its brokers.
func (m *member) updateView(connected, inGroup context.Context) {
	// Read before the routes, which a session looks up before it offers a connection: its address may have passed to
	// another broker, which would lock and serve its own queues under the old one's name.
	states := map[string]*sessionState{}
	for addr, s := range m.sessions {
		states[addr] = s.state.Load()
	}
	old, placements := m.view.Load(), m.readRoutes()
	for name := range old.brokers {
		if _, listed := placements[name]; !listed {
			placements[name] = remoting.Placement{}
		}
	}
	next, used := &view{brokers: map[string]broker{}, replaced: make(chan struct{})}, map[string]bool{}
	for name, placement := range placements {
		b, addr := old.brokers[name], placement.Master
		if addr == "" && alive(b.conn) {
			addr = b.conn.Addr() // the name servers may merely have lost sight of it
		}
		b.conn, b.members, b.replicas = nil, nil, placement.Replicas
		if state := states[addr]; state != nil {
			b.conn, b.members = state.conn, state.members
		}
		if b.conn != nil && b.conn != b.lastConn {
			// Just after a switch the route lacks the old master, so a new member cannot ask it about its locks.
			if b.lastConn != nil || states[addr].elected && len(b.replicas) == 0 {
				b.rejoinDeadline = time.Now().Add(rejoinWithin)
			}
			b.lastConn = b.conn
			m.log.Info("rocketmq: connected to a broker", "broker", name, "address", addr)
		}
		if used[addr] = true; addr != "" && m.sessions[addr] == nil {
			m.sessions[addr] = m.startSession(connected, inGroup, addr)
		}
		next.brokers[name] = b
	}
	m.view.Store(next)
	close(old.replaced)
	for addr, s := range m.sessions {
		if !used[addr] {
			s.drop()
			delete(m.sessions, addr)
		}
	}
}
