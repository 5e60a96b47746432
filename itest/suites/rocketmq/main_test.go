//go:build containers

// Package rocketmq_test runs the RocketMQ adapter against real brokers.
package rocketmq_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

const (
	patience = 2 * time.Minute
	// shortLock lets a renewal take 8 s, since a broker shares the processors with the other clusters here.
	shortLock = 24 * time.Second

	accessKey, secretKey = "evenkeel", "correct-horse-battery"
)

// Each cluster starts when the first test asks for it.
var (
	// plain has one broker with default settings, which nothing disturbs.
	plain = &lazyCluster{}
	// hasty forgets locks and silent members too early for stock consumers.
	hasty = &lazyCluster{cfg: harness.RocketMQConfig(shortLock)}
	// secure has two brokers behind TLS and ACL, which one test stops.
	secure = &lazyCluster{cfg: itest.RocketMQConfig{
		Brokers: 2, TLS: true, Credentials: itest.Credentials{User: accessKey, Password: secretKey},
		Settings: map[string]string{"autoCreateTopicEnable": "true"},
	}}
	// lonely is a master that waits for a replica, and has none.
	lonely = &lazyCluster{cfg: itest.RocketMQConfig{
		Settings: map[string]string{"brokerRole": "SYNC_MASTER", "totalReplicas": "2", "inSyncReplicas": "2"},
	}}
)

type lazyCluster struct {
	cfg     itest.RocketMQConfig
	once    sync.Once
	running *itest.RocketMQ
	err     error
}

func (l *lazyCluster) get(t *testing.T) cluster {
	t.Helper()
	l.once.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
		defer cancel()
		if l.running, l.err = itest.StartRocketMQ(ctx, l.cfg); l.err == nil {
			l.err = itest.RequireLoopback(append(l.running.NameServers(), l.running.BrokerAddrs()...)...)
		}
	})
	must(t, l.err)
	return cluster{t: t, RocketMQ: l.running}
}

func TestMain(m *testing.M) {
	// The tests mostly wait, so they all run at once unless -parallel is given.
	if err := flag.Set("test.parallel", "64"); err != nil {
		panic(err)
	}
	code := m.Run()
	for _, l := range []*lazyCluster{plain, hasty, secure, lonely} {
		if l.running == nil {
			continue
		}
		if err := l.running.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}
