package rocketmq

import (
	"context"
	"crypto/tls"
	"net"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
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

// check's errors start with the name of a field.
func (c ClientConfig) check(nameServers []string) (cluster.Cluster, error) {
	return cluster.New(nameServers, c.Namespace, remoting.Dialer{
		TLS: c.TLS, Credentials: remoting.Credentials(c.Credentials), Timeout: c.Timeout, Connect: c.Dial,
	})
}

// A Layout says how many queues of a topic are used on each broker, by broker name.
//
// Selectors number the queues by broker name and then by queue id, as the Java and Go clients do while every broker is
// up. Those clients renumber when one goes down, which moves keys. A Layout is fixed, so keys stay where they are.
type Layout map[string]int
