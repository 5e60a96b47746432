// Package cluster holds what the source, the sink and the admin know of a cluster: how to reach it, its names, layouts
// and routes.
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Config is rocketmq.ClientConfig, with the name servers.
type Config struct {
	NameServers []string
	Namespace   string
	Credentials remoting.Credentials
	TLS         *tls.Config
	Timeout     time.Duration
	Dial        func(ctx context.Context, network, addr string) (net.Conn, error)
}

// MaxDuration is what a longer setting is cut to, so that sums of durations cannot overflow.
const MaxDuration = 365 * 24 * time.Hour

// Cluster is a checked Config.
type Cluster struct {
	NameServers []string
	Dialer      remoting.Dialer
	namespace   string
}

// New checks cfg. Its errors start with the name of a field.
func New(cfg Config) (Cluster, error) {
	addrs, err := parseNameServers(cfg.NameServers)
	if err != nil {
		return Cluster{}, err
	}
	namespace := strings.TrimSpace(cfg.Namespace)
	switch {
	case namespace != "" && !legalName.MatchString(namespace):
		return Cluster{}, fmt.Errorf("Client.Namespace %q %s", namespace, legalNameRule)
	case cfg.Credentials != remoting.Credentials{} && (cfg.Credentials.AccessKey == "" || cfg.Credentials.SecretKey == ""):
		return Cluster{}, errors.New("Client.Credentials needs both AccessKey and SecretKey")
	case cfg.Timeout < 0:
		return Cluster{}, fmt.Errorf("Client.Timeout is %v; it must not be negative", cfg.Timeout)
	}
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	return Cluster{NameServers: addrs, namespace: namespace, Dialer: remoting.Dialer{
		TLS: cfg.TLS.Clone(), Credentials: cfg.Credentials, Timeout: min(cmp.Or(cfg.Timeout, 10*time.Second), MaxDuration), Connect: cfg.Dial,
	}}, nil
}

// parseNameServers also takes lists in one string, as NAMESRV_ADDR has them.
func parseNameServers(typed []string) ([]string, error) {
	addrs := strings.FieldsFunc(strings.Join(typed, ";"), func(r rune) bool { return strings.ContainsRune(";, \t\r\n", r) })
	if len(addrs) == 0 {
		return nil, errors.New("NameServers is empty; give at least one host:port")
	}
	for _, addr := range addrs {
		if strings.Contains(addr, "@") {
			return nil, errors.New("NameServers has an address with an @; credentials go in Client.Credentials")
		}
		host, port, _ := net.SplitHostPort(addr)
		if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || host == "" {
			return nil, fmt.Errorf("NameServers has %q, which is not host:port (the usual port is 9876)", addr)
		}
	}
	return addrs, nil
}

// Connect does no I/O. The caller closes the result's pool.
func (c Cluster) Connect() *remoting.NameServers {
	return &remoting.NameServers{Pool: remoting.NewPool(&c.Dialer), Addrs: c.NameServers}
}

// Names of topics and groups.
const (
	MaxTopicName = 127
	// MaxGroupName leaves room for the prefix of the group's retry topic.
	MaxGroupName = 255 - len(RetryPrefix)
	RetryPrefix  = "%RETRY%"

	deadLetterPrefix = "%DLQ%"
	legalNameRule    = "may hold only letters, digits and _ - | %"
)

var legalName = regexp.MustCompile(`^[%|a-zA-Z0-9_-]+$`)

// Qualify checks the name of a topic or group, and returns what brokers call it.
func (c Cluster) Qualify(name string, longest int) (string, error) {
	if name == "" {
		return "", errors.New("the name is empty")
	}
	if !legalName.MatchString(name) {
		return "", fmt.Errorf("the name %.200q %s", name, legalNameRule)
	}
	if c.namespace != "" {
		var kind string
		for _, prefix := range []string{RetryPrefix, deadLetterPrefix} {
			if rest, ok := strings.CutPrefix(name, prefix); ok {
				kind, name = prefix, rest
			}
		}
		name = kind + c.namespace + "%" + c.Unqualify(name)
	}
	if len(name) > longest {
		return "", fmt.Errorf("the name %.200q is longer than %d characters", name, longest)
	}
	return name, nil
}

// Unqualify takes the namespace off a name.
func (c Cluster) Unqualify(name string) string {
	if c.namespace == "" {
		return name
	}
	return strings.TrimPrefix(name, c.namespace+"%")
}
