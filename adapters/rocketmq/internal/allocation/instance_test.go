package allocation

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestInstanceGolden(t *testing.T) {
	info := instanceInfo{strategy: "nearby-stable", fallback: "average", zone: "eu#1@a/b", weight: 3, name: "pod 0"}
	const want = "evenkeel1#nearby-stable#average#eu%231%40a%2Fb#3#pod+0#TOKEN"
	if got := info.format("TOKEN"); got != want {
		t.Errorf("instance = %s, want %s", got, want)
	}
	for _, suffix := range []string{"", "@unit", "#a-later-field"} {
		if got, ok := parseInstance("10.0.0.1@" + want + suffix); !ok || got != info {
			t.Errorf("with suffix %q: read %+v, %v", suffix, got, ok)
		}
	}
	for _, instance := range []string{"", "1234#5678", "evenkeel2#s#f##0##T", "evenkeel1#s#f##-1##T", "evenkeel1#s#f##x##T", "evenkeel1#%#f##0##T", "evenkeel1#s"} {
		if _, ok := parseInstance(fmt.Sprint("10.0.0.1@", instance)); ok {
			t.Errorf("%q was read as one of ours", instance)
		}
	}
}

func FuzzInstance(f *testing.F) {
	f.Add("127.0.0.1@" + instanceInfo{strategy: "stable", fallback: "average", zone: "a#b", name: "订单@1", weight: 3}.format("TOKEN") + "@unit")
	f.Fuzz(func(t *testing.T, clientID string) {
		first, ours := parseInstance(clientID)
		if second, _ := parseInstance("host@" + first.format("TOKEN")); ours && second != first {
			t.Errorf("%+v came back as %+v", first, second)
		}
	})
}

func TestTopicsGolden(t *testing.T) {
	got := instanceInfo{strategy: "stable", fallback: "average", topics: hashTopics([]string{"orders", "a"})}.format("TOKEN")
	if want := "evenkeel1#stable#average##0##TOKEN#0k7E8D0-Vz"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOnlySubscribersShareATopic(t *testing.T) {
	id := func(topics ...string) string { return "h@" + instanceInfo{topics: hashTopics(topics)}.format("T") }
	both, old, silent := id("old", "new"), id("old"), id(strings.Fields(strings.Repeat("t ", maxTopics+1))...)
	for _, c := range []struct {
		topic     string
		ids, want []string
	}{
		{"old", []string{both, old}, []string{both, old}},
		{"new", []string{both, old}, []string{both}},
		{"new", []string{both, old, silent}, []string{both, old, silent}},
		{"new", []string{both, old, "stock@1"}, []string{both, old, "stock@1"}},
	} {
		if got := subscribers(c.ids, c.topic); !slices.Equal(got, c.want) {
			t.Errorf("topic %s among %q: got %q, want %q", c.topic, c.ids, got, c.want)
		}
	}
}
