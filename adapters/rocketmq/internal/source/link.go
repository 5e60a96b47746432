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

// link keeps a member connected to one master, and in the group there.
type link struct {
	member *member
	addr   string
	state  atomic.Pointer[linkState]
	cancel context.CancelFunc

	topicCheck, topicWarning rate.Sometimes
}

// linkState never changes. Without a connection conn is nil, and without a fresh list members is; err says why.
type linkState struct {
	conn    *remoting.Conn
	members []string
	err     error
}

// startLink is in the group until staying ends, and keeps the connection that it has then until connected ends.
func (m *member) startLink(connected, staying context.Context, addr string) *link {
	l := &link{member: m, addr: addr}
	l.topicCheck.Interval, l.topicWarning.Interval = refreshEvery/5, time.Minute
	l.state.Store(&linkState{})
	connected, disconnect := context.WithCancel(connected)
	staying, leave := context.WithCancel(staying)
	l.cancel = func() {
		leave()
		disconnect()
	}
	m.linking.Go(func() {
		err := retry.New(retry.DefaultMin, refreshEvery).Persist(staying, func() error { return l.connect(connected, staying) }, l.failed)
		if err != nil {
			l.failed(err)
		}
	})
	return l
}

// drop ends the link at once, and with it every lease on its connection.
func (l *link) drop() {
	l.cancel()
	if conn := l.state.Load().conn; alive(conn) {
		l.member.log.Warn("rocketmq: the route has another master now; giving up the queues of the old one", "address", l.addr)
		conn.Close()
	}
}

func (l *link) publish(state linkState) {
	l.state.Store(&state)
	wake.Up(l.member.changed)
}

func (l *link) failed(err error) {
	l.publish(linkState{err: err})
	l.member.report("joining the group on the broker at "+l.addr, err)
	wake.Up(l.member.reroute)
}

func (l *link) connect(connected, staying context.Context) error {
	m := l.member
	conn, err := m.routes.NameServers.Pool.Dial(staying, l.addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	// No heartbeat goes out before the broker has answered: it could arrive long after we have given the connection up.
	if _, _ = conn.Members(staying, m.cfg.Group); !alive(conn) {
		return context.Cause(conn.Alive())
	}
	m.lookUpRoutes(staying) // see updateView
	if err := l.keepJoined(staying, conn); staying.Err() == nil {
		return err
	}
	// Closing the connection has the same effect, so this is not worth a long wait, nor its error a report.
	brief, cancel := context.WithTimeout(context.WithoutCancel(staying), leaveWithin)
	defer cancel()
	_ = conn.Leave(brief, m.identity)
	<-connected.Done()
	return nil
}

// keepJoined keeps the list of members fresh for as long as the connection is of use.
func (l *link) keepJoined(ctx context.Context, conn *remoting.Conn) error {
	m := l.member
	if err := l.checkFilters(ctx, conn); err != nil {
		return err
	}
	ticker := time.NewTicker(refreshEvery)
	defer ticker.Stop()
	for first, beat := true, true; ; first = false {
		members, err := l.members(ctx, conn, beat)
		switch {
		case err == nil:
			m.login.Worked()
			unchanged := slices.Equal(members, l.state.Load().members)
			l.publish(linkState{conn: conn, members: members})
			if !beat && unchanged && !allocation.AllNameTopics(members) {
				l.topicCheck.Do(func() { l.checkTopics(ctx, conn) })
			}
		case first || ctx.Err() != nil || !alive(conn):
			return err
		default: // a busy broker is no reason to lose its queues
			m.report("listing the members on the broker at "+l.addr, err)
			l.publish(linkState{conn: conn, err: err}) // so that another broker's list decides
		}
		select {
		case <-ticker.C:
			beat = true
		case <-conn.Changes():
			beat = false // among members whose topics differ, each heartbeat is announced as a change
		case <-conn.Alive().Done():
			return context.Cause(conn.Alive())
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (l *link) members(ctx context.Context, conn *remoting.Conn, beat bool) ([]string, error) {
	m := l.member
	if beat {
		// A broker that works on a heartbeat after the leave or the close keeps the member, and its share, for minutes.
		lingering, cancel := linger(ctx, driver.SaveTimeout)
		defer cancel()
		if err := conn.Heartbeat(lingering, m.identity, m.subscriptions(), m.started.UnixMilli()); err != nil {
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

func (l *link) checkFilters(ctx context.Context, conn *remoting.Conn) error {
	for _, s := range l.member.subscriptions() {
		if s.Filter.SQL == "" {
			continue
		}
		switch err := conn.CheckFilter(ctx, l.member.identity, s); {
		case remoting.Refused(err, remoting.BadFilter):
			return retry.Final(fmt.Errorf("SourceConfig.SQL of topic %s, %.200q, does not compile: %w", s.Topic, s.Filter.SQL, err))
		case remoting.RefusedWith(err, remoting.SystemError, "does not support"):
			return retry.Final(fmt.Errorf("SourceConfig.SQL needs enablePropertyFilter=true on the brokers: %w", err))
		case err != nil:
			return err
		}
	}
	return nil
}

// checkTopics looks for the cause of an announcement that changed no member: a heartbeat with other topics.
func (l *link) checkTopics(ctx context.Context, conn *remoting.Conn) {
	m := l.member
	theirs, err := conn.Topics(ctx, m.cfg.Group)
	for topic := range m.cfg.Topics {
		if err == nil && !slices.Contains(theirs, topic) {
			l.topicWarning.Do(func() {
				m.log.Warn("rocketmq: another member does not read the topic; its share of the queues waits until it does, or has left",
					"topic", topic)
			})
		}
	}
}
