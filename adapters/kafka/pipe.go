package kafka

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
)

const (
	// A broker spends more on a request than on a small batch, so batches that are ready while a request is under way
	// share the next. They get one of their own if they add up to worthARequest, or have waited for overtakeAfter.
	worthARequest   = 64 << 10
	overtakeAfter   = 5 * time.Millisecond
	maxRequests     = 4
	maxRequestBytes = 8 << 20
	// replicationWait is how long a leader waits for its followers.
	replicationWait = 10 * time.Second
	allReplicas     = -1
)

// parcel is one partition's batch on its way to the leader.
type parcel struct {
	topicPartition
	batch  []byte
	result chan error
}

func newParcel(tp topicPartition) *parcel {
	return &parcel{topicPartition: tp, result: make(chan error, 1)}
}

// pipe carries the batches of all partitions that one broker leads.
type pipe struct {
	sink    *Sink
	address string
	ids     *producerIDs

	// The Sink's lock guards these.
	waiting  []*parcel
	bytes    int // in waiting
	requests int
	overtake *time.Timer // set while waiting ones have no request of their own coming
}

// send queues the parcel, whose result channel then gets exactly one value.
func (p *pipe) send(parcel *parcel) {
	s := p.sink
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		parcel.result <- wire.ErrClosed
		return
	}
	p.waiting = append(p.waiting, parcel)
	p.bytes += len(parcel.batch)
	if p.requests == 0 || p.bytes >= worthARequest {
		p.startRequest()
	} else {
		p.armOvertake()
	}
}

// armOvertake needs the Sink's lock.
func (p *pipe) armOvertake() {
	if p.overtake != nil {
		return
	}
	p.overtake = time.AfterFunc(overtakeAfter, func() {
		p.sink.mu.Lock()
		defer p.sink.mu.Unlock()
		if len(p.waiting) > 0 && p.sink.life.Err() == nil {
			p.startRequest()
		}
	})
}

// startRequest needs the Sink's lock.
func (p *pipe) startRequest() {
	if p.requests < maxRequests {
		p.requests++
		p.sink.goroutines.Go(p.run)
	}
}

func (p *pipe) run() {
	load := map[topicPartition]*parcel{}
	for {
		// An answer wakes the writers, they wake their senders, and those wake the writers again. Letting each of
		// these run first puts all partitions in the next request. It costs nothing if none is ready to run.
		for range 3 {
			runtime.Gosched()
		}
		if !p.take(load) {
			return
		}
		p.produce(load)
	}
}

// take moves one request's worth of parcels into the empty load. If there are none, the goroutine's turn is over.
func (p *pipe) take(load map[topicPartition]*parcel) bool {
	p.sink.mu.Lock()
	defer p.sink.mu.Unlock()
	size := 0
	p.waiting = slices.DeleteFunc(p.waiting, func(parcel *parcel) bool {
		// Two Producers may each have a batch for a partition, and a request has room for one.
		if size >= maxRequestBytes || load[parcel.topicPartition] != nil {
			return false
		}
		load[parcel.topicPartition] = parcel
		size += len(parcel.batch)
		return true
	})
	p.bytes -= size
	if p.overtake != nil {
		p.overtake.Stop()
		p.overtake = nil
	}
	if len(p.waiting) > 0 {
		p.armOvertake()
	}
	if len(load) == 0 {
		p.requests--
	}
	return len(load) > 0
}

// produce sends the load, gives each parcel its result, and leaves the load empty.
func (p *pipe) produce(load map[topicPartition]*parcel) {
	req := kmsg.ProduceRequest{Version: 8, Acks: allReplicas, TimeoutMillis: int32(replicationWait.Milliseconds())}
	topics := map[string]int{}
	for _, parcel := range load {
		i, listed := topics[parcel.topic]
		if !listed {
			i, topics[parcel.topic] = len(req.Topics), len(req.Topics)
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: parcel.topic})
		}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions,
			kmsg.ProduceRequestTopicPartition{Partition: parcel.partition, Records: parcel.batch})
	}
	var resp kmsg.ProduceResponse
	err := p.sink.client.Do(p.sink.life, p.address, &req, &resp, replicationWait, nil)
	if err != nil {
		resp.Topics = nil
	}
	for _, topic := range resp.Topics {
		for i := range topic.Partitions {
			tp := topicPartition{topic.Topic, topic.Partitions[i].Partition}
			if parcel := load[tp]; parcel != nil {
				delete(load, tp)
				parcel.result <- produceError(&topic.Partitions[i])
			}
		}
	}
	for _, parcel := range load {
		parcel.result <- cmp.Or(err, errNoAnswer)
	}
	clear(load)
}

func produceError(answer *kmsg.ProduceResponseTopicPartition) error {
	err, detail := wire.Code(answer.ErrorCode), answer.ErrorMessage
	if len(answer.ErrorRecords) > 0 {
		detail = cmp.Or(answer.ErrorRecords[0].ErrorMessage, detail)
	}
	if err != nil && detail != nil {
		return fmt.Errorf("%w (%s)", err, *detail)
	}
	return err
}
