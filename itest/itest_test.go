package itest

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// RequireLoopback only parses, so nothing here is dialled.
func TestRequireLoopback(t *testing.T) {
	if err := RequireLoopback("127.0.0.1", "127.0.0.2:9092", " LocalHost:1 ", "::1", "[::1]:5672",
		"amqp://user:secret@127.0.0.1:5672/", "unix:///run/docker.sock"); err != nil {
		t.Error(err)
	}
	for _, endpoint := range []string{
		"", ":9092", "0.0.0.0:1", "192.0.2.1", "broker.invalid:9092", "localhost.invalid",
		"tcp://192.0.2.1:2375", "amqp://127.0.0.1:secret@broker.invalid/", "amqp://user:secret@[bad",
	} {
		if err := RequireLoopback("127.0.0.1:1", endpoint); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %v", endpoint, err)
		}
	}
}

func TestCheckEngine(t *testing.T) {
	for _, c := range []struct {
		inContainer      bool
		override, engine string
		ok               bool
	}{
		{ok: true},
		{engine: "unix:///run/docker.sock", ok: true},
		{inContainer: true, override: "127.0.0.1", ok: true},
		{inContainer: true},
		{override: "192.0.2.1"},
		{override: "127.0.0.1", engine: "ssh://engine.invalid"},
	} {
		if err := checkEngine(c.inContainer, c.override, "", c.engine); (err == nil) != c.ok {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestBadConfigNamesTheField(t *testing.T) {
	kafka := func(cfg KafkaConfig) error { _, err := StartKafka(t.Context(), cfg); return err }
	rabbit := func(cfg RabbitMQConfig) error { _, err := StartRabbitMQ(t.Context(), cfg); return err }
	rocket := func(cfg RocketMQConfig) error { _, err := StartRocketMQ(t.Context(), cfg); return err }
	front := func(addr string) error {
		_, err := Proxy(func(string) (string, error) { return addr, nil }).front(firstPort)
		return err
	}
	for field, errs := range map[string][]error{
		"Nodes":       {kafka(KafkaConfig{Nodes: 5}), kafka(KafkaConfig{Nodes: -1}), rabbit(RabbitMQConfig{Nodes: 6})},
		"Racks":       {kafka(KafkaConfig{Nodes: 2, Racks: []string{"a"}})},
		"Brokers":     {rocket(RocketMQConfig{Brokers: 3})},
		"BrokerNames": {rocket(RocketMQConfig{BrokerNames: []string{"a", "a"}}), rocket(RocketMQConfig{Brokers: 2, BrokerNames: []string{"a"}})},
		"Proxy":       {front("192.0.2.1:80"), front("127.0.0.1"), front("127.0.0.1:0")},
		"Credentials": {
			kafka(KafkaConfig{Credentials: Credentials{User: "u", Password: "secret'"}}),
			rabbit(RabbitMQConfig{Credentials: Credentials{Password: "secret"}}),
			rocket(RocketMQConfig{Credentials: Credentials{User: "u"}}),
		},
	} {
		for _, err := range errs {
			if err == nil || !strings.Contains(err.Error(), "field "+field+" ") || strings.Contains(err.Error(), "secret") {
				t.Errorf("%s: got %v", field, err)
			}
		}
	}
}

func TestReservedPortIsLockedButUsable(t *testing.T) {
	p, lock, err := reservePort()
	if err != nil {
		t.Fatal(err)
	}
	defer lock.Close()
	if second, err := p.lock(); err == nil {
		second.Close()
		t.Error("the port was locked twice")
	}
	listener, err := net.Listen("tcp", p.addr())
	if err != nil {
		t.Fatal(err)
	}
	listener.Close()
}

func TestPollGivesTheCauseWhenTimeRunsOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause := errors.New("not yet")
		try := func(context.Context) error { return cause }
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := poll(ctx, try); !errors.Is(err, cause) || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("at a deadline: got %v", err)
		}
		if err := poll(t.Context(), try); !errors.Is(err, cause) {
			t.Errorf("with no deadline: got %v", err)
		}
	})
}
