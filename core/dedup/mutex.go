package dedup

import "sync"

// burstMutex is a mutex whose waiters stand back for a few microseconds before they queue. The queue holds its lock for
// less time than it takes to move the data between cores, so a core that keeps the lock for a burst of calls does more
// than two that take turns.
type burstMutex struct{ sync.Mutex }

func (m *burstMutex) Lock() {
	if !m.TryLock() {
		m.lockSlowly()
	}
}

func (m *burstMutex) lockSlowly() {
	const tries, idleLoops = 8, 8192
	for range tries {
		for range idleLoops { // waits without touching the lock's cache line; a sleep is far too long
		}
		if m.TryLock() {
			return
		}
	}
	m.Mutex.Lock()
}
