package topology

import (
	"strings"
	"testing"
)

func TestGoldenNames(t *testing.T) {
	for _, c := range [][2]string{
		{TopicExchange("orders"), "evenkeel:topic:orders"},
		{TopicExchange(strings.Repeat("é", 20)), "evenkeel:topic:" + strings.Repeat("é", 20)},
		{TopicExchange(strings.Repeat("é", 21)), "evenkeel:topic:ééééééé:5ddeaaa70c40d97ffb9c49f5"},
		{GroupExchange("a:b%"), "evenkeel:group:a%3Ab%25"},
		{ShardQueue("orders.eu", "billing", 3), "evenkeel:shard:orders.eu:billing:3"},
		{ShardQueue("a:b", "c", 0), "evenkeel:shard:a%3Ab:c:0"},
		{QueueGroupExchange("a:b"), "evenkeel:queues:a%3Ab"},
		{InboxQueue("S"), "evenkeel:member:S"},
		{RoutingKey(3, 16), "3/16"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
