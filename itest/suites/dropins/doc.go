// Package dropins tests the one-line hooks inside stock kafka-go and RocketMQ
// clients, on real brokers. Ownership is taken from what members really consume.
package dropins
