package rocketmq

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Request codes, spelled out apart from the code under test.
const (
	fakePull, fakeOffset, fakeSave        = 11, 14, 15
	fakeHeartbeat, fakeLeave, fakeMembers = 34, 35, 38
	fakeLock, fakeUnlock                  = 41, 42
	fakeSearch, fakeAllOffsets, fakeSync  = 29, 43, 310
	fakeStatus, fakeEnd, fakeEpochs       = 28, 30, 1007
	fakeCreateTopic, fakeAllTopics        = 17, 21
	fakeMembersChanged, fakeSubscriptions = 40, 203
	fakeRoute, fakeCluster, fakeSendBatch = 105, 106, 320
	fakeNameServer, fakeBroker, fakeTopic = "names:9876", "broker:10911", "orders"
	fakeBrokerData                        = `{"brokerName":"a","brokerAddrs":{0:"` + fakeBroker + `"}}`
)

// fakeNoOffset is the reply to a group that has saved nothing.
const fakeNoOffset = 22

// The member's timing.
const refreshEvery, leaveWithin, lockRetryMax = 5 * time.Second, time.Second, time.Second

var separators = strings.NewReplacer("=", "\x01", ";", "\x02")

// fakeServer is a name server and a broker with one queue, in memory, for timing and faults that a real one cannot be
// made to show on cue. It works in a synctest bubble, which also fails a test that leaves a goroutine behind.
type fakeServer struct {
	t *testing.T

	mu         sync.Mutex
	fault      fault
	fired      bool // a request has met the fault
	conns      []net.Conn
	member     string
	bodies     []string // the queue's messages, by offset
	properties map[int]string
	flags      map[int]uint32
	oldest     int
	// The messages from replacedFrom on have taken the offsets of others.
	replacedFrom int
	held         []heldPull
	bodyBytes    int // of all replies to pulls
	perPull      func(offset int) int
	checkpoint   string
	saved        int
	intercepted  map[int]int // by code
	requests     []int
	log          strings.Builder
}

// fault may answer a request in the server's place. Done with a nil reply is silence.
type fault func(*remoting.Command) (reply *remoting.Command, done bool)

func newFakeServer(t *testing.T, messages int) *fakeServer {
	s := &fakeServer{t: t, intercepted: map[int]int{}, replacedFrom: math.MaxInt, perPull: func(int) int { return 32 }}
	for i := range messages {
		s.bodies = append(s.bodies, strconv.Itoa(i))
	}
	t.Cleanup(s.heal)
	return s
}

// newFakeServerWithBusyKey gives every second message the key "0", and each of the others a key of its own.
func newFakeServerWithBusyKey(t *testing.T, messages int) *fakeServer {
	s := newFakeServer(t, messages)
	s.properties = map[int]string{}
	for i := range messages {
		s.properties[i] = "SHARDING_KEY=" + strconv.Itoa(i%2*i)
	}
	return s
}

func (s *fakeServer) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// inject replaces the fault. It fails the test if the last one never fired.
func (s *fakeServer) inject(next fault) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fault != nil && !s.fired {
		s.t.Error("no request met the last fault")
	}
	s.fault, s.fired = next, false
	clear(s.intercepted)
}

// answer makes the server reply so to every request with the code.
func (s *fakeServer) answer(code int, reply *remoting.Command) {
	s.t.Helper()
	s.inject(func(request *remoting.Command) (*remoting.Command, bool) { return reply, request.Code == code })
}

// override answers in the server's place wherever reply returns something.
func (s *fakeServer) override(reply func(*remoting.Command) *remoting.Command) {
	s.t.Helper()
	s.inject(func(request *remoting.Command) (*remoting.Command, bool) {
		answer := reply(request)
		return answer, answer != nil
	})
}

func (s *fakeServer) fallSilent() {
	s.inject(func(*remoting.Command) (*remoting.Command, bool) { return nil, true })
}

func (s *fakeServer) heal() {
	s.t.Helper()
	s.inject(nil)
}

func (s *fakeServer) cut() {
	s.with(func() {
		for _, conn := range s.conns {
			_ = conn.Close()
		}
		if len(s.conns) == 0 {
			s.t.Error("there was no connection to cut")
		}
	})
}

