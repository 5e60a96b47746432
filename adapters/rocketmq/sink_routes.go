package rocketmq

import (
	"context"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// routeCache keeps each topic's last route, so that sending goes on while the name servers are down or slow.
type routeCache struct {
	nameServers *remoting.NameServers
	refreshes   sync.WaitGroup

	mu     sync.Mutex
	topics map[string]*knownRoute
}

type knownRoute struct {
	route remoting.Route
	// The last look-up ended at at, with err.
	at  time.Time
	err error
	// refreshed, unless nil, is closed when the look-up under way has ended.
	refreshed chan struct{}
}

// known needs mu.
func (c *routeCache) known(topic string) *knownRoute {
	if c.topics[topic] == nil {
		c.topics[topic] = &knownRoute{}
	}
	return c.topics[topic]
}

// lookUp asks the name servers, and remembers the answer.
func (c *routeCache) lookUp(ctx context.Context, topic string) (remoting.Route, error) {
	route, err := c.nameServers.Route(ctx, topic)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil || c.topics[topic] != nil { // names that never had a route take no memory
		known := c.known(topic)
		if known.at, known.err = time.Now(), err; err == nil || remoting.Refused(err, remoting.TopicNotExist) {
			known.route = route
		}
	}
	return route, err
}

// get returns the last route, and why it may be out of date. If that is older than maxAge it starts a look-up, and
// waits for it if told to.
func (c *routeCache) get(ctx context.Context, topic string, maxAge time.Duration, wait bool) (remoting.Route, error) {
	c.mu.Lock()
	known := c.known(topic)
	if known.refreshed == nil && time.Since(known.at) >= maxAge && !c.nameServers.Pool.Closed() {
		known.refreshed = make(chan struct{})
		c.refreshes.Go(func() {
			_, _ = c.lookUp(context.WithoutCancel(ctx), topic) // it ends when the pool is closed
			c.mu.Lock()
			defer c.mu.Unlock()
			close(known.refreshed)
			known.refreshed = nil
		})
	}
	refreshed := known.refreshed
	c.mu.Unlock()

	if wait && refreshed != nil {
		select {
		case <-refreshed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return known.route, known.err
}

// wait returns once no look-up runs. The pool must have been closed.
func (c *routeCache) wait() {
	c.mu.Lock()
	clear(c.topics) // taking the lock also lets a get that saw the pool open start its look-up first
	c.mu.Unlock()
	c.refreshes.Wait()
}
