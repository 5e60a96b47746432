package schedule

import "github.com/evenkeel/evenkeel/orderly/driver"

// ledger tracks the progress of a queue's main cursor. It lists only what is unfinished, so finished messages cost no
// memory however far they run ahead of a stuck one. Keys that are set aside count as finished here.
type ledger struct {
	items     list[item]
	read      int64         // messages read so far, which is the next seq
	position  int64         // every offset below it has been read
	inherited []driver.Span // what an earlier owner finished, less the spans that position has passed
	// passedInherited is set when position passes the last of those.
	passedInherited bool
}

// finishedBefore reports whether an earlier owner finished the offset, which is not below position.
func (l *ledger) finishedBefore(offset int64) bool {
	for _, span := range l.inherited {
		if offset < span.To {
			return offset >= span.From
		}
	}
	return false
}

// advance moves the position up to next.
func (l *ledger) advance(next int64) {
	l.position = max(l.position, next)
	for len(l.inherited) > 0 && l.inherited[0].To <= l.position {
		l.inherited = l.inherited[1:]
		l.passedInherited = len(l.inherited) == 0
	}
}

// pass records that a message has been read. It counts as finished unless it is among the items.
func (l *ledger) pass(offset int64) {
	l.read++
	l.advance(offset + 1)
}

// next returns the offset and the seq of the oldest unfinished message.
func (l *ledger) next() (offset, seq int64) {
	if first := l.items.front(); first != nil {
		return first.offset(), first.seq
	}
	return l.position, l.read
}

func (l *ledger) progress() driver.Progress {
	var p driver.Progress
	p.Next, _ = l.next()
	// The walk ends where all the rest is unfinished. Gaps are told by seq, so a hole in the offsets makes no span.
	rest := int64(l.items.len)
	for it := l.items.front(); it != nil && l.read-it.seq > rest; rest-- {
		later := it.link.next.element()
		nextSeq, nextOffset := l.read, l.position
		if later != nil {
			nextSeq, nextOffset = later.seq, later.offset()
		}
		if nextSeq > it.seq+1 {
			p.Done = append(p.Done, driver.Span{From: it.offset() + 1, To: nextOffset})
		}
		it = later
	}
	for _, span := range l.inherited {
		span.From = max(span.From, l.position)
		switch last := len(p.Done) - 1; {
		case span.From == p.Next:
			p.Next = span.To
		case last >= 0 && p.Done[last].To == span.From:
			p.Done[last].To = span.To
		default:
			p.Done = append(p.Done, span)
		}
	}
	return p
}
