package client

import (
	"context"
	"net"
	"strconv"

	"github.com/segmentio/kafka-go/sasl"
	franzsasl "github.com/twmb/franz-go/pkg/sasl"
)

// mechanism runs a kafka-go SASL mechanism under franz-go.
type mechanism struct{ sasl.Mechanism }

func (m mechanism) Authenticate(ctx context.Context, address string) (franzsasl.Session, []byte, error) {
	// Mechanisms such as AWS's sign the broker's address.
	host, portText, _ := net.SplitHostPort(address)
	port, _ := strconv.Atoi(portText)
	ctx = sasl.WithMetadata(ctx, &sasl.Metadata{Host: host, Port: port})
	machine, first, err := m.Start(ctx)
	return session{ctx, machine}, first, err
}

type session struct {
	ctx     context.Context
	machine sasl.StateMachine
}

func (s session) Challenge(challenge []byte) (bool, []byte, error) {
	done, response, err := s.machine.Next(s.ctx, challenge)
	if done {
		response = nil // kafka-go sends none once the mechanism is done, and franz-go would
	}
	return done, response, err
}
