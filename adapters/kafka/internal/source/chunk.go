package source

import (
	"math/bits"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
)

// chunk is one partition's part of one answer.
type chunk struct {
	buffer  []byte
	batches []byte // those in buffer that have not been read to their end
	aborted []records.Aborted
	end     int64
}

// chunkBuffers holds *[]byte by the power of two that their capacity rounds up to, so that none is half empty.
var chunkBuffers [bits.UintSize]sync.Pool

func poolFor(size int) *sync.Pool { return &chunkBuffers[bits.Len(uint(max(size-1, 0)))] }

// newChunk returns nil if the answer has no batches. It copies them, or a partition that is stuck would keep the whole
// answer alive.
func newChunk(answer *kmsg.FetchResponseTopicPartition) *chunk {
	size := len(answer.RecordBatches)
	if size == 0 {
		return nil
	}
	var buffer []byte
	if pooled, ok := poolFor(size).Get().(*[]byte); ok && size <= cap(*pooled) {
		buffer = (*pooled)[:0]
	}
	buffer = append(buffer, answer.RecordBatches...)
	return &chunk{buffer: buffer, batches: buffer, aborted: answer.AbortedTransactions}
}

func (c *chunk) recycle() { poolFor(cap(c.buffer)).Put(new(c.buffer)) }
