package kafka

import (
	"context"
	"net"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// DialFunc opens a plain connection, as net.Dialer's DialContext does. TLS and SASL are set up on top of it.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

var checkTopicName = client.CheckTopicName
