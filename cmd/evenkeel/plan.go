package main

import (
	"fmt"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const planUsage = `Draws how each strategy of core/allocate shares queues, or partitions, among a
consumer group and what it moves when the group changes, and says which to pick.
It needs no broker.

Usage: evenkeel plan [flags]

Examples:
  evenkeel plan --queues 24 --members 4 --join 1
  evenkeel plan --members 6 --zones 3 --weights 2,1,1 --leave B
  evenkeel plan --queues 12 --loads 9,1,1,1,9
`

type planReport struct {
	Strategies []outcome `json:"strategies"`
	Advice     []advice  `json:"advice"`
}

// outcome is what one strategy does in a scenario.
type outcome struct {
	Name  string `json:"name"`
	Moved int    `json:"moved"`
	// The fewest and the most queues of any member.
	Queues [2]int `json:"queues_per_member"`
	// Busiest is the greatest load of any member, as a multiple of its share by weight.
	Busiest float64 `json:"busiest"`
	InZone  *int    `json:"in_zone,omitempty"`
	// The owner of each queue, topic by topic.
	Before []string `json:"before"`
	After  []string `json:"after"`
}

type advice struct {
	When string `json:"when"`
	Use  string `json:"use"`
	Why  string `json:"why"`
}

func runPlan(args []string, p process) error {
	s, err := parseScenario(args, p.stdout)
	if err != nil {
		return err
	}
	r := planReport{Advice: s.advise()}
	for _, strategy := range s.strategies {
		o, err := s.play(strategy)
		if err != nil {
			return err
		}
		r.Strategies = append(r.Strategies, o)
	}
	if s.json {
		return printJSON(p.stdout, r)
	}
	picture{s, p}.draw(r)
	return nil
}

func (s scenario) play(strategy namedStrategy) (outcome, error) {
	o := outcome{Name: strategy.name}
	before, err := strategy.Allocate(allocate.Group{Members: s.before, Queues: s.queues})
	if err != nil {
		return o, fmt.Errorf("%s: %w", strategy.name, err)
	}
	after, err := strategy.Allocate(allocate.Group{Members: s.after, Queues: s.queues, Previous: before})
	if err != nil {
		return o, fmt.Errorf("%s: %w", strategy.name, err)
	}
	index := map[string]int{}
	for i, m := range s.after {
		index[m.ID] = i
	}
	counts, loads := make([]int, len(s.after)), make([]float64, len(s.after))
	inZone, totalLoad, totalWeight := 0, 0.0, 0.0
	for _, q := range s.queues {
		was, _ := before.Owner(q)
		is, _ := after.Owner(q)
		if o.Before, o.After = append(o.Before, was), append(o.After, is); was != is {
			o.Moved++
		}
		if s.after[index[is]].Zone == q.Zone {
			inZone++
		}
		load := q.Load
		if !s.loaded {
			load = 1
		}
		counts[index[is]]++
		loads[index[is]] += load
		totalLoad += load
	}
	for i, m := range s.after {
		totalWeight += float64(m.Weight)
		o.Busiest = max(o.Busiest, loads[i]/float64(m.Weight))
	}
	o.Queues, o.Busiest = [2]int{slices.Min(counts), slices.Max(counts)}, o.Busiest*totalWeight/totalLoad
	if s.zoned {
		o.InZone = &inZone
	}
	return o, nil
}

// advise goes by what each broker lets a strategy know: only on Kafka does one member compute for all, with the last
// plan and the loads at hand.
func (s scenario) advise() []advice {
	list := []advice{{"Kafka", "Sticky()", "even, with the fewest moves"}}
	if s.loaded {
		list = []advice{{"Kafka", "ByLoad()", "evens out the work, since these queues are not equally busy"}}
	}
	list = append(list, advice{"RocketMQ or RabbitMQ", "Stable()", "even, with few moves, and needs no history"})
	if s.zoned {
		list = append(list, advice{"traffic between zones costs most", "Nearby(...) around that", "stays in the zone, even at the cost of balance"})
	}
	return append(list, advice{"RocketMQ with Java members", "the one that they run", "members must agree; Java's default is Average()"})
}
