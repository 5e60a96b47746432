package allocate_test

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
)

var slow = flag.Bool("slow", false, "also run the cases of BenchmarkScale that take minutes")

// scaleCase is a group of 100,000 partitions. At ten times that, it has ten times the members.
type scaleCase struct {
	name     string
	strategy allocate.Strategy
	members  int
	topics   int // of equal size, unless skewed

	skewed, zoned, weighted, mixed bool
	stranded                       bool    // no partition has a member in its zone
	zipf                           float64 // the exponent of the loads, if there are any
}

func (c scaleCase) group(times int) allocate.Group {
	random := rand.New(rand.NewPCG(1, 2))
	var g allocate.Group
	var topics []string
	size, sum := make([]float64, c.topics), 0.0
	for t := range size {
		if size[t] = 1; c.skewed {
			size[t] /= float64(t + 1)
		}
		sum += size[t]
	}
	due := 0.0
	for t := range size {
		topics, due = append(topics, fmt.Sprint("topic-", t)), due+size[t]/sum*100_000*float64(times)
		for id := 0; float64(len(g.Queues))+0.5 < due; id++ {
			q := allocate.Queue{Topic: topics[t], ID: id}
			if c.zoned || c.stranded {
				q.Zone = fmt.Sprint("zone-", random.IntN(3))
			}
			g.Queues = append(g.Queues, q)
		}
	}
	if c.zipf > 0 {
		for i, rank := range random.Perm(len(g.Queues)) {
			g.Queues[i].Load = math.Pow(float64(rank+1), -c.zipf)
		}
	}
	for i := range c.members * times {
		m := allocate.Member{ID: fmt.Sprintf("consumer-%016x-%d", random.Uint64(), i)}
		if c.zoned {
			m.Zone = fmt.Sprint("zone-", min(random.IntN(4), 2))
		}
		if c.weighted {
			m.Weight = 1 + random.IntN(4)
		}
		if c.mixed {
			m.Topics = slices.DeleteFunc(slices.Clone(topics), func(string) bool { return random.IntN(2) == 0 })
		}
		g.Members = append(g.Members, m)
	}
	return g
}

// BenchmarkScale times Allocate with no history, after a join, after a tenth of the members have left, and from a plan
// that is far from the strategy's own. Target: under 2,000 ms at 1x.
func BenchmarkScale(b *testing.B) {
	sticky, byLoad := allocate.Sticky(), allocate.ByLoad()
	for _, c := range []scaleCase{
		{name: "sticky", strategy: sticky, members: 2000, topics: 100},
		{name: "sticky-small-topics", strategy: sticky, members: 2000, topics: 25_000},
		{name: "sticky-zoned", strategy: sticky, members: 2000, topics: 100, zoned: true},
		{name: "sticky-mixed", strategy: sticky, members: 2000, topics: 100, mixed: true},
		{name: "sticky-all", strategy: sticky, members: 2000, topics: 100, skewed: true, zoned: true, weighted: true, mixed: true},
		{name: "sticky-few-members", strategy: sticky, members: 10, topics: 3000, skewed: true, zoned: true, weighted: true, mixed: true},
		{name: "sticky-hardest", strategy: sticky, members: 100, topics: 3000, skewed: true, zoned: true, weighted: true, mixed: true},
		{name: "nearby-sticky", strategy: allocate.Nearby(sticky), members: 2000, topics: 100, stranded: true},
		{name: "nearby-stable", strategy: allocate.Nearby(allocate.Stable()), members: 2000, topics: 100, stranded: true},
		{name: "load", strategy: byLoad, members: 2000, topics: 100, zipf: 0.3},
		{name: "load-steep", strategy: byLoad, members: 2000, topics: 100, zipf: 1},
		{name: "load-all", strategy: byLoad, members: 2000, topics: 100, zipf: 0.5, skewed: true, weighted: true, mixed: true},
		{name: "load-few-members", strategy: byLoad, members: 10, topics: 100, zipf: 0.8},
		{name: "load-few-each", strategy: byLoad, members: 40_000, topics: 100, zipf: 0.05},
	} {
		for _, times := range []int{1, 10} {
			if times > 1 && c.mixed && c.topics > 1000 && !*slow {
				continue
			}
			b.Run(fmt.Sprintf("%dx/%s", times, c.name), func(b *testing.B) {
				g := c.group(times)
				all := g.Members
				var allocated uint64
				run := func(name string, members []allocate.Member, previous allocate.Plan) allocate.Plan {
					runtime.GC()
					var before, after runtime.MemStats
					runtime.ReadMemStats(&before)
					start := time.Now()
					plan, err := c.strategy.Allocate(allocate.Group{Members: members, Queues: g.Queues, Previous: previous})
					if err != nil {
						b.Fatal(err)
					}
					b.ReportMetric(time.Since(start).Seconds()*1000, name+"-ms")
					runtime.ReadMemStats(&after)
					allocated = max(allocated, after.TotalAlloc-before.TotalAlloc)
					return plan
				}
				settled := run("new", all[1:], allocate.Plan{})
				run("join", all, settled)
				run("leave", all[len(all)/10+1:], settled)
				foreign, err := allocate.Average().Allocate(g)
				if err != nil {
					b.Fatal(err)
				}
				run("switch", all, foreign)
				b.ReportMetric(float64(allocated>>20), "MiB")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}
