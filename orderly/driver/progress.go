package driver

import "github.com/cespare/xxhash/v2"

// Progress says which messages of a queue need no more handling: those below Next or in Done, unless SetAside covers
// them. What it holds of a key is a prefix of that key, and stays one if spans are dropped from the highest down. So
// acks must go out from the lowest up. In latest-only mode it may also hold superseded messages, but not a key's newest.
type Progress struct {
	// Next is where [Lease.Fetch] resumes.
	Next int64
	// Done lists spans beyond Next, in rising order.
	Done []Span
	// SetAside lists the keys that lag behind, in rising order of From. It is empty unless the lease has Fits. A
	// source must store all of it, or else store nothing but Oldest.
	SetAside []SetAside
	// Routing is for the owners of the topic's other queues to read; see [Peers]. It is opaque, and at most
	// [MaxRouting] bytes. A source with a [Log] stores it whatever else it drops.
	Routing []byte
}

// Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// SetAside says that every message whose key has this [KeyHash] is unfinished, from the offset From on.
type SetAside struct {
	Hash uint64
	From int64
	// Count estimates how many of those lie below Next or in Done. It serves only to show lag.
	Count int64
}

// Oldest returns the offset below which everything is finished, where a client that knows nothing else must resume.
func (p Progress) Oldest() int64 {
	if len(p.SetAside) > 0 {
		return min(p.Next, p.SetAside[0].From)
	}
	return p.Next
}

// KeyHash is XXH64 with seed 0. Progress stores it, so it never changes.
func KeyHash(key []byte) uint64 { return xxhash.Sum64(key) }
