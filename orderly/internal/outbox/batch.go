package outbox

import (
	"bytes"
	"slices"
	"sync"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// batch is a run of accepted messages. They lie apart from their entries, so that they are written without a copy.
type batch[R any] struct {
	msgs    []driver.Message
	entries []entry[R]
	bytes   int
	// chunk is where small keys and values are copied to. It is only appended to, so they may outlive the batch.
	chunk []byte
}

// entry is what is kept about a message.
type entry[R any] struct {
	receipt R
	size    int
	// async says that a failure pauses the key, and inDoubt that some attempt may have stored the message.
	async, inDoubt bool
}

func (b *batch[R]) add(msg *driver.Message, e *entry[R]) {
	b.msgs, b.entries = append(b.msgs, *msg), append(b.entries, *e)
	b.bytes += e.size
}

// clone copies data.
func (b *batch[R]) clone(data []byte) []byte {
	const smallestChunk, largestChunk = 512, 16 << 10
	if len(data) == 0 || len(data) > largestChunk/8 {
		return bytes.Clone(data) // keeps nil and empty apart, as Kafka does
	}
	if len(data) > cap(b.chunk)-len(b.chunk) {
		// With thousands of queues most batches are small, and each has a chunk.
		b.chunk = make([]byte, 0, min(max(b.bytes, 2*len(data), smallestChunk), largestChunk))
	}
	start := len(b.chunk)
	b.chunk = append(b.chunk, data...)
	return slices.Clip(b.chunk[start:])
}

// retain asks keep about each message in turn, and drops those that it refuses.
func (b *batch[R]) retain(keep func(index int, msg *driver.Message, e *entry[R]) bool) {
	kept := 0
	for i := range b.msgs {
		if !keep(i, &b.msgs[i], &b.entries[i]) {
			b.bytes -= b.entries[i].size
			continue
		}
		if kept < i {
			b.msgs[kept], b.entries[kept] = b.msgs[i], b.entries[i]
		}
		kept++
	}
	b.msgs, b.entries = slices.Delete(b.msgs, kept, len(b.msgs)), slices.Delete(b.entries, kept, len(b.entries))
}

// takeFront moves the messages at the indexes, which rise, to the end of into. Its cost does not depend on what lies
// beyond the last of them.
func (b *batch[R]) takeFront(indexes []int, into *batch[R]) {
	for _, i := range indexes {
		into.add(&b.msgs[i], &b.entries[i])
		b.bytes -= b.entries[i].size
	}
	// What was passed over moves up against the rest.
	taken := len(indexes)
	for from, gap := indexes[taken-1], 0; from >= 0; from-- {
		if gap < taken && from == indexes[taken-1-gap] {
			gap++
		} else {
			b.msgs[from+gap], b.entries[from+gap] = b.msgs[from], b.entries[from]
		}
	}
	clear(b.msgs[:taken])
	clear(b.entries[:taken])
	b.msgs, b.entries = b.msgs[taken:], b.entries[taken:]
}

// batchPool lets busy queues reuse their memory, and idle ones keep none.
type batchPool[R any] struct{ pool sync.Pool }

func (p *batchPool[R]) get() *batch[R] {
	if b, ok := p.pool.Get().(*batch[R]); ok {
		return b
	}
	return new(batch[R])
}

func (p *batchPool[R]) put(b *batch[R]) {
	clear(b.msgs)
	clear(b.entries)
	b.msgs, b.entries, b.bytes = b.msgs[:0], b.entries[:0], 0
	p.pool.Put(b)
}
