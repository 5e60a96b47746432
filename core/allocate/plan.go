package allocate

import (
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
func (p Plan) Of(memberID string) []Queue {
	m, found := slices.BinarySearch(p.members, memberID)
	if !found {
		return nil
	}
	rows := p.owned.of(int32(m))
	queues := slices.Grow([]Queue(nil), len(rows))
	for _, row := range rows {
		queues = append(queues, p.table.queue(row))
	}
	return queues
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
	row := p.table.find(q)
	if row == none || p.owner[row] == none {
		return "", false
	}
	return p.members[p.owner[row]], true
}

// PlanBuilder assembles a plan from claims that may conflict. The zero value is ready to use.
type PlanBuilder struct {
	members numbering[string]
	queues  []Queue
	owner   []int32 // parallel to queues
}

// Add gives queues to a member, and takes them from whoever was given them before. It does not keep the slice.
func (b *PlanBuilder) Add(memberID string, queues ...Queue) {
	m := b.members.number(memberID)
	b.queues = append(b.queues, queues...)
	for range queues {
		b.owner = append(b.owner, m)
	}
}

// Plan returns the plan as it stands.
func (b *PlanBuilder) Plan() Plan {
	plan, _ := b.build()
	return plan
}

// build also returns the row of a queue that was added twice, or none.
func (b *PlanBuilder) build() (Plan, int32) {
	t, repeat := collect(b.queues).table()
	members, rank := b.members.sorted(strings.Compare)
	owner := make([]int32, t.rows())
	for i, q := range b.queues {
		owner[t.find(q)] = rank[b.owner[i]]
	}
	return newPlan(members, t, owner), repeat
}
