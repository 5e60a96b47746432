// Package client builds a franz-go client from the adapter's settings, and gives its errors the types that the adapter
// documents: a broker's error code is a kafka-go Error.
package client

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"time"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	// Timeout bounds a connection attempt, and a request that the broker can answer at once.
	Timeout = 10 * time.Second
	// MaxBatchBytes bounds an answer, and what one compressed batch may unpack to.
	MaxBatchBytes = 256 << 20
)

// Config says how to reach a cluster. Only Brokers is required.
type Config struct {
	Brokers  []string
	TLS      *tls.Config
	SASL     sasl.Mechanism
	ClientID string
	Dial     func(ctx context.Context, network, address string) (net.Conn, error)
}

// Clean checks c and fills in its defaults. A listener name such as SASL_SSL:// turns TLS on. The error starts with the
// field's name, for the caller to put its configuration type's in front.
func (c Config) Clean() (Config, error) {
	brokers, secure, err := addresses(c.Brokers)
	if err != nil {
		return c, fmt.Errorf("%s: %w", "Brokers", err)
	}
	c.Brokers, c.ClientID = brokers, cmp.Or(c.ClientID, "evenkeel")
	if longest := 256; len(c.ClientID) > longest {
		return c, fmt.Errorf("ClientID has more than %d bytes", longest)
	}
	if secure && c.TLS == nil {
		c.TLS = &tls.Config{}
	}
	if c.Dial == nil {
		c.Dial = new(net.Dialer).DialContext
	}
	return c, nil
}

func (c Config) dial(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	conn, err := c.Dial(ctx, network, address)
	if err != nil {
		// kgo turns to another broker only after an error of this type, which a user's dialer may not give.
		if _, typed := err.(*net.OpError); !typed { //nolint:errorlint // only avoids wrapping twice
			err = &net.OpError{Op: "dial", Net: network, Err: err}
		}
		return nil, err
	}
	if c.TLS == nil {
		return conn, nil
	}
	cfg := c.TLS.Clone()
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(address)
	}
	secure := tls.Client(conn, cfg)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, &net.OpError{Op: "dial", Net: network, Addr: conn.RemoteAddr(), Err: fmt.Errorf("TLS handshake: %w", err)}
	}
	return secure, nil
}

// Client is a kgo.Client whose Request gives this package's errors. Pass it to a kmsg request's RequestWith. It has
// goroutines until it is closed.
type Client struct {
	*kgo.Client
	login *login
}

// New returns a client, with opts applied last. It connects at its first request.
func New(cfg Config, opts ...kgo.Opt) (*Client, error) { return newClient(cfg, new(login), opts) }

// Sibling returns a client that has connections of its own, and shares what c knows about its credentials.
func (c *Client) Sibling(cfg Config, opts ...kgo.Opt) (*Client, error) {
	return newClient(cfg, c.login, opts)
}

func newClient(cfg Config, l *login, opts []kgo.Opt) (*Client, error) {
	cfg, err := cfg.Clean()
	if err != nil {
		return nil, err
	}
	all := []kgo.Opt{
		kgo.SeedBrokers(cfg.Brokers...), kgo.ClientID(cfg.ClientID), kgo.Dialer(cfg.dial), kgo.WithHooks(l),
		kgo.RequestTimeoutOverhead(Timeout), kgo.RetryTimeout(Timeout), kgo.RetryBackoffFn(backoff),
		kgo.BrokerMaxReadBytes(MaxBatchBytes), kgo.DisableClientMetrics(),
	}
	if cfg.SASL != nil {
		all = append(all, kgo.SASL(mechanism{cfg.SASL}))
	}
	inner, err := kgo.NewClient(append(all, opts...)...)
	if err != nil {
		return nil, err
	}
	return &Client{inner, l}, nil
}

// backoff stays short, because a member that waits to try again holds up its group.
func backoff(failures int) time.Duration {
	return min(time.Duration(failures)*100*time.Millisecond, 2*time.Second)
}

// Request sends req to the broker that should get it, and retries a failed connection for up to [Timeout]. Error codes
// in the answer are left to the caller; see [Code].
func (c *Client) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	resp, err := c.Client.Request(ctx, req)
	// Behind a proxy, a broker that is down accepts and hangs up. franz-go takes that for a wrong setting and gives up,
	// though any other broker could give metadata.
	if _, anyBroker := req.(*kmsg.MetadataRequest); anyBroker {
		for left := len(c.SeedBrokers()) + len(c.DiscoveredBrokers()) - 1; left > 0 && hungUp(err); left-- {
			resp, err = c.Client.Request(ctx, req)
		}
	}
	return resp, c.Translate(err)
}

// Broker returns a way to send single attempts to one broker.
func (c *Client) Broker(id int32) kmsg.Requestor { return broker{c, id} }

type broker struct {
	client *Client
	id     int32
}

func (b broker) Request(ctx context.Context, req kmsg.Request) (kmsg.Response, error) {
	resp, err := b.client.Client.Broker(int(b.id)).Request(ctx, req)
	if err != nil {
		return nil, fmt.Errorf("broker %d: %s: %w", b.id, kmsg.NameForKey(req.Key()), b.client.Translate(err))
	}
	return resp, nil
}

// login hears of each connection that has been set up.
type login struct{ retry.Login }

func (l *login) OnBrokerConnect(_ kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if err == nil {
		l.Worked()
	}
}
