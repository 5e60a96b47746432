package remoting

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
)

const (
	codeCreateTopic = 17
	codeAllTopics   = 21
	codeDeleteTopic = 215
	codeDeleteRoute = 216
)

// CreateTopicCommand makes a topic on a broker, or overwrites its settings there.
func CreateTopicCommand(topic string, queues int) Command {
	count := strconv.Itoa(queues)
	return Command{Code: codeCreateTopic, Fields: Fields{
		"topic": topic, "defaultTopic": topic, "readQueueNums": count, "writeQueueNums": count,
		"perm": strconv.Itoa(permRead | permWrite), "topicFilterType": "SINGLE_TAG", "order": "false",
	}}
}

// ReportTopicCommands make a broker tell the name servers of a topic again. A name server ignores for good a change
// that comes with the data version of the report before it, as can happen if topics change at the same time. A broker
// in turn ignores a request that changes nothing, so these change an unused setting and change it back.
func ReportTopicCommands(topic string, queues int) []Command {
	changed := CreateTopicCommand(topic, queues)
	changed.Fields["topicFilterType"] = "MULTI_TAG"
	return []Command{changed, CreateTopicCommand(topic, queues)}
}

// WriteQueues returns how many queues a broker has of a topic. It reads all topics, since 4.x has no request for one.
func (c *Conn) WriteQueues(ctx context.Context, topic string) (int, error) {
	reply, err := c.Do(ctx, Command{Code: codeAllTopics})
	if err != nil {
		return 0, err
	}
	var data struct {
		TopicConfigTable map[string]struct{ WriteQueueNums int }
	}
	if err := json.Unmarshal(quoteKeys(reply.Body), &data); err != nil {
		return 0, fmt.Errorf("reading the list of topics: %w", err)
	}
	return data.TopicConfigTable[topic].WriteQueueNums, nil
}

// DeleteTopicCommand removes a topic from a broker.
func DeleteTopicCommand(topic string) Command {
	return Command{Code: codeDeleteTopic, Fields: Fields{"topic": topic}}
}

// DeleteRouteCommand removes a topic's route from a name server.
func DeleteRouteCommand(topic string) Command {
	return Command{Code: codeDeleteRoute, Fields: Fields{"topic": topic}}
}
