// Package traffic makes numbered messages, times their sending and their handling, and checks each key's order.
package traffic

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/evenkeel/evenkeel/orderly"
)

// A value starts with its number within its key and the key's own number. The rest is text.
const (
	seqAt, keyAt, textAt = 0, 4, 8
	largestValue         = 1 << 20
)

// Seq returns a value's number within its key, which starts at 1.
func Seq(value []byte) uint32 { return binary.BigEndian.Uint32(value[seqAt:]) }

// Key returns the number of a value's key.
func Key(value []byte) uint32 { return binary.BigEndian.Uint32(value[keyAt:]) }

// text is JSON with random numbers, so that it compresses as events do.
var text = sync.OnceValue(func() (text []byte) {
	for random := rand.New(rand.NewPCG(1, 2)); len(text) < 2*largestValue; {
		text = fmt.Appendf(text, `{"order":%d,"customer":"%x","cents":%d,"state":"paid"}`, random.Uint32(), random.Uint32(), random.IntN(100_000))
	}
	return text
})

// Backlog is a topic and what it holds.
type Backlog struct {
	Topic string
	// Ignored is how many of the first keys a run does not wait for.
	Ignored uint32

	size int
	text []byte
	// These have each key's last number: of all that was sent, and of what Forget has written off.
	sent, forgotten []uint32
}

// New returns an empty backlog, whose values will have from 8 bytes to 1 MiB.
func New(topic string, keys, size int) *Backlog {
	return &Backlog{Topic: topic, size: size, text: text(), sent: make([]uint32, keys), forgotten: make([]uint32, keys)}
}

// Next returns the key's next message. Calls for different keys may overlap.
func (l *Backlog) Next(key int) orderly.Message {
	const longestKey = 12
	l.sent[key]++
	seq := l.sent[key]
	both := make([]byte, l.size, l.size+longestKey)
	binary.BigEndian.PutUint32(both[seqAt:], seq)
	binary.BigEndian.PutUint32(both[keyAt:], uint32(key))
	copy(both[textAt:], l.text[(key+int(seq))*l.size%largestValue:])
	return orderly.Message{Topic: l.Topic, Key: strconv.AppendInt(append(both[l.size:], "key-"...), int64(key), 10), Value: slices.Clip(both)}
}

// Forget has later runs skip what was sent so far, as they must where reading removes messages.
func (l *Backlog) Forget() { copy(l.forgotten, l.sent) }
