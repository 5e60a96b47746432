package orderly_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

const (
	mostQueues = 8
	growthKeys = 24
)

// growingTopic is a topic in memory that shows producers only its first queues. Key k goes to queue k modulo the count,
// and its values count up from 0.
type growingTopic struct {
	*orderlytest.Sink
	t      *testing.T
	broker *orderlytest.Broker
	log    logBook

	count atomic.Int64
	// down makes queue 0's broker silent, refusals refuses that many writes, and start is where retention has left queue 0.
	down            atomic.Bool
	refusals, start atomic.Int64
	asked           atomic.Int64
	// slow is how long the queues' ends take to read.
	slow time.Duration

	mu            sync.Mutex
	sent, handled [growthKeys]int
	stuck         map[int]bool
	monitor       orderly.Monitor
}

func newGrowingTopic(t *testing.T, queues int64) *growingTopic {
	g := &growingTopic{t: t, broker: orderlytest.NewBroker(), stuck: map[int]bool{}}
	equal(t, "creating", g.broker.CreateTopic("t", mostQueues), nil)
	g.Sink = g.broker.NewSink(orderlytest.SinkConfig{})
	g.count.Store(queues)
	return g
}

func (g *growingTopic) Queues(context.Context, string) (int, error) { return int(g.count.Load()), nil }
func (g *growingTopic) Growth(string) driver.Growth                 { return driver.Growth{Kind: driver.Live} }

func (g *growingTopic) Written(ctx context.Context, _ string) (int64, error) {
	if g.down.Load() {
		<-ctx.Done()
		return 0, ctx.Err()
	}
	time.Sleep(g.slow)
	return int64(len(g.broker.Messages("t"))), ctx.Err()
}

func (g *growingTopic) Writer(topic string, queue int) driver.Writer {
	write := g.Sink.Writer(topic, queue)
	return func(ctx context.Context, batch driver.Batch) []driver.SinkError {
		if queue == 0 && g.down.Load() || g.refusals.Add(-1) >= 0 {
			return []driver.SinkError{{Err: errBoom, Remedy: driver.Retry}}
		}
		return write(ctx, batch)
	}
}

func (g *growingTopic) peers(context.Context, bool) ([]driver.Peer, error) {
	g.asked.Add(1)
	peers := make([]driver.Peer, g.count.Load())
	for id := range peers {
		queue := orderly.Queue{Topic: "t", ID: id}
		saved := g.broker.Saved("g", queue)
		peers[id] = driver.Peer{Queue: queue, Oldest: saved.Oldest(), Routing: saved.Routing}
	}
	for _, msg := range g.broker.Messages("t") {
		peers[msg.Origin.Queue].End++
	}
	peers[0].Start = g.start.Load()
	return peers, nil
}

// Run makes the topic a source too.
func (g *growingTopic) Run(ctx context.Context, host driver.Host) error {
	serve := host.Serve
	host.Serve = func(lease driver.Lease) {
		lease.Peers, lease.SaveEvery = g.peers, 500*time.Millisecond
		serve(lease)
	}
	return g.broker.NewSource(orderlytest.SourceConfig{Group: "g", Topics: []string{"t"}}).Run(ctx, host)
}

func (g *growingTopic) producer(pinned int) *orderly.Producer {
	cfg := orderly.ProducerConfig{Selector: route.Modulo, Logger: g.log.logger()}
	if pinned > 0 {
		cfg.Queues = map[string]int{"t": pinned}
	}
	return newProducer(g.t, g, cfg)
}

func (g *growingTopic) next(key int) orderly.Message {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.sent[key]++
	return orderly.Message{Topic: "t", Key: []byte(strconv.Itoa(key)), Value: []byte(strconv.Itoa(g.sent[key] - 1))}
}

// send sends a message of each of the keys, or of all.
func (g *growingTopic) send(p *orderly.Producer, keys ...int) {
	var msgs []orderly.Message
	for key := range growthKeys {
		if keys == nil || slices.Contains(keys, key) {
			msgs = append(msgs, g.next(key))
		}
	}
	equal(g.t, "send", p.Send(g.t.Context(), msgs...), nil)
}

// sendOnce is the whole life of a Producer.
func (g *growingTopic) sendOnce(keys ...int) {
	p := g.producer(0)
	g.send(p, keys...)
	equal(g.t, "close", p.Close(g.t.Context()), nil)
}

