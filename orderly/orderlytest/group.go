package orderlytest

import (
	"fmt"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// group is the broker's side of a consumer group. The Broker's lock guards all in this file.
type group struct {
	broker  *Broker
	members map[*member]struct{}
	plan    allocate.Plan
	grants  map[*queue]*grant
	saved   map[*queue]driver.Progress
	// changed tells members that a heartbeat would bring news.
	changed signal
}

// member is the broker's record of one run of a Source.
type member struct {
	id     string
	cfg    SourceConfig
	queues []*queue // of its topics
	expiry *time.Timer
	// Neither is ever unset, so a heartbeat that arrives late cannot bring a member back.
	leaving, left bool
}

// grant is one period in which a member owns a queue.
type grant struct {
	queue *queue
	owner *member
	from  driver.Progress
	saves int // the number of the last save that was stored
}

// assignment answers a heartbeat.
type assignment struct {
	// keep has all of the member's grants, and says of each whether it is to stay.
	keep map[*grant]bool
	// atEnd says that the group has handled all that the member's topics hold.
	atEnd bool
}

// Saved returns the progress that the group has saved for a queue. Its Oldest is the offset below which all is handled.
func (b *Broker) Saved(group string, queue orderly.Queue) driver.Progress {
	b.mu.Lock()
	defer b.mu.Unlock()
	q, err := b.queue(queue.Topic, queue.ID)
	if err != nil {
		return driver.Progress{}
	}
	return cloneProgress(b.group(group).saved[q])
}

func cloneProgress(p driver.Progress) driver.Progress {
	p.Done, p.SetAside = slices.Clone(p.Done), slices.Clone(p.SetAside)
	return p
}

func (b *Broker) group(name string) *group {
	if b.groups == nil {
		b.groups = map[string]*group{}
	}
	if b.groups[name] == nil {
		b.groups[name] = &group{
			broker: b, members: map[*member]struct{}{}, grants: map[*queue]*grant{}, saved: map[*queue]driver.Progress{},
		}
	}
	return b.groups[name]
}

// newMember returns a member that joins its group with its first heartbeat.
func (b *Broker) newMember(cfg SourceConfig) (*group, *member, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.members++
	m := &member{id: fmt.Sprintf("%09d", b.members), cfg: cfg}
	for _, topic := range cfg.Topics {
		queues, err := b.topic(topic)
		if err != nil {
			return nil, nil, err
		}
		m.queues = append(m.queues, queues...)
	}
	return b.group(cfg.Group), m, nil
}

// heartbeat may be repeated or arrive late, with no harm.
func (g *group) heartbeat(m *member, released []*grant, leaving bool) assignment {
	if m.left {
		return assignment{}
	}
	_, known := g.members[m]
	startsLeaving := leaving && !m.leaving
	g.members[m], m.leaving = struct{}{}, m.leaving || leaving
	if !known || startsLeaving {
		g.rebalance()
	}
	g.expireLater(m)
	for _, grant := range released {
		if g.grants[grant.queue] == grant {
			delete(g.grants, grant.queue)
			g.changed.notify()
		}
	}

	answer := assignment{keep: map[*grant]bool{}, atEnd: true}
	for _, q := range m.queues {
		if _, found := g.saved[q]; !found {
			g.saved[q] = driver.Progress{Next: q.startOffset(m.cfg.Start)}
		}
		owner, _ := g.plan.Owner(q.forAllocation())
		if g.grants[q] == nil && owner == m.id {
			g.grants[q] = &grant{queue: q, owner: m, from: cloneProgress(g.saved[q])}
		}
		if grant := g.grants[q]; grant != nil && grant.owner == m {
			answer.keep[grant] = owner == m.id
		}
		answer.atEnd = answer.atEnd && g.atEnd(q)
	}
	return answer
}

func (g *group) atEnd(q *queue) bool { return g.saved[q].Oldest() >= q.end() }

func (q *queue) forAllocation() allocate.Queue { return allocate.Queue{Topic: q.id.Topic, ID: q.id.ID} }

func (q *queue) startOffset(start orderly.Start) int64 {
	first := slices.IndexFunc(q.messages, func(msg orderly.Message) bool { return !msg.Time.Before(start.Time()) })
	if first < 0 || start.Newest() {
		return q.end()
	}
	return int64(first)
}

func (g *group) expireLater(m *member) {
	if m.expiry != nil {
		m.expiry.Reset(m.cfg.Session)
		return
	}
	m.expiry = time.AfterFunc(m.cfg.Session, func() {
		g.broker.mu.Lock()
		defer g.broker.mu.Unlock()
		g.remove(m)
	})
}

func (g *group) leave(m *member) {
	if m.left = true; m.expiry != nil {
		m.expiry.Stop()
		g.remove(m)
	}
}

func (g *group) remove(m *member) {
	delete(g.members, m)
	for q, grant := range g.grants {
		if grant.owner == m {
			delete(g.grants, q)
		}
	}
	g.rebalance()
}

func (g *group) rebalance() {
	input, listed := allocate.Group{Previous: g.plan}, map[*queue]bool{}
	for m := range g.members {
		if m.leaving {
			continue
		}
		input.Members = append(input.Members, allocate.Member{ID: m.id, Topics: m.cfg.Topics})
		for _, q := range m.queues {
			if !listed[q] {
				input.Queues, listed[q] = append(input.Queues, q.forAllocation()), true
			}
		}
	}
	// Ids and queues are unique, so this fails only when no member is left, and then the empty plan is right.
	g.plan, _ = allocate.Sticky().Allocate(input)
	g.changed.notify()
}

func (g *group) save(grant *grant, number int, progress driver.Progress) error {
	q := grant.queue
	if g.grants[q] != grant {
		return fmt.Errorf("orderlytest: queue %v has passed to another member", q.id)
	}
	if number > grant.saves {
		grant.saves, g.saved[q] = number, progress
		if g.atEnd(q) {
			g.changed.notify()
		}
	}
	return nil
}
