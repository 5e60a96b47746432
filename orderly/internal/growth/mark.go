package growth

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Overlap is the longest silence after which a Producer may still write with an old count.
const Overlap = 5 * time.Minute

// Mark says how a message was routed. docs/formats.md defines its text.
type Mark struct {
	Kind  Kind
	Count int
	// Clock is one more than the sum of the topic's end offsets. If they could not be read it is negative, and random.
	Clock int64
	// At is when the message was written, in Unix seconds. Only spans as long as Overlap are judged by it.
	At int64
	// Brokers is how many brokers the queues lie on. Only a declared mark has it.
	Brokers int
}

// Kind is what a mark's Producer knows of a change.
type Kind byte

// The kinds of mark.
const (
	Steady   Kind = 's' // nothing
	Switched Kind = 'c' // it has lately changed its count
	Declared Kind = 'd' // its user has said that the queues change
)

// Text returns the header's value.
func (m Mark) Text(topic string) []byte {
	text := append(make([]byte, 0, 32), '1', byte(m.Kind))
	for _, field := range []int64{int64(m.Count), m.Clock, m.At} {
		text = append(strconv.AppendInt(text, field, 36), '.')
	}
	if text = strconv.AppendInt(text, TopicCheck(topic), 36); m.Kind == Declared {
		text = strconv.AppendInt(append(text, '.'), int64(m.Brokers), 36)
	}
	return text
}

// TopicCheck tells a topic's own marks from those that another client has copied into it.
func TopicCheck(topic string) int64 {
	return int64(driver.KeyHash([]byte(strings.TrimSpace(topic))) & (1<<20 - 1))
}

// ParseMark reads a header's value. It reports false for one that is not a mark of the topic with this [TopicCheck].
func ParseMark(text []byte, check int64) (Mark, bool) {
	if len(text) < 2 || len(text) > 128 || text[0] != '1' {
		return Mark{}, false
	}
	var fields [5]int64
	present := len(fields)
	if Kind(text[1]) != Declared {
		present--
	}
	for i, rest := 0, text[2:]; i < present; i++ {
		var field []byte
		var err error
		field, rest, _ = bytes.Cut(rest, []byte("."))
		if fields[i], err = strconv.ParseInt(string(field), 36, 64); err != nil {
			return Mark{}, false
		}
	}
	m := Mark{Kind: Kind(text[1]), Count: int(fields[0]), Clock: fields[1], At: fields[2], Brokers: int(min(max(fields[4], 0), math.MaxInt32))}
	known := m.Kind == Steady || m.Kind == Switched || m.Kind == Declared
	return m, known && fields[0] > 0 && fields[0] <= math.MaxInt32 && m.Clock != 0 && m.At > 0 && fields[3] == check
}

// Strip takes every mark off the message, and returns the last one's text, or nil. It leaves the old headers as they are.
func Strip(msg *driver.Message) (text []byte) {
	for i, h := range slices.Backward(msg.Headers) {
		if h.Key != driver.MarkHeader {
			continue
		}
		if text == nil {
			text = h.Value
		}
		if msg.Headers = append(msg.Headers[:i:i], msg.Headers[i+1:]...); len(msg.Headers) == 0 {
			msg.Headers = nil
		}
	}
	return text
}

// Routing is what a queue's owner tells the owners of the others. docs/formats.md defines its bytes.
type Routing struct {
	// Read says that some message of the queue has been read, and Checked that some mark of it has been judged
	// against the other queues.
	Read, Checked bool
	// Count is the highest count that has been read, and At the time of its latest mark.
	Count int
	At    int64
	// Lower is the lowest other count, and LowerAt the time of the latest mark with any such. Both go back to 0 once the
	// queue is finished up to a mark that is Overlap later.
	Lower   int
	LowerAt int64
	// Clock is the latest reading of a mark that the queue is finished up to. Held says that it waits at one, with all
	// before it finished.
	Clock int64
	Held  bool
}

// IsNewsAfter reports whether r says more than saved does in what other queues may be waiting for.
func (r Routing) IsNewsAfter(saved Routing) bool {
	saved.At, saved.LowerAt, saved.Checked = r.At, r.LowerAt, r.Checked
	return r != saved
}

// lastBelow returns the time of the last mark that was read with a lower count than this, or 0.
func (r Routing) lastBelow(count int) int64 {
	switch {
	case r.Count < count:
		return max(r.At, r.LowerAt)
	case r.Lower < count:
		return r.LowerAt
	}
	return 0
}

const (
	flagChecked = 1 << iota
	flagHeld
)

// Bytes returns at most [driver.MaxRouting] bytes, and none for a queue that has not been read.
func (r Routing) Bytes() []byte {
	if !r.Read {
		return nil
	}
	data := append(make([]byte, 0, 24), 1, 0)
	if r.Checked {
		data[1] |= flagChecked
	}
	if r.Held {
		data[1] |= flagHeld
	}
	for _, field := range []int64{int64(r.Count), r.At, int64(r.Lower), r.LowerAt, r.Clock} {
		data = binary.AppendUvarint(data, uint64(field))
	}
	return data
}

// ParseRouting returns the zero Routing for data that it cannot read.
func ParseRouting(data []byte) Routing {
	if len(data) < 2 || data[0] != 1 {
		return Routing{}
	}
	var fields [5]int64
	for i, rest := 0, data[2:]; i < len(fields); i++ {
		field, size := binary.Uvarint(rest)
		if size <= 0 || field > math.MaxInt64 || (i == 0 || i == 2) && field > math.MaxInt32 {
			return Routing{}
		}
		fields[i], rest = int64(field), rest[size:]
	}
	return Routing{
		Read: true, Checked: data[1]&flagChecked != 0, Held: data[1]&flagHeld != 0,
		Count: int(fields[0]), At: fields[1], Lower: int(fields[2]), LowerAt: fields[3], Clock: fields[4],
	}
}
