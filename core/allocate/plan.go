package allocate

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
)

// Plan says which member owns which queues. It never changes, so it is cheap to copy and safe to share.
// The zero Plan has no members, and as [Group.Previous] means "no history".
type Plan struct {
	members []string // sorted
	table   table
	owner   []int32  // by row: an index into members, or none
	owned   grouping // rows by owner
}

var errEmptyID = errors.New("allocate: a member has an empty ID")

// NewPlan makes a plan from each member's queues. It fails if a member ID is empty or a queue is listed twice.
func NewPlan(queuesByMember map[string][]Queue) (Plan, error) {
	var b PlanBuilder
	for id, queues := range queuesByMember {
		if id == "" {
			return Plan{}, errEmptyID
		}
		b.Add(id, queues...)
	}
	plan, repeat := b.build()
	if repeat == none {
		return plan, nil
	}
	q := plan.table.queue(repeat)
	owners := slices.DeleteFunc(slices.Sorted(maps.Keys(queuesByMember)), func(id string) bool {
		return !slices.ContainsFunc(queuesByMember[id], func(other Queue) bool {
			other.Zone = q.Zone
			return other == q
		})
	})
	return Plan{}, fmt.Errorf("allocate: %s is repeated in the plan, under %q", describe(q), owners)
}

func newPlan(members []string, t table, owner []int32) Plan {
	return Plan{members: members, table: t, owner: owner, owned: groupBy(owner, len(members))}
}

// Of returns a member's queues in a new slice, sorted by topic, broker and ID. It is nil if the member has none.
func (p Plan) Of(memberID string) []Queue { return p.AppendOf(nil, memberID) }

// AppendOf appends a member's queues to dst, in the order of [Plan.Of]. It lets one buffer serve a whole large plan.
func (p Plan) AppendOf(dst []Queue, memberID string) []Queue {
	m, found := slices.BinarySearch(p.members, memberID)
	if !found {
		return dst
	}
	rows := p.owned.of(int32(m))
	dst = slices.Grow(dst, len(rows))
	for _, i := range rows {
		dst = append(dst, p.table.queue(i))
	}
	return dst
}

// All yields every member in order of ID, those without queues too, with the result of [Plan.Of].
func (p Plan) All() iter.Seq2[string, []Queue] {
	return func(yield func(string, []Queue) bool) {
		for _, id := range p.members {
			if !yield(id, p.Of(id)) {
				return
			}
		}
	}
}

// Owner returns the member that owns q, if there is one. It ignores q.Zone.
func (p Plan) Owner(q Queue) (memberID string, ok bool) {
	from, to := p.table.rowsOf(span{q.Topic, q.Broker})
	i, found := p.table.search(from, to, q.ID)
	if !found || p.owner[i] == none {
		return "", false
	}
	return p.members[p.owner[i]], true
}

// PlanBuilder assembles a plan from claims that may conflict, such as those that members report after a rebalance.
// The zero value is ready to use.
type PlanBuilder struct {
	queues  collector
	members numbering[string]
	owner   []int32 // by queue, in the order added
}

// Add gives queues to a member, and takes them from whoever was given them before. It does not keep the slice.
func (b *PlanBuilder) Add(memberID string, queues ...Queue) {
	b.queues.add(queues)
	m := b.members.number(memberID)
	for range queues {
		b.owner = append(b.owner, m)
	}
}

// Grow makes room for n more queues, which saves copying when the size of the plan is known.
func (b *PlanBuilder) Grow(n int) {
	b.queues.rows = slices.Grow(b.queues.rows, max(n, 0))
	b.owner = slices.Grow(b.owner, max(n, 0))
}

// Plan returns the plan and empties the builder.
func (b *PlanBuilder) Plan() Plan {
	plan, _ := b.build()
	return plan
}

// build also returns the row of a queue that was added twice, or none.
func (b *PlanBuilder) build() (Plan, int32) {
	t, source, repeat := b.queues.table()
	members, rank := b.members.sorted(strings.Compare)
	owner := source // overwritten in place
	if source == nil {
		owner = upTo(len(t.rows))
	}
	for i, added := range owner {
		owner[i] = rank[b.owner[added]]
	}
	*b = PlanBuilder{}
	return newPlan(members, t, owner), repeat
}
