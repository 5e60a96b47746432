package source

import (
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

// leastPooled is the least that is worth a buffer from the pool.
const leastPooled = 64 << 10

var chunkBuffers sync.Pool // of *[]byte

// newChunk returns nil if the answer has no batches. It copies them, or a partition that is stuck would keep the whole
// answer alive.
func newChunk(answer *kmsg.FetchResponseTopicPartition) *chunk {
	size := len(answer.RecordBatches)
	if size == 0 {
		return nil
	}
	var buffer []byte
	if size >= leastPooled {
		if pooled, ok := chunkBuffers.Get().(*[]byte); ok && size <= cap(*pooled) && cap(*pooled) <= 2*size {
			buffer = (*pooled)[:0]
		}
	}
	buffer = append(buffer, answer.RecordBatches...)
	return &chunk{buffer: buffer, batches: buffer, aborted: answer.AbortedTransactions}
}

func (c *chunk) recycle() {
	if cap(c.buffer) >= leastPooled {
		chunkBuffers.Put(new(c.buffer))
	}
}
