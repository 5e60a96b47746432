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
	"github.com/evenkeel/evenkeel/orderly"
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
}

// order is what a running consumer process is told, on its standard input. The end of that input is a clean stop.
type order struct {
	// Cut drops its connections, once.
	Cut bool
	// Linger makes its next call of the handler take so long, whatever the call's context says.
	Linger time.Duration

	// These hold until the next order.
	Delay     time.Duration
	Blackhole bool
	Failing   bool
}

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
		fmt.Fprintln(os.Stderr, "consumer:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

type child struct {
	brief
	journal *ordercheck.Journal
	failing atomic.Bool
	linger  atomic.Int64

	mu     sync.Mutex
	random *rand.Rand
}

func (c *child) run(client Client) (err error) {
	if c.journal, err = ordercheck.OpenJournal(c.Journal); err != nil {
		return err
	}
	c.random = rand.New(rand.NewPCG(c.Seed, uint64(c.Owner)))
	via := proxy.New()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		defer stop()
		c.obey(via)
	}()
	return client.Consume(ctx, via, c.Topic, queues, c.Group, c.handle)
}

func (c *child) obey(via *proxy.Network) {
	heal := func() {}
	for orders := json.NewDecoder(os.Stdin); ; {
		var o order
		if orders.Decode(&o) != nil {
			return
		}
		if heal(); o.Blackhole {
			heal = via.Blackhole()
		}
		via.Delay(o.Delay)
		c.failing.Store(o.Failing)
		if o.Linger > 0 {
			c.linger.Store(int64(o.Linger))
		}
		if o.Cut {
			via.Cut()
		}
	}
}

var errOnPurpose = errors.New("failing on purpose")

func (c *child) handle(_ context.Context, msg orderly.Message) error {
	c.record(ordercheck.Began, msg)
	result := ordercheck.Failed
	defer func() { c.record(result, msg) }()

	c.mu.Lock()
	luck := c.random.IntN(1000)
	c.mu.Unlock()
	time.Sleep(time.Duration(c.linger.Swap(0)))
	switch failing := c.failing.Load(); {
	case luck < 10:
		time.Sleep(20 * time.Millisecond)
	case failing && luck < 20:
		return errOnPurpose
	case failing && luck < 25:
		panic(errOnPurpose)
	}
	result = ordercheck.Succeeded
	return nil
}

func (c *child) record(step ordercheck.Step, msg orderly.Message) {
	err := c.journal.Record(ordercheck.Event{Step: step, Owner: c.Owner, Key: string(msg.Key), Seq: ordercheck.Seq(msg.Value)})
	if err != nil {
		fmt.Fprintln(os.Stderr, "consumer:", err)
		os.Exit(1)
	}
}