func (g *growingTopic) stick(key int, stuck bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stuck[key] = stuck
}

func (g *growingTopic) handle(_ context.Context, msg orderly.Message) error {
	key, _ := strconv.Atoi(string(msg.Key))
	number, _ := strconv.Atoi(string(msg.Value))
	g.mu.Lock()
	defer g.mu.Unlock()
	// A key is stuck only on its first message, so that later ones would overtake it if they could.
	if g.stuck[key] && number == g.handled[key] {
		return errBoom
	}
	if number != g.handled[key] || msg.Headers != nil {
		g.t.Errorf("key %d: message %d came in place of %d, with the headers %s", key, number, g.handled[key], msg.Headers)
	}
	g.handled[key] = number + 1
	return nil
}

func (g *growingTopic) config(cfg orderly.ConsumerConfig) orderly.ConsumerConfig {
	cfg.Monitor, cfg.Logger, cfg.RetryMax = &g.monitor, g.log.logger(), time.Second
	return cfg
}

func (g *growingTopic) consume() (stop func() error) {
	return start(g.t, g, g.config(orderly.ConsumerConfig{}), g.handle)
}

// behind lists the keys that have unhandled messages.
func (g *growingTopic) behind() string {
	g.mu.Lock()
	defer g.mu.Unlock()
	var keys []int
	for key := range growthKeys {
		if g.handled[key] != g.sent[key] {
			keys = append(keys, key)
		}
	}
	return fmt.Sprint(keys)
}

func (g *growingTopic) holds() string {
	var holds []string
	for _, q := range g.monitor.Snapshot() {
		if q.Hold != nil {
			holds = append(holds, fmt.Sprint(q.Queue.ID, q.Hold.For))
		}
	}
	return strings.Join(holds, ", ")
}

func (g *growingTopic) lastQueueOf(key int) (queue int) {
	for _, msg := range g.broker.Messages("t") {
		if string(msg.Key) == strconv.Itoa(key) && string(msg.Value) == strconv.Itoa(g.sent[key]-1) {
			queue = msg.Origin.Queue
		}
	}
	return queue
}

func (g *growingTopic) unstick(key int) {
	g.t.Helper()
	g.stick(key, false)
	pass(10 * time.Second)
	equal(g.t, "keys behind at the end", g.behind(), "[]")
	equal(g.t, "holds at the end", g.holds(), "")
}

func growthTest(t *testing.T, queues int64, test func(*testing.T, *growingTopic)) {
	synctest.Test(t, func(t *testing.T) { test(t, newGrowingTopic(t, queues)) })
}

func TestRunningProducerFollowsGrowthTwiceInOrder(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		p := g.producer(0)
		g.consume()
		g.consume()
		g.stick(7, true)
		for _, count := range []int64{4, 6, 8} {
			g.count.Store(count)
			for range 45 {
				g.send(p)
				time.Sleep(100 * time.Millisecond)
			}
			equal(t, "queue of key 7", g.lastQueueOf(7), 7%int(count))
		}
		contains(t, g.holds(), "1 [t/3]", "7 [t/0 t/1 t/2 t/3 t/4 t/5]")
		contains(t, g.log.String(), "the topic has grown", "waits for others", "for=[t/3]")
		g.unstick(7)
	})
}

func TestSuccessorsMessagesWaitInEveryMode(t *testing.T) {
	modes := map[string]func(*growingTopic) func() error{
		"one by one": (*growingTopic).consume,
		"set aside": func(g *growingTopic) func() error {
			return start(g.t, g, g.config(orderly.ConsumerConfig{Buffer: 8, Workers: 2}), g.handle)
		},
		"batches": func(g *growingTopic) func() error {
			return startBatches(g.t, g, g.config(orderly.ConsumerConfig{}), func(ctx context.Context, msgs []orderly.Message) error {
				for i, msg := range msgs {
					if err := g.handle(ctx, msg); err != nil {
						return &orderly.BatchError{Index: i, Err: err}
					}
				}
				return nil
			})
		},
	}
	for name, consume := range modes {
		t.Run(name, func(t *testing.T) {
			growthTest(t, 4, func(t *testing.T, g *growingTopic) {
				for range 40 {
					g.sendOnce()
				}
				g.count.Store(6)
				g.sendOnce()
				g.stick(4, true)
				// The group starts late, and then hands over while it waits.
				for range 2 {
					stop := consume(g)
					pass(time.Minute)
					equal(t, "holds", g.holds(), "1 [t/0], 2 [t/0], 3 [t/0], 4 [t/0], 5 [t/0]")
					equal(t, "lag of a held queue", g.monitor.Snapshot()[5].Lag, 4)
					equal(t, "stop", stop(), nil)
				}
				consume(g)
				g.unstick(4)
			})
		})
	}
}

