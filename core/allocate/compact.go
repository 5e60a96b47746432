package allocate

import (
	"iter"

	"github.com/evenkeel/evenkeel/internal/compact"
)

// compactGroup offers a draft to the Kafka balancer. Package compact describes its methods.
type compactGroup struct{ draft draft }

var _ compact.Maker[Member, Plan, Strategy] = sticky{}

func (sticky) Compact(members []Member, runs iter.Seq[compact.Run]) (compact.Group[Plan, Strategy], error) {
	var c collector
	for run := range runs {
		if run.Count > 0 {
			c.add(&Queue{Topic: run.Topic, ID: run.First, Zone: run.Zone}, run.Count)
		}
	}
	d, err := newDraft(members, &c)
	if err != nil {
		return nil, err
	}
	return &compactGroup{*d}, nil
}

func (r *compactGroup) Topics() []string {
	topics := make([]string, len(r.draft.spans))
	for i, s := range r.draft.spans {
		topics[i] = s.topic
	}
	return topics
}

func (r *compactGroup) Recall(plan Plan, trust func(member int) bool) {
	d := &r.draft
	members := d.membersIn(plan)
	for i, m := range members {
		if m != none && trust != nil && !trust(int(d.listedAt[m])) {
			members[i] = none
		}
	}
	d.adopt(plan, members, d.previous)
}

func (r *compactGroup) Claim(member, topic int, ids ...int) {
	d := &r.draft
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

func (r *compactGroup) SetLoad(topic, id int, load float64) {
	d := &r.draft
	if row := d.findIn(topic, id); row != none {
		if d.loads == nil {
			d.loads = make([]float64, d.rows())
		}
		d.loads[row] = load
	}
}

func (r *compactGroup) Previous() Plan { return r.draft.previousPlan() }

func (r *compactGroup) Allocate(s Strategy) (Plan, error) { return r.draft.run(s) }

func (r *compactGroup) IDs(plan Plan) (of func(member int) map[string][]int, queues int) {
	t, d := &plan.table, &r.draft
	owned := make([][]int32, len(d.members))
	for theirs, m := range d.membersIn(plan) {
		if m != none {
			owned[d.listedAt[m]] = plan.owned.of(int32(theirs))
			queues += len(owned[d.listedAt[m]])
		}
	}
	return func(member int) map[string][]int {
		rows := owned[member]
		ids, ends := make([]int, len(rows)), make([]int, 0, 128) // where each topic ends
		for i := 0; i < len(rows); ends = append(ends, i) {
			i += t.idsOfSpan(ids[i:], rows[i:])
		}
		byTopic, from := make(map[string][]int, len(ends)), 0
		for _, to := range ends {
			byTopic[t.spans[t.spanOf[rows[from]]].topic], from = ids[from:to:to], to
		}
		return byTopic
	}, queues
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
