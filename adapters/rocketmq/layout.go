package rocketmq

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A Layout says how many queues a topic has on each broker, by broker name.
//
// Selectors number the queues by broker name and then by queue id, as the Java
// and Go clients do while every broker is up. Those clients renumber when one
// goes down, which moves keys. A Layout is fixed, so keys stay where they are.
type Layout map[string]int

// maxLayoutQueues is far above what a cluster holds, and keeps sums from overflowing.
const maxLayoutQueues = 1 << 20

// queueAddress names one queue of a topic.
type queueAddress struct {
	broker string
	id     int
}

// queueLayout is a checked Layout. It never changes, so it can be shared.
type queueLayout struct {
	counts Layout
	queues []queueAddress // in the order that selectors number them
}

// newQueueLayout checks a Layout. Its errors leave naming the field to the caller.
func newQueueLayout(layout Layout) (*queueLayout, error) {
	if len(layout) == 0 {
		return nil, errors.New("no brokers: give each broker's name and its number of queues")
	}
	counts, total := make(Layout, len(layout)), 0
	for typed, count := range layout {
		broker := strings.TrimSpace(typed)
		switch {
		case broker == "":
			return nil, errors.New("a broker's name is empty")
		case counts[broker] != 0:
			return nil, fmt.Errorf("broker %q is listed twice", broker)
		case count < 1:
			return nil, fmt.Errorf("broker %q has %d queues, and needs at least 1", broker, count)
		case count > maxLayoutQueues-total:
			return nil, fmt.Errorf("more than %d queues", maxLayoutQueues)
		}
		counts[broker] = count
		total += count
	}
	queues := make([]queueAddress, 0, total)
	for _, broker := range slices.Sorted(maps.Keys(counts)) {
		for id := range counts[broker] {
			queues = append(queues, queueAddress{broker, id})
		}
	}
	return &queueLayout{counts: counts, queues: queues}, nil
}

func (l *queueLayout) size() int { return len(l.queues) }

// at returns the queue that a selector means by index, which must be in [0, size).
func (l *queueLayout) at(index int) queueAddress { return l.queues[index] }

// check names every way in which route, the writable queues of the live
// brokers, differs from the layout. It returns nil if there is none.
func (l *queueLayout) check(route Layout) error {
	var differences []string
	for broker, want := range l.counts {
		if got := route[broker]; got == 0 {
			differences = append(differences, fmt.Sprintf("broker %q is down, read-only or without the topic", broker))
		} else if got != want {
			differences = append(differences, fmt.Sprintf("broker %q has %d queues, not %d", broker, got, want))
		}
	}
	for broker, got := range route {
		if l.counts[broker] == 0 && got > 0 {
			differences = append(differences, fmt.Sprintf("broker %q has %d queues but is not in the layout", broker, got))
		}
	}
	if len(differences) == 0 {
		return nil
	}
	slices.Sort(differences)
	return fmt.Errorf("the route differs from the layout: %s", strings.Join(differences, "; "))
}
