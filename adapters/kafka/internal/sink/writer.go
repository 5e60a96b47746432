package sink

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// writer numbers one Producer's batches for one partition, so that the broker stores each once and in turn.
type writer struct {
	sink *Sink
	topicPartition
	topicID client.TopicID

	stamp      records.Stamp // of the next batch
	registered bool          // stamp has a producer id
	inDoubt    bool          // a batch with this stamp may be stored, or may yet be

	pipe  *pipe // nil when the leader must be found
	stale bool  // the Sink's idea of the leader has failed
	spare *batch
}

func (w *writer) write(ctx context.Context, next driver.Batch) []driver.SinkError {
	if w.inDoubt && !next.Again {
		// The batch in doubt was given up. A new epoch keeps this one from passing for its copy, and keeps that one
		// from landing after this.
		w.newEpoch()
	}
	if err := w.prepare(ctx); err != nil {
		w.stale = true
		return []driver.SinkError{w.sink.unwritten(err)}
	}
	buffer, _ := batchBuffers.Get().(*[]byte)
	var err error
	if *buffer, err = records.Encode(*buffer, next.Messages, w.stamp, w.sink.compression); err != nil {
		return []driver.SinkError{{Err: fmt.Errorf("kafka: compressing: %w", err)}}
	}
	outcome := w.send(ctx, buffer)
	if outcome.err == nil || client.Is(outcome.err, kafkago.DuplicateSequenceNumber) {
		w.stamp.Sequence = (w.stamp.Sequence + int32(len(next.Messages))) & math.MaxInt32
		w.inDoubt = false
		return nil
	}
	return []driver.SinkError{w.judge(fmt.Errorf("partition %s/%d: %w", w.topic, w.partition, outcome.err), outcome.sent)}
}

// send takes the buffer over.
func (w *writer) send(ctx context.Context, buffer *[]byte) result {
	b := w.spare
	if w.spare = nil; b == nil {
		b = &batch{topicPartition: w.topicPartition, result: make(chan result, 1)}
	}
	b.topicID, b.records = w.topicID, *buffer
	w.pipe.send(b)
	select {
	case outcome := <-b.result:
		b.records, w.spare = nil, b
		batchBuffers.Put(buffer)
		return outcome
	case <-ctx.Done():
		return result{ctx.Err(), !w.pipe.withdraw(b)}
	}
}

func (w *writer) newEpoch() {
	w.registered = w.registered && w.stamp.Epoch < math.MaxInt16-1
	w.stamp.Epoch, w.stamp.Sequence, w.inDoubt = w.stamp.Epoch+1, 0, false
}

func (w *writer) findLeader(ctx context.Context) error {
	if w.stale || w.sink.metadata.Topic(w.topic).Partitions == nil {
		if err := w.sink.lookUp(ctx, w.topic); err != nil {
			return err
		}
	}
	topic := w.sink.metadata.Topic(w.topic)
	if int(w.partition) >= len(topic.Partitions) {
		return fmt.Errorf("topic %q now has %d partitions, and so no partition %d", w.topic, len(topic.Partitions), w.partition)
	}
	leader := topic.Partitions[w.partition].Leader
	if leader < 0 {
		return fmt.Errorf("partition %s/%d has no leader", w.topic, w.partition)
	}
	if topic.ID != w.topicID && w.registered {
		w.newEpoch() // a new topic knows nothing of the old one's sequence numbers
	}
	w.pipe, w.topicID, w.stale = w.sink.pipeTo(leader), topic.ID, false
	return nil
}

// prepare finds the leader and gets a producer id, if either is needed.
func (w *writer) prepare(ctx context.Context) (err error) {
	if w.pipe == nil || w.stale {
		if err := w.findLeader(ctx); err != nil {
			return err
		}
	}
	if !w.registered {
		w.stamp, err = w.pipe.ids.take(ctx, w.topicPartition)
		w.registered = err == nil
	}
	return err
}

// judge says what a failed produce request means. Unless the broker is known to refuse before it appends, the batch is
// in doubt: even "not the leader" can come after the append.
func (w *writer) judge(err error, sent bool) driver.SinkError {
	failure := w.sink.unwritten(err)
	switch {
	case client.Is(err, kafkago.MessageSizeTooLarge, kafkago.RecordListTooLarge):
		failure.Err = fmt.Errorf("%w for the topic's max.message.bytes: %w", orderly.ErrTooLarge, failure.Err)
		failure.Remedy = driver.Split
	case client.Is(err, kafkago.InvalidRecord, kafkago.InvalidMessage, kafkago.InvalidTimestamp):
		failure.Remedy = driver.Split
	case client.Is(err, kafkago.UnknownProducerId, kafkago.InvalidProducerEpoch) && w.inDoubt:
		// The broker can no longer tell whether it has the batch, so another attempt might store it twice.
		failure.Remedy = driver.GiveUp
	case client.Is(err, kafkago.UnknownProducerId, kafkago.InvalidProducerEpoch, kafkago.OutOfOrderSequenceNumber):
		// The broker has forgotten this writer's earlier batches, and does not have this one.
		w.newEpoch()
	case !sent, client.Lasting(err) && !errors.Is(err, kgo.ErrClientClosed), client.Is(err, kafkago.NotEnoughReplicas, kafkago.UnknownTopicID):
		w.stale = true
	default:
		w.stale, w.inDoubt, failure.MaybeStored = true, true, true
	}
	return failure
}

var batchBuffers = sync.Pool{New: func() any { return new([]byte) }}
