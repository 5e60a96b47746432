package allocate

import (
	"errors"
	"fmt"
	"iter"
)

// maxQueues keeps a wrong count from exhausting memory.
const maxQueues = 1 << 26

// Run is Count queues of a topic that have consecutive IDs from First, the same Zone, and no Broker.
type Run struct {
	Topic        string
	First, Count int
	Zone         string
}

// Rebalance is a [Group] in compact form, for plugging a strategy into a Kafka client. It gives the same plans, several
// times faster on large groups, because no Queue values are made. It is not safe for concurrent use.
type Rebalance struct{ draft draft }

// NewRebalance checks a group as [Strategy.Allocate] does. The runs may come in any order, and hold up to 2²⁶
// queues in all. There is no history at first.
func NewRebalance(members []Member, runs iter.Seq[Run]) (*Rebalance, error) {
	var c collector
	if runs != nil {
		room := maxQueues
		for run := range runs {
			if run.Count < 0 || run.Count > room {
				return nil, fmt.Errorf("allocate: topic %q has a run of %d queues; a group holds 0 to %d in all", run.Topic, run.Count, maxQueues)
			}
			if room -= run.Count; run.Count > 0 {
				c.add(&Queue{Topic: run.Topic, ID: run.First, Zone: run.Zone}, run.Count)
			}
		}
	}
	d, err := newDraft(members, &c)
	if err != nil {
		return nil, err
	}
	return &Rebalance{*d}, nil
}

// Topics returns the topics that have queues, sorted.
func (r *Rebalance) Topics() []string {
	topics := make([]string, len(r.draft.spans))
	for i, s := range r.draft.spans {
		topics[i] = s.topic
	}
	return topics
}

// Recall adds to the history what plan gives to the members for which trust is true, or to all members if trust is nil.
// Like [Rebalance.Claim], it knows a member by its index in the list given to NewRebalance.
func (r *Rebalance) Recall(plan Plan, trust func(member int) bool) {
	d := &r.draft
	members := d.membersIn(plan)
	for i, m := range members {
		if m != none && trust != nil && !trust(int(d.listedAt[m])) {
			members[i] = none
		}
	}
	d.adopt(plan, members, d.previous)
}

// Claim adds to the history that a member owned these queues of Topics()[topic]. It overrides what was said of them before.
// A member, topic or ID that the group does not have is ignored.
func (r *Rebalance) Claim(member, topic int, ids ...int) {
	d := &r.draft
	if member < 0 || member >= len(d.members) || topic < 0 || topic >= len(d.spans) {
		return
	}
	m := d.sortedAt[member]
	from := d.start[topic]
	owners := d.previous[from:d.start[topic+1]]
	for _, id := range ids {
		if d.ids != nil {
			id = int(d.findIn(topic, id) - from)
		}
		if 0 <= id && id < len(owners) {
			owners[id] = m
		}
	}
}

// Previous returns the history so far.
func (r *Rebalance) Previous() Plan { return r.draft.previousPlan() }

// Allocate runs s, which may be any strategy.
func (r *Rebalance) Allocate(s Strategy) (Plan, error) {
	if s == nil {
		return Plan{}, errors.New("allocate: the strategy is nil")
	}
	if len(r.draft.members) == 0 {
		return Plan{}, errNoMembers
	}
	return r.draft.run(s)
}

// IDs returns plan as Kafka clients take it: for each member, in the order given to NewRebalance, the sorted queue IDs of
// each topic that it has any of. It also returns how many queues that is. The result is the caller's own.
func (r *Rebalance) IDs(plan Plan) (byMember []map[string][]int, queues int) {
	t, d := &plan.table, &r.draft
	byMember = make([]map[string][]int, len(d.members))
	ids := make([]int, len(plan.owned.items))
	var ends []int // where each of a member's topics ends
	for theirs, m := range d.membersIn(plan) {
		if m == none {
			continue
		}
		rows := plan.owned.of(int32(theirs))
		ends = ends[:0]
		for i := 0; i < len(rows); ends = append(ends, i) {
			i += t.idsOfSpan(ids[i:], rows[i:])
		}
		byTopic, from := make(map[string][]int, len(ends)), 0
		for _, to := range ends {
			byTopic[t.spans[t.spanOf[rows[from]]].topic], from = ids[from:to:to], to
		}
		byMember[d.listedAt[m]], ids = byTopic, ids[len(rows):]
		queues += len(rows)
	}
	return byMember, queues
}

// idsOfSpan writes to ids the IDs of the sorted rows, as far as those are in the span of the first, and returns how many.
func (t *table) idsOfSpan(ids []int, rows []int32) int {
	s := t.spanOf[rows[0]]
	from, to := t.start[s], t.start[s+1]
	for i, row := range rows {
		switch {
		case row >= to:
			return i
		case t.ids == nil:
			ids[i] = int(row - from)
		default:
			ids[i] = t.ids[row]
		}
	}
	return len(rows)
}