func TestLatestOnlyObeysAHold(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.sendOnce(4)
		g.sendOnce(4)
		g.count.Store(6)
		g.sendOnce(4)
		var handled trace
		start(t, g, g.config(orderly.ConsumerConfig{Latest: &orderly.LatestConfig{}}), func(_ context.Context, msg orderly.Message) error {
			time.Sleep(time.Duration(4-msg.Origin.Queue) * time.Minute)
			handled.add(string(msg.Value))
			return nil
		})
		pass(time.Hour)
		if got := handled.String(); !strings.HasSuffix(got, "1 2") {
			t.Errorf("handled %s", got)
		}
	})
}

func TestProducersThatSwitchAtDifferentTimes(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.consume()
		b := g.producer(4)
		g.send(b, 4)
		g.count.Store(6)
		a := g.producer(0)
		g.send(a, 0, 10)
		pass(time.Minute)
		equal(t, "keys behind", g.behind(), "[]")

		// Queue 4 has seen only the new count, and so has queue 0 at its end.
		g.stick(4, true)
		g.send(b, 4)
		g.send(a, 0, 10)
		equal(t, "close", b.Close(t.Context()), nil)
		g.sendOnce(4)
		pass(time.Hour)
		equal(t, "holds", g.holds(), "4 [t/0]")
		g.unstick(4)
	})
}

func TestTopicThatNeverGrowsNeverWaits(t *testing.T) {
	growthTest(t, 6, func(t *testing.T, g *growingTopic) {
		g.stick(0, true)
		g.sendOnce(0, 1)
		g.sendOnce()
		// Another client's message, and one that it has copied from another topic.
		stray := orderly.Message{Topic: "t", Key: []byte("6"), Value: g.next(6).Value}
		stray.Headers = []orderly.Header{{Key: driver.MarkHeader, Value: []byte("1c4.zzz.s44we8.9vvd")}}
		equal(t, "append", g.broker.Append(stray), nil)
		g.consume()
		g.consume()
		pass(2 * time.Second)
		for range 20 {
			before := g.asked.Load()
			g.sendOnce()
			synctest.Wait()
			equal(t, "keys behind", g.behind(), "[0]")
			if asked := g.asked.Load() - before; asked > mostQueues {
				t.Errorf("%d requests for one restart", asked)
			}
		}
		p := g.producer(0)
		g.send(p)
		pass(time.Second)
		before := g.asked.Load()
		for range 20 {
			g.send(p)
			pass(time.Second)
		}
		equal(t, "requests while the Producer runs", g.asked.Load()-before, 0)
		if strings.Contains(g.log.String(), "waits for others") {
			t.Error(g.log.String())
		}
		g.unstick(0)
	})
}

func TestBacklogOfManyShortLivedProducersIsQuick(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		for range 50 {
			g.sendOnce(0, 1, 4)
		}
		stop := g.consume()
		pass(100 * time.Millisecond)
		equal(t, "keys behind", g.behind(), "[]")
		if asked := g.asked.Load(); asked > 10 {
			t.Errorf("%d requests", asked)
		}
		equal(t, "stop", stop(), nil)

		// Just after a change the queues go in step, but need not wait for the regular saves.
		g.count.Store(6)
		for range 50 {
			g.sendOnce(0, 1, 4)
		}
		g.consume()
		pass(5 * time.Second)
		equal(t, "keys behind after the change", g.behind(), "[]")
	})
}

func TestTopicThatGrewLongAgoNoLongerWaits(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.consume()
		g.sendOnce()
		g.count.Store(6)
		// Queue 3 falls silent with the old count as its last.
		keys := []int{0, 1, 2, 4, 5}
		g.sendOnce(keys...)
		pass(6 * time.Minute)
		g.sendOnce(keys...)
		pass(5 * time.Second)
		g.stick(0, true)
		for range 3 {
			g.sendOnce(keys...)
			synctest.Wait()
			equal(t, "keys behind", g.behind(), "[0]")
		}
		g.unstick(0)
	})
}

