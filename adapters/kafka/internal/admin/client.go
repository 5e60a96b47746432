// Package admin sends the requests behind kafka.Admin.
package admin

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Client is safe for concurrent use.
type Client struct{ *client.Client }

// controller sends a request once: a change that was made but not acknowledged would fail its own retry.
type controller struct {
	client Client
	view   *kmsg.MetadataResponse
}

func (c controller) Request(ctx context.Context, req kmsg.Request) (resp kmsg.Response, err error) {
	// Under KRaft every broker forwards to the controller, and ControllerID is just one of them. So if that one cannot
	// be reached, another may do.
	brokers := slices.Clone(c.view.Brokers)
	if i := slices.IndexFunc(brokers, func(b kmsg.MetadataResponseBroker) bool { return b.NodeID == c.view.ControllerID }); i > 0 {
		brokers[0], brokers[i] = brokers[i], brokers[0]
	}
	err = errors.New("the cluster lists no live broker")
	for _, b := range brokers {
		if resp, err = c.client.Broker(b.NodeID).Request(ctx, req); !unreachable(err) {
			break
		}
	}
	return resp, err
}

func unreachable(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}

// reader sends a request that changes nothing a second time if its connection had gone stale. It does not wait for a
// broker that cannot be reached.
type reader struct{ to kmsg.Requestor }

func (r reader) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	resp, err := r.to.Request(ctx, req)
	if err != nil && !unreachable(err) && ctx.Err() == nil {
		return r.to.Request(ctx, req)
	}
	return resp, err
}

// refusal keeps the broker's own words, which name the setting or broker at fault.
func refusal(code int16, message *string) error {
	if code == 0 || text(message) == "" {
		return client.Code(code)
	}
	return refusalError{client.Code(code), kafkago.Error(code).Title() + ": " + *message}
}

type refusalError struct {
	code    error
	message string
}

func (e refusalError) Error() string { return e.message }
func (e refusalError) Unwrap() error { return e.code }

func text(s *string) string { return *cmp.Or(s, new(string)) }
