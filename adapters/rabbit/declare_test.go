package rabbit

import (
	"errors"
	"net"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
)

func TestDeclareTriesAFailedConnectionAgainAndThenNamesTheCause(t *testing.T) {
	dials, busy := 0, errors.New("busy")
	err := Declare(t.Context(), DeclareConfig{
		Brokers: []string{"127.0.0.1:1"}, Group: "g", Topics: []string{"t"},
		Client: amqp.Config{Dial: func(string, string) (net.Conn, error) {
			dials++
			return nil, busy
		}},
	})
	if !errors.Is(err, busy) || dials != 4 {
		t.Errorf("got %v after %d dials", err, dials)
	}
}
