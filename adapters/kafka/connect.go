package kafka

import (
	"context"
	"net"
)

// DialFunc opens a plain connection, as net.Dialer's DialContext does. TLS and SASL are set up on top of it.
type DialFunc = func(ctx context.Context, network, address string) (net.Conn, error)
