package kafka

import (
	"encoding/base64"
	"encoding/binary"
	"math"
	"strings"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// A commit's metadata lists the finished offsets beyond it: this prefix, then base64 of unsigned varints. The first is
// the committed offset, so that the list dies if a tool moves the offset and keeps the text. Then each span has its
// distance from the end of the one before, and its length.
const donePrefix = "evenkeel1:"

// encodeDone returns metadata of at most limit bytes, and whether all of p.Done is in it. It cuts from the highest
// offset down, so that what it keeps of a key is still a prefix.
func encodeDone(p driver.Progress, limit int) (metadata string, whole bool) {
	room := base64.RawURLEncoding.DecodedLen(max(limit-len(donePrefix), 0))
	data := binary.AppendUvarint(nil, uint64(p.Next))
	end, spans := p.Next, 0
	for _, span := range p.Done {
		longer := binary.AppendUvarint(binary.AppendUvarint(data, uint64(span.From-end)), uint64(span.To-span.From))
		if len(longer) > room {
			break
		}
		data, end = longer, span.To
		spans++
	}
	if spans > 0 {
		metadata = donePrefix + base64.RawURLEncoding.EncodeToString(data)
	}
	return metadata, spans == len(p.Done)
}

// decodeDone returns nil for anything that encodeDone did not write for this offset, which costs only repeats.
func decodeDone(next int64, metadata string) []driver.Span {
	text, ours := strings.CutPrefix(metadata, donePrefix)
	data, err := base64.RawURLEncoding.DecodeString(text)
	if !ours || err != nil {
		return nil
	}
	var edges []int64
	for edge := int64(0); len(data) > 0; {
		step, size := binary.Uvarint(data)
		if size <= 0 || step > uint64(math.MaxInt64-edge) || step == 0 && len(edges) > 0 {
			return nil
		}
		edge += int64(step)
		edges, data = append(edges, edge), data[size:]
	}
	if len(edges)%2 == 0 || edges[0] != next {
		return nil
	}
	var done []driver.Span
	for i := 1; i < len(edges); i += 2 {
		done = append(done, driver.Span{From: edges[i], To: edges[i+1]})
	}
	return done
}
