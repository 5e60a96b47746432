package schedule

import (
	"hash/maphash"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Input is a stretch of a queue, hashed ahead so that the scheduler's caller need not do that under its lock.
type Input struct {
	driver.Fetched
	hashes []uint64 // of each message's key
	copies []int64  // the offsets of the messages that were read before
}

// Set replaces the input's content.
func (in *Input) Set(fetched driver.Fetched) {
	in.Fetched, in.hashes, in.copies = fetched, in.hashes[:0], in.copies[:0]
	for i := range fetched.Messages {
		in.hashes = append(in.hashes, driver.KeyHash(fetched.Messages[i].Key))
	}
}

// CopyFilter recognises the second copy of a message that a producer's retry stored. Its zero value is ready to use.
//
// Each lease has its own. A message that comes again under a new lease is a replay, and dropping part of a replay would
// make its key skip.
type CopyFilter struct {
	seeds [2]maphash.Seed
	// A fingerprint is forgotten two generations after it was added.
	recent, older map[[2]uint64]struct{}
}

// Mark notes which messages of the input are copies. The more queues the consumer has, the less each one remembers: a
// Producer writes nothing else to a queue until a retry is through, so a copy follows its original closely.
func (f *CopyFilter) Mark(in *Input, queues int) {
	generation := max(2048, (1<<16)/max(queues, 1))
	for i := range in.Messages {
		if msg := &in.Messages[i]; msg.ID != "" && f.seen(msg, generation) {
			in.copies = append(in.copies, msg.Origin.Offset)
		}
	}
}

// seen records the message, and reports whether that very message was recorded before. The content counts too,
// because another program may have put a message's headers on a new one.
func (f *CopyFilter) seen(msg *driver.Message, generation int) bool {
	if f.recent == nil {
		f.seeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}
		f.recent, f.older = map[[2]uint64]struct{}{}, map[[2]uint64]struct{}{}
	}
	fingerprint := [2]uint64{
		maphash.String(f.seeds[0], msg.ID) + 3*maphash.Bytes(f.seeds[0], msg.Key),
		maphash.String(f.seeds[1], msg.ID) + 3*maphash.Bytes(f.seeds[1], msg.Value),
	}
	if _, ok := f.recent[fingerprint]; ok {
		return true
	}
	if _, ok := f.older[fingerprint]; ok {
		return true
	}
	if len(f.recent) >= generation {
		f.recent, f.older = f.older, f.recent
		clear(f.recent)
	}
	f.recent[fingerprint] = struct{}{}
	return false
}
