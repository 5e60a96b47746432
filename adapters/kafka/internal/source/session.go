package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// session is what the member knows of its standing with the coordinator. The group's lock guards it.
type session struct {
	memberID string // empty while the member is out of its group
	expiry   *time.Timer
	fault    error // why it is out, or why the last probe failed
}

var (
	errSessionOver = errors.New("no heartbeat was answered for a whole session timeout")
	errNotJoined   = errors.New("the member has not joined its group yet")
	errNewMemberID = errors.New("the group had forgotten this member")
)

// enter needs the lock.
func (g *group) enter(memberID string) {
	if g.session.memberID == memberID {
		return
	}
	g.evict(errNewMemberID)
	g.session = session{memberID: memberID}
	g.session.expiry = time.AfterFunc(g.cfg.SessionTimeout, func() { g.expire(memberID, errSessionOver) })
	g.host.Health(nil)
}

// evict gives all partitions up at once. It needs the lock.
func (g *group) evict(cause error) {
	if g.session.memberID != "" {
		g.session.expiry.Stop()
		if len(g.owned) > 0 {
			g.log.Warn("kafka: this member has lost its partitions", "error", cause)
		}
		for _, o := range g.owned {
			o.lose()
		}
	}
	g.session = session{fault: fmt.Errorf("the member is out of its group: %w", cause)}
	if cause != errNewMemberID { //nolint:errorlint // never wrapped; the member is back already
		g.host.Health(g.session.fault)
	}
}

// expire ends the session of memberID, if that is still the current one.
func (g *group) expire(memberID string, cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.session.memberID == memberID && g.alive.Err() == nil {
		g.evict(cause)
		g.assignment = nil        // franz-go may have been waiting for a drain to announce it
		g.client.ForceRebalance() // franz-go may not have noticed, and only a new assignment starts the partitions again
	}
}

// watchSession sends heartbeats of its own. franz-go reports a lost session well after the coordinator has ended it,
// and sends no heartbeat during a join, while handlers go on.
func (g *group) watchSession() {
	for retry.Sleep(g.alive, max(g.cfg.HeartbeatInterval, min(g.cfg.SessionTimeout/10, time.Second))) {
		g.mu.Lock()
		memberID := g.session.memberID
		g.mu.Unlock()
		fault := g.topics.fault() // all that a member whose pattern matches nothing can go by
		if memberID != "" {
			g.probe(memberID)
			fault = g.fetcher.fault()
		}
		g.mu.Lock()
		for _, o := range g.owned {
			fault = cmp.Or(fault, o.outage.lasting())
		}
		g.host.Health(cmp.Or(g.session.fault, fault))
		g.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.session.expiry != nil {
		g.session.expiry.Stop()
	}
}

func (g *group) noteStart(o *ownership, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	o.outage.note(err)
}

// unreachableAfter is how long a partition must be out of reach for the member to count as unhealthy.
const unreachableAfter = 5 * time.Second

// outage is a run of failures.
type outage struct {
	last  error
	since time.Time
}

// note takes the result of an attempt.
func (o *outage) note(err error) {
	if err != nil && o.last == nil {
		o.since = time.Now()
	}
	o.last = err
}

func (o *outage) lasting() error {
	if o.last != nil && time.Since(o.since) > unreachableAfter {
		return o.last
	}
	return nil
}

func (g *group) probe(memberID string) {
	ctx, cancel := context.WithTimeout(g.alive, min(g.cfg.SessionTimeout/2, client.Timeout/2))
	defer cancel()
	sent := time.Now()
	_, generation := g.client.GroupMetadata()
	resp, err := (&kmsg.HeartbeatRequest{Group: g.cfg.Group, MemberID: memberID, Generation: generation}).RequestWith(ctx, g.client)
	if err == nil {
		err = client.Code(resp.ErrorCode)
	}
	switch {
	case client.Is(err, kafkago.UnknownMemberId):
		g.expire(memberID, err)
		return
	case client.Is(err, kafkago.IllegalGeneration):
		return // a join has just ended
	case client.Is(err, kafkago.RebalanceInProgress):
		err = nil
	case err != nil:
		err = fmt.Errorf("the group's coordinator does not answer: %w", err)
		g.report("heartbeat", err)
		g.client.ForceMetadataRefresh() // it may have a new address
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.session.memberID == memberID {
		if g.session.fault = err; err == nil {
			g.session.expiry.Reset(g.cfg.SessionTimeout - time.Since(sent))
		}
	}
}
