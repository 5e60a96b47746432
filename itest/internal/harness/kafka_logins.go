package harness

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/segmentio/kafka-go/sasl"
)

// Logins is a SASL mechanism that counts how often a Kafka client renews a session. Give the client its Dial too.
type Logins struct {
	sasl.Mechanism
	logins, dials atomic.Int64
}

// CountLogins wraps a mechanism for one client.
func CountLogins(mechanism sasl.Mechanism) *Logins { return &Logins{Mechanism: mechanism} }

// Start implements sasl.Mechanism.
func (l *Logins) Start(ctx context.Context) (sasl.StateMachine, []byte, error) {
	l.logins.Add(1)
	return l.Mechanism.Start(ctx)
}

// Dial opens a plain connection.
func (l *Logins) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	l.dials.Add(1)
	return new(net.Dialer).DialContext(ctx, network, address)
}

// Renewals returns at most the number of logins on connections that had logged in before.
func (l *Logins) Renewals() int64 { return l.logins.Load() - l.dials.Load() }
