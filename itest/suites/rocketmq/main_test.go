//go:build containers

// Package rocketmq_test runs the RocketMQ adapter against real brokers.
package rocketmq_test

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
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

const oldest, newest = "4.9.7", "5.5.1"

var wide = flag.Bool("wide", false, "also test rarer settings, and conformance on 5.3.3, through the proxy and on each setup of replicas")

// Each cluster starts when the first test asks for it.
var (
	// plain has one broker with default settings, which nothing disturbs.
	plain = lazy(itest.RocketMQConfig{})
	// old and recent serve the tests that every version must pass. They have short locks, as the conformance suite needs.
	old    = lazy(shortLocked(itest.RocketMQConfig{Version: oldest}))
	recent = lazy(shortLocked(itest.RocketMQConfig{Version: newest, RemotingProxy: true}))
	// secure has two brokers behind TLS and ACL, which one test stops.
	secure = lazy(itest.RocketMQConfig{
		Brokers: 2, TLS: true, Credentials: itest.Credentials{User: accessKey, Password: secretKey},
		Settings: map[string]string{"autoCreateTopicEnable": "true"},
	})
)

func lazy(cfg itest.RocketMQConfig) *lazyCluster { return &lazyCluster{cfg: cfg} }

// shortLocked forgets locks and silent members too early for stock consumers.
func shortLocked(cfg itest.RocketMQConfig) itest.RocketMQConfig {
	short := harness.RocketMQConfig(shortLock)
	maps.Copy(short.Settings, cfg.Settings)
	cfg.JavaFlags, cfg.Settings = short.JavaFlags, short.Settings
	cfg.Settings["enablePropertyFilter"] = "true"
	if cfg.Version == oldest { // which has no channelExpiredTimeout
		cfg.Settings["serverChannelMaxIdleTimeSeconds"] = fmt.Sprint(shortLock.Seconds())
	}
	return cfg
}

// controlled is a master and a slave under a controller, which does not take a busy master for a dead one.
func controlled() itest.RocketMQConfig {
	timeout := fmt.Sprint(patience.Milliseconds())
	return itest.RocketMQConfig{Version: newest, Replication: itest.RocketMQController, Settings: map[string]string{
		"controllerHeartBeatTimeoutMills": timeout, "brokerNotActiveTimeoutMillis": timeout,
	}}
}

// own starts a cluster that lasts as long as the test.
func own(t *testing.T, cfg itest.RocketMQConfig) cluster {
	t.Helper()
	running, err := start(cfg)
	must(t, err)
	t.Cleanup(func() { must(t, running.Close()) })
	return cluster{t: t, RocketMQ: running}
}

// starting is read-locked by each cluster that is starting.
var starting sync.RWMutex

// awaitStarts waits for those clusters, which can keep a small machine too busy to renew a short lock.
func awaitStarts() {
	starting.Lock()
	defer starting.Unlock()
}

func start(cfg itest.RocketMQConfig) (*itest.RocketMQ, error) {
	starting.RLock()
	defer starting.RUnlock()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	running, err := itest.StartRocketMQ(ctx, cfg)
	if err != nil {
		return nil, err
	}
	return running, itest.RequireLoopback(slices.Concat(running.NameServers(), running.BrokerAddrs(), running.RemotingProxyAddrs())...)
}

type lazyCluster struct {
	cfg     itest.RocketMQConfig
	once    sync.Once
	running *itest.RocketMQ
	err     error
}

func (l *lazyCluster) get(t *testing.T) cluster {
	t.Helper()
	l.once.Do(func() { l.running, l.err = start(l.cfg) })
	must(t, l.err)
	return cluster{t: t, RocketMQ: l.running}
}

func TestMain(m *testing.M) {
	// The tests mostly wait, so they all run at once unless -parallel is given.
	if err := flag.Set("test.parallel", "64"); err != nil {
		panic(err)
	}
	code := m.Run()
	for _, l := range []*lazyCluster{plain, old, recent, secure} {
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
