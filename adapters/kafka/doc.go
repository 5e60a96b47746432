// Package kafka connects evenkeel to Kafka.
//
// [Source] and [Sink] serve package orderly, and run on franz-go. The Source reads committed records only, pauses only
// the partitions that move at a rebalance, and never applies a saved position to another log than the one that it was
// read from. The Sink is idempotent and waits for all in-sync replicas, so its retries store no repeat and no inversion.
// Neither ever asks for a topic to be created. A broker's error matches kafka-go's Error and franz-go's kerr.Error.
//
// If the answer to a new member's very first request is lost, the broker waits SessionTimeout for that member before it
// moves any partition. The other members work on meanwhile.
//
// If a topic refuses a batch for its size or for one record, the Sink splits the batch until only that record fails.
//
// [NewBalancer] and [NewSelector] drop into code that has its own kafka-go Reader or Writer, and [FranzBalancer] and
// [FranzPartitioner] into code that has its own franz-go client. [Admin] creates topics with a replica plan, and plans
// rebalances.
package kafka
