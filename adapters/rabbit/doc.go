// Package rabbit consumes and sends on RabbitMQ, on classic and quorum queues, through amqp091-go.
//
// A [QueueSource] handles each key of the queues that you already have in order, and different keys at once.
//
// A [WorkQueue] shares one queue fairly among consumers, with a prefetch that tunes itself. It keeps no order.
// [Consume] is the same in one line, for code that has a connection and a Delivery handler of its own.
//
// A [Sink] and a [Source] keep order on queues of their own. A topic is an exchange, and each group has a fixed number of
// shard queues on it, each with a single active consumer. The members of a group find each other through the broker.
//
// Delivery is at least once. RabbitMQ has no fencing, so a member that is cut off may still be in a handler when its
// successor starts; that handler's context is cancelled as soon as the loss is known.
//
// # The adaptive prefetch
//
// The window is one delivery or batch per worker, plus what the workers finish in two round trips and 20 ms, plus up to
// 64 deliveries that wait for a retry. The broker shows it as a few consumers on one channel.
//
// A job that waits behind busy workers is given back to the queue. On a quorum queue that counts against the delivery
// limit, so it happens at most twice, unless the limit is known to allow more. Batch handlers and paused consumers give
// nothing back. On a priority queue, one job can stay ahead of a higher priority.
//
// With x-single-active-consumer the window is fixed at 256, or at one per worker if that argument cannot be read.
package rabbit
