package orderly

import "github.com/evenkeel/evenkeel/orderly/driver"

// ledger tracks one queue's progress. It lists only what is unfinished, so finished messages cost no memory however
// far they run ahead of a stuck one.
type ledger struct {
	first, last *item
	open        int64         // the length of that list
	read        int64         // messages read so far, which is the next seq
	position    int64         // every offset below it has been read
	inherited   []driver.Span // what an earlier owner finished, less the spans that position has passed
}

// finishedBefore reports whether the offset, which is not below position, needs no handling.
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
	}
}

// skip records a message that is finished as soon as it is read.
func (l *ledger) skip(offset int64) {
	l.read++
	l.advance(offset + 1)
}

func (l *ledger) add(it *item) {
	it.seq, it.earlier = l.read, l.last
	if l.last == nil {
		l.first = it
	} else {
		l.last.later = it
	}
	l.last = it
	l.open++
	l.skip(it.msg.Origin.Offset)
}

func (l *ledger) remove(it *item) {
	if it.earlier == nil {
		l.first = it.later
	} else {
		it.earlier.later = it.later
	}
	if it.later == nil {
		l.last = it.earlier
	} else {
		it.later.earlier = it.earlier
	}
	l.open--
}

// floor is how many messages lie below progress().Next.
func (l *ledger) floor() int64 {
	if l.first == nil {
		return l.read
	}
	return l.first.seq
}

func (l *ledger) progress() driver.Progress {
	p := driver.Progress{Next: l.position}
	if l.first != nil {
		p.Next = l.first.msg.Origin.Offset
	}
	// The walk ends where all the rest is unfinished. Gaps are told by seq, so a hole in the offsets makes no span.
	for it, rest := l.first, l.open; it != nil && l.read-it.seq > rest; it, rest = it.later, rest-1 {
		nextSeq, nextOffset := l.read, l.position
		if it.later != nil {
			nextSeq, nextOffset = it.later.seq, it.later.msg.Origin.Offset
		}
		if nextSeq > it.seq+1 {
			p.Done = append(p.Done, driver.Span{From: it.msg.Origin.Offset + 1, To: nextOffset})
		}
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
