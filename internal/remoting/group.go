package remoting

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

const (
	codeQueryOffset    = 14
	codeUpdateOffset   = 15
	codeHeartbeat      = 34
	codeUnregister     = 35
	codeMembers        = 38
	codeMembersChanged = 40
	codeLock           = 41
	codeUnlock         = 42

	offsetNotFound = 22
)

// Queue names one queue as the broker does, namespace included.
type Queue struct {
	Topic      string `json:"topic"`
	BrokerName string `json:"brokerName"`
	ID         int    `json:"queueId"`
}

// Member is a client's identity in a consumer group.
type Member struct{ Group, ID string }

// Subscription is a topic and the tags wanted from it. No tags means all messages.
type Subscription struct {
	Topic string
	Tags  []string
}

func (s Subscription) expression() string {
	if len(s.Tags) == 0 {
		return "*"
	}
	return strings.Join(s.Tags, "||")
}

// Heartbeat joins the group, or stays in it. Of the subscriptions that members send, the highest version counts.
func (c *Conn) Heartbeat(ctx context.Context, m Member, subscriptions []Subscription, version int64) error {
	type subscriptionData struct {
		Topic      string   `json:"topic"`
		Expression string   `json:"subString"`
		Type       string   `json:"expressionType"`
		Tags       []string `json:"tagsSet,omitempty"`
		// Stock members' pulls are filtered by these, so they matter although our own pulls carry their expression.
		Hashes  []int32 `json:"codeSet,omitempty"`
		Version int64   `json:"subVersion"`
	}
	type consumerData struct {
		Group         string             `json:"groupName"`
		Type          string             `json:"consumeType"`
		Model         string             `json:"messageModel"`
		From          string             `json:"consumeFromWhere"`
		Subscriptions []subscriptionData `json:"subscriptionDataSet"`
	}
	consumer := consumerData{Group: m.Group, Type: "CONSUME_PASSIVELY", Model: "CLUSTERING", From: "CONSUME_FROM_FIRST_OFFSET"}
	for _, s := range subscriptions {
		data := subscriptionData{Topic: s.Topic, Expression: s.expression(), Type: "TAG", Tags: s.Tags, Version: version}
		for _, tag := range s.Tags {
			data.Hashes = append(data.Hashes, tagHash(tag))
		}
		consumer.Subscriptions = append(consumer.Subscriptions, data)
	}
	body, err := json.Marshal(struct {
		ID        string         `json:"clientID"`
		Consumers []consumerData `json:"consumerDataSet"`
	}{m.ID, []consumerData{consumer}})
	if err == nil {
		_, err = c.Do(ctx, Command{Code: codeHeartbeat, Body: body})
	}
	return err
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

// Lock takes or renews the queue's lock. It reports false if another member holds it.
func (c *Conn) Lock(ctx context.Context, m Member, q Queue) (bool, error) {
	reply, err := c.doLocking(ctx, codeLock, m, q)
	if err != nil {
		return false, err
	}
	var data struct{ LockOKMQSet []Queue }
	if err := json.Unmarshal(reply.Body, &data); err != nil {
		return false, fmt.Errorf("reading the list of locks: %w", err)
	}
	return slices.Contains(data.LockOKMQSet, q), nil
}

// Unlock gives the queue's lock up. It does nothing to another member's.
func (c *Conn) Unlock(ctx context.Context, m Member, q Queue) error {
	_, err := c.doLocking(ctx, codeUnlock, m, q)
	return err
}

func (c *Conn) doLocking(ctx context.Context, code int, m Member, q Queue) (*Command, error) {
	body, err := json.Marshal(struct {
		Group  string  `json:"consumerGroup"`
		ID     string  `json:"clientId"`
		Queues []Queue `json:"mqSet"`
	}{m.Group, m.ID, []Queue{q}})
	if err != nil {
		return nil, err
	}
	return c.Do(ctx, Command{Code: code, Body: body})
}

func queueFields(group string, q Queue) Fields {
	return Fields{"consumerGroup": group, "topic": q.Topic, "queueId": strconv.Itoa(q.ID)}
}

// SavedOffset returns where the group resumes the queue, which is 0 if it has never saved.
func (c *Conn) SavedOffset(ctx context.Context, group string, q Queue) (int64, error) {
	reply, err := c.Do(ctx, Command{Code: codeQueryOffset, Fields: queueFields(group, q)})
	if Refused(err, offsetNotFound) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	return reply.number("offset")
}

// SaveOffset stores where the group resumes the queue. The broker does not check who holds the lock.
func (c *Conn) SaveOffset(ctx context.Context, group string, q Queue, offset int64) error {
	fields := queueFields(group, q)
	fields["commitOffset"] = strconv.FormatInt(offset, 10)
	_, err := c.Do(ctx, Command{Code: codeUpdateOffset, Fields: fields})
	return err
}
