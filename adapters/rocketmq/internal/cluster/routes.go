package cluster

import (
	"context"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// ParallelRequests bounds the requests under way when each queue of a topic is asked about.
const ParallelRequests = 32

// RefreshEvery is how often the route of a topic in use is looked up.
const RefreshEvery = 5 * time.Second

// Routes keeps each topic's last route, so that work goes on while the name servers are down or slow.
type Routes struct {
	// NameServers has a pool that also serves for connections to brokers.
	NameServers *remoting.NameServers
	lookups     sync.WaitGroup

	mu     sync.Mutex
	topics map[string]*entry
}

// CachedRoute is what the name servers have said of a topic.
type CachedRoute struct {
	// Route is the last one that they gave, at Found.
	Route remoting.Route
	Found time.Time
	// Gone says that they have since said that no live broker has the topic. Its addresses may be other brokers' now.
	Gone bool
	// Err is why the last look-up failed.
	Err error
}

// Current returns the route, unless that is gone.
func (k CachedRoute) Current() remoting.Route {
	if k.Gone {
		return nil
	}
	return k.Route
}

type entry struct {
	CachedRoute
	checked time.Time     // when the last look-up ended
	done    chan struct{} // closed when the look-up under way ends; nil without one
}

// NewRoutes does no I/O. The caller closes the result.
func (c Cluster) NewRoutes() *Routes {
	return &Routes{NameServers: c.Connect(), topics: map[string]*entry{}}
}

// Last returns what is known now.
func (r *Routes) Last(topic string) CachedRoute {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e := r.topics[topic]; e != nil {
		return e.CachedRoute
	}
	return CachedRoute{}
}

// Peek is Last, but also starts a look-up if the last one is maxAge old.
func (r *Routes) Peek(topic string, maxAge time.Duration) CachedRoute {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refresh(topic, maxAge).CachedRoute
}

// Get is Peek, but waits for a look-up that is under way, or for ctx to end.
func (r *Routes) Get(ctx context.Context, topic string, maxAge time.Duration) CachedRoute {
	r.mu.Lock()
	e := r.refresh(topic, maxAge)
	done := e.done
	r.mu.Unlock()
	if done != nil {
		select {
		case <-done:
		case <-ctx.Done():
			return CachedRoute{Err: ctx.Err()}
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return e.CachedRoute
}

// refresh needs mu.
func (r *Routes) refresh(topic string, maxAge time.Duration) *entry {
	e := r.topics[topic]
	if e == nil {
		e = &entry{}
		r.topics[topic] = e
	}
	switch {
	case r.Closed():
		e.Err = remoting.ErrClosed
	case e.done == nil && time.Since(e.checked) >= maxAge:
		e.done = make(chan struct{})
		r.lookups.Go(func() { r.lookUp(topic, e) })
	}
	return e
}

func (r *Routes) lookUp(topic string, e *entry) {
	route, err := r.NameServers.Route(context.Background(), topic) // it ends when the pool is closed
	r.mu.Lock()
	defer r.mu.Unlock()
	e.checked, e.Err = time.Now(), err
	if err == nil {
		e.CachedRoute = CachedRoute{Route: route, Found: e.checked}
	} else if remoting.Refused(err, remoting.TopicNotExist) {
		e.Gone = true
	}
	close(e.done)
	if e.done = nil; e.Route == nil {
		delete(r.topics, topic) // names that never had a route take no memory
	}
}

// Closed reports whether Close has been called.
func (r *Routes) Closed() bool { return r.NameServers.Pool.Closed() }

// Close ends every connection of the pool, and waits for the look-ups.
func (r *Routes) Close() {
	r.NameServers.Pool.Close()
	r.mu.Lock()
	clear(r.topics) // taking the lock also lets a refresh that saw the pool open start its look-up first
	r.mu.Unlock()
	r.lookups.Wait()
}
