package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// maxLayoutQueues is far above what a cluster holds, and keeps sums from overflowing.
const maxLayoutQueues = 1 << 20

// Slot names one queue of a topic.
type Slot struct {
	Broker string
	ID     int
}

// Layout is a checked rocketmq.Layout. It never changes, so it can be shared.
type Layout struct {
	Counts map[string]int
	queues []Slot // in the order that selectors number them
}

// NewLayout checks a rocketmq.Layout. Its errors leave naming the field to the caller.
func NewLayout(layout map[string]int) (*Layout, error) {
	if len(layout) == 0 {
		return nil, errors.New("no brokers: give each broker's name and its number of queues")
	}
	counts, total := make(map[string]int, len(layout)), 0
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
	queues := make([]Slot, 0, total)
	for _, broker := range slices.Sorted(maps.Keys(counts)) {
		for id := range counts[broker] {
			queues = append(queues, Slot{broker, id})
		}
	}
	return &Layout{Counts: counts, queues: queues}, nil
}

// Size returns the number of queues.
func (l *Layout) Size() int { return len(l.queues) }

// At returns the queue that a selector means by index, which must be in [0, size).
func (l *Layout) At(index int) Slot { return l.queues[index] }

// Check names every way in which route, the writable queues of the live
// brokers, differs from the layout. It returns nil if there is none.
func (l *Layout) Check(route map[string]int) error {
	var differences []string
	for broker, want := range l.Counts {
		if got := route[broker]; got == 0 {
			differences = append(differences, fmt.Sprintf("broker %q is down, read-only or without the topic", broker))
		} else if got != want {
			differences = append(differences, fmt.Sprintf("broker %q has %d queues, not %d", broker, got, want))
		}
	}
	for broker, got := range route {
		if l.Counts[broker] == 0 && got > 0 {
			differences = append(differences, fmt.Sprintf("broker %q has %d queues but is not in the layout", broker, got))
		}
	}
	if len(differences) == 0 {
		return nil
	}
	slices.Sort(differences)
	return fmt.Errorf("the route differs from the layout: %s", strings.Join(differences, "; "))
}

// Layouts holds the layout of each topic.
type Layouts struct {
	others  *Layout // nil if only listed topics have one
	byTopic map[string]*Layout
}

// NewLayouts checks the layouts of single topics, under the names that brokerName gives them, and the one for all
// others. Its errors start with one of the two field names.
func NewLayouts[L ~map[string]int](
	othersField string, others L, listedField string, listed map[string]L, brokerName func(topic string) (string, error),
) (layouts Layouts, err error) {
	if len(others) > 0 || len(listed) == 0 {
		if layouts.others, err = NewLayout(others); err != nil {
			return layouts, fmt.Errorf("%s: %w", othersField, err)
		}
	}
	layouts.byTopic = map[string]*Layout{}
	for topic, layout := range listed {
		name, err := brokerName(strings.TrimSpace(topic))
		if err == nil {
			layouts.byTopic[name], err = NewLayout(layout)
		}
		if err != nil {
			return layouts, fmt.Errorf("%s[%q]: %w", listedField, topic, err)
		}
	}
	return layouts, nil
}

// Of returns the topic's layout, or nil.
func (l Layouts) Of(topic string) *Layout { return cmp.Or(l.byTopic[topic], l.others) }
