package itest

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// RabbitMQConfig describes a RabbitMQ cluster. The zero value is one plain node.
type RabbitMQConfig struct {
	// Image defaults to $EVENKEEL_RABBITMQ_IMAGE, or else rabbitmq.
	Image string
	// Nodes is 1 to 5, and defaults to 1. TLS and Proxy apply to the first.
	Nodes int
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

// RabbitMQ is a running cluster. Its Node, Addr and URL are those of the first
// node. Its tools run as Exec(ctx, "rabbitmqctl", ...).
type RabbitMQ struct {
	*Node
	pod           *pod
	certs         certificates
	account       Credentials
	plain         []port // by node
	secure, proxy port   // 0 if not configured
}

// StartRabbitMQ starts a cluster and waits until every node accepts connections.
// The context covers only the start; Close ends the cluster.
func StartRabbitMQ(ctx context.Context, cfg RabbitMQConfig) (*RabbitMQ, error) {
	if cfg.Nodes = cmp.Or(cfg.Nodes, 1); cfg.Nodes < 1 || cfg.Nodes > 5 {
		return nil, wrap("start RabbitMQ", fmt.Errorf("field Nodes is %d, want 1 to 5", cfg.Nodes))
	}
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
func (r *RabbitMQ) Addr() string { return r.plain[0].addr() }

// URL returns the plain listener's amqp URL, with the credentials.
func (r *RabbitMQ) URL() string { return r.url("amqp", r.plain[0]) }

// URLs returns that URL for each node.
func (r *RabbitMQ) URLs() []string {
	var urls []string
	for _, listener := range r.plain {
		urls = append(urls, r.url("amqp", listener))
	}
	return urls
}

// Nodes returns the nodes, in the order of URLs.
func (r *RabbitMQ) Nodes() []*Node { return slices.Clone(r.pod.nodes) }

// SecureURL returns the TLS listener's amqps URL, or "" without TLS.
func (r *RabbitMQ) SecureURL() string { return r.url("amqps", r.secure) }

// ProxyURL returns the proxy's amqp URL, or "" without a Proxy.
func (r *RabbitMQ) ProxyURL() string { return r.url("amqp", r.proxy) }

// TLS returns a client configuration that trusts the node, or nil without TLS.
func (r *RabbitMQ) TLS() *tls.Config { return r.certs.clientConfig() }

// Close removes the cluster and its data. Further calls do nothing.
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
	ports, err := p.publish(cfg.Nodes + 1)
	if err != nil {
		return err
	}
	r.plain = ports[:cfg.Nodes]
	if cfg.TLS {
		r.secure = ports[cfg.Nodes]
	}
	if cfg.Proxy != nil {
		if r.proxy, err = cfg.Proxy.front(r.plain[0]); err != nil {
			return err
		}
	}
	if cfg.Nodes > 1 {
		// Nodes find each other through this. Left to itself, one of them would run it, and take it along when killed.
		p.idle = []string{"epmd"}
	}
	p.files = merge(r.certs.files, map[string]string{"enabled_plugins": "[" + strings.Join(cfg.Plugins, ",") + "].\n"})
	// The helper processes that form a cluster read their secret only from this file.
	script := "umask 077; echo " + rand.Text() + " >~/.erlang.cookie; exec rabbitmq-server"
	for id := range cfg.Nodes {
		p.add(fmt.Sprintf("RabbitMQ node %d", id), process{
			command: []string{"sh", "-c", script},
			env: map[string]string{
				"RABBITMQ_NODENAME":             rabbitMQNodeName(id),
				"RABBITMQ_DIST_PORT":            strconv.Itoa(9090 + id), // not published
				"RABBITMQ_CONFIG_FILE":          configDir + "/rabbitmq.conf",
				"RABBITMQ_ENABLED_PLUGINS_FILE": configDir + "/enabled_plugins",
				"RABBITMQ_MNESIA_BASE":          dataDir,
				// Idle schedulers spin by default, in the tools too.
				"ERL_FLAGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
				// Erlang sizes a table by the limit on open files, which can be huge here.
				"ERL_MAX_PORTS": "65536",
			},
			files: map[string]string{"rabbitmq.conf": properties(r.nodeSettings(id), cfg.Settings)},
		}, func(ctx context.Context) error { return r.ready(ctx, id) })
	}
	r.Node = p.nodes[0]
	return nil
}

func rabbitMQNodeName(id int) string {
	if id == 0 {
		return "rabbit@localhost"
	}
	return fmt.Sprintf("rabbit%d@localhost", id)
}

func (r *RabbitMQ) nodeSettings(id int) map[string]string {
	settings := map[string]string{
		"listeners.tcp.default":  fmt.Sprint(r.plain[id]),
		"default_user":           r.account.User,
		"default_pass":           r.account.Password,
		"loopback_users":         "none", // published ports are not loopback to the broker
		"log.console":            "true",
		"log.console.use_colors": "off",
		"log.file":               "false",
	}
	if r.secure != 0 && id == 0 {
		settings["listeners.ssl.default"] = fmt.Sprint(r.secure)
		settings["ssl_options.cacertfile"] = configDir + "/" + authorityFile
		settings["ssl_options.certfile"] = configDir + "/" + certFile
		settings["ssl_options.keyfile"] = configDir + "/" + keyFile
		settings["ssl_options.verify"] = "verify_none"
	}
	if len(r.plain) > 1 {
		settings["cluster_formation.peer_discovery_backend"] = "classic_config"
		// After its last try, a node would start a cluster of its own.
		settings["cluster_formation.discovery_retry_limit"] = "300"
		for peer := range r.plain {
			settings[fmt.Sprintf("cluster_formation.classic_config.nodes.%d", peer+1)] = rabbitMQNodeName(peer)
		}
	}
	return settings
}

func (r *RabbitMQ) ready(ctx context.Context, id int) error {
	scheme, listener := "amqp", r.plain[id]
	if r.secure != 0 && id == 0 {
		scheme, listener = "amqps", r.secure // it opens after the plain one
	}
	conn, err := dial(ctx, listener)
	if err != nil {
		return err
	}
	defer conn.Close()
	client, err := amqp.DialConfig(r.url(scheme, listener), amqp.Config{
		TLSClientConfig: r.TLS(),
		Dial:            func(string, string) (net.Conn, error) { return conn, nil },
	})
	if err != nil {
		return err
	}
	return client.Close()
}
