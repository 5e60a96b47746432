package replica

import (
	"slices"

	"github.com/evenkeel/evenkeel/core/replica/internal/level"
)

// When a broker fails, Kafka gives each partition that it led to the next replica in the list: the partition's
// successor.

// orderFollowers reorders followers so that each broker's successors are as even as the replicas allow, changing the
// fewest. To the leveller, the partitions that one broker leads are a topic.
func (pr *problem) orderFollowers(placed table) {
	led := make([][]int32, len(pr.brokers))
	for p := range placed.partitions {
		if row := placed.row(p); len(row) > 1 {
			led[row[0]] = append(led[row[0]], p)
		}
	}
	rules := &successorRules{placed: placed, partitions: slices.Concat(led...)}
	task := level.Task{Rules: rules, Brokers: len(pr.brokers), Topics: []int32{0}, Outside: pr.outsideSuccessors, SkipTotals: true}
	for _, partitions := range led {
		for _, p := range partitions {
			task.At = append(task.At, placed.row(p)[1])
		}
		task.Topics = append(task.Topics, int32(len(task.At)))
	}
	task.Fixed = func(unit int32) bool {
		p := rules.partitions[unit]
		return len(placed.row(p)) == 2 || pr.minimal && slices.Equal(placed.row(p), pr.current.row(p))
	}
	level.Level(task)
	for unit, successor := range task.At {
		moveToFront(rules.followers(int32(unit)), successor)
	}
}

// The bounds of swapFollowers.
const (
	maxSwaps       = 500_000 // tries in all
	maxFailedSwaps = 200     // failed tries in a row, for each partition, after which it stops
	maxSwapBrokers = 1024    // its table has a count for each pair
)

// swapFollowers evens out the successors further, where a plan had a free choice of followers. It tries random
// exchanges of followers within a topic, which leave every count as it is, and keeps those that help and cost no copy.
func (pr *problem) swapFollowers(placed table) (swapped bool) {
	type choice struct{ partition, topic int32 }
	var choices []choice
	for topic, end := range pr.firstPartition[1:] {
		for p := pr.firstPartition[topic]; p < end && end-pr.firstPartition[topic] > 1; p++ {
			row, was := placed.row(p), pr.current.row(p)
			left := slices.ContainsFunc(was, func(b int32) bool { return !slices.Contains(row, b) })
			if len(row) > 1 && (pr.uncreated || left || len(row) > len(was)) {
				choices = append(choices, choice{p, int32(topic)})
			}
		}
	}
	if len(choices) == 0 || len(pr.brokers) > maxSwapBrokers {
		return false
	}

	successors := pr.countSuccessors(placed)
	r := pr.newReplicaRules(placed, constraints{})
	follower := func(p int32) int32 { return placed.first(p) + 1 + r.random.Int32N(int32(len(placed.row(p))-1)) }
	saved := func(slot, to int32) int { // copies
		return count(r.Homes(slot), to) - count(r.Homes(slot), placed.at[slot])
	}
	for tries, failed := 0, 0; tries < maxSwaps && failed < maxFailedSwaps*len(choices); tries, failed = tries+1, failed+1 {
		c := choices[r.random.IntN(len(choices))]
		first, end := pr.firstPartition[c.topic], pr.firstPartition[c.topic+1]
		p, q := c.partition, first+r.random.Int32N(end-first)
		if p == q || len(placed.row(q)) == 1 {
			continue
		}
		i, j := follower(p), follower(q)
		x, y := placed.at[i], placed.at[j]
		if x == y || !pr.uncreated && saved(i, y)+saved(j, x) != 0 || !r.Allows(i, y) || !r.Allows(j, x) {
			continue
		}
		if successors.trySwap(placed.row(p), placed.row(q), &placed.at[i], &placed.at[j]) {
			swapped, failed = true, 0
		}
	}
	return swapped
}

func count(row []int32, b int32) int {
	if slices.Contains(row, b) {
		return 1
	}
	return 0
}

// successorCounts counts partitions by leader and successor.
type successorCounts [][]int32

func (pr *problem) countSuccessors(placed table) successorCounts {
	h := make(successorCounts, len(pr.brokers))
	for leader, outside := range pr.outsideSuccessors {
		h[leader] = make([]int32, len(h))
		for _, successor := range outside {
			h[leader][successor]++
		}
	}
	for p := range placed.partitions {
		if row := placed.row(p); len(row) > 1 {
			h[row[0]][row[1]]++
		}
	}
	return h
}

// add returns the change in the sum of the squared counts.
func (h successorCounts) add(leader, successor, n int32) int32 {
	h[leader][successor] += n
	return n * (2*h[leader][successor] - n)
}

// rarest returns the follower that is the leader's successor least often.
func (h successorCounts) rarest(row []int32) int32 {
	return slices.MinFunc(row[1:], func(a, b int32) int { return int(h[row[0]][a] - h[row[0]][b]) })
}

// trySwap exchanges a follower of p with one of q, if that lets the two have rarer successors.
func (h successorCounts) trySwap(p, q []int32, x, y *int32) bool {
	change := h.add(p[0], p[1], -1) + h.add(q[0], q[1], -1)
	*x, *y = *y, *x
	successorOfP := h.rarest(p)
	change += h.add(p[0], successorOfP, 1)
	successorOfQ := h.rarest(q)
	if change += h.add(q[0], successorOfQ, 1); change < 0 {
		moveToFront(p[1:], successorOfP)
		moveToFront(q[1:], successorOfQ)
		return true
	}
	*x, *y = *y, *x
	h[p[0]][successorOfP]--
	h[q[0]][successorOfQ]--
	h[p[0]][p[1]]++
	h[q[0]][q[1]]++
	return false
}

// successorRules moves second place among a partition's followers. Its home is the follower that has it.
type successorRules struct {
	placed     table
	partitions []int32 // by unit
}

func (r *successorRules) followers(unit int32) []int32 { return r.placed.row(r.partitions[unit])[1:] }
func (r *successorRules) Homes(unit int32) []int32     { return r.followers(unit)[:1] }
func (r *successorRules) Allows(_, _ int32) bool       { return true }

func (r *successorRules) Find(unit int32, among, and level.Set) int32 {
	return firstIn(r.followers(unit), among, and)
}
