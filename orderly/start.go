package orderly

import "time"

// Start says where a group begins in a queue for which it has saved nothing. The zero Start is the oldest message.
type Start struct {
	newest bool
	at     time.Time
}

// StartNewest passes over the messages that exist when the group first runs.
func StartNewest() Start { return Start{newest: true} }

// StartAt begins at the first message that was stored at or after t.
func StartAt(t time.Time) Start { return Start{at: t} }

// Newest reports whether s is [StartNewest].
func (s Start) Newest() bool { return s.newest }

// Time returns the time that [StartAt] was given, or the zero time.
func (s Start) Time() time.Time { return s.at }
