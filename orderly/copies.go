package orderly

import "hash/maphash"

// copyFilter recognises the second copy of a message that a producer's retry stored.
//
// Each feed has its own, which ends with the lease. A message that comes again under a new lease is a replay, and
// dropping part of a replay would make its key skip.
type copyFilter struct {
	seeds [2]maphash.Seed
	// A fingerprint is forgotten two generations after it was added.
	recent, older map[[2]uint64]struct{}
}

func newCopyFilter() copyFilter {
	return copyFilter{seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}}
}

// copiesRemembered is how many messages of each queue are remembered at least. A Producer writes nothing else to a
// queue until a retry is through, so a copy follows its original closely.
func copiesRemembered(queues int) int { return max(2048, (1<<16)/max(queues, 1)) }

// seen records the message, and reports whether that very message was recorded before. The content counts too,
// because another program may have put a message's headers on a new one.
func (f *copyFilter) seen(msg *Message, generation int) bool {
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
	if f.recent == nil {
		f.recent = map[[2]uint64]struct{}{}
	}
	f.recent[fingerprint] = struct{}{}
	return false
}
