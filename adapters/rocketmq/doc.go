// Package rocketmq connects package orderly to Apache RocketMQ, and offers evenkeel's strategies and selectors to
// programs that use rocketmq-client-go.
//
// A [Sink] keeps each key on one queue even while a broker is down. A [Source] holds the broker's lock on each queue
// that it handles, so it can share a group with stock orderly consumers, and unlocks a queue as soon as it has
// drained it. Both have connections of their own, and change no setting of the stock client.
//
// Delivery is at least once. A broker keeps locks in memory and does not check them on a save, so a member that is
// cut off may still be in a handler when its successor starts.
//
// # Locks
//
// A lock is lost when its connection breaks, when the broker refuses it or is no longer the master, and after half of
// SourceConfig.LockTimeout without a renewal. Handlers are then cancelled, and the queue replays from the saved offset.
//
// # Failures
//
// A send is retried while the broker is down, busy, read-only or out of disk. If only the broker's flush or its replica
// is late, the send waits for that and stores no copy. It fails if access is denied, or the topic or queue is missing.
//
// Consume returns a refusal of credentials or a bad certificate if they have never worked. Later refusals, and missing
// topics and groups, are logged and retried. While all name servers are down, sinks and sources keep their last routes.
//
// # Messages
//
// Bodies are sent uncompressed. Those that others compressed with zlib, LZ4 or Zstandard are unpacked on reading.
// Message.Time is the born timestamp, and Envelope.MessageID is the UNIQ_KEY that the sender's client gave.
package rocketmq
