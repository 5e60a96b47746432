package remoting

import (
	"context"
	"strconv"
)

const (
	codeCreateTopic = 17
	codeDeleteTopic = 215
	codeForgetTopic = 216
)

// CreateTopic makes a topic on a broker, or overwrites its settings there.
func (c *Conn) CreateTopic(ctx context.Context, topic string, queues int) error {
	_, err := c.Do(ctx, CreateTopicCommand(topic, queues))
	return err
}

// CreateTopicCommand is the request that [Conn.CreateTopic] makes.
func CreateTopicCommand(topic string, queues int) Command {
	count := strconv.Itoa(queues)
	return Command{Code: codeCreateTopic, Fields: Fields{
		"topic": topic, "defaultTopic": topic, "readQueueNums": count, "writeQueueNums": count,
		"perm": strconv.Itoa(permRead | permWrite), "topicFilterType": "SINGLE_TAG", "order": "false",
	}}
}

// DeleteTopic removes a topic from a broker.
func (c *Conn) DeleteTopic(ctx context.Context, topic string) error {
	_, err := c.Do(ctx, Command{Code: codeDeleteTopic, Fields: Fields{"topic": topic}})
	return err
}

// ForgetTopic removes a topic's route from a name server.
func (c *Conn) ForgetTopic(ctx context.Context, topic string) error {
	_, err := c.Do(ctx, Command{Code: codeForgetTopic, Fields: Fields{"topic": topic}})
	return err
}