// seen returns the requests so far that have one of the codes.
func (s *fakeServer) seen(codes ...int) (seen []int) {
	s.with(func() {
		seen = slices.DeleteFunc(slices.Clone(s.requests), func(code int) bool { return !slices.Contains(codes, code) })
	})
	return seen
}

// wantIntercepted checks that one part of the fault has fired.
func (s *fakeServer) wantIntercepted(code int) {
	s.t.Helper()
	s.with(func() {
		if s.intercepted[code] == 0 {
			s.t.Errorf("no request %d met the fault", code)
		}
	})
}

func (s *fakeServer) savedOffset() (offset int) {
	s.with(func() { offset = s.saved })
	return offset
}

func (s *fakeServer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(s, nil)) }

func (s *fakeServer) Write(line []byte) (n int, err error) {
	s.with(func() { n, err = s.log.Write(line) })
	return n, err
}

func (s *fakeServer) logged() (log string) {
	s.with(func() { log = s.log.String() })
	return log
}

func (s *fakeServer) wantLogged(text string) {
	s.t.Helper()
	if log := s.logged(); !strings.Contains(log, text) {
		s.t.Errorf("the log does not say %q:\n%s", text, log)
	}
}

func (s *fakeServer) dial(_ context.Context, _, addr string) (net.Conn, error) {
	if strings.HasPrefix(addr, "down") {
		return nil, fmt.Errorf("%s refuses connections", addr)
	}
	client, server := net.Pipe()
	s.with(func() { s.conns = append(s.conns, server) })
	go func() {
		for {
			request, err := remoting.ReadCommand(server)
			if err != nil {
				return
			}
			var reply *remoting.Command
			request.Remark = addr // so that a fault can tell servers apart
			s.with(func() {
				if reply = s.handle(request); reply == nil && request.Code == fakePull {
					s.held = append(s.held, heldPull{server, request})
				}
			})
			if reply != nil {
				writeReply(server, request, *reply)
			}
		}
	}()
	return client, nil
}

func writeReply(conn net.Conn, request *remoting.Command, reply remoting.Command) {
	reply.Opaque, reply.Flag = request.Opaque, 1
	_, _ = conn.Write(append(reply.AppendHead(nil), reply.Body...))
}

type heldPull struct {
	conn    net.Conn
	request *remoting.Command
}

// release answers the held pulls, with the reply if one is given.
func (s *fakeServer) release(reply *remoting.Command) {
	var held []heldPull
	s.with(func() { held, s.held = s.held, nil })
	if len(held) == 0 {
		s.t.Error("no pull was held")
	}
	for _, h := range held {
		answer := reply
		if answer == nil {
			h.request.Fields["suspendTimeoutMillis"] = "0"
			s.with(func() { answer = s.handle(h.request) })
		}
		writeReply(h.conn, h.request, *answer)
	}
	synctest.Wait()
}

// tell sends a one-way request on every connection.
func (s *fakeServer) tell(request remoting.Command) {
	var conns []net.Conn
	s.with(func() { conns = slices.Clone(s.conns) })
	request.Flag = 2
	for _, conn := range conns {
		_, _ = conn.Write(append(request.AppendHead(nil), request.Body...))
	}
}

func fakeBody(format string, args ...any) *remoting.Command {
	return &remoting.Command{Body: fmt.Appendf(nil, format, args...)}
}

