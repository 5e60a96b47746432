//go:build containers && !race

package dropins

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"

	"github.com/evenkeel/evenkeel/adapters/rocketmq"
	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/core/route"
	"github.com/evenkeel/evenkeel/itest"
)

const (
	queuesPerBroker = 12
	queues          = 2 * queuesPerBroker
)

var (
	brokerNames = []string{"broker-a", "broker-b"}
	layout      = rocketmq.Layout{brokerNames[0]: queuesPerBroker, brokerNames[1]: queuesPerBroker}
)

func queueIndex(broker string, id int) int {
	return slices.Index(brokerNames, broker)*queuesPerBroker + id
}

type sender interface {
	SendSync(context.Context, ...*primitive.Message) (*primitive.SendResult, error)
}

func newSelector(t *testing.T, selector route.Selector) *rocketmq.Selector {
	t.Helper()
	s, err := rocketmq.NewSelector(selector, rocketmq.SelectorConfig{Layout: layout, Logger: slog.New(slog.DiscardHandler)})
	must(t, err)
	return s
}

func startProducer(t *testing.T, cluster *itest.RocketMQ, routing producer.Option) sender {
	t.Helper()
	p, err := producer.NewDefaultProducer(producer.WithNameServer(cluster.NameServers()),
		producer.WithInstanceName(rand.Text()), producer.WithSendMsgTimeout(time.Minute), routing)
	must(t, err)
	must(t, p.Start())
	t.Cleanup(func() { _ = p.Shutdown() })
	return p
}

// pushConsumer leaves out Rebalance: it skips the client's mutex, and a race with
// the client's own rebalance can leave a queue with a reader that is never dropped.
type pushConsumer interface{ Shutdown() error }

// startConsumer runs a push consumer whose group and topic are both name.
func startConsumer(nameServers []string, name string, handle func(*primitive.MessageExt), options ...consumer.Option) (pushConsumer, error) {
	c, err := consumer.NewPushConsumer(append(options, consumer.WithNameServer(nameServers),
		consumer.WithGroupName(name), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))...)
	if err != nil {
		return nil, err
	}
	err = c.Subscribe(name, consumer.MessageSelector{}, func(_ context.Context, msgs ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, msg := range msgs {
			handle(msg)
		}
		return consumer.ConsumeSuccess, nil
	})
	if err != nil {
		return nil, err
	}
	return c, c.Start()
}

// rocketGroup is a consumer group with a topic of its own.
type rocketGroup struct {
	t         *testing.T
	cluster   *itest.RocketMQ
	name      string
	producer  sender
	consumers map[string]pushConsumer // by member
	outsiders int                     // members in other processes
	seen      probeLog

	mu      sync.Mutex
	members map[string]string   // by client id
	listed  map[string][]string // the client ids that each member last computed with
	log     strings.Builder
}

func newRocketGroup(t *testing.T, cluster *itest.RocketMQ, name string) *rocketGroup {
	t.Helper()
	must(t, cluster.CreateTopic(t.Context(), itest.RocketMQTopic{Name: name, Queues: queuesPerBroker}))
	g := &rocketGroup{
		t: t, cluster: cluster, name: name, producer: startProducer(t, cluster, newSelector(t, route.Modulo).Option()),
		consumers: map[string]pushConsumer{}, members: map[string]string{}, listed: map[string][]string{},
	}
	t.Cleanup(func() {
		for member := range g.consumers {
			g.stop(member)
		}
	})
	return g
}

// Write receives the strategies' log.
func (g *rocketGroup) Write(line []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.log.Write(line)
}

func (g *rocketGroup) startOurs(member string, strategy allocate.Strategy, cfg rocketmq.StrategyConfig) {
	g.t.Helper()
	cfg.Logger = slog.New(slog.NewTextHandler(g, nil))
	s, err := rocketmq.NewStrategy(strategy, cfg)
	must(g.t, err)
	g.start(member, s.Option(), s.Allocate)
}

