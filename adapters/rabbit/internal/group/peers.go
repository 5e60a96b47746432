package group

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// MaxTimeout is the longest heartbeat timeout.
const MaxTimeout = time.Hour

// Peers works out from heartbeats who is in a group, and which shards fall to one member. It has no clock and does no
// I/O. Members that have heard the same heartbeats reach the same plan. The zero value is ready to use.
type Peers struct {
	sessions map[string]peer
}

type peer struct {
	Heartbeat
	expires time.Time
}

// Record notes a peer's beat. It reports whether the plan may have changed, and whether the session is a new one.
func (ps *Peers) Record(b Heartbeat, now time.Time) (changed, isNew bool) {
	old, known := ps.sessions[b.Session]
	if b.Leaving {
		delete(ps.sessions, b.Session)
		return known, false
	}
	if ps.sessions == nil {
		ps.sessions = map[string]peer{}
	}
	ps.sessions[b.Session] = peer{b, now.Add(time.Duration(b.Timeout) * time.Millisecond)}
	// All else is fixed for a session.
	return !known || old.Warm != b.Warm, !known
}

// Expire forgets the peers that have been silent for too long. It reports whether there were any, and when to call it
// next, which is the zero time if there are no peers.
func (ps *Peers) Expire(now time.Time) (changed bool, next time.Time) {
	for session, p := range ps.sessions {
		if !p.expires.After(now) {
			delete(ps.sessions, session)
			changed = true
		} else if next.IsZero() || p.expires.Before(next) {
			next = p.expires
		}
	}
	return changed, next
}

// Share returns the shards that self should subscribe to, and the IDs of the members that count. An error does not
// make the result unusable; it says why the strategy was not followed.
func (ps *Peers) Share(self Heartbeat, strategy allocate.Strategy) (shards []allocate.Queue, members []string, err error) {
	beats := ps.current(self)
	group := groupOf(beats)
	for _, m := range group.Members {
		members = append(members, m.ID)
	}
	slices.Sort(members)
	for _, b := range beats {
		if _, counts := slices.BinarySearch(members, b.ID); counts && b.Strategy != self.Strategy {
			// Every member that counts sees some such difference, so all of them fall back together.
			strategy = allocate.Stable()
			err = fmt.Errorf("member %q uses strategy %s, not %s, so all use %s", b.ID, b.Strategy, self.Strategy, strategy.Name())
			break
		}
	}
	plan, failure := membership.Guard(func() (allocate.Plan, error) { return strategy.Allocate(group) })
	if failure != nil {
		// Each queue lets only one consumer be active, so it is safe for everyone to ask for everything.
		return queuesOf(self.Shards), members, errors.Join(err, fmt.Errorf("subscribing to every shard, because the strategy failed: %w", failure))
	}
	for _, q := range plan.Of(self.ID) {
		if q.ID < self.Shards[q.Topic] {
			shards = append(shards, q)
		}
	}
	return shards, members, err
}

// current returns the latest session of each ID, oldest first. An earlier session is one that died without a word.
func (ps *Peers) current(self Heartbeat) []Heartbeat {
	byAge := func(a, b Heartbeat) int {
		return cmp.Or(cmp.Compare(a.Started, b.Started), cmp.Compare(a.Session, b.Session))
	}
	latest := map[string]Heartbeat{self.ID: self}
	for _, p := range ps.sessions {
		if other, ok := latest[p.ID]; !ok || byAge(p.Heartbeat, other) > 0 {
			latest[p.ID] = p.Heartbeat
		}
	}
	return slices.SortedFunc(maps.Values(latest), byAge)
}

// groupOf counts the warm members. A topic that has none goes to its oldest member alone, since waiting would leave
// its shards without an owner.
func groupOf(oldestFirst []Heartbeat) allocate.Group {
	shards, covered := map[string]int{}, map[string]bool{}
	for _, b := range oldestFirst {
		for topic, n := range b.Shards {
			shards[topic] = max(shards[topic], n)
			covered[topic] = covered[topic] || b.Warm
		}
	}
	group := allocate.Group{Queues: queuesOf(shards)}
	for _, b := range oldestFirst {
		m := allocate.Member{ID: b.ID, Weight: b.Weight}
		for _, topic := range slices.Sorted(maps.Keys(b.Shards)) {
			if b.Warm || !covered[topic] {
				m.Topics = append(m.Topics, topic)
				covered[topic] = true
			}
		}
		if len(m.Topics) > 0 {
			group.Members = append(group.Members, m)
		}
	}
	return group
}

func queuesOf(shards map[string]int) []allocate.Queue {
	var queues []allocate.Queue
	for _, topic := range slices.Sorted(maps.Keys(shards)) {
		for id := range shards[topic] {
			queues = append(queues, allocate.Queue{Topic: topic, ID: id})
		}
	}
	return queues
}
