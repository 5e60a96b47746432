//go:build containers && !race

package dropins

import (
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/core/route"
)

//go:embed testdata/Sender.java
var javaSender string

// place sends one message for each key, as a batch if there are several, and returns the queue that the broker reports.
func (g *rocketGroup) place(p sender, keys ...string) (int, error) {
	var msgs []*primitive.Message
	for _, key := range keys {
		msgs = append(msgs, primitive.NewMessage(g.name, []byte(key)).WithShardingKey(key))
	}
	result, err := p.SendSync(g.t.Context(), msgs...)
	if err != nil {
		return 0, err
	}
	return queueIndex(result.MessageQueue.BrokerName, result.MessageQueue.QueueId), nil
}

func (g *rocketGroup) expectPlace(p sender, want int, keys ...string) {
	g.t.Helper()
	if got, err := g.place(p, keys...); err != nil || got != want {
		g.t.Errorf("%v went to queue %d, %v; want %d", keys, got, err, want)
	}
}

func batchesFollowTheirKeys(g *rocketGroup) {
	for index := range queues {
		key := strconv.Itoa(index)
		g.expectPlace(g.producer, index, key)
		g.expectPlace(g.producer, index, key, key, strconv.Itoa(index+queues))
	}
	if _, err := g.place(g.producer, "1", "2"); err == nil || !strings.Contains(err.Error(), "different ones") {
		g.t.Errorf("a batch for two queues: %v", err)
	}
	if _, err := g.place(g.producer, "one"); !errors.Is(err, route.ErrKey) {
		g.t.Errorf("a key that is no number: %v", err)
	}
}

// shuffling shows a selector the queues in a different order each time.
type shuffling struct{ producer.QueueSelector }

func (s shuffling) Select(msg *primitive.Message, all []*primitive.MessageQueue, lastBroker string) *primitive.MessageQueue {
	all = slices.Clone(all)
	rand.Shuffle(len(all), reflect.Swapper(all))
	return s.QueueSelector.Select(msg, all, lastBroker)
}

func keysKeepTheirQueues(g *rocketGroup) {
	const keys = 60
	lines, err := g.cluster.RunJava(g.t.Context(), javaSender, g.name, strconv.Itoa(keys))
	must(g.t, err)
	java := map[string]int{}
	eachPlacement(lines, func(key string, queue int) { java[key] = queue })
	if len(java) != keys {
		g.t.Fatalf("Java placed %d keys:\n%s", len(java), lines)
	}

	selector := newSelector(g.t, route.JavaHash)
	plain, shuffled := startProducer(g.t, g.cluster, selector.Option()), startProducer(g.t, g.cluster, producer.WithQueueSelector(shuffling{selector}))
	for key, want := range java {
		g.expectPlace(plain, want, key)
		g.expectPlace(shuffled, want, key)
	}

	must(g.t, g.cluster.Brokers()[0].Stop(g.t.Context()))
	// The stock selector moves keys as soon as the route lacks the broker, which shows that the danger is real.
	await(g.t, func() error {
		stock := startProducer(g.t, g.cluster, producer.WithQueueSelector(producer.NewHashQueueSelector()))
		for key := range java {
			if _, err := g.place(stock, key); err != nil {
				return fmt.Errorf("the route still has the stopped broker: %w", err)
			}
		}
		return nil
	})
	late := startProducer(g.t, g.cluster, selector.Option())
	for key, want := range java {
		if want >= queuesPerBroker {
			g.expectPlace(late, want, key)
		} else if got, err := g.place(late, key); err == nil {
			g.t.Errorf("%s moved from queue %d to %d while its broker was down", key, want, got)
		}
	}
}
