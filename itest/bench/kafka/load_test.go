//go:build containers

package kafka_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
)

const (
	hotMembers, hotWorkers, hotPartitions = 4, 4, 16
	hotWork                               = 20 * time.Millisecond
	// In a tick a member can handle 60 messages. Each of 4 hot partitions gets 57 and each other one 1, so a perfect
	// plan just keeps up.
	hotTick, hotInTick = 300 * time.Millisecond, 57
	hotRun, hotSettled = 45 * time.Second, 15 * time.Second // the whole run, and its last part
	hotPlacements      = 12
)

// hotGroup is one consumer group on a topic of its own.
type hotGroup struct {
	topic   string
	owned   [hotMembers]func() []int
	hot     []int
	handled atomic.Int64
}

func (g *hotGroup) handle() {
	time.Sleep(hotWork)
	g.handled.Add(1)
}

func (g *hotGroup) settled() bool {
	return !slices.ContainsFunc(g.owned[:], func(owned func() []int) bool { return len(owned()) != hotPartitions/hotMembers })
}

func (g *hotGroup) joinByLoad(ctx context.Context, b *testing.B, running *sync.WaitGroup) (owned func() []int) {
	source, err := kafka.NewSource(kafka.SourceConfig{Brokers: cluster.Addrs(), Group: g.topic, Topics: []string{g.topic}, Strategy: allocate.ByLoad()})
	must(b, err)
	var monitor orderly.Monitor
	running.Go(func() {
		defer source.Close()
		handle := func(context.Context, orderly.Message) error {
			g.handle()
			return nil
		}
		if err := orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{Workers: hotWorkers, Monitor: &monitor}); err != nil {
			b.Error(err)
		}
	})
	return func() (partitions []int) {
		for _, state := range monitor.Snapshot() {
			partitions = append(partitions, state.Queue.ID)
		}
		return partitions
	}
}

// joinFranz keeps no order, so that none of its workers waits while the member has messages.
func (g *hotGroup) joinFranz(ctx context.Context, b *testing.B, running *sync.WaitGroup) (owned func() []int) {
	var has [hotPartitions]atomic.Bool
	mark := func(to bool) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			for _, id := range partitions[g.topic] {
				has[id].Store(to)
			}
		}
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...), kgo.ConsumerGroup(g.topic), kgo.ConsumeTopics(g.topic),
		kgo.Balancers(kgo.CooperativeStickyBalancer()), kgo.OnPartitionsAssigned(mark(true)),
		kgo.OnPartitionsRevoked(mark(false)), kgo.OnPartitionsLost(mark(false)))
	must(b, err)
	messages := make(chan struct{}, 4096)
	running.Go(func() {
		defer close(messages)
		defer client.Close()
		for ctx.Err() == nil {
			for range client.PollFetches(ctx).NumRecords() {
				messages <- struct{}{}
			}
		}
	})
	for range hotWorkers {
		running.Go(func() {
			for range messages {
				if ctx.Err() == nil {
					g.handle()
				}
			}
		})
	}
	return func() (partitions []int) {
		for id := range has {
			if has[id].Load() {
				partitions = append(partitions, id)
			}
		}
		return partitions
	}
}

// BenchmarkHotPartitions compares ByLoad with franz-go's cooperative-sticky, in messages a second. In the first pair of
// groups the hot partitions are those of one member, and in the others they are drawn at random. Handlers sleep, so all
// groups run at once. Target: together-x of 2 or more.
func BenchmarkHotPartitions(b *testing.B) {
	ctx, cancel := context.WithTimeout(b.Context(), 3*time.Minute)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	groups := make([]hotGroup, 2*(1+hotPlacements)) // ours and the peer's by turns
	for i := range groups {
		g := &groups[i]
		g.topic = newTopic(b, hotPartitions)
		join := g.joinByLoad
		if i%2 == 1 {
			join = g.joinFranz
		}
		for m := range g.owned {
			g.owned[m] = join(ctx, b, &running)
		}
	}
	joined := time.Now()
	for i := range groups {
		g := &groups[i]
		for ; !g.settled(); time.Sleep(50 * time.Millisecond) {
			if time.Since(joined) > time.Minute {
				b.Fatalf("group %d has not settled: %v, %v, %v, %v", i, g.owned[0](), g.owned[1](), g.owned[2](), g.owned[3]())
			}
		}
		if g.hot = g.owned[0](); i >= 2 {
			g.hot = rand.New(rand.NewPCG(uint64(i/2), 1)).Perm(hotPartitions)[:hotMembers]
		}
	}

	sender, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	must(b, err)
	defer sender.Close()
	tick := time.Tick(hotTick)
	offer := func(d time.Duration) (handled []float64) {
		for range d / hotTick {
			var records []*kgo.Record
			for i := range groups {
				for id := range hotPartitions {
					for n := 0; n == 0 || n < hotInTick && slices.Contains(groups[i].hot, id); n++ {
						records = append(records, &kgo.Record{Topic: groups[i].topic, Partition: int32(id), Key: keys[n], Value: make([]byte, valueSize)})
					}
				}
			}
			must(b, sender.ProduceSync(ctx, records...).FirstErr())
			<-tick
		}
		for i := range groups {
			handled = append(handled, float64(groups[i].handled.Load()))
		}
		return handled
	}
	start := time.Now()
	early := offer(hotRun - hotSettled)
	middle := time.Now()
	all := offer(hotSettled)
	whole := func(i int) float64 { return all[i] / time.Since(start).Seconds() }
	late := func(i int) float64 { return (all[i] - early[i]) / time.Since(middle).Seconds() }

	for name, rate := range map[string]func(int) float64{"": whole, "settled-": late} {
		b.ReportMetric(rate(0), "together-"+name+"evenkeel/s")
		b.ReportMetric(rate(1), "together-"+name+"franz/s")
		b.ReportMetric(rate(0)/rate(1), "together-"+name+"x")
		var ratios []float64
		for i := 2; i < len(groups); i += 2 {
			ratios = append(ratios, rate(i)/rate(i+1))
		}
		slices.Sort(ratios)
		for rank, ratio := range map[string]float64{"least": ratios[0], "median": ratios[len(ratios)/2], "most": ratios[len(ratios)-1]} {
			b.ReportMetric(ratio, fmt.Sprint("random-", name, rank, "-x"))
		}
	}
	b.ReportMetric(0, "ns/op")
}
