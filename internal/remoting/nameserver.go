package remoting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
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
	// Master is the address of the master, or of a slave that acts for it. It is empty if there is neither.
	Master string
	// Replicas has the other addresses of the broker.
	Replicas []string
	// ReadQueues and WriteQueues count the queues, whatever the permissions.
	ReadQueues, WriteQueues int
	Readable, Writable      bool
}

// NameServers asks all name servers and joins their answers, since each knows only the brokers that have reached it.
type NameServers struct {
	Pool  *Pool
	Addrs []string
}

// stragglerWait is how long the other name servers get once one has answered.
const stragglerWait = time.Second

// Route returns the topic's route. The refusal TopicNotExist means that no live broker has the topic.
func (n *NameServers) Route(ctx context.Context, topic string) (Route, error) {
	return ask(ctx, n, Command{Code: codeRoute, Fields: Fields{"topic": topic}}, decodeRoute, func(p Placement) string { return p.Master })
}

// Masters returns the address of each live master, by broker name. A proxy refuses this as NotSupported.
func (n *NameServers) Masters(ctx context.Context) (map[string]string, error) {
	return ask(ctx, n, Command{Code: codeCluster}, decodeMasters, func(addr string) string { return addr })
}

// ask takes each broker's entry from the first name server in the list that knows its master.
func ask[M ~map[string]V, V any](ctx context.Context, n *NameServers, request Command, decode func([]byte) (M, error), master func(V) string) (M, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cancelSoon := sync.OnceValue(func() *time.Timer { return time.AfterFunc(stragglerWait, cancel) })
	answers, failures := make([]M, len(n.Addrs)), make([]error, len(n.Addrs))
	var asking sync.WaitGroup
	for i, addr := range n.Addrs {
		asking.Go(func() {
			body, err := n.askOne(ctx, addr, request)
			if err == nil {
				answers[i], err = decode(body)
			}
			if err != nil {
				failures[i] = fmt.Errorf("name server: %w", err)
			} else if len(answers[i]) > 0 {
				cancelSoon()
			}
		})
	}
	asking.Wait()
	cancelSoon().Stop()
	if !slices.Contains(failures, nil) {
		return nil, errors.Join(failures...)
	}
	joined := M{}
	for _, answer := range answers {
		for broker, entry := range answer {
			if master(joined[broker]) == "" {
				joined[broker] = entry
			}
		}
	}
	return joined, nil
}

func (n *NameServers) askOne(ctx context.Context, addr string, request Command) ([]byte, error) {
	conn, err := n.Pool.Get(ctx, addr)
	if err != nil {
		return nil, err
	}
	reply, err := conn.Do(ctx, request)
	switch {
	case Refused(err, TopicNotExist):
		return nil, fmt.Errorf("the topic does not exist, or none of its brokers is up: %w", err)
	case Refused(err, NotSupported) && request.Code == codeRoute:
		return nil, fmt.Errorf("this address may be a broker's, so check NameServers (the usual port is 9876): %w", err)
	case err != nil:
		return nil, err
	}
	if fromProxy(reply) {
		n.Pool.dialer.proxied.Store(true)
	}
	return reply.Body, nil
}

type brokerData struct {
	BrokerName  string
	BrokerAddrs map[int64]string // by broker id
}

// addresses returns the master's, if there is one, and the others. A proxy gives its own address for them all.
func (b brokerData) addresses() (master string, replicas []string) {
	master = dialable(b.BrokerAddrs[0])
	for _, addr := range b.BrokerAddrs {
		if addr = dialable(addr); addr != master {
			replicas = append(replicas, addr)
		}
	}
	slices.Sort(replicas)
	return master, replicas
}

// dialable adds the brackets that brokers leave off an IPv6 address.
func dialable(addr string) string {
	if i := strings.LastIndexByte(addr, ':'); i >= 0 && !strings.HasPrefix(addr, "[") {
		return net.JoinHostPort(addr[:i], addr[i+1:])
	}
	return addr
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
	brokers := map[string]brokerData{}
	for _, broker := range data.BrokerDatas {
		brokers[broker.BrokerName] = broker
	}
	route := Route{}
	for _, q := range data.QueueDatas {
		if min(q.ReadQueueNums, q.WriteQueueNums) < 0 || max(q.ReadQueueNums, q.WriteQueueNums) > MaxQueues {
			return nil, fmt.Errorf("%w: broker %q has %d read and %d write queues, outside 0 to %d",
				errMalformed, q.BrokerName, q.ReadQueueNums, q.WriteQueueNums, MaxQueues)
		}
		master, replicas := brokers[q.BrokerName].addresses()
		route[q.BrokerName] = Placement{
			Master: master, Replicas: replicas,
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
		if master, _ := broker.addresses(); master != "" {
			masters[name] = master
		}
	}
	return masters, nil
}
