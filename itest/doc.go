// Package itest runs real Kafka, RabbitMQ and RocketMQ brokers in containers,
// for tests and benchmarks.
//
//   - A Start function returns once the broker serves clients, or with an error
//     that holds the end of its log. It then leaves nothing running.
//   - Every address is on 127.0.0.1, stays the same when a node restarts, and
//     is also valid inside the broker's containers.
//   - Any number of brokers can run at once, from one process or several.
//   - All methods are safe for concurrent use and honour their context. A wait
//     for a broker also ends after five minutes.
//
// Brokers create no topic on their own. Containers that a killed test left
// behind are removed by the next start.
//
// RabbitMQ 4.2.5 can forget a quorum queue's messages, confirmed ones too, if it
// is killed just after the queue was declared. Declare queues well before a Kill.
//
// The Docker engine must be on this machine: one whose containers would be
// reached at another address is refused.
package itest
