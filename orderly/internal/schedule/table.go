package schedule

// keyTable finds keys by their id. A key is added and removed for nearly every message, and its id is a hash already, so
// a Go map would take a fifth of the scheduler's time.
type keyTable struct {
	buckets    []*key // a power of two, each a chain
	shift      uint8
	multiplier uint64
	len        int
}

func newKeyTable(seed uint64) keyTable {
	return keyTable{buckets: make([]*key, 1<<4), shift: 64 - 4, multiplier: seed | 1}
}

func (t *keyTable) bucket(id uint64) **key { return &t.buckets[id*t.multiplier>>t.shift] }

func (t *keyTable) find(id uint64) *key {
	k := *t.bucket(id)
	for k != nil && k.id != id {
		k = k.chained
	}
	return k
}

func (t *keyTable) add(k *key) {
	if t.len++; 4*t.len > len(t.buckets) {
		old := t.buckets
		t.buckets, t.shift = make([]*key, 2*len(old)), t.shift-1
		for _, moved := range old {
			for moved != nil {
				next := moved.chained
				t.chain(moved)
				moved = next
			}
		}
	}
	t.chain(k)
}

func (t *keyTable) chain(k *key) {
	first := t.bucket(k.id)
	k.chained, *first = *first, k
}

func (t *keyTable) remove(k *key) {
	at := t.bucket(k.id)
	for *at != k {
		at = &(*at).chained
	}
	*at = k.chained
	t.len--
}
