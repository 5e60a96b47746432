package allocate

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate/internal/packing"
)

// ByLoad evens out [Queue.Load] by member weight, and moves few queues to do so. It leaves [Group.Previous] alone unless
//
//   - the busiest member has over 6% more than it would have under another plan, or
//   - a member is far from its share, as a newcomer is, and moving a queue would help.
//
// A queue of unknown load counts as the mean of its topic, or else of all queues. If no load is known, ByLoad is
// [Sticky]. Otherwise it ignores zones and counts; wrap it in [Nearby] for zones.
//
// Allocate refuses a load that is negative, infinite or not a number. Its name is "load".
func ByLoad() Strategy { return byLoad{} }

type byLoad struct{}

func (byLoad) Name() string { return "load" }

func (byLoad) NeedsHistory() bool { return true }

func (byLoad) NeedsLoads() bool { return true }

func (s byLoad) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (byLoad) assign(d *draft) error {
	for row, load := range d.loads {
		if !(load >= 0) || math.IsInf(load, 0) {
			return fmt.Errorf("allocate: %s has load %v; it must be finite and not negative", describe(d.queue(int32(row))), load)
		}
	}
	loads := d.estimateLoads()
	if loads == nil {
		return sticky{}.assign(d)
	}
	problem := packing.Problem{Weights: make([]float64, len(d.members)), Items: make([]packing.Item, 0, d.rows())}
	for m, member := range d.members {
		problem.Weights[m] = float64(member.Weight)
	}
	for set, a := range d.topicClasses {
		members := d.membersOf(a.memberClasses)
		problem.Sets = append(problem.Sets, members)
		for _, t := range a.topics {
			for row := t.from; row < t.to; row++ {
				item := packing.Item{ID: row, Load: loads[row], Set: int32(set), Home: packing.Unplaced}
				if _, subscribes := slices.BinarySearch(members, d.previous[row]); subscribes {
					item.Home = d.previous[row]
				}
				problem.Items = append(problem.Items, item)
			}
		}
	}
	for row, m := range packing.Balance(problem) {
		d.owner[row] = m
	}
	return nil
}

// estimateLoads returns a load in (0, 1] for each queue that has a subscriber, or nil if none of those is known.
// Scaling keeps sums finite whatever the unit.
func (d *draft) estimateLoads() []float64 {
	if d.loads == nil {
		return nil
	}
	var topics []rowRange
	largest := 0.0
	for _, a := range d.topicClasses {
		for _, t := range a.topics {
			topics, largest = append(topics, t), max(largest, slices.Max(d.loads[t.from:t.to]))
		}
	}
	if largest == 0 {
		return nil
	}
	const least = 1e-100 // above zero, which is unknown
	loads, means := make([]float64, d.rows()), make([]float64, len(topics))
	var total, known float64
	for i, t := range topics {
		var sum, n float64
		for row := t.from; row < t.to; row++ {
			if d.loads[row] > 0 {
				loads[row] = max(d.loads[row]/largest, least)
				sum, n = sum+loads[row], n+1
			}
		}
		means[i], total, known = sum/max(n, 1), total+sum, known+n
	}
	for i, t := range topics {
		for row := t.from; row < t.to; row++ {
			loads[row] = cmp.Or(loads[row], means[i], total/known)
		}
	}
	return loads
}
