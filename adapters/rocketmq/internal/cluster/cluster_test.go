package cluster

import (
	"slices"
	"testing"
)

func TestNameServersAsPeopleTypeThem(t *testing.T) {
	got, err := parseNameServers([]string{" a:1;B.example:2, [::1]:3 ", "", "d:4"})
	if want := []string{"a:1", "B.example:2", "[::1]:3", "d:4"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
}

func TestNamespaceIsAddedOnce(t *testing.T) {
	for name, want := range map[string]string{"t": "ns%t", "ns%t": "ns%t", "%DLQ%g": "%DLQ%ns%g", "%RETRY%ns%g": "%RETRY%ns%g"} {
		if got, err := (Cluster{namespace: "ns"}).Qualify(name, MaxTopicName); got != want {
			t.Errorf("%q became %q (%v), want %q", name, got, err, want)
		}
	}
}
