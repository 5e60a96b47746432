// Package growth decides when a queue must wait for the others, so that keys keep their order while a topic's queue
// count changes. It has no lock, clock or I/O.
//
// # The clock
//
// The sum of a topic's end offsets only rises, so it is a clock. A Producer reads it when it starts, and when it changes
// its count with no write under way. It then puts that reading and its count in a [Mark] on what it writes.
//
// Whatever must come before a marked message was stored before the reading was taken. So another queue holds no more of
// that once it is finished up to either of these:
//
//   - the end that it had when the mark was met
//   - a mark of its own with the same or a later reading, since that was stored after everything that must come first
//
// Of the queues that wait, the one with the earliest reading therefore waits for none of the rest: there is no deadlock.
//
// A Producer that starts while a broker is down has no reading. A queue waits at its marks only until the others have
// reached their end or wait themselves, and they count as no reading for the others.
//
// # When to wait at all
//
// Only if the mark's Producer knows of a change, or there are signs of a lower count. Each queue's owner saves a [Routing] with its progress, which says what
// counts it has read. The signs of a change outlast the last mark of the old count by [Overlap], because another
// Producer may still be using it further on, where nobody has read yet.
package growth
