package remoting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"sync/atomic"
)

const (
	codeRoute   = 105
	codeCluster = 106

	permWrite = 2
	permRead  = 4

	// MaxQueues is far above what a broker holds of one topic.
	MaxQueues = 1 << 16
)

// Route says where a topic's queues are, by broker name. A broker that is down is missing.
type Route map[string]Placement

// Placement is one broker's part of a topic.
type Placement struct {
	// Master is the master's address, or empty if only replicas are up.
	Master string
	// ReadQueues and WriteQueues count the queues, whatever the permissions.
	ReadQueues, WriteQueues int
	Readable, Writable      bool
}

// NameServers asks whichever name server answers.
type NameServers struct {
	Pool  *Pool
	Addrs []string
	// preferred is the index of the last one that answered.
	preferred atomic.Int64
}

// Route returns the topic's route. The refusal TopicNotExist means that no live broker has the topic.
func (n *NameServers) Route(ctx context.Context, topic string) (Route, error) {
	body, err := n.ask(ctx, Command{Code: codeRoute, Fields: Fields{"topic": topic}})
	if err != nil {
		return nil, err
	}
	return decodeRoute(body)
}

// Masters returns the address of each live master, by broker name.
func (n *NameServers) Masters(ctx context.Context) (map[string]string, error) {
	body, err := n.ask(ctx, Command{Code: codeCluster})
	if err != nil {
		return nil, err
	}
	return decodeMasters(body)
}

// ask goes on after a refusal too: a name server that has just started knows no broker yet.
func (n *NameServers) ask(ctx context.Context, request Command) ([]byte, error) {
	var failures []error
	first := int(n.preferred.Load())
	for i := range n.Addrs {
		i = (first + i) % len(n.Addrs)
		conn, err := n.Pool.Get(ctx, n.Addrs[i])
		if err == nil {
			var reply *Command
			if reply, err = conn.Do(ctx, request); err == nil {
				n.preferred.Store(int64(i))
				return reply.Body, nil
			}
		}
		failures = append(failures, fmt.Errorf("name server: %w", err))
	}
	return nil, errors.Join(failures...)
}

type brokerData struct {
	BrokerName  string
	BrokerAddrs struct {
		Master string `json:"0"`
	}
}

// bareKey matches the unquoted numeric keys that RocketMQ's JSON has.
var bareKey = regexp.MustCompile(`([{,]\s*)(-?\d+)\s*:`)

func quoteKeys(body []byte) []byte { return bareKey.ReplaceAll(body, []byte(`$1"$2":`)) }

func decodeRoute(body []byte) (Route, error) {
	var data struct {
		BrokerDatas []brokerData
		QueueDatas  []struct {
			BrokerName                          string
			Perm, ReadQueueNums, WriteQueueNums int
		}
	}
	if err := json.Unmarshal(quoteKeys(body), &data); err != nil {
		return nil, fmt.Errorf("reading a route: %w", err)
	}
	masters := map[string]string{}
	for _, broker := range data.BrokerDatas {
		masters[broker.BrokerName] = broker.BrokerAddrs.Master
	}
	route := Route{}
	for _, q := range data.QueueDatas {
		if min(q.ReadQueueNums, q.WriteQueueNums) < 0 || max(q.ReadQueueNums, q.WriteQueueNums) > MaxQueues {
			return nil, fmt.Errorf("%w: broker %q has %d read and %d write queues, outside 0 to %d",
				errMalformed, q.BrokerName, q.ReadQueueNums, q.WriteQueueNums, MaxQueues)
		}
		route[q.BrokerName] = Placement{
			Master:     masters[q.BrokerName],
			ReadQueues: q.ReadQueueNums, WriteQueues: q.WriteQueueNums,
			Readable: q.Perm&permRead != 0, Writable: q.Perm&permWrite != 0,
		}
	}
	return route, nil
}

func decodeMasters(body []byte) (map[string]string, error) {
	var data struct{ BrokerAddrTable map[string]brokerData }
	if err := json.Unmarshal(quoteKeys(body), &data); err != nil {
		return nil, fmt.Errorf("reading the list of brokers: %w", err)
	}
	masters := map[string]string{}
	for name, broker := range data.BrokerAddrTable {
		if broker.BrokerAddrs.Master != "" {
			masters[name] = broker.BrokerAddrs.Master
		}
	}
	return masters, nil
}
