package commitmeta

import (
	"encoding/base64"
	"encoding/binary"
	"math"
	"strings"
)

// Decode reads a commit. Text that was not written for this offset, as after a tool has moved it, gives only Next.
func Decode(offset int64, text string) Commit {
	plain := Commit{Next: offset}
	c := plain
	switch {
	case strings.HasPrefix(text, prefix1):
		c.Version = 1
	case strings.HasPrefix(text, prefix2):
		c.Version = 2
	default:
		return plain
	}
	data, err := base64.RawURLEncoding.DecodeString(text[len(prefix2):])
	r := reader{data: data}
	if err != nil || r.number(math.MaxInt64) != offset {
		return plain
	}
	if c.Version == 1 {
		c.readDone(&r)
	} else {
		c.readFields(&r)
	}
	if r.failed || c.Offset() != offset {
		return plain
	}
	return c
}

func (c *Commit) readFields(r *reader) {
	for r.more() {
		tag := uint64(r.number(math.MaxInt64))
		field := reader{data: r.take(r.number(math.MaxInt64))}
		switch tag {
		case tagTopicID:
			copy(c.TopicID[:], field.take(int64(len(c.TopicID))))
		case tagFirstRun:
			c.FirstRun = FirstRun{int32(field.number(math.MaxInt32)), uint32(field.number(math.MaxUint32))}
		case tagEpochs:
			c.readEpochs(&field)
		case tagSetAside:
			field.require(c.Done == nil && c.SetAside == nil) // spans count from Next, which this field moves
			c.readSetAside(&field)
		case tagDone:
			field.require(c.Done == nil)
			c.readDone(&field)
		case tagLoad:
			c.Load = append([]byte(nil), field.data...)
		case tagRouting:
			c.Routing = append([]byte(nil), field.data...)
		}
		r.require(!field.failed)
	}
}

func (c *Commit) readEpochs(r *reader) {
	c.ReadTo, c.Epochs = r.number(math.MaxInt64), nil
	for last := (Epoch{-1, -1}); r.more(); {
		epoch := Epoch{int32(r.number(math.MaxInt32)), c.ReadTo - r.number(c.ReadTo)}
		r.require(epoch.Number > last.Number && epoch.From > last.From)
		c.Epochs, last = append(c.Epochs, epoch), epoch
	}
	r.require(len(c.Epochs) > 0)
}

func (c *Commit) readSetAside(r *reader) {
	from := c.Next
	c.Next = r.after(from)
	for r.more() {
		var hash [8]byte
		copy(hash[:], r.take(int64(len(hash))))
		from = r.after(from)
		c.SetAside = append(c.SetAside, SetAside{binary.BigEndian.Uint64(hash[:]), from, r.number(math.MaxInt64)})
	}
}

func (c *Commit) readDone(r *reader) {
	for end := c.Next; r.more(); {
		from := r.after(end)
		to := r.after(from)
		r.require(end < from && from < to)
		c.Done, end = append(c.Done, Span{from, to}), to
	}
}

// reader yields zero values once it has failed, so callers check only at the end.
type reader struct {
	data   []byte
	failed bool
}

func (r *reader) more() bool { return len(r.data) > 0 }

func (r *reader) require(ok bool) bool {
	if !ok {
		*r = reader{failed: true}
	}
	return ok
}

func (r *reader) number(most int64) int64 {
	n, size := binary.Uvarint(r.data)
	if !r.require(size > 0 && n <= uint64(most)) {
		return 0
	}
	r.data = r.data[size:]
	return int64(n)
}

// after reads an offset that is stored as its distance from base.
func (r *reader) after(base int64) int64 { return base + r.number(math.MaxInt64-base) }

func (r *reader) take(size int64) []byte {
	if !r.require(size <= int64(len(r.data))) {
		return nil
	}
	taken := r.data[:size]
	r.data = r.data[size:]
	return taken
}
