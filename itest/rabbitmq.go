package itest

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// RabbitMQConfig describes one RabbitMQ node. The zero value is a plain one.
type RabbitMQConfig struct {
	// Image defaults to $EVENKEEL_RABBITMQ_IMAGE, or else rabbitmq.
	Image string
	// Settings are lines of rabbitmq.conf. They override the kit's.
	Settings map[string]string
	// Plugins are enabled from the start, such as rabbitmq_consistent_hash_exchange.
	Plugins []string
	// TLS adds the listener at SecureURL.
	TLS bool
	// Credentials replace the account guest, password guest.
	Credentials Credentials
	// Proxy is put in front of the plain listener, at ProxyURL.
	Proxy Proxy
}

// RabbitMQ is a running node. Its tools run as Exec(ctx, "rabbitmqctl", ...).
type RabbitMQ struct {
	*Node
	pod                  *pod
	certs                certificates
	account              Credentials
	plain, secure, proxy port // 0 if not configured
}

// StartRabbitMQ starts a node and waits until it accepts connections. The
// context covers only the start; Close ends the node.
func StartRabbitMQ(ctx context.Context, cfg RabbitMQConfig) (*RabbitMQ, error) {
	if err := cfg.Credentials.validate(); err != nil {
		return nil, wrap("start RabbitMQ", err)
	}
	r := &RabbitMQ{account: cmp.Or(cfg.Credentials, Credentials{User: "guest", Password: "guest"})}
	image := cmp.Or(cfg.Image, os.Getenv("EVENKEEL_RABBITMQ_IMAGE"), "rabbitmq:4.2.5")
	var err error
	if r.pod, err = launch(ctx, image, func(p *pod) error { return r.describe(p, cfg) }); err != nil {
		return nil, wrap("start RabbitMQ", err)
	}
	return r, nil
}

// Addr returns the host and port of the plain listener.
func (r *RabbitMQ) Addr() string { return r.plain.addr() }

// URL returns the plain listener's amqp URL, with the credentials.
func (r *RabbitMQ) URL() string { return r.url("amqp", r.plain) }

// SecureURL returns the TLS listener's amqps URL, or "" without TLS.
func (r *RabbitMQ) SecureURL() string { return r.url("amqps", r.secure) }

// ProxyURL returns the proxy's amqp URL, or "" without a Proxy.
func (r *RabbitMQ) ProxyURL() string { return r.url("amqp", r.proxy) }

// TLS returns a client configuration that trusts the node, or nil without TLS.
func (r *RabbitMQ) TLS() *tls.Config { return r.certs.clientConfig() }

// Close removes the node and its data. Further calls do nothing.
func (r *RabbitMQ) Close() error { return wrap("close RabbitMQ", r.pod.close()) }

func (r *RabbitMQ) url(scheme string, p port) string {
	if p == 0 {
		return ""
	}
	u := url.URL{Scheme: scheme, User: url.UserPassword(r.account.User, r.account.Password), Host: p.addr(), Path: "/"}
	return u.String()
}

func (r *RabbitMQ) describe(p *pod, cfg RabbitMQConfig) (err error) {
	if r.certs, err = newCertificates(cfg.TLS); err != nil {
		return err
	}
	ports, err := p.publish(2)
	if err != nil {
		return err
	}
	r.plain = ports[0]
	settings := map[string]string{
		"listeners.tcp.default":  fmt.Sprint(r.plain),
		"default_user":           r.account.User,
		"default_pass":           r.account.Password,
		"loopback_users":         "none", // published ports are not loopback to the broker
		"log.console":            "true",
		"log.console.use_colors": "off",
		"log.file":               "false",
	}
	if cfg.TLS {
		r.secure = ports[1]
		settings["listeners.ssl.default"] = fmt.Sprint(r.secure)
		settings["ssl_options.cacertfile"] = configDir + "/" + authorityFile
		settings["ssl_options.certfile"] = configDir + "/" + certFile
		settings["ssl_options.keyfile"] = configDir + "/" + keyFile
		settings["ssl_options.verify"] = "verify_none"
	}
	if cfg.Proxy != nil {
		if r.proxy, err = cfg.Proxy.front(r.plain); err != nil {
			return err
		}
	}
	p.files = r.certs.files
	r.Node = p.add("RabbitMQ", process{
		command: []string{"rabbitmq-server"},
		env: map[string]string{
			"RABBITMQ_NODENAME":             "rabbit@localhost",
			"RABBITMQ_CONFIG_FILE":          configDir + "/rabbitmq.conf",
			"RABBITMQ_ENABLED_PLUGINS_FILE": configDir + "/enabled_plugins",
			"RABBITMQ_MNESIA_BASE":          dataDir,
			// Idle schedulers spin by default, in the tools too.
			"ERL_FLAGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
			// Erlang sizes a table by the limit on open files, which can be huge here.
			"ERL_MAX_PORTS": "65536",
		},
		files: map[string]string{
			"rabbitmq.conf":   properties(settings, cfg.Settings),
			"enabled_plugins": "[" + strings.Join(cfg.Plugins, ",") + "].\n",
		},
	}, r.ready)
	return nil
}

func (r *RabbitMQ) ready(ctx context.Context) error {
	// The TLS listener opens after the plain one.
	conn, err := dial(ctx, cmp.Or(r.secure, r.plain))
	if err != nil {
		return err
	}
	defer conn.Close()
	client, err := amqp.DialConfig(cmp.Or(r.SecureURL(), r.URL()), amqp.Config{
		TLSClientConfig: r.TLS(),
		Dial:            func(string, string) (net.Conn, error) { return conn, nil },
	})
	if err != nil {
		return err
	}
	return client.Close()
}
