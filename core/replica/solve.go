package replica

import (
	"slices"

	"github.com/evenkeel/evenkeel/core/replica/internal/level"
)

// solution is an arrangement of replicas, with the best leaders for it.
type solution struct {
	placed  table
	leaders []int32 // by partition

	replicaSpread, leaderSpread level.Result
	copies, newLeaders          int
}

// solve evens out the replicas with the fewest copies, then the leaders with the fewest changes.
func (pr *problem) solve(c constraints) *solution {
	r := pr.keepWhatFits(c)
	r.fill()
	spread := level.Level(level.Task{
		Rules: r, Brokers: len(pr.brokers), At: r.placed.at, Topics: pr.firstSlot,
		Outside: pr.outsideReplicas, Base: pr.baseReplicas, Fixed: r.fixed, Preferred: r.leads, AlwaysEven: pr.onePartition,
	})
	s := pr.chooseLeaders(r.placed)
	s.replicaSpread = spread
	return s
}

func (pr *problem) chooseLeaders(placed table) *solution {
	s := &solution{placed: placed, leaders: make([]int32, placed.partitions)}
	var scratch []int32
	for p := range placed.partitions {
		row := placed.row(p)
		scratch = append(scratch[:0], row...)
		s.copies += alignRow(row, scratch, pr.current.row(p))
		s.leaders[p] = row[0]
	}
	task := pr.leaderTask(&leaderRules{pr.current, placed}, s.leaders)
	task.Fixed = func(p int32) bool {
		return len(placed.row(p)) == 1 || pr.minimal && s.leaders[p] == pr.current.row(p)[0]
	}
	s.leaderSpread = level.Level(task)
	s.newLeaders = pr.countNewLeaders(s.leaders)
	if pr.uncreated {
		s.copies = 0
	}
	return s
}

func (pr *problem) countNewLeaders(leaders []int32) (n int) {
	for p, b := range leaders {
		if !pr.uncreated && b != pr.current.row(int32(p))[0] {
			n++
		}
	}
	return n
}

func (pr *problem) leaderTask(rules level.Rules, leaders []int32) level.Task {
	return level.Task{
		Rules: rules, Brokers: len(pr.brokers), At: leaders, Topics: pr.firstPartition,
		Outside: pr.outsideLeaders, Base: pr.baseLeaders, AlwaysEven: pr.onePartition,
	}
}

// alignRow fills row with the given brokers. Those that are in was keep their order, and the others take the places of
// those that left. It returns how many others there are, and overwrites brokers.
func alignRow(row, brokers, was []int32) (copies int) {
	if slices.Equal(brokers, was) {
		return 0
	}
	aligned := row[:0]
	for _, b := range was {
		if slices.Contains(brokers, b) {
			aligned = append(aligned, b)
		} else if i := slices.IndexFunc(brokers, func(b int32) bool { return !slices.Contains(was, b) }); i >= 0 {
			aligned, brokers = append(aligned, brokers[i]), slices.Delete(brokers, i, i+1)
			copies++
		}
	}
	for _, b := range brokers {
		if !slices.Contains(was, b) {
			aligned = append(aligned, b)
			copies++
		}
	}
	return copies
}

// keepWhatFits keeps as many replicas as a valid partition can, and leaves the other slots empty.
func (pr *problem) keepWhatFits(c constraints) *replicaRules {
	placed := table{pr.shape, slices.Repeat([]int32{nowhere}, int(pr.shape.first(pr.shape.partitions)))}
	r := pr.newReplicaRules(placed, c)
	for p := range placed.partitions {
		slot, end := placed.first(p), placed.first(p+1)
		if c.pins != nil && c.pins[p] != nowhere {
			placed.at[slot] = c.pins[p]
			slot++
		}
		keepAll := pr.minimal && !r.shrinks(p)
		for _, b := range pr.current.row(p) {
			if slot < end && b != nowhere && (keepAll || r.Allows(slot, b)) {
				placed.at[slot] = b
				slot++
			}
		}
	}
	return r
}

// fill gives every empty slot a broker. Any would do, but one below the mean load leaves less to level.
func (r *replicaRules) fill() {
	load := slices.Clone(r.baseReplicas)
	for _, outside := range r.outsideReplicas {
		tally(load, outside)
	}
	total := len(r.placed.at)
	for _, n := range load {
		total += n
	}
	tally(load, r.placed.at)
	mean := total / len(load)
	all, short := level.FullSet(len(load)), level.NewSet(len(load))
	for b, n := range load {
		if n < mean {
			short.Add(int32(b))
		}
	}
	for slot, b := range r.placed.at {
		if b != nowhere {
			continue
		}
		if b = r.Find(int32(slot), short, all); b == nowhere {
			b = r.Find(int32(slot), all, all)
		}
		r.placed.at[slot] = b
		if load[b]++; load[b] >= mean {
			short.Remove(b)
		}
	}
}

// finish puts each partition's replicas in the order in which they lead, and returns the layouts.
func (pr *problem) finish(s *solution) []Layout {
	for p, leader := range s.leaders {
		moveToFront(s.placed.row(int32(p)), leader)
	}
	pr.orderFollowers(s.placed)
	if !pr.sized && pr.swapFollowers(s.placed) {
		pr.orderFollowers(s.placed)
	}
	return pr.layouts(s.placed)
}

func moveToFront(row []int32, b int32) {
	copy(row[1:], row[:slices.Index(row, b)])
	row[0] = b
}
