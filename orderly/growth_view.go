package orderly

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

// groupViews is what one consumer knows of its group's other queues. Its zero value is ready to use.
type groupViews struct {
	mu     sync.Mutex
	topics map[string]*topicViews
}

// topicViews lets the queues of a topic share their requests and their findings.
type topicViews struct {
	name     string
	check    int64
	logLimit *rate.Limiter

	// asking is a lock that a context can give up on. It guards last.
	asking chan struct{}
	begun  atomic.Int64 // counts the requests
	last   struct {
		number int64
		view   growth.View
		err    error
	}

	mu   sync.Mutex // guards calm, and part of each of the topic's gates
	calm growth.Passed
}

func (v *groupViews) topic(name string) *topicViews {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.topics == nil {
		v.topics = map[string]*topicViews{}
	}
	if v.topics[name] == nil {
		v.topics[name] = &topicViews{name: name, check: growth.TopicCheck(name), logLimit: newLogLimit(), asking: make(chan struct{}, 1)}
	}
	return v.topics[name]
}

// view returns the answer to a request that began after the one numbered seen, and sets seen to its number.
func (t *topicViews) view(ctx context.Context, ask driver.Peers, seen *int64, bounds bool) (growth.View, error) {
	select {
	case t.asking <- struct{}{}:
		defer func() { <-t.asking }()
	case <-ctx.Done():
		return growth.View{}, ctx.Err()
	}
	if t.last.number <= *seen || bounds && !t.last.view.Bounds {
		number := t.begun.Add(1)
		peers, err := ask(ctx, bounds)
		if ctx.Err() != nil {
			return growth.View{}, ctx.Err() // which is no answer for the others
		}
		t.last.number, t.last.view, t.last.err = number, growth.NewView(t.name, peers, bounds), err
	}
	*seen = t.last.number
	return t.last.view, t.last.err
}
