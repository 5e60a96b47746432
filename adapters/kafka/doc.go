// Package kafka connects evenkeel to Kafka through segmentio/kafka-go.
//
// [Source] and [Sink] serve package orderly. The Source reads committed records only, stays in its group while it
// drains, and records in each commit which later offsets are finished too. The Sink is idempotent and waits for all
// in-sync replicas, so its retries store no repeat and no inversion. Neither ever asks for a topic to be created.
//
// [NewBalancer] and [NewSelector] drop into code that has its own kafka-go Reader or Writer. [Admin] creates topics
// with a replica plan, and plans rebalances.
package kafka
