//go:build unix

package faults

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/itest/proxy"
)

const childVariable = "EVENKEEL_FAULTS_CONSUMER"

// Target names a client and its broker, so that another process can build the same [Client].
type Target struct {
	Name  string
	Addrs []string
}

// brief is what a consumer process is started with.
type brief struct {
	Target       Target
	Topic, Group string
	Journal      string
	Owner        int
	Seed         uint64
	// Standing is what it must obey from its first call on.
	Standing order
}

// order is what a running consumer process is told, on its standard input. The end of that input is a clean stop.
type order struct {
	// Cut drops its connections, once.
	Cut bool
	// Linger makes its next call of the handler take so long, whatever the call's context says.
	Linger time.Duration

	// Each of these holds until an order sets it again.
	Delay     *time.Duration
	Blackhole *bool
	Failing   *bool
	HotKey    *keyState
}

// noted is the step of a journal event by which a consumer shows that something took effect. The event's key says what.
const noted ordercheck.Step = 'N'

const (
	gotBatch       = "got a batch"
	lostConnection = "lost a connection"
)

// ServeConsumer is for TestMain to call first. In a process that [Run] started, it is the consumer, and exits.
func ServeConsumer(build func(Target) Client) {
	text, found := os.LookupEnv(childVariable)
	if !found {
		return
	}
	var c child
	err := json.Unmarshal([]byte(text), &c.brief)
	if err == nil {
		err = c.run(build(c.Target))
	}
	if err != nil {
		exit(err)
	}
	os.Exit(0)
}

type child struct {
	brief
	journal *ordercheck.Journal
	failing atomic.Bool
	hotKey  atomic.Int32
	linger  atomic.Int64
	batched sync.Once
	via     *proxy.Network
	heal    func()

	mu     sync.Mutex
	random *rand.Rand
}

func (c *child) run(client Client) (err error) {
	if c.journal, err = ordercheck.OpenJournal(c.Journal); err != nil {
		return err
	}
	c.random = rand.New(rand.NewPCG(c.Seed, uint64(c.Owner)))
	c.via, c.heal = proxy.New(), nothing
	c.obey(c.Standing)
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		defer stop()
		for orders := json.NewDecoder(os.Stdin); ; {
			var o order
			if orders.Decode(&o) != nil {
				return
			}
			c.obey(o)
		}
	}()
	// Members of both kinds share the group, so queues pass from one kind to the other.
	if client.ConsumeBatches != nil && c.Owner%2 == 0 {
		return client.ConsumeBatches(ctx, c.via, c.Topic, c.Group, c.handleBatch)
	}
	return client.Consume(ctx, c.via, c.Topic, queues, c.Group, c.handle)
}

func (c *child) obey(o order) {
	if o.Blackhole != nil {
		if c.heal(); *o.Blackhole {
			c.heal = c.blackhole()
		}
	}
	if o.Delay != nil {
		c.via.Delay(*o.Delay)
	}
	if o.Failing != nil {
		c.failing.Store(*o.Failing)
	}
	if o.HotKey != nil {
		c.hotKey.Store(int32(*o.HotKey))
	}
	if o.Linger > 0 {
		c.linger.Store(int64(o.Linger))
	}
	if o.Cut {
		if c.via.Open() > 0 {
			c.note(lostConnection)
		}
		c.via.Cut()
	}
}

// blackhole ends the process when it is healed, if it has lasted for seconds and held up nothing.
func (c *child) blackhole() (heal func()) {
	began, open := time.Now(), c.via.Blackhole()
	connections := c.via.Open()
	return sync.OnceFunc(func() {
		// If it caught only answers, what shows is the attempts to connect again.
		if time.Since(began) > 5*time.Second && c.via.Held() == 0 && c.via.Open() <= connections {
			exit(errors.New("the black hole held up nothing"))
		}
		open()
	})
}

func (c *child) note(what string) { c.write(ordercheck.Event{Step: noted, Key: what}) }

func (c *child) write(e ordercheck.Event) {
	e.Owner = c.Owner
	if err := c.journal.Record(e); err != nil {
		exit(err)
	}
}

func exit(err error) {
	fmt.Fprintln(os.Stderr, "consumer:", err)
	os.Exit(1)
}
