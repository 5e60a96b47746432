package rocketmq

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/core/allocate"
	"github.com/evenkeel/evenkeel/orderly"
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
		`SQL names "other"`:            func(c *SourceConfig) { c.SQL = map[string]string{"other": "a = 1"} },
		"has a filter already":         func(c *SourceConfig) { c.Tags, c.SQL = map[string]string{"t": "a"}, map[string]string{"t": "a = 1"} },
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
		"SinkConfig.NameServers":          func(c *SinkConfig) { c.NameServers = nil },
		"SinkConfig.Layout:":              func(c *SinkConfig) { c.Layout = nil },
		`SinkConfig.Layouts["t"]`:         func(c *SinkConfig) { c.Layouts = map[string]Layout{"t": {"a": 0}} },
		`SinkConfig.PreviousLayouts["t"]`: func(c *SinkConfig) { c.PreviousLayouts = map[string]Layout{"t": {}} },
		"SinkConfig.MaxMessageSize":       func(c *SinkConfig) { c.MaxMessageSize = -1 },
	} {
		cfg := SinkConfig{NameServers: []string{"127.0.0.1:9876"}, Layout: Layout{"a": 1}}
		spoil(&cfg)
		_, err := NewSink(cfg)
		wantErrorText(t, err, text)
	}
}

func TestOnlyTagExpressionsAreTaken(t *testing.T) {
	check := func(tags string) error {
		_, err := NewSource(SourceConfig{NameServers: []string{"a:1"}, Group: "g", Topics: []string{"t"}, Tags: map[string]string{"t": tags}})
		return err
	}
	for _, bad := range []string{
		"paid, refunded", "paid,refunded", "paid;refunded", "已付，退款", "a ｜｜ b", "paid OR refunded", "paid or refunded", "paid AND big",
		"paid && refunded", "paid & refunded", "region = 'eu'", "region = eu", "amount>5", "a!=b", "TAGS in (a)", "a IS NULL", "paid*", "* || a",
		"!paid", "NOT paid", "(a || b)", "[paid refunded]", `"paid"`, "paid\nrefunded",
	} {
		wantErrorText(t, check(bad), `as in "paid || refunded"`)
	}
	for _, good := range []string{"", " * ", "paid||refunded", "order paid", "not paid", "已付", "order.v2:paid", "region=eu", "a->b", "R&D", "checked in"} {
		if err := check(good); err != nil {
			t.Error(err)
		}
	}
}

func TestMessageKeys(t *testing.T) {
	msg := orderly.Message{Headers: []orderly.Header{{Key: HeaderKeys, Value: []byte(" first second")}}}
	if got := MessageKeys(msg); string(got) != "first" {
		t.Errorf("got %q, want the first message key", got)
	}
	msg.Key = []byte("sharding")
	if got := MessageKeys(msg); string(got) != "sharding" {
		t.Errorf("got %q, want the sharding key", got)
	}
}

func TestLongestDurationsDoNotOverflow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeServer(t, 1)
		cfg := s.sourceConfig()
		cfg.Client.Timeout, cfg.LockTimeout = 1<<63-1, 1<<63-1
		r := s.consume(cfg, nil)
		time.Sleep(time.Minute)
		r.stop()
		r.wantHandled(0, 1)
		s.wantSeen(fakeOffset, 1)
	})
}
