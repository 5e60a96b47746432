package remoting

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf16"
)

const (
	codeHeartbeat   = 34
	codeUnregister  = 35
	codeMembers     = 38
	codeLock        = 41
	codeUnlock      = 42
	codeCheckFilter = 46
	codeConnections = 203

	// consumeType has the brokers and their tools treat us as a push consumer.
	consumeType = "CONSUME_PASSIVELY"
)

// Queue names one queue as the broker does, namespace included.
type Queue struct {
	Topic      string `json:"topic"`
	BrokerName string `json:"brokerName"`
	ID         int    `json:"queueId"`
}

// Member is a client's identity in a consumer group.
type Member struct{ Group, ID string }

// Filter selects messages by tags, or by an SQL92 expression over their properties. The zero Filter selects all.
type Filter struct {
	Tags []string
	SQL  string
}

// IsZero reports whether the filter selects every message.
func (f Filter) IsZero() bool { return len(f.Tags) == 0 && f.SQL == "" }

// String returns the expression as brokers take it.
func (f Filter) String() string { return cmp.Or(f.SQL, strings.Join(f.Tags, "||"), "*") }

func (f Filter) kind() string {
	if f.SQL != "" {
		return "SQL92"
	}
	return "TAG"
}

// Subscription is a topic and what is wanted from it.
type Subscription struct {
	Topic  string
	Filter Filter
}

type subscriptionData struct {
	Topic      string   `json:"topic"`
	Expression string   `json:"subString"`
	Type       string   `json:"expressionType"`
	Tags       []string `json:"tagsSet,omitempty"`
	// Stock members' pulls are filtered by these, so they matter although our own pulls carry their expression.
	Hashes  []int32 `json:"codeSet,omitempty"`
	Version int64   `json:"subVersion"`
}

func encodeSubscriptions(subscriptions []Subscription, version int64) (encoded []subscriptionData) {
	for _, s := range subscriptions {
		data := subscriptionData{Topic: s.Topic, Expression: s.Filter.String(), Type: s.Filter.kind(), Tags: s.Filter.Tags, Version: version}
		for _, tag := range s.Filter.Tags {
			data.Hashes = append(data.Hashes, tagHash(tag))
		}
		encoded = append(encoded, data)
	}
	return encoded
}

// Heartbeat joins the group, or stays in it. Of the subscriptions that members send, the highest version counts.
func (c *Conn) Heartbeat(ctx context.Context, m Member, subscriptions []Subscription, version int64) error {
	type consumerData struct {
		Group         string             `json:"groupName"`
		Type          string             `json:"consumeType"`
		Model         string             `json:"messageModel"`
		From          string             `json:"consumeFromWhere"`
		Subscriptions []subscriptionData `json:"subscriptionDataSet"`
	}
	consumer := consumerData{m.Group, consumeType, "CLUSTERING", "CONSUME_FROM_FIRST_OFFSET", encodeSubscriptions(subscriptions, version)}
	_, err := c.doJSON(ctx, codeHeartbeat, struct {
		ID        string         `json:"clientID"`
		Consumers []consumerData `json:"consumerDataSet"`
	}{m.ID, []consumerData{consumer}})
	return err
}

// CheckFilter has the broker compile the subscription's filter. A pull would take one that does not compile for none.
func (c *Conn) CheckFilter(ctx context.Context, m Member, s Subscription) error {
	_, err := c.doJSON(ctx, codeCheckFilter, struct {
		ID           string           `json:"clientId"`
		Group        string           `json:"group"`
		Subscription subscriptionData `json:"subscriptionData"`
	}{m.ID, m.Group, encodeSubscriptions([]Subscription{s}, 0)[0]})
	return err
}

// Topics returns the topics that the group's last heartbeat named, whichever member sent it.
func (c *Conn) Topics(ctx context.Context, group string) ([]string, error) {
	reply, err := c.Do(ctx, Command{Code: codeConnections, Fields: Fields{"consumerGroup": group}})
	if err != nil {
		return nil, err
	}
	var data struct{ SubscriptionTable map[string]struct{} }
	if err := json.Unmarshal(reply.Body, &data); err != nil {
		return nil, fmt.Errorf("reading the group's subscriptions: %w", err)
	}
	return slices.Sorted(maps.Keys(data.SubscriptionTable)), nil
}

// tagHash is Java's String.hashCode.
func tagHash(tag string) (hash int32) {
	for _, unit := range utf16.Encode([]rune(tag)) {
		hash = 31*hash + int32(unit)
	}
	return hash
}

// Leave takes the member out of the group. Its locks stay.
func (c *Conn) Leave(ctx context.Context, m Member) error {
	_, err := c.Do(ctx, Command{Code: codeUnregister, Fields: Fields{"clientID": m.ID, "consumerGroup": m.Group}})
	return err
}

// Members returns the client id of each connection that is in the group.
func (c *Conn) Members(ctx context.Context, group string) ([]string, error) {
	reply, err := c.Do(ctx, Command{Code: codeMembers, Fields: Fields{"consumerGroup": group}})
	if err != nil {
		return nil, err
	}
	var data struct{ ConsumerIDList []string }
	if err := json.Unmarshal(reply.Body, &data); err != nil {
		return nil, fmt.Errorf("reading the list of members: %w", err)
	}
	return data.ConsumerIDList, nil
}

// LockRequest names a queue's lock and the member that wants it.
type LockRequest struct {
	Member Member
	Queue  Queue
	// Local keeps a broker with lockInStrictMode from passing the request on to the other replicas.
	Local bool
}

// Lock takes or renews the queue's lock. It reports false if another member holds it.
func (c *Conn) Lock(ctx context.Context, r LockRequest) (bool, error) {
	reply, err := c.doLocking(ctx, codeLock, r)
	if err != nil {
		return false, err
	}
	var data struct{ LockOKMQSet []Queue }
	if err := json.Unmarshal(reply.Body, &data); err != nil {
		return false, fmt.Errorf("reading the list of locks: %w", err)
	}
	return slices.Contains(data.LockOKMQSet, r.Queue), nil
}

// Unlock gives the queue's lock up. It does nothing to another member's.
func (c *Conn) Unlock(ctx context.Context, r LockRequest) error {
	_, err := c.doLocking(ctx, codeUnlock, r)
	return err
}

func (c *Conn) doLocking(ctx context.Context, code int, r LockRequest) (*Command, error) {
	return c.doJSON(ctx, code, struct {
		Group  string  `json:"consumerGroup"`
		ID     string  `json:"clientId"`
		Queues []Queue `json:"mqSet"`
		Local  bool    `json:"onlyThisBroker,omitempty"`
	}{r.Member.Group, r.Member.ID, []Queue{r.Queue}, r.Local})
}

// HasController reports whether the broker says that a controller elects its master.
func (c *Conn) HasController(ctx context.Context) bool {
	const codeEpochs = 1007 // which any other broker refuses
	_, err := c.Do(ctx, Command{Code: codeEpochs})
	return err == nil
}
