package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	maxQueues  = 100_000
	maxMembers = 10_000
	maxLoad    = 1e15
)

// scenario is a group before and after a change.
type scenario struct {
	queues        []allocate.Queue
	before, after []allocate.Member
	joined, left  []allocate.Member
	zoned, loaded bool
	strategies    []namedStrategy
	json          bool
}

// namedStrategy keeps the name that the user typed, since Name is a format and may carry a version.
type namedStrategy struct {
	name string
	allocate.Strategy
}

func parseScenario(args []string, help io.Writer) (scenario, error) {
	f := newFlagSet("plan", planUsage)
	var (
		queues   = f.Int("queues", 24, "`number` of queues in each topic")
		topics   = f.Int("topics", 1, "`number` of topics")
		members  = f.Int("members", 4, "`number` of members before the change, named A, B, C and so on")
		join     = f.Int("join", 0, "`number` of members that join; 1 unless --leave is given")
		leave    = f.String("leave", "", "`members` that leave: names such as B,D, or a number")
		zones    = f.Int("zones", 0, "`number` of zones, dealt to queues and members in turn")
		weights  = f.String("weights", "", "`list` of the first members' weights, such as 2,1,1; the rest have 1")
		loads    = f.String("loads", "", "`list` of the first queues' loads, such as 9,1,5; the rest have 1")
		strategy = f.String("strategy", "", "`list` of strategies to draw, such as stable,nearby-sticky,hash-100")
	)
	f.alias("partitions", "queues")
	f.section("Flags", "queues", "topics", "members", "join", "leave", "zones", "weights", "loads", "strategy", "json")
	words, err := f.parse(args, help)
	if err != nil {
		return scenario{}, err
	}
	if len(words) > 0 {
		return scenario{}, usagef(`unexpected argument %q; see "evenkeel plan --help"`, words[0])
	}
	if f.given("join", "leave") == "" {
		*join = 1
	}
	if err := cmp.Or(
		inRange("queues", *queues, 1, maxQueues), inRange("topics", *topics, 1, max(1, maxQueues/max(*queues, 1))),
		inRange("members", *members, 1, maxMembers), inRange("join", *join, 0, maxMembers), inRange("zones", *zones, 0, maxMembers),
	); err != nil {
		return scenario{}, err
	}

	s := scenario{zoned: *zones > 0, json: f.json}
	zone := func(n int) string {
		if !s.zoned {
			return ""
		}
		return strconv.Itoa(n%*zones + 1)
	}
	for n := range *topics * *queues {
		s.queues = append(s.queues, allocate.Queue{Topic: fmt.Sprint("topic-", n / *queues + 1), ID: n % *queues, Zone: zone(n)})
	}
	everyone := make([]allocate.Member, *members+*join)
	for n := range everyone {
		everyone[n] = allocate.Member{ID: memberName(n, len(everyone)), Zone: zone(n), Weight: 1}
	}
	s.before, s.joined = everyone[:*members], everyone[*members:]
	err = cmp.Or(setWeights(everyone, *weights), s.setLoads(*loads), s.setLeavers(*leave), s.setStrategies(*strategy))
	return s, err
}

// memberName gives names of one length: A to Z, or AA to ZZ in a larger group, and so on.
func memberName(n, of int) (name string) {
	for left := of - 1; name == "" || left > 0; n, left = n/26, left/26 {
		name = string(rune('A'+n%26)) + name
	}
	return name
}

func (s *scenario) setLoads(list string) error {
	loads := splitList(list)
	if len(loads) > len(s.queues) {
		return usagef("--loads has more entries than the %d queues", len(s.queues))
	}
	s.loaded = len(loads) > 0
	for n := 0; s.loaded && n < len(s.queues); n++ {
		s.queues[n].Load = 1
	}
	for n, text := range loads {
		load, err := strconv.ParseFloat(text, 64)
		if valid := load > 0 && load <= maxLoad; err != nil || !valid {
			return usagef("--loads has %q, but a load is a number above 0 and up to %g", text, maxLoad)
		}
		s.queues[n].Load = load
	}
	return nil
}

func setWeights(members []allocate.Member, list string) error {
	for n, text := range splitList(list) {
		if n == len(members) {
			return usagef("--weights has more entries than the %d members", len(members))
		}
		weight, err := strconv.Atoi(text)
		if err != nil || weight < 1 || weight > allocate.MaxWeight {
			return usagef("--weights has %q, but a weight is a whole number from 1 to %d", text, allocate.MaxWeight)
		}
		members[n].Weight = weight
	}
	return nil
}

func (s *scenario) setLeavers(list string) error {
	names := splitList(strings.ToUpper(list))
	if count, err := strconv.Atoi(strings.TrimSpace(list)); err == nil {
		if err := inRange("leave", count, 0, len(s.before)); err != nil {
			return err
		}
		// From the middle, since the first and the last are special cases for some strategies.
		names = memberIDs(s.before[(len(s.before)-count)/2:][:count])
	}
	for _, name := range names {
		if !slices.ContainsFunc(s.before, func(m allocate.Member) bool { return m.ID == name }) {
			return usagef("--leave has %q, but the members are %s to %s", name, s.before[0].ID, s.before[len(s.before)-1].ID)
		}
	}
	for _, m := range slices.Concat(s.before, s.joined) {
		if slices.Contains(names, m.ID) {
			s.left = append(s.left, m)
		} else {
			s.after = append(s.after, m)
		}
	}
	if len(s.after) == 0 {
		return usagef("--leave would leave no members")
	}
	return nil
}

func memberIDs(members []allocate.Member) (ids []string) {
	for _, m := range members {
		ids = append(ids, m.ID)
	}
	return ids
}

func (s *scenario) setStrategies(list string) error {
	names := splitList(strings.ToLower(list))
	if len(names) == 0 {
		names = []string{"average", "circle", "hash", "stable", "sticky"}
		if s.loaded {
			names = append(names, "load")
		}
		if s.zoned {
			names = append(names, "nearby-average", "nearby-stable", "nearby-sticky")
		}
	}
	for _, name := range names {
		strategy := strategyNamed(name)
		if strategy == nil {
			return usagef("--strategy has %q; choose from average, circle, hash, hash-N, stable, sticky and load, or nearby- and one of those", name)
		}
		s.strategies = append(s.strategies, namedStrategy{name, strategy})
	}
	return nil
}

func strategyNamed(name string) allocate.Strategy {
	if rest, ok := strings.CutPrefix(name, "nearby-"); ok && strategyNamed(rest) != nil {
		return allocate.Nearby(strategyNamed(rest))
	}
	if rest, ok := strings.CutPrefix(name, "hash-"); ok {
		if nodes, err := strconv.Atoi(rest); err == nil {
			return allocate.ConsistentHash(nodes)
		}
	}
	return map[string]allocate.Strategy{
		"average": allocate.Average(), "circle": allocate.Circle(), "hash": allocate.ConsistentHash(0),
		"stable": allocate.Stable(), "sticky": allocate.Sticky(), "load": allocate.ByLoad(), "byload": allocate.ByLoad(),
	}[name]
}
