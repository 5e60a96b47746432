package replica_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime/metrics"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/replica"
)

// cluster returns topics of 3 replicas as Kafka would stagger them, with sizes over three orders of magnitude. Their
// numbers of partitions go round the given ones. In a grown cluster each is on the brokers that there were in its day,
// and half have 1 or 2 replicas.
func cluster(b *testing.B, list []replica.Broker, partitions int, topicSizes []int, grown bool) (topics []replica.Topic) {
	random := rand.New(rand.NewPCG(1, 1))
	for left := partitions; left > 0; {
		n := min(left, topicSizes[len(topics)%len(topicSizes)])
		spec, then := replica.Spec{Partitions: n, Replicas: 3, StartIndex: random.IntN(1 << 16)}, list
		if grown {
			spec.Replicas, then = min(3, 1+random.IntN(4)), list[:6+random.IntN(len(list)-5)]
		}
		t := replica.Topic{Layout: classic(b, then, spec)}
		for range n {
			t.Bytes = append(t.Bytes, int64(1e6*math.Pow(1000, random.Float64())))
		}
		topics, left = append(topics, t), left-n
	}
	return topics
}

// peakHeap returns the most MiB of objects, live or not yet swept, while work runs.
func peakHeap(work func()) float64 {
	done, result := make(chan struct{}), make(chan uint64)
	go func() {
		sample, peak := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}, uint64(0)
		for tick := time.Tick(10 * time.Millisecond); ; {
			metrics.Read(sample)
			peak = max(peak, sample[0].Value.Uint64())
			select {
			case <-tick:
			case <-done:
				result <- peak
				return
			}
		}
	}()
	work()
	close(done)
	return float64(<-result) / (1 << 20)
}

// BenchmarkPlans times every plan on 160 brokers in 3 racks, to which 40 are added. Target: at most 2 s for 100,000
// partitions.
func BenchmarkPlans(b *testing.B) {
	for _, shape := range []struct {
		name       string
		topicSizes []int
		grown      bool
	}{
		{"mixed", []int{1, 3, 6, 6, 12, 12, 24, 50, 100}, false},
		{"grown", []int{1, 3, 6, 6, 12, 12, 24, 50, 100}, true},
		{"small", []int{2}, false},
		{"single", []int{math.MaxInt}, false},
	} {
		for _, partitions := range []int{100_000, 1_000_000} {
			b.Run(fmt.Sprint(shape.name, "/", partitions), func(b *testing.B) { timePlans(b, partitions, shape.topicSizes, shape.grown) })
		}
	}
}

func timePlans(b *testing.B, partitions int, topicSizes []int, grown bool) {
	all := brokers(200, 3)
	old := all[:160]
	topics := cluster(b, old, partitions, topicSizes, grown)
	layouts, skewed := make([]replica.Layout, len(topics)), slices.Clone(topics)
	for i, t := range topics {
		layouts[i], skewed[i].Layout = t.Layout, nil
		for _, ids := range t.Layout { // led by the lowest id
			skewed[i].Layout = append(skewed[i].Layout, slices.Sorted(slices.Values(ids)))
		}
	}
	one := func(_ replica.Layout, err error) ([]replica.Layout, error) { return nil, err }
	for _, c := range []struct {
		name string
		plan func() ([]replica.Layout, error)
	}{
		{"rebalance", func() ([]replica.Layout, error) { return replica.RebalanceTopics(all, topics) }},
		{"leaders", func() ([]replica.Layout, error) { return replica.BalanceLeaders(old, skewed) }},
		{"bytes", func() ([]replica.Layout, error) { return replica.BalanceBytes(all, topics) }},
		{"drain-20", func() ([]replica.Layout, error) { return replica.Drain(old[20:], topics) }},
		{"replace", func() ([]replica.Layout, error) { return replica.Replace(all, topics, 0, 160) }},
		{"factor-4", func() ([]replica.Layout, error) { return replica.SetReplicas(all, topics, 4) }},
		{"factor-2", func() ([]replica.Layout, error) { return replica.SetReplicas(old, topics, 2) }},
		{"place", func() ([]replica.Layout, error) {
			return one(replica.Place(all, replica.Spec{Partitions: partitions, Replicas: 3}, layouts...))
		}},
		{"grow", func() ([]replica.Layout, error) {
			return one(replica.Grow(all, layouts[0], partitions, layouts[1:]...))
		}},
	} {
		b.Run(c.name, func(b *testing.B) {
			peak := peakHeap(func() {
				for b.Loop() {
					if _, err := c.plan(); err != nil {
						b.Fatal(err)
					}
				}
			})
			b.ReportMetric(b.Elapsed().Seconds()/float64(b.N), "s")
			b.ReportMetric(peak, "peak-MiB")
			b.ReportMetric(0, "ns/op")
		})
	}
}
