// Package orderly sends and consumes messages in order per key, on any broker that has an adapter.
//
// A [Producer] stores each key's messages in the order they were sent. [Consume] hands them to a handler in that
// order, one at a time, while other keys run in parallel, far past the number of queues. [ConsumeBatches] does so in
// batches. A failing key is retried in place, and neither it nor a busy one holds up the others.
// Progress is saved only for messages that were handled, and before a queue changes hands.
//
// Delivery is at least once. After a crash, or a handover behind a stuck key, a key may replay a run (1,2,3,2,3,4) but
// never skips. An owner that is cut off from its broker may still be in a handler when its successor starts; that
// handler's context is cancelled as soon as the loss is known.
//
// Those who write an adapter will find its contract in package driver.
package orderly
