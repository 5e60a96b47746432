package itest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha1"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/cenkalti/backoff/v5"
)

// The kit makes its few requests itself. The Go client's admin reports success
// when a broker refuses, and its TLS switch is shared by the whole process.
const (
	codeCreateTopic  = 17
	codeBrokerConfig = 26
	codeTopicRoute   = 105
	codeClusterInfo  = 106
)

// RocketMQTopic describes a topic to create.
type RocketMQTopic struct {
	Name string
	// Queues is the number on each broker, and defaults to 1.
	Queues int
	// Brokers names the brokers that hold the topic, and defaults to all.
	Brokers []string
}

// CreateTopic creates a topic, or changes its number of queues, and waits until
// the name server's route shows that.
func (r *RocketMQ) CreateTopic(ctx context.Context, topic RocketMQTopic) error {
	action := fmt.Sprintf("create RocketMQ topic %q", topic.Name)
	topic.Queues = cmp.Or(topic.Queues, 1)
	if topic.Queues < 0 || topic.Queues > maxQueues {
		return wrap(action, fmt.Errorf("field Queues is %d, want 1 to %d", topic.Queues, maxQueues))
	}
	if len(topic.Brokers) == 0 {
		topic.Brokers = r.names
	}
	for _, name := range topic.Brokers {
		if !slices.Contains(r.names, name) {
			return wrap(action, fmt.Errorf("field Brokers has %q, want one of %q", name, r.names))
		}
	}
	queues := strconv.Itoa(topic.Queues)
	fields := map[string]string{
		"topic": topic.Name, "readQueueNums": queues, "writeQueueNums": queues,
		"defaultTopic": "TBW102", "perm": "6", "topicFilterType": "SINGLE_TAG", "order": "false",
	}
	for _, name := range topic.Brokers {
		err := poll(ctx, func(ctx context.Context) error {
			_, err := r.call(ctx, r.direct[slices.Index(r.names, name)], codeCreateTopic, fields)
			if errors.Is(err, errRefused) {
				return backoff.Permanent(err)
			}
			return err
		})
		if err == nil {
			err = poll(ctx, func(ctx context.Context) error { return r.routes(ctx, topic, name) })
		}
		if err != nil {
			return wrap(action+" on "+name, err)
		}
	}
	return nil
}

func (r *RocketMQ) routes(ctx context.Context, topic RocketMQTopic, broker string) error {
	body, err := r.call(ctx, r.nameServer, codeTopicRoute, map[string]string{"topic": topic.Name, "acceptStandardJsonOnly": "true"})
	if err != nil {
		return err
	}
	type queues struct {
		BrokerName     string
		WriteQueueNums int
	}
	var route struct{ QueueDatas []queues }
	if err := json.Unmarshal(body, &route); err != nil {
		return err
	}
	if !slices.Contains(route.QueueDatas, queues{broker, topic.Queues}) {
		return fmt.Errorf("the route is still %v", route.QueueDatas)
	}
	return nil
}

func (r *RocketMQ) nameServerReady(ctx context.Context) error {
	_, err := r.call(ctx, r.nameServer, codeClusterInfo, nil)
	return err
}

func (r *RocketMQ) brokerReady(ctx context.Context, i int) error {
	if _, err := r.call(ctx, r.direct[i], codeBrokerConfig, nil); err != nil {
		return err
	}
	cluster, err := r.call(ctx, r.nameServer, codeClusterInfo, nil)
	if err != nil {
		return err
	}
	// This reply is not valid JSON: it has bare numbers as keys.
	if !bytes.Contains(cluster, []byte(strconv.Quote(r.advertised[i].addr()))) {
		return errors.New("the name server does not list the broker")
	}
	return nil
}

var errRefused = errors.New("refused")

type remotingHeader struct {
	Code     int               `json:"code"`
	Language string            `json:"language"`
	Remark   string            `json:"remark,omitempty"`
	Fields   map[string]string `json:"extFields,omitempty"`
}

// call makes one request on a new connection and returns the reply's body. A
// frame is its length, the header's length, a JSON header and a body.
func (r *RocketMQ) call(ctx context.Context, to port, code int, fields map[string]string) ([]byte, error) {
	header, err := json.Marshal(remotingHeader{Code: code, Language: "GO", Fields: r.signed(fields)})
	if err != nil {
		return nil, err
	}
	conn, err := dial(ctx, to)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if config := r.TLS(); config != nil {
		conn = tls.Client(conn, config)
	}
	frame := binary.BigEndian.AppendUint32(nil, uint32(4+len(header)))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(header)))
	if _, err := conn.Write(append(frame, header...)); err != nil {
		return nil, err
	}

	var size struct{ Frame, Header uint32 }
	if err := binary.Read(conn, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	rest, err := io.ReadAll(io.LimitReader(conn, int64(size.Frame)-4))
	if err != nil {
		return nil, err
	}
	if int64(len(rest)) != int64(size.Frame)-4 || int64(size.Header) > int64(len(rest)) {
		return nil, io.ErrUnexpectedEOF
	}
	var reply remotingHeader
	if err := json.Unmarshal(rest[:size.Header], &reply); err != nil {
		return nil, err
	}
	if reply.Code != 0 {
		return nil, fmt.Errorf("%w with code %d: %s", errRefused, reply.Code, reply.Remark)
	}
	return rest[size.Header:], nil
}

// signed adds the access key, and a signature of the values in the order of their keys.
func (r *RocketMQ) signed(fields map[string]string) map[string]string {
	if !r.account.set() {
		return fields
	}
	all := map[string]string{"AccessKey": r.account.User}
	maps.Copy(all, fields)
	mac := hmac.New(sha1.New, []byte(r.account.Password))
	for _, key := range slices.Sorted(maps.Keys(all)) {
		mac.Write([]byte(all[key]))
	}
	all["Signature"] = base64.StdEncoding.EncodeToString(mac.Sum(nil))
	return all
}
