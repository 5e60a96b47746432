package rocketmq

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

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// ClientConfig says how to reach a cluster. The zero value suits one without TLS or ACL.
type ClientConfig struct {
	// Namespace is put before every topic and group, as "namespace%name". Messages carry the plain topic.
	Namespace string
	// Credentials sign every request.
	Credentials primitive.Credentials
	// TLS, if set, is used for name servers and brokers. Certificates are checked against the host that is dialled,
	// which for a broker is the address it advertises, unless ServerName is set.
	TLS *tls.Config
	// Timeout bounds connecting and each request. A connection that stays silent for a whole request is dropped.
	// Default 10 s.
	Timeout time.Duration
	// Dial opens connections, beneath TLS. The default is a net.Dialer's.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
}

// cluster is a checked ClientConfig with its name servers.
type cluster struct {
	nameServers []string
	namespace   string
	dialer      *remoting.Dialer
}

// newCluster's errors start with the name of a field.
func newCluster(nameServers []string, cfg ClientConfig) (cluster, error) {
	addrs, err := parseNameServers(nameServers)
	if err != nil {
		return cluster{}, err
	}
	namespace := strings.TrimSpace(cfg.Namespace)
	switch {
	case namespace != "" && !legalName.MatchString(namespace):
		return cluster{}, fmt.Errorf("Client.Namespace %q %s", namespace, legalNameRule)
	case cfg.Credentials != primitive.Credentials{} && cfg.Credentials.IsEmpty():
		return cluster{}, errors.New("Client.Credentials needs both AccessKey and SecretKey")
	case cfg.Timeout < 0:
		return cluster{}, fmt.Errorf("Client.Timeout is %v; it must not be negative", cfg.Timeout)
	}
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	return cluster{nameServers: addrs, namespace: namespace, dialer: &remoting.Dialer{
		TLS: cfg.TLS.Clone(), Credentials: remoting.Credentials(cfg.Credentials),
		Timeout: cmp.Or(cfg.Timeout, 10*time.Second), Connect: cfg.Dial,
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

// connect does no I/O. The caller closes the result's pool.
func (c cluster) connect() *remoting.NameServers {
	return &remoting.NameServers{Pool: remoting.NewPool(c.dialer), Addrs: c.nameServers}
}

const (
	legalNameRule = "may hold only letters, digits and _ - | %"
	maxTopicName  = 127
	// maxGroupName leaves room for the prefix of the group's retry topic.
	maxGroupName = 255 - len(retryPrefix)

	retryPrefix, deadLetterPrefix = "%RETRY%", "%DLQ%"
)

var legalName = regexp.MustCompile(`^[%|a-zA-Z0-9_-]+$`)

// qualify checks the name of a topic or group, and returns what brokers call it.
func (c cluster) qualify(name string, longest int) (string, error) {
	if name == "" {
		return "", errors.New("the name is empty")
	}
	if !legalName.MatchString(name) {
		return "", fmt.Errorf("the name %.200q %s", name, legalNameRule)
	}
	if c.namespace != "" {
		var kind string
		for _, prefix := range []string{retryPrefix, deadLetterPrefix} {
			if rest, ok := strings.CutPrefix(name, prefix); ok {
				kind, name = prefix, rest
			}
		}
		name = kind + c.namespace + "%" + c.unqualify(name)
	}
	if len(name) > longest {
		return "", fmt.Errorf("the name %.200q is longer than %d characters", name, longest)
	}
	return name, nil
}

func (c cluster) unqualify(name string) string {
	if c.namespace == "" {
		return name
	}
	return strings.TrimPrefix(name, c.namespace+"%")
}
