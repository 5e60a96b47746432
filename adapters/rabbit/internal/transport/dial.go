// Package transport makes AMQP connections on which every wait has an end. amqp091's own calls take no context and no
// timeout.
package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	// dialTimeout bounds the connecting to one broker, handshakes included, unless its URL sets connection_timeout.
	dialTimeout = 15 * time.Second
	// A broker hangs up on a wrong password after 3 s, and on a handshake that is too slow after 10 s.
	handshakeLimit = 8 * time.Second
	// maxHeartbeat is the most that AMQP can say.
	maxHeartbeat = math.MaxUint16 * time.Second
)

// Dialer connects to one of several brokers.
type Dialer struct {
	brokers []broker
	config  amqp.Config

	preferred atomic.Int64 // the broker that answered last
	login     retry.Login
}

type broker struct {
	url     string // holds the password
	address string
	timeout time.Duration
}

// NewDialer checks the Brokers and Client fields of the named configuration. It does no I/O.
func NewDialer(config string, urls []string, client amqp.Config) (*Dialer, error) {
	if len(urls) == 0 {
		return nil, fmt.Errorf("rabbit: %s.Brokers is empty; give at least one URL, such as amqp://user:password@host:5672/", config)
	}
	if client.Recovery != nil {
		return nil, fmt.Errorf("rabbit: %s.Client.Recovery must be nil: it lets old acks remove new messages, and the adapter reconnects by itself", config)
	}
	if client.Heartbeat < 0 || client.Heartbeat > maxHeartbeat {
		return nil, fmt.Errorf("rabbit: %s.Client.Heartbeat is %v; it must be from 0 to %v", config, client.Heartbeat, maxHeartbeat)
	}
	d := &Dialer{config: client}
	for i, raw := range urls {
		b, err := parseBroker(raw, client.TLSClientConfig != nil)
		if err != nil {
			return nil, fmt.Errorf("rabbit: %s.Brokers[%d] %w", config, i, err)
		}
		d.brokers = append(d.brokers, b)
	}
	return d, nil
}

var (
	severalHosts = regexp.MustCompile(`^[^?]*[,;|\s]`)
	errSeveral   = errors.New("holds several addresses; give each its own element")
)

// parseBroker never quotes its input, nor passes on a parser's error, since either can hold the password.
func parseBroker(raw string, secure bool) (broker, error) {
	raw = strings.TrimSpace(raw)
	if raw == "" {
		return broker{}, errors.New("is empty")
	}
	if !strings.Contains(raw, "://") {
		if secure {
			raw = "amqps://" + raw
		} else {
			raw = "amqp://" + raw
		}
	}
	u, err := url.Parse(raw)
	_, rest, _ := strings.Cut(raw, "://")
	if host, _, _ := strings.Cut(rest[strings.LastIndex(rest, "@")+1:], "/"); severalHosts.MatchString(host) {
		return broker{}, errSeveral
	}
	// With a slash, ? or # in the password, the front of it would pass for the host and port.
	if end := strings.IndexAny(rest, "/?#"); err != nil || strings.Contains(raw, " ") || end >= 0 && strings.Contains(rest[end:], "@") {
		return broker{}, errors.New("is not a URL like amqp://user:password@host:5672/vhost; percent-encode spaces and any of @ : / ? # % in its parts")
	}
	switch {
	case u.Scheme != "amqp" && u.Scheme != "amqps":
		return broker{}, errors.New("must start with amqp:// or amqps://")
	case u.Scheme == "amqp" && secure:
		return broker{}, errors.New("starts with amqp://, which would ignore Client.TLSClientConfig; use amqps://")
	case u.Hostname() == "":
		return broker{}, errors.New("names no host")
	case strings.Contains(rest, "://"):
		return broker{}, errSeveral
	}
	uri, err := amqp.ParseURI(raw)
	if err != nil || uri.Port < 1 || uri.Port > 65535 {
		return broker{}, errors.New("has a port, heartbeat, connection_timeout or channel_max that is not a number in range")
	}
	b := broker{url: raw, address: net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port)), timeout: dialTimeout}
	if uri.ConnectionTimeout > 0 {
		b.timeout = time.Duration(min(uri.ConnectionTimeout, math.MaxInt32)) * time.Millisecond
	}
	return b, nil
}

