package rocketmq

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
)

func TestBadSourceConfigNamesTheField(t *testing.T) {
	for text, spoil := range map[string]func(*SourceConfig){
		"NameServers is empty":         func(c *SourceConfig) { c.NameServers = []string{" ; "} },
		`NameServers has "localhost"`:  func(c *SourceConfig) { c.NameServers = []string{"localhost"} },
		`NameServers has "http://a:1"`: func(c *SourceConfig) { c.NameServers = []string{"http://a:1"} },
		"go in Client.Credentials":     func(c *SourceConfig) { c.NameServers = []string{"me:secret@a:1"} },
		"Client.Namespace":             func(c *SourceConfig) { c.Client.Namespace = "a b" },
		"Client.Credentials needs":     func(c *SourceConfig) { c.Client.Credentials.SecretKey = "secret" },
		"Client.Timeout":               func(c *SourceConfig) { c.Client.Timeout = -1 },
		"Group: the name is empty":     func(c *SourceConfig) { c.Group = " " },
		"Topics is empty":              func(c *SourceConfig) { c.Topics = nil },
		`Topics: the name "a.b"`:       func(c *SourceConfig) { c.Topics = []string{"a.b"} },
		"longer than 127":              func(c *SourceConfig) { c.Topics = []string{strings.Repeat("t", 128)} },
		`Tags names "other"`:           func(c *SourceConfig) { c.Tags = map[string]string{"other": "a"} },
		`Tags["t"]: "a | b"`:           func(c *SourceConfig) { c.Tags = map[string]string{"t": "a | b"} },
		`Tags["t"]: "a ||"`:            func(c *SourceConfig) { c.Tags = map[string]string{"t": "a ||"} },
		"needs the previous plan":      func(c *SourceConfig) { c.Strategy = allocate.Sticky() },
		"Weight":                       func(c *SourceConfig) { c.Allocation.Weight = -1 },
		"LockTimeout":                  func(c *SourceConfig) { c.LockTimeout = time.Millisecond },
		"a Group of its own":           func(c *SourceConfig) { c.Broadcasting = true },
	} {
		cfg := SourceConfig{NameServers: []string{"127.0.0.1:9876"}, Group: "g", Topics: []string{"t"}}
		spoil(&cfg)
		_, err := NewSource(cfg)
		if wantErrorText(t, err, text); err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("the secret is in %q", err)
		}
	}
}

func TestBadSinkConfigNamesTheField(t *testing.T) {
	for text, spoil := range map[string]func(*SinkConfig){
		"SinkConfig.NameServers":    func(c *SinkConfig) { c.NameServers = nil },
		"SinkConfig.Layout:":        func(c *SinkConfig) { c.Layout = nil },
		`SinkConfig.Layouts["t"]`:   func(c *SinkConfig) { c.Layouts = map[string]Layout{"t": {"a": 0}} },
		"SinkConfig.MaxMessageSize": func(c *SinkConfig) { c.MaxMessageSize = -1 },
	} {
		cfg := SinkConfig{NameServers: []string{"127.0.0.1:9876"}, Layout: Layout{"a": 1}}
		spoil(&cfg)
		_, err := NewSink(cfg)
		wantErrorText(t, err, text)
	}
}

func TestNameServersAsPeopleTypeThem(t *testing.T) {
	got, err := parseNameServers([]string{" a:1;B.example:2, [::1]:3 ", "", "d:4"})
	if want := []string{"a:1", "B.example:2", "[::1]:3", "d:4"}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
}

func TestNamespaceIsAddedOnce(t *testing.T) {
	for name, want := range map[string]string{"t": "ns%t", "ns%t": "ns%t", "%DLQ%g": "%DLQ%ns%g", "%RETRY%ns%g": "%RETRY%ns%g"} {
		if got, err := (cluster{namespace: "ns"}).qualify(name, maxTopicName); got != want {
			t.Errorf("%q became %q (%v), want %q", name, got, err, want)
		}
	}
}
