package kafka_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/orderly"
)

func TestBadConfigNamesTheField(t *testing.T) {
	for field, spoil := range map[string]func(*kafka.SourceConfig){
		"Brokers":           func(c *kafka.SourceConfig) { c.Brokers = []string{" "} },
		"Group":             func(c *kafka.SourceConfig) { c.Group = " " },
		"Topics":            func(c *kafka.SourceConfig) { c.Topics = []string{"a,b"} },
		"InstanceID":        func(c *kafka.SourceConfig) { c.InstanceID = "pod 0" },
		"Weight":            func(c *kafka.SourceConfig) { c.Weight = -1 },
		"SessionTimeout":    func(c *kafka.SourceConfig) { c.SessionTimeout = 30 },
		"HeartbeatInterval": func(c *kafka.SourceConfig) { c.HeartbeatInterval = time.Minute },
		"RebalanceTimeout":  func(c *kafka.SourceConfig) { c.RebalanceTimeout = 20 * time.Second },
	} {
		cfg := kafka.SourceConfig{Brokers: []string{"127.0.0.1:1"}, Group: "g", Topics: []string{"t"}}
		spoil(&cfg)
		source, err := kafka.NewSource(cfg)
		if err == nil { // the drain timeout is known only to Consume
			err = orderly.Consume(t.Context(), source, func(context.Context, orderly.Message) error { return nil }, orderly.ConsumerConfig{})
		}
		if !strings.Contains(fmt.Sprint(err), "SourceConfig."+field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
	brokers := []string{"127.0.0.1:1"}
	for field, cfg := range map[string]kafka.SinkConfig{
		"Brokers": {}, "Compression": {Brokers: brokers, Compression: 9}, "MaxMessageBytes": {Brokers: brokers, MaxMessageBytes: -1},
	} {
		if _, err := kafka.NewSink(cfg); !strings.Contains(fmt.Sprint(err), "SinkConfig."+field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}
