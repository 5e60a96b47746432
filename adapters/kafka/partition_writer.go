package kafka

import (
	"context"
	"fmt"
	"math"
	"sync"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// partitionWriter numbers one Producer's batches for one partition, so that the broker stores each once and in turn.
type partitionWriter struct {
	sink *Sink
	topicPartition

	stamp      records.Stamp // of the next batch
	registered bool          // stamp has a producer id
	inDoubt    bool          // a batch with this stamp may be stored, or may yet be

	pipe   *pipe // nil when the leader must be found
	stale  bool  // the Sink's idea of the leader has failed
	parcel *parcel
}

func newPartitionWriter(sink *Sink, tp topicPartition) *partitionWriter {
	return &partitionWriter{sink: sink, topicPartition: tp, parcel: newParcel(tp)}
}

func (w *partitionWriter) write(ctx context.Context, batch driver.Batch) []driver.SinkError {
	if w.inDoubt && !batch.Again {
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
	if *buffer, err = records.Encode(*buffer, batch.Messages, w.stamp, w.sink.cfg.Compression); err != nil {
		return []driver.SinkError{{Err: fmt.Errorf("kafka: compressing: %w", err)}}
	}
	w.parcel.batch = *buffer
	w.pipe.send(w.parcel)
	select {
	case err = <-w.parcel.result:
		w.parcel.batch = nil
		batchBuffers.Put(buffer)
	case <-ctx.Done():
		err, w.parcel = ctx.Err(), newParcel(w.topicPartition) // the pipe still has the old one
	}
	if err == nil || wire.Is(err, kafkago.DuplicateSequenceNumber) {
		w.stamp.Sequence = (w.stamp.Sequence + int32(len(batch.Messages))) & math.MaxInt32
		w.inDoubt = false
		return nil
	}
	return []driver.SinkError{w.judge(fmt.Errorf("partition %s/%d: %w", w.topic, w.partition, err))}
}

func (w *partitionWriter) newEpoch() {
	w.registered = w.registered && w.stamp.Epoch < math.MaxInt16-1
	w.stamp.Epoch, w.stamp.Sequence, w.inDoubt = w.stamp.Epoch+1, 0, false
}

// prepare finds the leader and gets a producer id, if either is needed.
func (w *partitionWriter) prepare(ctx context.Context) (err error) {
	if w.pipe == nil || w.stale {
		if w.pipe, err = w.sink.pipeTo(ctx, w.topicPartition, w.stale); err != nil {
			return err
		}
		w.stale = false
	}
	if !w.registered {
		w.stamp, err = w.pipe.ids.take(ctx, w.topicPartition)
		w.registered = err == nil
	}
	return err
}

// judge says what a failed produce request means. Unless the broker is known to refuse before it appends, the batch is
// in doubt: even "not the leader" can come after the append.
func (w *partitionWriter) judge(err error) driver.SinkError {
	failure := w.sink.unwritten(err)
	switch {
	case wire.Is(err, kafkago.MessageSizeTooLarge, kafkago.RecordListTooLarge):
		failure.Err = fmt.Errorf("%w for the topic's max.message.bytes: %w", orderly.ErrTooLarge, failure.Err)
		failure.Remedy = driver.Split
	case wire.Is(err, kafkago.InvalidRecord, kafkago.InvalidMessage, kafkago.InvalidTimestamp):
		failure.Remedy = driver.Split
	case wire.Is(err, kafkago.UnknownProducerId, kafkago.InvalidProducerEpoch) && w.inDoubt:
		// The broker can no longer tell whether it has the batch, so another attempt might store it twice.
		failure.Remedy = driver.GiveUp
	case wire.Is(err, kafkago.UnknownProducerId, kafkago.InvalidProducerEpoch, kafkago.OutOfOrderSequenceNumber):
		// The broker has forgotten this writer's earlier batches, and does not have this one.
		w.newEpoch()
	case wire.Unsent(err), wire.Lasting(err), wire.Is(err, kafkago.NotEnoughReplicas):
		w.stale = true
	default:
		w.stale, w.inDoubt, failure.MaybeStored = true, true, true
	}
	return failure
}

var batchBuffers = sync.Pool{New: func() any { return new([]byte) }}
