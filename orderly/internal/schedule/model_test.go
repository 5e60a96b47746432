package schedule

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

type brokerKind int

const (
	likeKafka    brokerKind = iota // stores spans and asides, up to a size, and reads again
	likeRocketMQ                   // stores one offset, reads again, and may hide keys
	likeRabbitMQ                   // stores every ack
	brokerKinds
)

// modelQueue is one queue as a broker has it, and what its present owner has yet to do, as plain sets.
type modelQueue struct {
	id      int
	kind    brokerKind
	entries int // how many spans and asides the broker stores
	log     []driver.Message
	end     int64
	copies  map[int64]bool
	corrupt map[int64]error
	saved   driver.Progress

	q                      *Queue
	todo, running          map[int64]bool
	position               int64
	paused, draining       bool
	spoiled                bool // a failure or a pause excuses repeats after this owner's drain
	wantsFetch, wantsSave  bool
	wantsReread, rereading bool
	rereadFrom             int64
	saving                 *Checkpoint
}

func newModelQueue(random *rand.Rand, id int, kind brokerKind) *modelQueue {
	m := &modelQueue{
		id: id, kind: kind, entries: 1 + random.IntN(8),
		copies: map[int64]bool{}, corrupt: map[int64]error{},
	}
	keys := 1 + random.IntN(12)
	for range 20 + random.IntN(150) {
		m.end += int64(max(random.IntN(8)-5, 0)) // compaction leaves holes
		msg := driver.Message{Topic: "t", Value: make([]byte, random.IntN(40)), Origin: driver.Origin{Queue: id, Offset: m.end}}
		if key := min(random.IntN(keys), random.IntN(keys)); key != 5 {
			msg.Key = []byte(strconv.Itoa(key))
		}
		switch n := random.IntN(60); {
		case n == 0 && kind != likeKafka:
			m.copies[m.end] = true
		case n == 1 && len(msg.Key) > 0:
			m.corrupt[m.end] = errors.New("corrupt")
		}
		m.log = append(m.log, msg)
		m.end++
	}
	m.end += int64(random.IntN(3)) // a transaction's marker
	return m
}

func (m *modelQueue) fits(p driver.Progress) bool { return len(p.Done)+len(p.SetAside) <= m.entries }

// stored returns what the broker keeps of the progress.
func (m *modelQueue) stored(p driver.Progress) driver.Progress {
	switch {
	case m.kind == likeRocketMQ, m.kind == likeKafka && len(p.SetAside) > m.entries:
		return driver.Progress{Next: p.Oldest()}
	case m.kind == likeKafka && !m.fits(p):
		p.Done = p.Done[:m.entries-len(p.SetAside)]
	}
	return p
}

// unfinished reads the progress as driver.Progress defines it.
func (m *modelQueue) unfinished(p driver.Progress) map[int64]bool {
	open := map[int64]bool{}
	for _, msg := range m.log {
		offset := msg.Origin.Offset
		finished := offset < p.Next || slices.ContainsFunc(p.Done, func(s driver.Span) bool { return s.From <= offset && offset < s.To })
		setAside := slices.ContainsFunc(p.SetAside, func(a driver.SetAside) bool {
			return a.From <= offset && a.Hash == driver.KeyHash(msg.Key)
		})
		if (!finished || setAside) && !m.copies[offset] {
			open[offset] = true
		}
	}
	return open
}

// stretch reads up to n messages from the offset on.
func (m *modelQueue) stretch(from int64, n int) *Input {
	fetched := driver.Fetched{Next: m.end, Unreadable: map[int64]error{}}
	var copies []int64
	for _, msg := range m.log {
		offset := msg.Origin.Offset
		if offset < from {
			continue
		}
		if len(fetched.Messages) == n {
			fetched.Next = offset
			break
		}
		fetched.Messages = append(fetched.Messages, msg)
		if m.corrupt[offset] != nil {
			fetched.Unreadable[offset] = m.corrupt[offset]
		}
		if m.copies[offset] {
			copies = append(copies, offset)
		}
	}
	in := new(Input)
	in.Set(fetched)
	in.copies = copies
	return in
}

// mustPrecede reports whether the settings order two messages of the queue.
func (m *modelQueue) mustPrecede(cfg *Config, earlier, later *driver.Message) bool {
	keyless := len(earlier.Key) == 0 || len(later.Key) == 0
	switch {
	case cfg.Order == driver.Unordered, keyless && cfg.KeylessUnordered:
		return false
	case cfg.Order == driver.ByQueue, keyless && m.kind == likeRocketMQ:
		return true
	}
	return string(earlier.Key) == string(later.Key)
}

// superseded reports whether the log has a later message of the key.
func (m *modelQueue) superseded(msg *driver.Message) bool {
	return len(msg.Key) > 0 && slices.ContainsFunc(m.log, func(later driver.Message) bool {
		return later.Origin.Offset > msg.Origin.Offset && !m.copies[later.Origin.Offset] && string(later.Key) == string(msg.Key)
	})
}

func sorted(set map[int64]bool) []int64 { return slices.Sorted(maps.Keys(set)) }
