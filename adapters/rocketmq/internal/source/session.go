package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/allocation"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// session keeps a member connected to one master, and in the group there.
type session struct {
	member *member
	addr   string
	state  atomic.Pointer[sessionState]
	cancel context.CancelFunc

	topicWarning rate.Sometimes
}

// sessionState never changes. Without a connection conn is nil, and without a fresh list members is; err says why.
type sessionState struct {
	conn    *remoting.Conn
	members []string
	err     error
	// elected says that a controller chooses the master.
	elected bool
}

// startSession is in the group until inGroup ends, and keeps the connection that it has then until connected ends.
func (m *member) startSession(connected, inGroup context.Context, addr string) *session {
	s := &session{member: m, addr: addr}
	s.topicWarning.Interval = time.Minute
	s.state.Store(&sessionState{})
	connected, disconnect := context.WithCancel(connected)
	inGroup, leave := context.WithCancel(inGroup)
	s.cancel = func() {
		leave()
		disconnect()
	}
	m.connections.Go(func() {
		err := retry.New(retry.DefaultMin, refreshEvery).Persist(inGroup, func() error { return s.connect(connected, inGroup) }, s.failed)
		if err != nil {
			s.failed(err)
		}
	})
	return s
}

// drop ends the session at once, and with it every lease on its connection.
func (s *session) drop() {
	s.cancel()
	if conn := s.state.Load().conn; alive(conn) {
		s.member.log.Warn("rocketmq: the route has another master now; giving up the queues of the old one", "address", s.addr)
		conn.Close()
	}
}

func (s *session) publish(state sessionState) {
	s.state.Store(&state)
	wake.Up(s.member.changed)
}

func (s *session) failed(err error) {
	s.publish(sessionState{err: err})
	s.member.report("joining the group on the broker at "+s.addr, err)
	wake.Up(s.member.refreshRoutes)
}

func (s *session) connect(connected, inGroup context.Context) error {
	m := s.member
	conn, err := m.routes.NameServers.Pool.Dial(inGroup, s.addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	// No heartbeat goes out before the broker has answered: it could arrive long after we have given the connection up.
	if _, _ = conn.Members(inGroup, m.cfg.Group); !alive(conn) {
		return context.Cause(conn.Alive())
	}
	m.lookUpRoutes(inGroup) // see updateView
	if err := s.keepJoined(inGroup, conn); inGroup.Err() == nil {
		return err
	}
	// Closing the connection has the same effect, so this is not worth a long wait, nor its error a report.
	limited, cancel := context.WithTimeout(context.WithoutCancel(inGroup), leaveWithin)
	defer cancel()
	_ = conn.Leave(limited, m.identity)
	<-connected.Done()
	return nil
}

// keepJoined keeps the list of members fresh for as long as the connection is of use.
func (s *session) keepJoined(ctx context.Context, conn *remoting.Conn) error {
	m := s.member
	if err := s.checkFilters(ctx, conn); err != nil {
		return err
	}
	elected := conn.HasController(ctx)
	ticker := time.NewTicker(refreshEvery)
	defer ticker.Stop()
	for first, heartbeat := true, true; ; first = false {
		members, err := s.members(ctx, conn, heartbeat)
		switch {
		case err == nil:
			m.login.Worked()
			s.publish(sessionState{conn: conn, members: members, elected: elected})
		case first || ctx.Err() != nil || !alive(conn):
			return err
		default: // a busy broker is no reason to lose its queues
			m.report("listing the members on the broker at "+s.addr, err)
			s.publish(sessionState{conn: conn, err: err, elected: elected}) // so that another broker's list decides
		}
		select {
		case <-ticker.C:
			if heartbeat = true; !allocation.AllNameTopics(members) {
				s.checkTopics(ctx, conn)
			}
		case <-conn.Changes():
			heartbeat = false // among members whose topics differ, each heartbeat is announced as a change
		case <-conn.Alive().Done():
			return context.Cause(conn.Alive())
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *session) members(ctx context.Context, conn *remoting.Conn, heartbeat bool) ([]string, error) {
	m := s.member
	if heartbeat {
		// A broker that works on a heartbeat after the leave or the close keeps the member, and its share, for minutes.
		graceful, cancel := withGracePeriod(ctx, driver.SaveTimeout)
		defer cancel()
		if err := conn.Heartbeat(graceful, m.identity, m.subscriptions(), m.started.UnixMilli()); err != nil {
			return nil, err
		}
	}
	members, err := conn.Members(ctx, m.cfg.Group)
	if slices.Contains(members, m.identity.ID) {
		return slices.Sorted(slices.Values(members)), nil
	}
	if err == nil || remoting.Refused(err, remoting.SystemError) {
		err = errors.Join(errors.New("the broker does not list this member; if it creates no groups itself, create the group"), err)
	}
	return nil, err
}

func (s *session) checkFilters(ctx context.Context, conn *remoting.Conn) error {
	for _, sub := range s.member.subscriptions() {
		if sub.Filter.SQL == "" {
			continue
		}
		switch err := conn.CheckFilter(ctx, s.member.identity, sub); {
		case remoting.Refused(err, remoting.BadFilter):
			return retry.Final(fmt.Errorf("SourceConfig.SQL of topic %s, %.200q, does not compile: %w", sub.Topic, sub.Filter.SQL, err))
		case remoting.RefusedWith(err, remoting.SystemError, "does not support"):
			return retry.Final(fmt.Errorf("SourceConfig.SQL needs enablePropertyFilter=true on the brokers: %w", err))
		case err != nil:
			return err
		}
	}
	return nil
}

// checkTopics runs just before a heartbeat. A broker keeps the topics of the group's last one, so if one of ours is
// missing, a member without it has sent a heartbeat since we did.
func (s *session) checkTopics(ctx context.Context, conn *remoting.Conn) {
	m := s.member
	theirs, err := conn.Topics(ctx, m.cfg.Group)
	for topic := range m.cfg.Topics {
		if err == nil && !slices.Contains(theirs, topic) {
			s.topicWarning.Do(func() {
				m.log.Warn("rocketmq: another member does not read the topic; its share of the queues waits until it does, or has left",
					"topic", topic)
			})
		}
	}
}
