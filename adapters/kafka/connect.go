package kafka

import (
	"context"
	"errors"
	"net"
)

// DialFunc opens a plain connection, as net.Dialer's DialContext does. TLS and SASL are set up on top of it.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

var errNoAnswer = errors.New("the broker's answer leaves the partition out")

// topicPartition names a partition in requests.
type topicPartition struct {
	topic     string
	partition int32
}
