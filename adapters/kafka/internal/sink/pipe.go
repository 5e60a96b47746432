package sink

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	// A broker spends more on a request than on a small batch, so batches that are ready while a request is under way
	// share the next. They get one of their own if they add up to worthARequest.
	worthARequest   = 64 << 10
	maxRequests     = 4
	maxRequestBytes = 8 << 20
	// replicationWait is how long a leader waits for its followers.
	replicationWait = 10 * time.Second
	allReplicas     = -1
	// A broker that throttles reads nothing meanwhile, so a second request would time out. For this long after it has
	// throttled, it gets one at a time.
	throttleMemory = time.Minute
)

// batch is one partition's encoded records on their way to the leader.
type batch struct {
	topicPartition
	topicID client.TopicID
	records []byte
	result  chan result
}

type result struct {
	err error
	// sent is false if the request is sure not to have left this process.
	sent bool
}

// pipe carries the batches of all partitions that one broker leads.
type pipe struct {
	sink    *Sink
	id      int32
	ids     *producerIDs
	warning rate.Sometimes

	// The Sink's lock guards these.
	waiting        []*batch
	bytes          int // in waiting
	requests       int
	throttledUntil time.Time
}

func newPipe(s *Sink, broker int32) *pipe {
	return &pipe{sink: s, id: broker, ids: newProducerIDs(s.client.Broker(broker)), warning: rate.Sometimes{Interval: throttleMemory}}
}

// send queues the batch, whose result channel then gets exactly one value.
func (p *pipe) send(b *batch) {
	s := p.sink
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		b.result <- result{err: errClosed}
		return
	}
	p.waiting = append(p.waiting, b)
	p.bytes += len(b.records)
	if p.requests == 0 || p.bytes >= worthARequest && p.requests < p.requestLimit() {
		p.requests++
		s.goroutines.Go(p.run)
	}
}

// withdraw takes the batch back, unless a request has it already.
func (p *pipe) withdraw(b *batch) bool {
	p.sink.mu.Lock()
	defer p.sink.mu.Unlock()
	i := slices.Index(p.waiting, b)
	if i >= 0 {
		p.waiting, p.bytes = slices.Delete(p.waiting, i, i+1), p.bytes-len(b.records)
	}
	return i >= 0
}

// requestLimit needs the Sink's lock.
func (p *pipe) requestLimit() int {
	if time.Since(p.throttledUntil) < throttleMemory {
		return 1
	}
	return maxRequests
}

func (p *pipe) run() {
	batches := map[topicPartition]*batch{}
	for {
		// An answer wakes the writers, they wake their senders, and those wake the writers again. Letting each of
		// these run first puts all partitions in the next request. It costs nothing if none is ready to run.
		for range 3 {
			runtime.Gosched()
		}
		if wait := p.throttle(0); wait > 0 {
			retry.Sleep(p.sink.life, wait)
		}
		if !p.take(batches) {
			return
		}
		p.produce(batches)
	}
}

// throttle notes how long the broker has asked for quiet, and returns what is left of that time.
func (p *pipe) throttle(asked time.Duration) time.Duration {
	if asked > 0 {
		p.warning.Do(func() {
			p.sink.log.Warn("kafka: the broker is throttling sends to enforce a quota", "broker", p.id, "wait", asked)
		})
	}
	p.sink.mu.Lock()
	defer p.sink.mu.Unlock()
	if asked > 0 {
		p.throttledUntil = time.Now().Add(asked)
	}
	return time.Until(p.throttledUntil)
}

// take moves one request's worth into the empty batches. If it takes none, the goroutine's turn is over.
func (p *pipe) take(batches map[topicPartition]*batch) bool {
	p.sink.mu.Lock()
	defer p.sink.mu.Unlock()
	size, full := 0, maxRequestBytes
	if p.requests > p.requestLimit() {
		full = 0
	}
	p.waiting = slices.DeleteFunc(p.waiting, func(b *batch) bool {
		// Two Producers may each have a batch for a partition, and a request has room for one.
		if size >= full || batches[b.topicPartition] != nil {
			return false
		}
		batches[b.topicPartition] = b
		size += len(b.records)
		return true
	})
	p.bytes -= size
	if len(batches) == 0 {
		p.requests--
	}
	return len(batches) > 0
}

// produceRequest notes that it was encoded, which franz-go does only once it has a connection to write it to.
type produceRequest struct {
	kmsg.ProduceRequest
	sent atomic.Bool
}

func (r *produceRequest) AppendTo(dst []byte) []byte {
	r.sent.Store(true)
	return r.ProduceRequest.AppendTo(dst)
}

// produce sends the batches, gives each its result, and leaves the map empty.
func (p *pipe) produce(batches map[topicPartition]*batch) {
	req := new(produceRequest)
	req.Acks, req.TimeoutMillis = allReplicas, int32(replicationWait.Milliseconds())
	for _, b := range batches {
		i := slices.IndexFunc(req.Topics, func(t kmsg.ProduceRequestTopic) bool { return t.Topic == b.topic && t.TopicID == b.topicID })
		if i < 0 {
			i, req.Topics = len(req.Topics), append(req.Topics, kmsg.ProduceRequestTopic{Topic: b.topic, TopicID: b.topicID})
		}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions, kmsg.ProduceRequestTopicPartition{Partition: b.partition, Records: b.records})
	}
	answer, err := p.sink.client.Broker(p.id).Request(p.sink.life, req)
	if resp, ok := answer.(*kmsg.ProduceResponse); ok {
		p.throttle(time.Duration(resp.ThrottleMillis) * time.Millisecond)
		settle(batches, req.Topics, resp)
	} else if p.throttle(0) > -client.Timeout {
		err = fmt.Errorf("the broker is throttling sends to enforce a quota: %w", err)
	}
	for _, b := range batches {
		b.result <- result{cmp.Or(err, client.ErrNoAnswer), req.sent.Load()}
	}
	clear(batches)
}

// settle gives their results to the batches that resp mentions, and removes them.
func settle(batches map[topicPartition]*batch, asked []kmsg.ProduceRequestTopic, resp *kmsg.ProduceResponse) {
	for _, topic := range resp.Topics {
		if topic.Topic == "" { // later versions give only the id
			if i := slices.IndexFunc(asked, func(t kmsg.ProduceRequestTopic) bool { return t.TopicID == topic.TopicID }); i >= 0 {
				topic.Topic = asked[i].Topic
			}
		}
		for i := range topic.Partitions {
			tp := topicPartition{topic.Topic, topic.Partitions[i].Partition}
			if b := batches[tp]; b != nil {
				delete(batches, tp)
				b.result <- result{produceError(&topic.Partitions[i]), true}
			}
		}
	}
}

func produceError(answer *kmsg.ProduceResponseTopicPartition) error {
	err, detail := client.Code(answer.ErrorCode), answer.ErrorMessage
	if len(answer.ErrorRecords) > 0 {
		detail = cmp.Or(answer.ErrorRecords[0].ErrorMessage, detail)
	}
	if err != nil && detail != nil {
		return fmt.Errorf("%w (%s)", err, *detail)
	}
	return err
}
