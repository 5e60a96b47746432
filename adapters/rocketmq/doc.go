// Package rocketmq connects package orderly to Apache RocketMQ, and offers evenkeel's strategies and selectors to
// programs that use rocketmq-client-go.
//
// A [Sink] keeps each key on one queue even while a broker is down. A [Source] holds the broker's lock on each queue
// that it handles, so it can share a group with stock orderly consumers, and unlocks a queue as soon as it has
// drained it. Both have connections of their own, and change no setting of the stock client.
//
// Delivery is at least once. A broker keeps locks in memory and does not check them on a save, so a member that is
// cut off may still be in a handler when its successor starts.
package rocketmq
