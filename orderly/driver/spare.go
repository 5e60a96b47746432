package driver

import "sync"

// spares is shared by all queues, so that thousands of them need no slice each while they wait.
var spares sync.Pool

// Spare returns an empty slice to build [Fetched.Messages] in. Take it once there is something to add.
func Spare() []Message {
	if spare, ok := spares.Get().(*[]Message); ok {
		return *spare
	}
	return nil
}

// Recycle empties the slice and keeps it for [Spare].
func Recycle(msgs []Message) {
	if cap(msgs) > 0 {
		clear(msgs)
		spares.Put(new(msgs[:0]))
	}
}
