package rocketmq

import (
	"bytes"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// layoutQueues lists a topic's queues as the client does.
func layoutQueues(topic string, layout Layout) []*primitive.MessageQueue {
	var queues []*primitive.MessageQueue
	for _, broker := range slices.Sorted(maps.Keys(layout)) {
		for id := range layout[broker] {
			queues = append(queues, &primitive.MessageQueue{Topic: topic, BrokerName: broker, QueueId: id})
		}
	}
	return queues
}

// strategyGroup holds each member's hook by client id.
type strategyGroup struct {
	t       *testing.T
	hooks   map[string]consumer.AllocateStrategy
	repeats []string
	log     bytes.Buffer
}

func newStrategyGroup(t *testing.T) *strategyGroup {
	return &strategyGroup{t: t, hooks: map[string]consumer.AllocateStrategy{}}
}

func (g *strategyGroup) add(address string, strategy allocate.Strategy, cfg StrategyConfig) string {
	g.t.Helper()
	cfg.Logger = slog.New(slog.NewTextHandler(&g.log, nil))
	s, err := NewStrategy(strategy, cfg)
	if err != nil {
		g.t.Fatal(err)
	}
	id := address + "@" + s.NewInstance()
	g.hooks[id] = s.Allocate
	return id
}

func (g *strategyGroup) ids() []string {
	return slices.Sorted(slices.Values(append(slices.Collect(maps.Keys(g.hooks)), g.repeats...)))
}

// owners lets every member compute alone, checks that each queue has exactly one owner, and returns them.
func (g *strategyGroup) owners(queues []*primitive.MessageQueue) []string {
	g.t.Helper()
	owners := make([]string, len(queues))
	for id, hook := range g.hooks {
		for _, queue := range hook("billing", id, queues, g.ids()) {
			i := slices.Index(queues, queue)
			if owners[i] != "" {
				g.t.Fatalf("%v belongs to %s and %s", queue, id, owners[i])
			}
			owners[i] = id
		}
	}
	if i := slices.Index(owners, ""); i >= 0 {
		g.t.Fatalf("%v has no owner among %v", queues[i], g.ids())
	}
	return owners
}

func (g *strategyGroup) expectPlan(strategy allocate.Strategy, queues []*primitive.MessageQueue) {
	g.t.Helper()
	var group allocate.Group
	for _, id := range g.ids() {
		group.Members = append(group.Members, allocate.Member{ID: id})
	}
	for _, queue := range queues {
		group.Queues = append(group.Queues, allocate.Queue{Topic: queue.Topic, Broker: queue.BrokerName, ID: queue.QueueId})
	}
	plan, err := strategy.Allocate(group)
	if err != nil {
		g.t.Fatal(err)
	}
	for i, owner := range g.owners(queues) {
		if !slices.Contains(plan.Of(owner), group.Queues[i]) {
			g.t.Fatalf("%v went to %s, which is not what %s does", queues[i], owner, strategy.Name())
		}
	}
}

func (g *strategyGroup) expectLog(text string, times int) {
	g.t.Helper()
	if got := strings.Count(g.log.String(), text); got != times {
		g.t.Errorf("the log mentions %q %d times, want %d:\n%s", text, got, times, &g.log)
	}
}

var strategyQueues = layoutQueues("orders", Layout{"a": 9, "b": 8})

func TestStrategyRollingSwitch(t *testing.T) {
	for _, stock := range []struct {
		hook     consumer.AllocateStrategy
		fallback allocate.Strategy
		runs     allocate.Strategy
	}{
		{consumer.AllocateByAveragely, nil, allocate.Average()},
		{consumer.AllocateByAveragelyCircle, allocate.Circle(), allocate.Circle()},
	} {
		g := newStrategyGroup(t)
		addresses := []string{"10.0.0.3", "10.0.0.1", "10.0.0.4", "10.0.0.2"}
		for _, address := range addresses {
			g.hooks[address+"@7"] = stock.hook
		}
		var ours []string
		for _, address := range addresses {
			g.expectPlan(stock.runs, strategyQueues)
			delete(g.hooks, address+"@7")
			g.owners(strategyQueues)
			ours = append(ours, g.add(address, allocate.Stable(), StrategyConfig{Fallback: stock.fallback}))
		}
		g.expectPlan(allocate.Stable(), strategyQueues)
		for i, address := range addresses {
			delete(g.hooks, ours[i])
			g.owners(strategyQueues)
			g.hooks[address+"@7"] = stock.hook
			g.expectPlan(stock.runs, strategyQueues)
		}
	}
}

func TestStrategyAnyMixOfOursAgrees(t *testing.T) {
	strategies := []allocate.Strategy{
		allocate.Average(), allocate.Circle(), allocate.Stable(), allocate.ConsistentHash(10), allocate.ConsistentHash(3), allocate.Nearby(allocate.Stable()),
	}
	queues := layoutQueues("orders", Layout{"z0@a": 5, "z1@b": 4, "c": 3})
	random := rand.New(rand.NewPCG(5, 6))
	for range 300 {
		g := newStrategyGroup(t)
		pool := []allocate.Strategy{strategies[random.IntN(len(strategies))], strategies[random.IntN(len(strategies))]}
		for range 1 + random.IntN(4) {
			g.add("10.0.0.1", pool[random.IntN(2)], StrategyConfig{
				Fallback: pool[random.IntN(2)], Weight: random.IntN(3),
				Zone: []string{"", "z0", "z1"}[random.IntN(3)], Name: []string{"", "x", "y"}[random.IntN(3)],
			})
		}
		g.owners(queues)
	}
}

func TestStrategyZonesAndWeights(t *testing.T) {
	for _, test := range []struct {
		layout Layout
		zoneOf func(allocate.Queue) string
	}{
		{Layout{"East@a": 8, "West@b": 3}, nil},
		{Layout{"east-1": 8, "west-1": 3}, func(queue allocate.Queue) string { return queue.Broker[:4] }},
	} {
		g := newStrategyGroup(t)
		strategy := allocate.Nearby(allocate.Stable())
		light := g.add("10.0.0.1", strategy, StrategyConfig{Zone: "east", QueueZone: test.zoneOf})
		heavy := g.add("10.0.0.2", strategy, StrategyConfig{Zone: " EAST ", Weight: 3, QueueZone: test.zoneOf})
		west := g.add("10.0.0.3", strategy, StrategyConfig{Zone: "west", QueueZone: test.zoneOf})
		owners := g.owners(layoutQueues("orders", test.layout))
		slices.Sort(owners[:8])
		want := slices.Concat(slices.Repeat([]string{light}, 2), slices.Repeat([]string{heavy}, 6), slices.Repeat([]string{west}, 3))
		if !slices.Equal(owners, want) {
			t.Errorf("owners = %v, want %v", owners, want)
		}
	}
}

func TestStrategyAsksForTheZonesOfStrangers(t *testing.T) {
	g := newStrategyGroup(t)
	id := g.add("10.0.0.1", allocate.Stable(), StrategyConfig{
		Zone: "west", Fallback: allocate.Nearby(allocate.Average()), MemberZone: func(string) string { return "east" },
	})
	queues := layoutQueues("orders", Layout{"east@a": 4, "west@b": 2})
	if got := g.hooks[id]("billing", id, queues, []string{id, "10.0.0.2@java"}); !slices.Equal(got, queues[4:]) {
		t.Errorf("got %v, want the western queues", got)
	}
}

func TestStrategyAsksForZonesByClientID(t *testing.T) {
	g := newStrategyGroup(t)
	var asked string
	id := g.add("10.0.0.1", allocate.Stable(), StrategyConfig{Name: "pod-0", MemberZone: func(id string) string { asked = id; return "" }})
	if g.owners(strategyQueues); asked != id {
		t.Errorf("MemberZone was asked about %q, want %q", asked, id)
	}
}

func TestStrategyRepeatedIDs(t *testing.T) {
	t.Run("ours", func(t *testing.T) {
		g := newStrategyGroup(t)
		g.add("10.0.0.1", allocate.Stable(), StrategyConfig{})
		g.repeats = []string{g.add("10.0.0.2", allocate.Stable(), StrategyConfig{})}
		g.owners(strategyQueues)
		g.owners(strategyQueues)
		g.expectLog("more than once", 2) // once by each member
	})
	t.Run("a stock client's", func(t *testing.T) {
		g := newStrategyGroup(t)
		g.hooks["10.0.0.1@1"], g.hooks["10.0.0.3@1"] = consumer.AllocateByAveragely, consumer.AllocateByAveragely
		g.repeats = []string{"10.0.0.1@1"}
		g.add("10.0.0.2", allocate.Stable(), StrategyConfig{})
		g.add("10.0.0.4", allocate.Stable(), StrategyConfig{})
		g.owners(strategyQueues)
		g.expectLog("more than once", 2)
	})
}

func TestStrategySurvivesTheClientsInput(t *testing.T) {
	g := newStrategyGroup(t)
	id := g.add("10.0.0.1", allocate.Stable(), StrategyConfig{})
	all := strategyQueues
	for _, step := range []struct {
		name         string
		queues, want []*primitive.MessageQueue
		ids          []string
	}{
		{"no members at first", all, nil, nil},
		{"no queues", nil, nil, []string{id}},
		{"nil and repeated queues", slices.Concat(all, all, []*primitive.MessageQueue{nil}), all, []string{id}},
		{"no members later", all[:3], all[:3], []string{}},
		{"only blank members", all[:3], nil, []string{""}},
		{"a blank member", all, all, []string{"", id}},
		{"the caller is missing", all, nil, []string{"10.0.0.9@1"}},
	} {
		if got := g.hooks[id]("billing", id, step.queues, step.ids); !slices.Equal(got, step.want) {
			t.Errorf("%s: got %v, want %v", step.name, got, step.want)
		}
	}
	if got := g.hooks[id]("billing", "10.0.0.1@42", all, []string{"10.0.0.1@42"}); !slices.Equal(got, all) {
		t.Errorf("without its instance name, the hook returned %v", got)
	}
	g.expectLog("announces no strategy", 1)
}

func TestStrategyFixedAssignmentStillReadsRetries(t *testing.T) {
	plan, err := allocate.NewPlan(map[string][]allocate.Queue{
		"first": {{Topic: "orders", Broker: "a", ID: 1}}, "second": {{Topic: "orders", Broker: "a", ID: 0}},
	})
	if err != nil {
		t.Fatal(err)
	}
	g := newStrategyGroup(t)
	first := g.add("10.0.0.1", allocate.Fixed(plan), StrategyConfig{Name: "first"})
	second := g.add("10.0.0.2", allocate.Fixed(plan), StrategyConfig{Name: "second"})
	if got := g.owners(layoutQueues("orders", Layout{"a": 2})); !slices.Equal(got, []string{second, first}) {
		t.Errorf("owners = %v", got)
	}
	g.owners(layoutQueues("%RETRY%billing", Layout{"a": 1, "b": 1, "c": 1}))
}

// strategyFragile fails on any group of more than one member.
type strategyFragile struct{ allocate.Strategy }

func (s strategyFragile) Allocate(group allocate.Group) (allocate.Plan, error) {
	if len(group.Members) > 1 {
		return allocate.Plan{}, errors.New("boom")
	}
	return s.Strategy.Allocate(group)
}

func TestStrategyFallsBackWhenUserCodeFails(t *testing.T) {
	for strategy, cfg := range map[allocate.Strategy]StrategyConfig{
		&strategyFragile{allocate.Circle()}:             {},
		&struct{ allocate.Strategy }{allocate.Circle()}: {QueueZone: func(allocate.Queue) string { panic("boom") }},
	} {
		g := newStrategyGroup(t)
		g.add("10.0.0.1", strategy, cfg)
		g.add("10.0.0.2", strategy, cfg)
		g.expectPlan(allocate.Average(), strategyQueues)
		g.expectLog("boom", 2)
	}
}

func TestStrategyRefusesBadConfiguration(t *testing.T) {
	for _, test := range []struct {
		cause    string
		strategy allocate.Strategy
		cfg      StrategyConfig
	}{
		{"nil", nil, StrategyConfig{}},
		{"Nearby", allocate.Nearby(nil), StrategyConfig{}},
		{"previous plan", allocate.Sticky(), StrategyConfig{}},
		{"previous plan", allocate.Nearby(allocate.Sticky()), StrategyConfig{}},
		{"StrategyConfig.Fallback", allocate.Stable(), StrategyConfig{Fallback: allocate.Sticky()}},
		{"StrategyConfig.Weight", allocate.Stable(), StrategyConfig{Weight: -2}},
		{"StrategyConfig.Name", allocate.Stable(), StrategyConfig{Name: strings.Repeat("n", 256)}},
	} {
		if _, err := NewStrategy(test.strategy, test.cfg); err == nil || !strings.Contains(err.Error(), test.cause) {
			t.Errorf("want an error that mentions %q, got %v", test.cause, err)
		}
	}
}

// strategyOptions applies a consumer option, whose argument's type is not exported.
func strategyOptions[Options any](option func(*Options)) reflect.Value {
	var options Options
	option(&options)
	return reflect.ValueOf(&options).Elem()
}

func TestStrategyOptionNamesEachConsumerAnew(t *testing.T) {
	s, err := NewStrategy(allocate.Stable(), StrategyConfig{})
	if err != nil {
		t.Fatal(err)
	}
	option, seen := s.Option(), map[string]bool{}
	for range 100 {
		options := strategyOptions(option)
		instance := options.FieldByName("InstanceName").String()
		if !strings.HasPrefix(instance, "evenkeel1#") || seen[instance] || options.FieldByName("Strategy").IsNil() {
			t.Fatalf("instance %q is unreadable or repeated, or the hook is not set", instance)
		}
		seen[instance] = true
	}
}