func (s *fakeServer) handle(request *remoting.Command) *remoting.Command {
	if request.Fields["queueId"] == "65536" {
		s.checkpoint = cmp.Or(request.Fields["commitOffset"], s.checkpoint, "0")
		return &remoting.Command{Fields: remoting.Fields{"offset": s.checkpoint}}
	}
	s.requests = append(s.requests, request.Code)
	if s.fault != nil {
		if reply, done := s.fault(request); done {
			s.fired = true
			s.intercepted[request.Code]++
			return reply
		}
	}
	number := func(field string) int {
		n, _ := strconv.Atoi(request.Fields[field])
		return n
	}
	switch request.Code {
	case fakeRoute:
		if request.Fields["topic"] != fakeTopic {
			return &remoting.Command{Code: remoting.TopicNotExist}
		}
		return fakeBody(`{"brokerDatas":[%s],"queueDatas":[{"brokerName":"a","perm":6,"readQueueNums":1,"writeQueueNums":1}]}`, fakeBrokerData)
	case fakeEpochs:
		return &remoting.Command{Code: remoting.SystemError} // as a broker with no controller answers
	case fakeCluster:
		return fakeBody(`{"brokerAddrTable":{"a":%s}}`, fakeBrokerData)
	case fakeHeartbeat:
		var beat struct{ ClientID string }
		_ = json.Unmarshal(request.Body, &beat)
		s.member = beat.ClientID
	case fakeMembers:
		return fakeBody(`{"consumerIdList":[%q]}`, s.member)
	case fakeLock:
		return fakeBody(`{"lockOKMQSet":[{"topic":%q,"brokerName":"a","queueId":0}]}`, fakeTopic)
	case fakeOffset:
		return &remoting.Command{Fields: remoting.Fields{"offset": strconv.Itoa(s.saved)}}
	case fakeSave:
		s.saved = number("commitOffset")
	case fakeSearch:
		return &remoting.Command{Fields: remoting.Fields{"offset": strconv.Itoa(min(s.replacedFrom, 1))}}
	case fakePull:
		return s.pull(number("queueOffset"), number("maxMsgNums"), number("suspendTimeoutMillis") > 0, request.Fields["subscription"])
	}
	return &remoting.Command{}
}

// pull answers a request that it holds only at release.
func (s *fakeServer) pull(offset, count int, hold bool, tag string) *remoting.Command {
	end := len(s.bodies)
	reply := &remoting.Command{Fields: remoting.Fields{"minOffset": strconv.Itoa(s.oldest), "maxOffset": strconv.Itoa(end)}}
	next := min(offset+min(count, s.perPull(offset)), end)
	switch {
	case offset < s.oldest:
		reply.Code, next = 21, s.oldest
	case offset > end:
		reply.Code = 21
	case offset == end && hold:
		return nil
	case offset == end:
		reply.Code = 19
	default:
		for i := offset; i < next; i++ {
			if tag == "*" || s.properties[i] == "TAGS="+tag {
				reply.Body = s.appendRecord(reply.Body, i)
				s.bodyBytes += len(s.bodies[i])
			}
		}
	}
	reply.Fields["nextBeginOffset"] = strconv.Itoa(next)
	return reply
}

func (s *fakeServer) appendRecord(b []byte, offset int) []byte {
	body, properties, position := s.bodies[offset], separators.Replace(s.properties[offset]), 1000*offset
	if offset >= s.replacedFrom {
		position += 1e10
	}
	be, record := binary.BigEndian, make([]byte, 88)
	be.PutUint32(record, uint32(91+len(body)+len(properties)))
	be.PutUint32(record[4:], 0xdaa320a7)
	be.PutUint64(record[20:], uint64(offset))
	be.PutUint64(record[28:], uint64(position))
	be.PutUint32(record[36:], s.flags[offset])
	be.PutUint64(record[56:], uint64(position)) // as the time of storing
	be.PutUint32(record[84:], uint32(len(body)))
	b = append(append(append(b, record...), body...), 0)
	return append(be.AppendUint16(b, uint16(len(properties))), properties...)
}

// fakeRouteOf is a route with only broker "a".
func fakeRouteOf(addr string, perm, readQueues, writeQueues int) *remoting.Command {
	return fakeBody(`{"brokerDatas":[{"brokerName":"a","brokerAddrs":{0:%q}}],`+
		`"queueDatas":[{"brokerName":"a","perm":%d,"readQueueNums":%d,"writeQueueNums":%d}]}`, addr, perm, readQueues, writeQueues)
}

func (s *fakeServer) wantSeen(code, times int) {
	s.t.Helper()
	if got := len(s.seen(code)); got != times {
		s.t.Errorf("request %d was made %d times, want %d", code, got, times)
	}
}
