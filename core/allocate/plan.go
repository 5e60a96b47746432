package allocate

import (
	"fmt"
	"iter"
	"maps"
	"slices"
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
	members := slices.Sorted(maps.Keys(queuesByMember))
	if slices.Contains(members, "") {
		return Plan{}, errEmptyID
	}
	t, repeat := collect(slices.Concat(slices.Collect(maps.Values(queuesByMember))...)).table()
	if repeat != none {
		repeated := t.queue(repeat)
		row := t.find(repeated)
		owners := slices.DeleteFunc(members, func(id string) bool {
			return !slices.ContainsFunc(queuesByMember[id], func(q Queue) bool { return t.find(q) == row })
		})
		return Plan{}, fmt.Errorf("allocate: %s is repeated in the plan, under %q", describe(repeated), owners)
	}
	owner := make([]int32, t.rows())
	for m, id := range members {
		for _, q := range queuesByMember[id] {
			owner[t.find(q)] = int32(m)
		}
	}
	return newPlan(members, t, owner), nil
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

// Owner returns the member that owns q, if there is one. It ignores q.Zone and q.Load.
func (p Plan) Owner(q Queue) (memberID string, ok bool) {
	row := p.table.find(q)
	if row == none || p.owner[row] == none {
		return "", false
	}
	return p.members[p.owner[row]], true
}