func (g *rocketGroup) startStock(member string) {
	g.t.Helper()
	g.start(member, consumer.WithInstance(g.name+"-"+member), consumer.AllocateByAveragely)
}

func (g *rocketGroup) start(member string, identity consumer.Option, hook consumer.AllocateStrategy) {
	g.t.Helper()
	spy := func(group, clientID string, all []*primitive.MessageQueue, clientIDs []string) []*primitive.MessageQueue {
		if len(all) > 0 && all[0].Topic == g.name {
			g.mu.Lock()
			g.members[clientID], g.listed[member] = member, slices.Clone(clientIDs)
			g.mu.Unlock()
		}
		return hook(group, clientID, all, clientIDs)
	}
	c, err := startConsumer(g.cluster.NameServers(), g.name, func(msg *primitive.MessageExt) {
		g.seen.record(member, string(msg.Body), queueIndex(msg.Queue.BrokerName, msg.Queue.QueueId))
	}, identity, consumer.WithStrategy(spy))
	must(g.t, err)
	g.consumers[member] = c
}

func (g *rocketGroup) stop(member string) {
	_ = g.consumers[member].Shutdown()
	delete(g.consumers, member)
}

// clientIDs returns the list that all members in this process computed with, or fails if they differ or it is out of date.
func (g *rocketGroup) clientIDs() ([]string, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var agreed []string
	for member := range g.consumers {
		listed := g.listed[member]
		if len(listed) != len(g.consumers)+g.outsiders || agreed != nil && !slices.Equal(listed, agreed) ||
			!slices.ContainsFunc(listed, func(id string) bool { return g.members[id] == member }) {
			return nil, fmt.Errorf("%s sees the members %v", member, listed)
		}
		agreed = listed
	}
	return agreed, nil
}

// settle waits until every queue has exactly one reader, and accept takes the outcome.
func (g *rocketGroup) settle(accept func(found owners, clientIDs []string) error) (found owners) {
	g.t.Helper()
	limit := 2 * time.Second // a probe that met a handover is given up, ever later in case the machine is slow
	await(g.t, func() error {
		clientIDs, err := g.clientIDs()
		if err != nil {
			return err
		}
		if found, err = g.seen.survey(g.t.Context(), limit, queues, g.send); err != nil {
			limit = min(limit+limit/2, patience/6)
			return err
		}
		return accept(found, clientIDs)
	})
	return found
}

// expect waits until members consume as strategy plans. It sees them by name if byName is set, or else by client id.
func (g *rocketGroup) expect(strategy allocate.Strategy, byName bool) owners {
	g.t.Helper()
	return g.settle(func(found owners, clientIDs []string) error {
		g.mu.Lock()
		defer g.mu.Unlock()
		var group allocate.Group
		members := map[string]string{}
		for _, id := range clientIDs {
			member := g.members[id]
			if strings.HasSuffix(id, "@java") {
				member = "java"
			}
			if byName {
				id = member
			}
			members[id], group.Members = member, append(group.Members, allocate.Member{ID: id})
		}
		for index := range queues {
			group.Queues = append(group.Queues, allocate.Queue{Topic: g.name, Broker: brokerNames[index/queuesPerBroker], ID: index % queuesPerBroker})
		}
		plan, err := strategy.Allocate(group)
		for index, queue := range group.Queues {
			if id, _ := plan.Owner(queue); err == nil && members[id] != found[index] {
				err = fmt.Errorf("%s gives queue %d to %s, but the readers are %v", strategy.Name(), index, members[id], found)
			}
		}
		return err
	})
}

func (g *rocketGroup) send(probe string) error {
	for index := range queues {
		if _, err := g.producer.SendSync(g.t.Context(), primitive.NewMessage(g.name, []byte(probe)).WithShardingKey(strconv.Itoa(index))); err != nil {
			return err
		}
	}
	return nil
}
