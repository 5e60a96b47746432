package allocate_test

import (
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// Members of different releases must agree on everything in this file. A different result needs a different name.

func TestGoldenNames(t *testing.T) {
	for _, c := range []struct {
		strategy allocate.Strategy
		want     string
	}{
		{allocate.Average(), "average"},
		{allocate.Circle(), "circle"},
		{allocate.ConsistentHash(0), "hash-10"},
		{allocate.ConsistentHash(160), "hash-160"},
		{allocate.Stable(), "stable"},
		{allocate.Sticky(), "sticky"},
		{allocate.ByLoad(), "load"},
		{allocate.Nearby(allocate.Stable()), "nearby2-stable"},
		{allocate.Nearby(allocate.Sticky()), "nearby-sticky"},
		{allocate.Nearby(allocate.ConsistentHash(10)), "nearby-hash-10"},
		{allocate.MachineRoom("bj", "sh"), "rooms-77167b05"},
		{allocate.MachineRoom(" SH", "bj", "sh"), "rooms-77167b05"},
		{allocate.Fixed(mustPlan(t, map[string][]allocate.Queue{"a": queuesOf("orders", 2)})), "fixed-df9535aa"},
	} {
		if got := c.strategy.Name(); got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

// goldenOwners draws each queue as the number of its owner, in base 36.
func goldenOwners(t *testing.T, members, maxWeight, topics, queues int) string {
	var g allocate.Group
	numbers := map[string]int{}
	for n := range members {
		id := fmt.Sprintf("10.0.0.%d@größe", n)
		g.Members, numbers[id] = append(g.Members, allocate.Member{ID: id, Weight: 1 + n*n*n*31%maxWeight}), n
	}
	for n := range topics * queues {
		g.Queues = append(g.Queues, allocate.Queue{Topic: fmt.Sprint("topic-", n/queues), Broker: fmt.Sprint("broker-", n%2), ID: n % queues / 2})
	}
	plan := mustAllocate(t, allocate.Stable(), g)
	var owners strings.Builder
	for _, q := range g.Queues {
		id, _ := plan.Owner(q)
		owners.WriteString(strconv.FormatInt(int64(numbers[id]), 36))
	}
	return owners.String()
}

func TestGoldenStable(t *testing.T) {
	for _, c := range []struct {
		members, maxWeight, topics, queues int
		want                               string // the owners, or for a large group their SHA-256 in part
	}{
		{4, 1, 1, 16, "2021330020331121"},
		{10, 1, 1, 4, "5071"},
		{7, 1, 1, 10, "5361510420"},
		{10, 1, 1, 64, "5071588420481189350952170603908760293664573797924427963814122563"},
		{5, 4, 6, 6, "003101103213231134134331114121121141"},
		{64, 1, 1, 1000, "39ebeaf5629eb962cdd56ae24308618e"},
		{300, allocate.MaxWeight, 10, 400, "6f96e7a458ce82e219ae3c0b6f839ccf"},
	} {
		got := goldenOwners(t, c.members, c.maxWeight, c.topics, c.queues)
		if len(got) > 64 {
			got = fmt.Sprintf("%.16x", sha256.Sum256([]byte(got)))
		}
		if got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
