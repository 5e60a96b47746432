package remoting

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"time"
)

// The requests that brokers make of a member.
const (
	codeMembersChanged = 40
	codeResetOffsets   = 220
	codeStatus         = 307
)

// Listener is a member of one group, as operators' tools reach it through a broker. Its methods must not block.
type Listener interface {
	// Reset is told that an operator has set the group's offset in a queue, which the member may not own. If
	// alone is set, no other member is told.
	Reset(queue Queue, offset int64, alone bool)
	Status() Status
}

// Status is what mqadmin shows of a member.
type Status struct {
	Started       time.Time
	Workers       int
	Subscriptions []Subscription
	// Saved has the offset of each queue that the member holds.
	Saved map[Queue]int64
}

// serve answers a request from the server.
func (c *Conn) serve(request *Command) {
	reply := Command{Opaque: request.Opaque, Flag: flagReply}
	switch listener := c.dialer.Listener; {
	case request.Code == codeMembersChanged:
		trySend(c.changes, struct{}{})
	case request.Code == codeResetOffsets && listener != nil:
		for queue, offset := range decodeResets(request.Body) {
			listener.Reset(queue, offset, false)
		}
	case request.Code == codeStatus && listener != nil:
		reply.Body = listener.Status().encode()
	default: // an operator's tool is asking, and would otherwise wait for its timeout
		reply.Code, reply.Remark = NotSupported, "not supported by evenkeel"
	}
	if request.Flag&flagOneWay == 0 {
		trySend(c.out, reply)
	}
}

// resetEntry matches a queue and its offset. RocketMQ writes a map whose keys are objects, which is not JSON; for tools
// in C it writes a list of queues that hold their offsets.
var resetEntry = regexp.MustCompile(`(\{[^{}]*\})(?:\s*:\s*(\d+))?`)

func decodeResets(body []byte) map[Queue]int64 {
	resets := map[Queue]int64{}
	for _, match := range resetEntry.FindAllSubmatch(body, -1) {
		var entry struct {
			Queue
			Offset json.Number
		}
		entry.Offset = json.Number(match[2])
		if json.Unmarshal(match[1], &entry) != nil {
			continue
		}
		if offset, err := entry.Offset.Int64(); err == nil && offset >= 0 {
			resets[entry.Queue] = offset
		}
	}
	return resets
}

func (s Status) encode() []byte {
	var queues [][]byte
	for queue, offset := range s.Saved {
		queues = append(queues, fmt.Appendf(nil, `%s:{"commitOffset":%d,"locked":true}`, plainJSON(queue), offset))
	}
	properties := map[string]string{
		"PROP_CONSUME_TYPE":             consumeType,
		"PROP_CONSUMEORDERLY":           "true",
		"PROP_CLIENT_VERSION":           "evenkeel",
		"PROP_THREADPOOL_CORE_SIZE":     strconv.Itoa(s.Workers),
		"PROP_CONSUMER_START_TIMESTAMP": strconv.FormatInt(s.Started.UnixMilli(), 10),
	}
	// The tool compares members' subscriptions with their versions, so those are left at zero.
	return fmt.Appendf(nil, `{"mqTable":{%s},"properties":%s,"subscriptionSet":%s}`,
		bytes.Join(queues, []byte(",")), plainJSON(properties), plainJSON(encodeSubscriptions(s.Subscriptions, 0)))
}

// plainJSON is for values of texts and numbers, which cannot fail to encode.
func plainJSON[T Queue | map[string]string | []subscriptionData](value T) []byte {
	encoded, _ := json.Marshal(value)
	return encoded
}
