// Package recent is a map that forgets the keys that were set longest ago.
package recent

// Map keeps at least the Limit most recently set keys, and at most twice as many. It holds them in two generations, so
// that forgetting is dropping a Go map, which also returns its memory.
type Map[K comparable, V any] struct {
	Limit        int
	newer, older map[K]V // a key in both is current in newer
}

// Get returns a key's value, if it is remembered.
func (m *Map[K, V]) Get(key K) (value V, ok bool) {
	if value, ok = m.newer[key]; !ok {
		value, ok = m.older[key]
	}
	return value, ok
}

// Set stores a value, and reports whether it called Age to make room.
func (m *Map[K, V]) Set(key K, value V) (aged bool) {
	if len(m.newer) >= m.Limit {
		if _, known := m.newer[key]; !known {
			m.Age()
			aged = true
		}
	}
	if m.newer == nil {
		m.newer = map[K]V{}
	}
	m.newer[key] = value
	return aged
}

// Delete forgets a key.
func (m *Map[K, V]) Delete(key K) {
	delete(m.newer, key)
	delete(m.older, key)
}

// Age forgets the keys that have not been set since the last call.
func (m *Map[K, V]) Age() { m.newer, m.older = nil, m.newer }

// Len counts the entries, some keys twice.
func (m *Map[K, V]) Len() int { return len(m.newer) + len(m.older) }
