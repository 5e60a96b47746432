package dedup

import "github.com/evenkeel/evenkeel/internal/flap"

// ref locates an entry in a table. The zero ref is none.
type ref int32

// entry is a key that is pending, running or both.
type entry[K comparable, V any] struct {
	value V // first, because a trailing field of size zero is padded
	key   K
	wait  flap.Wait
	next  ref // in the line, or among the free entries

	pending  bool // value is undelivered, and the entry is in exactly one of the schedule's line, heaps and parked
	running  bool // a worker has an earlier value
	reverted bool // value equals the one that was, or is being, delivered
}

const chunkSize = 128

// table stores entries in chunks and reuses them, so that a key costs no allocation and few bytes.
type table[K comparable, V any] struct {
	index  map[K]ref
	chunks []*[chunkSize]entry[K, V]
	last   ref // the highest ever handed out
	free   ref
	peak   int // most keys since the last look at whether to compact
}

func (t *table[K, V]) at(r ref) *entry[K, V] {
	return &t.chunks[uint32(r)/chunkSize][uint32(r)%chunkSize]
}

func (t *table[K, V]) insert(key K) ref {
	r := t.free
	if r != 0 {
		t.free = t.at(r).next
	} else {
		t.last++
		r = t.last
		if int(r/chunkSize) == len(t.chunks) {
			t.chunks = append(t.chunks, new([chunkSize]entry[K, V]))
		}
	}
	e := t.at(r)
	e.key, e.next = key, 0
	t.index[key] = r
	t.peak = max(t.peak, len(t.index))
	return r
}

func (t *table[K, V]) remove(r ref) {
	e := t.at(r)
	delete(t.index, e.key)
	*e = entry[K, V]{next: t.free}
	t.free = r
}

// large reports whether compacting could ever return memory worth having.
func (t *table[K, V]) large() bool { return len(t.chunks) > 4 }

// compact moves the entries to storage of their own size, since a Go map never shrinks. The result maps old refs to new.
func (t *table[K, V]) compact() (moved func(ref) ref) {
	old := *t
	*t = table[K, V]{index: make(map[K]ref, len(old.index))}
	for key := range old.index {
		t.insert(key)
	}
	moved = func(r ref) ref {
		if r == 0 {
			return 0
		}
		return t.index[old.at(r).key]
	}
	for key, r := range old.index {
		e := t.at(t.index[key])
		*e = *old.at(r)
		e.next = moved(e.next)
	}
	return moved
}
