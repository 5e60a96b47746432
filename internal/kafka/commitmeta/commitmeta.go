// Package commitmeta reads and writes the text that the Source stores with each Kafka commit. docs/formats.md defines it.
//
// Text that cannot be read counts as none, which costs repeats and never a message.
package commitmeta

// Commit is one partition's saved progress. A message is finished if it is below Next or in Done, unless SetAside
// covers it.
type Commit struct {
	// Version is that of the text that was read: 0 for none, or for another client's.
	Version int

	// TopicID is the topic that the offsets belong to. Zero means unknown.
	TopicID [16]byte
	// FirstRun is zero if unknown.
	FirstRun FirstRun
	// Epochs lists the latest leader epochs under which the offsets below ReadTo were written, in rising order.
	Epochs []Epoch
	ReadTo int64

	Next     int64
	Done     []Span     // in rising order
	SetAside []SetAside // in rising order of From

	// Routing keeps order while the topic grows. It is opaque here.
	Routing []byte
	// Load lets the group's leader read the partition's load without a rebalance. It is opaque here.
	Load []byte
}

// FirstRun is what existed when the group first ran.
type FirstRun struct {
	// Partitions is how many this topic had; 0 if it came later.
	Partitions int32
	// Digest stands for all the topics and their partition counts. It is never 0.
	Digest uint32
}

// Epoch says that the offsets from From up to the next Epoch were written by the leader with this Number.
type Epoch struct {
	Number int32
	From   int64
}

// Span is the offsets from From up to, but not including, To.
type Span struct{ From, To int64 }

// SetAside says that every message whose key has this hash is unfinished from the offset From on. Count estimates how
// many of those lie below Next or in Done.
type SetAside struct {
	Hash  uint64
	From  int64
	Count int64
}

// The tags of version 2. A reader skips those that it does not know, so a new field must be safe to ignore.
const (
	tagTopicID = iota + 1
	tagFirstRun
	tagEpochs
	tagSetAside
	tagDone
	tagRouting
	tagLoad
)

const (
	prefix1 = "evenkeel1:"
	prefix2 = "evenkeel2:"
)

// Offset is the offset to commit: everything below it is finished.
func (c Commit) Offset() int64 {
	if len(c.SetAside) > 0 {
		return min(c.Next, c.SetAside[0].From)
	}
	return c.Next
}

// Unfinished estimates how many messages below the offset end are still to be handled.
func (c Commit) Unfinished(end int64) int64 {
	n := max(end-c.Next, 0)
	for _, span := range c.Done {
		n -= max(min(span.To, end)-span.From, 0)
	}
	for _, key := range c.SetAside {
		n += key.Count
	}
	return n
}
