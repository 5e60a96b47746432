package rocketmq

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Request codes, spelled out apart from the code under test.
const (
	fakePull, fakeOffset, fakeSave        = 11, 14, 15
	fakeHeartbeat, fakeLeave, fakeMembers = 34, 35, 38
	fakeLock, fakeUnlock                  = 41, 42
	fakeRoute, fakeCluster, fakeSendBatch = 105, 106, 320
	fakeNameServer, fakeBroker, fakeTopic = "names:9876", "broker:10911", "orders"
	fakeBrokerData                        = `{"brokerName":"a","brokerAddrs":{0:"` + fakeBroker + `"}}`
)

// fakeServer is a name server and a broker with one queue, in memory, for timing and faults that a real one cannot be
// made to show on cue. It works in virtual time.
type fakeServer struct {
	t *testing.T

	mu sync.Mutex
	// intercept may answer in the server's place; a nil reply is silence.
	intercept  func(*remoting.Command) (reply *remoting.Command, done bool)
	conns      []net.Conn
	member     string
	bodies     []string // the queue's messages, by offset
	properties map[int]string
	oldest     int
	perPull    func(offset int) int
	saved      int
	requests   []int
	log        strings.Builder
}

func newFakeServer(t *testing.T, messages int) *fakeServer {
	s := &fakeServer{t: t, perPull: func(int) int { return 32 }}
	for i := range messages {
		s.bodies = append(s.bodies, strconv.Itoa(i))
	}
	return s
}

func (s *fakeServer) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// answer makes the server reply so to every request with the code.
func (s *fakeServer) answer(code int, reply *remoting.Command) {
	s.with(func() {
		s.intercept = func(request *remoting.Command) (*remoting.Command, bool) { return reply, request.Code == code }
	})
}

func (s *fakeServer) heal() { s.with(func() { s.intercept = nil }) }

func (s *fakeServer) cut() {
	s.with(func() {
		for _, conn := range s.conns {
			_ = conn.Close()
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

func (s *fakeServer) savedOffset() (offset int) {
	s.with(func() { offset = s.saved })
	return offset
}

func (s *fakeServer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(s, nil)) }

func (s *fakeServer) Write(line []byte) (n int, err error) {
	s.with(func() { n, err = s.log.Write(line) })
	return n, err
}

func (s *fakeServer) wantLogged(text string) {
	s.t.Helper()
	var log string
	if s.with(func() { log = s.log.String() }); !strings.Contains(log, text) {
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
			request.Remark = addr // for intercept
			if s.with(func() { reply = s.handle(request) }); reply != nil {
				answer := *reply
				answer.Opaque, answer.Flag = request.Opaque, 1
				_, _ = server.Write(append(answer.AppendHead(nil), answer.Body...))
			}
		}
	}()
	return client, nil
}

func fakeBody(format string, args ...any) *remoting.Command {
	return &remoting.Command{Body: fmt.Appendf(nil, format, args...)}
}

func (s *fakeServer) handle(request *remoting.Command) *remoting.Command {
	s.requests = append(s.requests, request.Code)
	if s.intercept != nil {
		if reply, done := s.intercept(request); done {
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
	case fakePull:
		return s.pull(number("queueOffset"), number("maxMsgNums"), number("suspendTimeoutMillis") > 0)
	}
	return &remoting.Command{}
}

// pull never answers a request that it holds.
func (s *fakeServer) pull(offset, count int, hold bool) *remoting.Command {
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
			reply.Body = appendFakeRecord(reply.Body, i, s.bodies[i], separators.Replace(s.properties[i]))
		}
	}
	reply.Fields["nextBeginOffset"] = strconv.Itoa(next)
	return reply
}

func appendFakeRecord(b []byte, offset int, body, properties string) []byte {
	be, record := binary.BigEndian, make([]byte, 88)
	be.PutUint32(record, uint32(91+len(body)+len(properties)))
	be.PutUint32(record[4:], 0xdaa320a7)
	be.PutUint64(record[20:], uint64(offset))
	be.PutUint32(record[84:], uint32(len(body)))
	b = append(append(append(b, record...), body...), 0)
	return append(be.AppendUint16(b, uint16(len(properties))), properties...)
}