// Dial tries each broker once, and shows the connection to operators under the given name. The error is final once
// every broker keeps refusing settings that have never worked.
func (d *Dialer) Dial(ctx context.Context, name string) (*Conn, error) {
	return d.DialWatched(ctx, name, 0)
}

// DialWatched is Dial with another default for the AMQP heartbeat.
func (d *Dialer) DialWatched(ctx context.Context, name string, heartbeat time.Duration) (*Conn, error) {
	var errs []error
	allRefuse := true
	first := int(d.preferred.Load())
	for i := range d.brokers {
		index := (first + i) % len(d.brokers)
		b := d.brokers[index]
		conn, err := d.dial(ctx, b, name, heartbeat)
		if err == nil {
			conn.broker = index
			d.preferred.Store(int64(index))
			d.login.Worked()
			return conn, nil
		}
		if ctx.Err() != nil {
			return nil, fmt.Errorf("connecting to %s: %w", b.address, context.Cause(ctx))
		}
		code := Code(err)
		allRefuse = allRefuse && (code == amqp.AccessRefused || code == amqp.NotAllowed || retry.RefusesTLS(err))
		errs = append(errs, fmt.Errorf("connecting to %s: %w", b.address, err))
	}
	if allRefuse {
		return nil, d.login.Failed(errors.Join(errs...), true)
	}
	return nil, errors.Join(errs...)
}

// Redial returns conn if it is open, and otherwise a new connection, for which the next broker is tried first.
func (d *Dialer) Redial(ctx context.Context, conn *Conn, name string) (*Conn, error) {
	if conn != nil && !conn.IsClosed() {
		return conn, nil
	}
	d.Avoid(conn)
	conn.Close()
	return d.Dial(ctx, name)
}

// Avoid has the next dial begin after the broker of a connection that has failed, since a node may go on accepting
// connections that it cannot serve. It does nothing for nil.
func (d *Dialer) Avoid(conn *Conn) {
	if conn != nil {
		d.preferred.CompareAndSwap(int64(conn.broker), int64((conn.broker+1)%len(d.brokers)))
	}
}

func (d *Dialer) dial(ctx context.Context, b broker, name string, heartbeat time.Duration) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, b.timeout)
	defer cancel()

	// The client writes to the TLS configuration and to the properties.
	config := d.config
	config.Heartbeat = cmp.Or(config.Heartbeat, heartbeat)
	config.TLSClientConfig = config.TLSClientConfig.Clone()
	config.Properties = amqp.NewConnectionProperties()
	config.Properties.SetClientConnectionName(name)
	maps.Copy(config.Properties, d.config.Properties)

	var sock *socket
	keep := func() bool { return true }
	config.Dial = func(network, address string) (net.Conn, error) {
		raw, err := d.dialTCP(ctx, network, address)
		if err != nil {
			return nil, err
		}
		sock = newSocket(raw)
		keep = context.AfterFunc(ctx, func() { _ = sock.Close() })
		return sock, nil
	}
	began := time.Now()
	conn, err := amqp.DialConfig(b.url, config)
	switch {
	case !keep():
		err = fmt.Errorf("no answer to the handshake: %w", ctx.Err())
	case errors.Is(err, amqp.ErrVhost), errors.Is(err, amqp.ErrCredentials) && time.Since(began) > handshakeLimit:
		// These are the client's guesses at why the broker hung up. A vhost is refused with a reply of its own.
		err = errors.New("the connection ended during the handshake")
	}
	if err != nil {
		if sock != nil {
			_ = sock.Close()
		}
		return nil, err
	}
	return newConn(conn, sock, b.address), nil
}

func (d *Dialer) dialTCP(ctx context.Context, network, address string) (net.Conn, error) {
	if d.config.Dial == nil {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	return await(ctx, func() (net.Conn, error) { return d.config.Dial(network, address) })
}