func TestIdleProducerLooksAgainBeforeItWrites(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		p := g.producer(0)
		g.send(p, 5)
		time.Sleep(time.Hour)
		g.count.Store(6)
		time.Sleep(time.Hour)
		g.send(p, 5)
		equal(t, "queue", g.lastQueueOf(5), 5)
	})
}

func TestBrokerThatIsDownBlocksNoStartAndPutsOffASwitch(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.consume()
		g.stick(5, true)
		g.down.Store(true)
		began := time.Now()
		p := g.producer(0)
		g.send(p, 5)
		equal(t, "time to start", time.Since(began), 5*time.Second)
		contains(t, g.log.String(), "sending without the queues' ends")

		equal(t, "accepted", p.SendAsync(t.Context(), g.next(4), nil), nil)
		g.count.Store(6)
		for range 100 {
			began := time.Now()
			g.send(p, 5)
			equal(t, "time to send", time.Since(began), 0)
			time.Sleep(300 * time.Millisecond)
		}
		equal(t, "queue while the broker is down", g.lastQueueOf(5), 1)
		contains(t, g.log.String(), "cannot be followed yet")

		g.down.Store(false)
		time.Sleep(15 * time.Second)
		g.send(p, 4, 5)
		equal(t, "queue afterwards", g.lastQueueOf(5), 5)
		g.unstick(5)
	})
}

func TestSlowBrokerCostsAStartNoClockReading(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.slow = 4 * time.Second
		g.sendOnce(5)
		mark, marked := growth.ParseMark(growth.Strip(&g.broker.Messages("t")[0]), growth.TopicCheck("t"))
		equal(t, "marked", marked, true)
		equal(t, "clock", mark.Clock, 1)
	})
}

func TestSuccessorThatStartsWhileABrokerIsDown(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.stick(5, true)
		g.sendOnce(5, 7)
		g.count.Store(6)
		g.down.Store(true)
		g.sendOnce(1, 3, 5, 7)
		g.consume()
		pass(time.Minute)
		equal(t, "holds", g.holds(), "3 [t/1], 5 [t/1]")
		g.unstick(5)
	})
}

func TestMarkOutlivesAMessageThatFails(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.Sink = g.broker.NewSink(orderlytest.SinkConfig{Refuse: func(msg orderly.Message) error {
			if msg.Value == nil {
				return errBoom
			}
			return nil
		}})
		g.stick(5, true)
		g.sendOnce(5)
		g.count.Store(6)
		g.refusals.Store(2)
		err := g.producer(0).Send(t.Context(), orderly.Message{Topic: "t", Key: []byte("11")}, g.next(5))
		equal(t, "outcomes", outcomes(err), "not stored, stored")
		for _, msg := range g.broker.Messages("t") {
			equal(t, "marks on a message", len(msg.Headers), 1)
		}
		g.consume()
		pass(time.Minute)
		equal(t, "holds", g.holds(), "5 [t/1]")
		g.unstick(5)
	})
}

func TestRetentionEndsAWait(t *testing.T) {
	growthTest(t, 4, func(t *testing.T, g *growingTopic) {
		g.stick(0, true)
		g.sendOnce(0)
		g.count.Store(6)
		g.sendOnce(5)
		g.consume()
		pass(time.Minute)
		equal(t, "holds", g.holds(), "5 [t/0]")
		g.start.Store(1)
		pass(2 * time.Second)
		equal(t, "keys behind", g.behind(), "[0]")
	})
}

func TestProducerDropsTheMarkOfAMessageThatIsPassedOn(t *testing.T) {
	growthTest(t, 1, func(t *testing.T, g *growingTopic) {
		msg := g.next(0)
		msg.Headers = []orderly.Header{{Key: driver.MarkHeader, Value: []byte("old")}, {Key: "own"}}
		equal(t, "send", g.producer(0).Send(t.Context(), msg, msg), nil)
		stored := g.broker.Messages("t")
		equal(t, "first", stored[0].Headers[0].Key+" "+string(stored[0].Headers[1].Value[:6]), "own 1s1.1.")
		equal(t, "second", len(stored[1].Headers), 1)
	})
}
