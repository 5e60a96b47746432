package commitmeta

import (
	"encoding/base64"
	"encoding/binary"
)

// Encode returns the text to commit with c.Offset(), in at most limit bytes, and whether all of c is in it. What is left
// out is safe to leave out: spans from the highest down, or else all progress beyond the offset.
func (c Commit) Encode(limit int) (text string, whole bool) {
	room := base64.RawURLEncoding.DecodedLen(max(limit-len(prefix2), 0))
	data := c.appendIdentity(appendNumbers(nil, c.Offset()))
	if len(data) > room {
		return "", false
	}
	data, whole = c.appendProgress(data, room)
	return prefix2 + base64.RawURLEncoding.EncodeToString(data), whole
}

func (c Commit) appendIdentity(data []byte) []byte {
	if c.TopicID != [16]byte{} {
		data = appendField(data, tagTopicID, c.TopicID[:])
	}
	if c.FirstRun != (FirstRun{}) {
		data = appendField(data, tagFirstRun, appendNumbers(nil, int64(c.FirstRun.Partitions), int64(c.FirstRun.Digest)))
	}
	if len(c.Epochs) > 0 {
		field := appendNumbers(nil, c.ReadTo)
		for _, epoch := range c.Epochs {
			field = appendNumbers(field, int64(epoch.Number), c.ReadTo-epoch.From)
		}
		data = appendField(data, tagEpochs, field)
	}
	if len(c.Routing) > 0 {
		data = appendField(data, tagRouting, c.Routing)
	}
	if len(c.Load) > 0 {
		data = appendField(data, tagLoad, c.Load)
	}
	return data
}

func (c Commit) appendProgress(data []byte, room int) (_ []byte, whole bool) {
	if len(c.SetAside) > 0 {
		from := c.Offset()
		field := appendNumbers(nil, c.Next-from)
		for _, key := range c.SetAside {
			field = appendNumbers(binary.BigEndian.AppendUint64(field, key.Hash), key.From-from, max(key.Count, 0))
			from = key.From
		}
		longer := appendField(data, tagSetAside, field)
		if len(longer) > room {
			return data, false // the spans would pass for these keys' messages
		}
		data = longer
	}

	const fieldHeader = 1 + 3 // a tag and a length
	var field []byte
	end, spans := c.Next, 0
	for _, span := range c.Done {
		longer := appendNumbers(field, span.From-end, span.To-span.From)
		if len(data)+fieldHeader+len(longer) > room {
			break
		}
		field, end = longer, span.To
		spans++
	}
	if spans > 0 {
		data = appendField(data, tagDone, field)
	}
	return data, spans == len(c.Done)
}

func appendNumbers(data []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		data = binary.AppendUvarint(data, uint64(n))
	}
	return data
}

func appendField(data []byte, tag uint64, field []byte) []byte {
	return append(appendNumbers(binary.AppendUvarint(data, tag), int64(len(field))), field...)
}
