package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	maxQueues  = 100_000
	maxMembers = 10_000
)

// scenario is a group before and after a change.
type scenario struct {
	queues        []allocate.Queue
	before, after []allocate.Member
	joined, left  []allocate.Member
	zoned         bool
	strategies    []allocate.Strategy
}

func parseScenario(args []string) (scenario, error) {
	flags := flag.NewFlagSet("plan", flag.ContinueOnError)
	var (
		queues   = flags.Int("queues", 24, "queues in each topic")
		topics   = flags.Int("topics", 1, "number of topics")
		members  = flags.Int("members", 4, "members before the change, named A, B, C and so on")
		join     = flags.Int("join", 0, "number of members that join (1 if neither -join nor -leave is given)")
		leave    = flags.String("leave", "", "members that leave: names such as B,D, or a number")
		zones    = flags.Int("zones", 0, "number of zones, over which queues and members are spread in turn")
		weights  = flags.String("weights", "", "weights of the first members, such as 2,1,1; the rest have 1")
		strategy = flags.String("strategy", "", "strategies to show, such as stable,nearby-sticky,hash-100 (default all)")
	)
	if err := flags.Parse(args); err != nil {
		return scenario{}, err
	}
	if flags.NArg() > 0 {
		return scenario{}, fmt.Errorf("unexpected argument %q; see -help", flags.Arg(0))
	}
	changeGiven := false
	flags.Visit(func(f *flag.Flag) { changeGiven = changeGiven || f.Name == "join" || f.Name == "leave" })
	if !changeGiven {
		*join = 1
	}
	if err := errors.Join(
		inRange("queues", *queues, 1, maxQueues), inRange("topics", *topics, 1, max(1, maxQueues/max(*queues, 1))),
		inRange("members", *members, 1, maxMembers), inRange("join", *join, 0, maxMembers), inRange("zones", *zones, 0, maxMembers),
	); err != nil {
		return scenario{}, err
	}

	s := scenario{zoned: *zones > 0}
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
	return s, errors.Join(setWeights(everyone, *weights), s.setLeavers(*leave), s.setStrategies(*strategy))
}

func inRange(name string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("-%s is %d, but must be from %d to %d", name, value, least, most)
	}
	return nil
}

// memberName gives names of one length: A to Z, or AA to ZZ in a larger group, and so on.
func memberName(n, of int) (name string) {
	for left := of - 1; name == "" || left > 0; n, left = n/26, left/26 {
		name = string(rune('A'+n%26)) + name
	}
	return name
}

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

func setWeights(members []allocate.Member, list string) error {
	for n, text := range splitList(list) {
		if n == len(members) {
			return fmt.Errorf("-weights has more entries than the %d members", len(members))
		}
		weight, err := strconv.Atoi(text)
		if err != nil || weight < 1 || weight > allocate.MaxWeight {
			return fmt.Errorf("-weights has %q, but a weight is a whole number from 1 to %d", text, allocate.MaxWeight)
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
			return fmt.Errorf("-leave has %q, but the members are %s to %s", name, s.before[0].ID, s.before[len(s.before)-1].ID)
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
		return errors.New("-leave would leave no members")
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
		if s.zoned {
			names = append(names, "nearby-average", "nearby-stable", "nearby-sticky")
		}
	}
	for _, name := range names {
		strategy := strategyNamed(name)
		if strategy == nil {
			return fmt.Errorf("-strategy has %q; choose from average, circle, hash, hash-N, stable and sticky, or nearby- and one of those", name)
		}
		s.strategies = append(s.strategies, strategy)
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
		"stable": allocate.Stable(), "sticky": allocate.Sticky(),
	}[name]
}
