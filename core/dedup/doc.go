// Package dedup is a queue that merges repeated events per key and holds back keys that flap.
//
// It guarantees:
//   - The last value of every key is delivered, also after [Queue.Close]. Nothing is dropped for want of room.
//   - Of the keys that are due, the one that changed first goes first. A repeat keeps its key's place.
//   - A key is never with two workers. One that is added while it is being handled runs once more.
//   - A key that never stops changing is still delivered: every wait has a bound.
//   - A failed delivery is retried with back-off, with the newest value, until it succeeds.
//
// Values between a key's first and last may never be seen. The queue lives in memory, so a crash loses what is pending;
// package orderly's latest-only mode applies the same timing to messages that a broker keeps.
//
// A key's state is released when it is delivered. While Run is under way, the memory that a burst took is returned within
// 30 s. Damping penalties are kept for at least the Config.Capacity most recently changed keys, and for at most twice as
// many; a key that has been forgotten counts as calm.
package dedup
