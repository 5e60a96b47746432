package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
)

// link keeps a member connected to one broker's master, and in the group there.
type link struct {
	member *member
	broker string
	state  atomic.Pointer[linkState]
}

// linkState never changes. Without a connection conn is nil, and without a fresh list members is.
type linkState struct {
	conn     *remoting.Conn
	members  []string
	replaced chan struct{}
}

func newLink(m *member, broker string) *link {
	l := &link{member: m, broker: broker}
	l.state.Store(&linkState{replaced: make(chan struct{})})
	return l
}

func (l *link) publish(conn *remoting.Conn, members []string) {
	close(l.state.Swap(&linkState{conn, members, make(chan struct{})}).replaced)
	wake.Up(l.member.news)
}

// await returns the connection once there is one, or nil when ctx ends.
func (l *link) await(ctx context.Context) *remoting.Conn {
	for ctx.Err() == nil {
		state := l.state.Load()
		if state.conn != nil && state.conn.Alive().Err() == nil {
			return state.conn
		}
		select {
		case <-state.replaced:
		case <-ctx.Done():
		}
	}
	return nil
}

// run is in the group until staying ends, and keeps the connection that it has then until connected ends.
func (l *link) run(connected, staying context.Context) {
	m, pause := l.member, retry.New(retry.DefaultMin, refreshEvery)
	for {
		// A broker that no route has is down or retired. The watcher of routes will see it return.
		if addr := m.master(l.broker); addr != "" {
			began := time.Now()
			err := l.connect(connected, staying, addr)
			if staying.Err() != nil {
				return
			}
			m.trouble("joining the group on broker "+l.broker, err)
			wake.Up(m.reroute)
			if time.Since(began) > refreshEvery {
				pause.Reset()
			}
		}
		if !pause.Wait(staying) {
			return
		}
	}
}

func (l *link) connect(connected, staying context.Context, addr string) error {
	conn, err := l.member.cluster.dialer.Dial(staying, addr)
	if err != nil {
		return err
	}
	defer l.publish(nil, nil)
	defer conn.Close()
	// The address may have passed to another broker, which would lock and serve its own queues under this one's name.
	if masters, err := l.member.nameServers.Masters(staying); err == nil && masters[l.broker] != addr {
		return fmt.Errorf("the name servers no longer have its master at %s", addr)
	}
	if err := l.attend(staying, conn, addr); staying.Err() == nil {
		return err
	}
	// Closing the connection has the same effect, so this is not worth a long wait, nor its error a report.
	brief, cancel := context.WithTimeout(context.WithoutCancel(staying), leaveWithin)
	defer cancel()
	_ = conn.Leave(brief, l.member.identity)
	<-connected.Done()
	return nil
}

// attend keeps the list of members fresh for as long as the connection is of use.
func (l *link) attend(ctx context.Context, conn *remoting.Conn, addr string) error {
	m := l.member
	ticker := time.NewTicker(refreshEvery)
	defer ticker.Stop()
	for first, beat := true, true; ; first = false {
		members, err := l.members(ctx, conn, beat)
		switch {
		case err == nil:
			if first {
				m.joined.Store(true)
				m.log.Info("rocketmq: connected to a broker", "broker", l.broker, "address", addr)
			}
			l.publish(conn, members)
		case first || ctx.Err() != nil || conn.Alive().Err() != nil:
			return err
		default: // a busy broker is no reason to lose its queues
			m.trouble("listing the members on broker "+l.broker, err)
			l.publish(conn, nil) // so that another broker's list decides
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
		if now := m.master(l.broker); now != addr && now != "" {
			return fmt.Errorf("its master has moved from %s to %s", addr, now)
		}
	}
}

func (l *link) members(ctx context.Context, conn *remoting.Conn, beat bool) ([]string, error) {
	m := l.member
	if beat {
		var subscriptions []remoting.Subscription
		for topic, s := range m.topics {
			subscriptions = append(subscriptions, remoting.Subscription{Topic: topic, Tags: s.tags})
		}
		if err := conn.Heartbeat(ctx, m.identity, subscriptions, m.started.UnixMilli()); err != nil {
			return nil, err
		}
	}
	members, err := conn.Members(ctx, m.group)
	if slices.Contains(members, m.identity.ID) {
		return members, nil
	}
	if err == nil || remoting.Refused(err, remoting.SystemError) {
		err = errors.Join(errors.New("the broker does not list this member; if it creates no groups itself, create the group"), err)
	}
	return nil, err
}
