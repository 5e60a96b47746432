package source

import (
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Topic is one topic as the user named it.
type Topic struct {
	Name   string
	Filter remoting.Filter
}

// ParseTopics returns the topics by the names that brokers know. Its errors start with the name of a field.
func ParseTopics(c cluster.Cluster, names []string, tags, sql map[string]string) (map[string]Topic, error) {
	if len(names) == 0 {
		return nil, errors.New("Topics is empty") //nolint:staticcheck // a field's name
	}
	topics := map[string]Topic{}
	for _, typed := range names {
		typed = strings.TrimSpace(typed)
		name, err := c.Qualify(typed, cluster.MaxTopicName)
		if err != nil {
			return nil, fmt.Errorf("Topics: %w", err) //nolint:staticcheck // a field's name
		}
		topics[name] = Topic{Name: typed}
	}
	setFilters := func(field string, expressions map[string]string, parse func(string) (remoting.Filter, error)) error {
		for typed, expression := range expressions {
			name, _ := c.Qualify(strings.TrimSpace(typed), cluster.MaxTopicName)
			topic, listed := topics[name]
			filter, err := parse(strings.TrimSpace(expression))
			switch {
			case !listed:
				return fmt.Errorf("%s names %q, which is not in Topics", field, typed)
			case err != nil:
				return fmt.Errorf("%s[%q]: %w", field, typed, err)
			case filter.IsZero():
			case !topic.Filter.IsZero():
				return fmt.Errorf("%s[%q]: the topic has a filter already; SQL can test the tag too, as TAGS = 'paid'", field, typed)
			default:
				topics[name] = Topic{topic.Name, filter}
			}
		}
		return nil
	}
	if err := setFilters("Tags", tags, parseTags); err != nil {
		return nil, err
	}
	return topics, setFilters("SQL", sql, func(text string) (remoting.Filter, error) { return remoting.Filter{SQL: text}, nil })
}

// notATag matches what people write when they mean a list, a pattern or a condition. Each of them would be taken for
// one tag, match nothing, and have the group move past every message.
var notATag = regexp.MustCompile(`[|｜,，、;；*'"\n\t]|&&|^[!(\[{]|(?i:\s(or|and|is|between)\s|\sin\s*\()|^NOT\s|\s[&=<>]|=\s|[=!<>]=|<>|[<>]\s*\d`)

func parseTags(expression string) (filter remoting.Filter, _ error) {
	if expression == "" || expression == "*" {
		return filter, nil
	}
	for tag := range strings.SplitSeq(expression, "||") {
		if tag = strings.TrimSpace(tag); notATag.MatchString(tag) || !codec.FitsProperty([]byte(tag)) {
			return filter, fmt.Errorf(`%.200q is neither "*" nor whole tags joined by "||", as in "paid || refunded"; `+
				`a condition, or a tag with such characters, goes in SQL`, expression)
		}
		filter.Tags = append(filter.Tags, tag)
	}
	slices.Sort(filter.Tags)
	filter.Tags = slices.Compact(filter.Tags)
	return filter, nil
}

// firstFilterWarning is how many messages in a row a filter may pass over before that is logged.
const firstFilterWarning = 2000

// subscription is a member's state for one topic.
type subscription struct {
	Topic
	// retries marks the group's retry topic. We never send to it, but stock members may, and they count on every
	// member to read its share.
	retries bool
	// messageSize is the mean of the last fetch from any of the queues.
	messageSize atomic.Int64

	mu                sync.Mutex
	unmatched, warnAt int64
	brokers           map[string]seenBroker // every one that has been in the route, by name
}

func newSubscription(topic Topic, retries bool) *subscription {
	return &subscription{Topic: topic, retries: retries, warnAt: firstFilterWarning, brokers: map[string]seenBroker{}}
}

// countFiltered warns of a long run without a match. A rare tag is no fault, so each warning takes ten times the last.
func (s *subscription) countFiltered(log *slog.Logger, passed int64, matched int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unmatched += passed; matched > 0 {
		s.unmatched = 0
	}
	if s.unmatched >= s.warnAt {
		s.warnAt = 10 * s.unmatched
		log.Warn("rocketmq: the filter has passed over many messages without one match; the group will not come back to them",
			"topic", s.Name, "filter", s.Filter.String(), "messages", s.unmatched)
	}
}
