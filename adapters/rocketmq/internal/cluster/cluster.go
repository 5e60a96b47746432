// Package cluster holds what the source, the sink and the admin know of a cluster: how to reach it, its names, layouts
// and routes.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// MaxDuration is what a longer setting is cut to, so that sums of durations cannot overflow.
const MaxDuration = 365 * 24 * time.Hour

// Cluster is a checked rocketmq.ClientConfig, with the name servers.
type Cluster struct {
	NameServers []string
	Dialer      remoting.Dialer
	namespace   string
}

// New checks its arguments and fills in the dialer's defaults. Its errors start with the name of a field.
func New(nameServers []string, namespace string, dialer remoting.Dialer) (Cluster, error) {
	addrs, err := parseNameServers(nameServers)
	if err != nil {
		return Cluster{}, err
	}
	namespace = strings.TrimSpace(namespace)
	switch credentials := dialer.Credentials; {
	case namespace != "" && !legalName.MatchString(namespace):
		return Cluster{}, fmt.Errorf("Client.Namespace %q %s", namespace, legalNameRule)
	case credentials != remoting.Credentials{} && (credentials.AccessKey == "" || credentials.SecretKey == ""):
		return Cluster{}, errors.New("Client.Credentials needs both AccessKey and SecretKey")
	case dialer.Timeout < 0:
		return Cluster{}, fmt.Errorf("Client.Timeout is %v; it must not be negative", dialer.Timeout)
	}
	if dialer.Connect == nil {
		dialer.Connect = new(net.Dialer).DialContext
	}
	dialer.TLS, dialer.Timeout = dialer.TLS.Clone(), min(cmp.Or(dialer.Timeout, 10*time.Second), MaxDuration)
	return Cluster{NameServers: addrs, Dialer: dialer, namespace: namespace}, nil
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
