package load

import (
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	// worthwhile is how many times lighter a rebalance must make a member. It is well above what ByLoad leaves alone.
	worthwhile = 1.15
	// significant is the load under which a member is not worth relieving.
	significant = 0.02
	// missPenalty is how many samples in favour of a proposal one against it cancels.
	missPenalty = 3
	// Each rebalance doubles the evidence that the next needs, up to 17 minutes of it. That lapses after a calm hour.
	mostDoublings = 6
	calmSamples   = int(time.Hour / Interval)
)

// Prepare makes measured loads fit for a strategy. It clears them if all together are insignificant, and otherwise gives
// idle queues a little weight, so that they do not all end up on one member.
func Prepare(loads []float64) {
	total := 0.0
	for _, load := range loads {
		total += load
	}
	for i, load := range loads {
		if total < significant {
			loads[i] = 0
		} else if load > 0 {
			loads[i] = max(load, total/float64(len(loads))/50)
		}
	}
}

// Watch decides, on a group's leader, when an imbalance has lasted. It has the strategy propose a plan, and then tests
// that plan on later samples: noise and spikes that made it look good do not repeat. The zero Watch is ready for Follow.
type Watch struct {
	strategy allocate.Strategy
	group    allocate.Group // its queues have the smoothed loads
	index    map[string]int // of members
	owners   []int          // by queue; -1 for none
	proposal *proposal
	// untried says that the plan was made without loads and has never been seen to be even, so there is no calm that an
	// imbalance could be a spike in.
	untried bool

	doublings int
	calm      int // samples since a proposal had a whole window in its favour
}

// proposal is a plan that would relieve one member.
type proposal struct {
	owners   []int
	giver    int
	evidence int
}

// Follow starts on a new plan, which is g.Previous. The queues have the loads that it was made with.
func (w *Watch) Follow(strategy allocate.Strategy, g allocate.Group) {
	g.Queues = slices.Clone(g.Queues)
	w.strategy, w.group, w.proposal, w.index = strategy, g, nil, make(map[string]int, len(g.Members))
	for i, m := range g.Members {
		w.index[m.ID] = i
	}
	w.owners = w.ownersIn(g.Previous)
	w.untried = w.doublings == 0 && !slices.ContainsFunc(g.Queues, func(q allocate.Queue) bool { return q.Load > 0 })
}

// Queues returns the group's queues with their smoothed loads. The caller must not change them.
func (w *Watch) Queues() []allocate.Queue { return w.group.Queues }

// Add takes a load for each of Queues, and reports whether the group should rebalance now.
func (w *Watch) Add(loads []float64) (rebalance bool, err error) {
	for i, load := range loads {
		if q := &w.group.Queues[i]; q.Load == 0 {
			q.Load = load
		} else if load > 0 {
			q.Load = (q.Load + load) / 2
		}
	}
	if w.calm++; w.calm >= calmSamples {
		w.doublings = 0
	}
	if p := w.proposal; p != nil {
		if w.gains(p.owners, loads)[p.giver] >= worthwhile {
			p.evidence++
		} else if p.evidence -= missPenalty; p.evidence <= 0 {
			w.proposal = nil
		}
	}
	if w.proposal == nil {
		if w.proposal, err = w.propose(loads); w.proposal == nil {
			w.untried = w.untried && slices.Contains(loads, 0)
			return false, err
		}
	}
	needed := window << w.doublings
	if w.untried {
		needed = window / 2
	}
	if w.proposal.evidence >= window {
		w.calm = 0
	}
	if w.proposal.evidence < needed {
		return false, nil
	}
	w.proposal, w.untried, w.calm, w.doublings = nil, false, 0, min(w.doublings+1, mostDoublings)
	return true, nil
}

// propose returns nil unless the strategy has a plan that the latest sample speaks for.
func (w *Watch) propose(latest []float64) (*proposal, error) {
	g, loads := w.group, make([]float64, len(latest))
	for i, q := range g.Queues {
		loads[i] = q.Load
	}
	Prepare(loads)
	g.Queues = slices.Clone(g.Queues)
	for i, load := range loads {
		g.Queues[i].Load = load
	}
	plan, err := w.strategy.Allocate(g)
	if err != nil {
		return nil, err
	}
	owners := w.ownersIn(plan)
	gains := w.gains(owners, latest)
	best := slices.Max(gains)
	if best < worthwhile {
		return nil, nil
	}
	return &proposal{owners: owners, giver: slices.Index(gains, best), evidence: 1}, nil
}

// gains returns each member's load by weight now, over the most that it or a taker of its queues would have under next.
// It is zero for a member that has a queue of unknown load, or gives to one.
func (w *Watch) gains(next []int, loads []float64) []float64 {
	members := w.group.Members
	before, after, unknown := make([]float64, len(members)), make([]float64, len(members)), make([]bool, len(members))
	for i, load := range loads {
		if from, to := w.owners[i], next[i]; from >= 0 && to >= 0 {
			before[from] += load
			after[to] += load / float64(max(members[to].Weight, 1))
			unknown[from] = unknown[from] || load == 0
		}
	}
	worst, doubtful := slices.Clone(after), slices.Clone(unknown)
	for i, from := range w.owners {
		if to := next[i]; from >= 0 && to >= 0 {
			worst[from], doubtful[from] = max(worst[from], after[to]), doubtful[from] || unknown[to]
		}
	}
	gains := make([]float64, len(members))
	for m, load := range before {
		if load >= significant && !doubtful[m] {
			gains[m] = load / float64(max(members[m].Weight, 1)) / worst[m]
		}
	}
	return gains
}

func (w *Watch) ownersIn(plan allocate.Plan) []int {
	owners := make([]int, len(w.group.Queues))
	for i, q := range w.group.Queues {
		id, _ := plan.Owner(q)
		m, known := w.index[id]
		if owners[i] = m; !known {
			owners[i] = -1
		}
	}
	return owners
}
