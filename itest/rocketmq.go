package itest

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

const rocketMQCluster, rocketMQVersion = "DefaultCluster", "5.3.3"

// RocketMQConfig describes a name server and its brokers. The zero value has one
// plain broker.
type RocketMQConfig struct {
	// Image defaults to $EVENKEEL_ROCKETMQ_IMAGE, or else apache/rocketmq.
	Image string
	// Version is that of the image, from 4.9, and defaults to 5.3.3. Another one
	// makes the default image $EVENKEEL_ROCKETMQ_IMAGE-VERSION, or else that tag.
	Version string
	// Brokers is 1 or 2, and defaults to the number of BrokerNames or else 1.
	Brokers int
	// Replication gives each broker replicas. By default it is a lone master.
	Replication RocketMQReplication
	// RemotingProxy adds RocketMQ's own proxy, of 5.x; see RemotingProxyAddrs. It works
	// without TLS and Credentials only.
	RemotingProxy bool
	// BrokerNames default to broker-a and broker-b.
	BrokerNames []string
	// Settings are properties for every broker. They override the kit's, among
	// which is autoCreateTopicEnable=false.
	Settings map[string]string
	// NameServerSettings are the name server's properties.
	NameServerSettings map[string]string
	// JavaFlags are added for every broker, such as
	// -Drocketmq.broker.rebalance.lockMaxLiveTime=35000.
	JavaFlags []string
	// TLS makes the name server and the brokers accept only TLS.
	TLS bool
	// Credentials turn on the brokers' access control, with one super user.
	// User is the access key and Password the secret key.
	Credentials Credentials
	// Proxy is put in front of each broker, though not of the name server. A
	// broker has only one address, so all clients outside its containers use it.
	Proxy Proxy
	// FullSpeed trades a quick start for peak speed, for benchmarks: the
	// optimising compiler and a 2 GiB heap.
	FullSpeed bool
}

func (c RocketMQConfig) validate() error {
	switch {
	case c.Brokers < 1 || c.Brokers > 2:
		return fmt.Errorf("config field Brokers is %d, want 1 or 2", c.Brokers)
	case len(c.BrokerNames) != 0 && len(c.BrokerNames) != c.Brokers:
		return fmt.Errorf("config field BrokerNames has %d entries for %d brokers", len(c.BrokerNames), c.Brokers)
	case slices.Contains(c.BrokerNames, ""), len(c.BrokerNames) == 2 && c.BrokerNames[0] == c.BrokerNames[1]:
		return fmt.Errorf("config field BrokerNames is %q, want distinct names", c.BrokerNames)
	case c.Replication < 0 || c.Replication > RocketMQController:
		return fmt.Errorf("config field Replication is %d, which names no setup", c.Replication)
	case c.isVersion4() && (c.RemotingProxy || c.Replication == RocketMQController):
		return fmt.Errorf("config field Version is %q, which has neither a proxy nor a controller", c.Version)
	case c.RemotingProxy && (c.TLS || c.Credentials.set()):
		return errors.New("config field RemotingProxy goes with neither TLS nor Credentials")
	case c.Proxy != nil && c.Replication != 0:
		return errors.New("config field Proxy does not go with Replication")
	}
	return c.Credentials.validate()
}

func (c RocketMQConfig) isVersion4() bool { return strings.HasPrefix(c.Version, "4.") }

func (c RocketMQConfig) image() string {
	local := os.Getenv("EVENKEEL_ROCKETMQ_IMAGE")
	if local != "" && c.Version != rocketMQVersion {
		local += "-" + c.Version
	}
	return cmp.Or(c.Image, local, "apache/rocketmq:"+c.Version)
}

// RocketMQ is a running name server with its brokers.
type RocketMQ struct {
	pod                           *pod
	certs                         certificates
	cfg                           RocketMQConfig
	nameServer, controller, proxy port
	names                         []string
	// By node: the replicas of the first broker, then those of the second. The ports differ only behind a Proxy.
	direct, advertised []port
}

// StartRocketMQ starts a name server and brokers, and waits until it lists them
// all. The context covers only the start; Close ends them.
func StartRocketMQ(ctx context.Context, cfg RocketMQConfig) (*RocketMQ, error) {
	cfg.Brokers = cmp.Or(cfg.Brokers, len(cfg.BrokerNames), 1)
	cfg.Version = cmp.Or(strings.TrimSpace(cfg.Version), rocketMQVersion)
	if err := cfg.validate(); err != nil {
		return nil, wrap("start RocketMQ", err)
	}
	r := &RocketMQ{cfg: cfg, names: slices.Clone(cfg.BrokerNames)}
	if len(r.names) == 0 {
		r.names = []string{"broker-a", "broker-b"}[:cfg.Brokers]
	}
	var err error
	if r.pod, err = launch(ctx, cfg.image(), r.describe); err != nil {
		return nil, wrap("start RocketMQ", err)
	}
	if cfg.RemotingProxy {
		if err := r.startProxy(ctx); err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	return r, nil
}

// NameServers returns the name server's address, as the list that clients take.
func (r *RocketMQ) NameServers() []string { return []string{r.nameServer.addr()} }

// BrokerNames returns each broker's name.
func (r *RocketMQ) BrokerNames() []string { return slices.Clone(r.names) }

// BrokerAddrs returns the address that each of Brokers advertises.
func (r *RocketMQ) BrokerAddrs() []string { return addrs(r.advertised) }

// TLS returns a client configuration that trusts the servers, or nil without TLS.
func (r *RocketMQ) TLS() *tls.Config { return r.certs.clientConfig() }

// NameServer returns the name server's node.
func (r *RocketMQ) NameServer() *Node { return r.pod.nodes[0] }

// Brokers returns the brokers' nodes, in the order of BrokerNames, with the
// replicas of a broker side by side.
func (r *RocketMQ) Brokers() []*Node { return slices.Clone(r.pod.nodes[1:]) }

// Tools returns the container in which Java runs. It stays up when nodes do not.
func (r *RocketMQ) Tools() *Container { return r.pod.tools }

// Close removes the servers and their data. Further calls do nothing.
func (r *RocketMQ) Close() error { return wrap("close RocketMQ", r.pod.close()) }

func (r *RocketMQ) server(class, settings string, flags []string) process {
	if r.TLS() != nil {
		flags = append(flags, "-Dtls.server.mode=enforcing", "-Dtls.test.mode.enable=false",
			"-Dtls.server.certPath="+configDir+"/"+certFile, "-Dtls.server.keyPath="+configDir+"/"+keyFile)
	}
	return process{
		command: rocketMQJava("", append(flags, class, "-c", configDir+"/server.properties")),
		files:   map[string]string{"server.properties": settings},
	}
}

const rocketMQLogging = `<configuration>
  <statusListener class="org.apache.rocketmq.logging.ch.qos.logback.core.status.NopStatusListener"/>
  <appender name="out" class="org.apache.rocketmq.logging.ch.qos.logback.core.ConsoleAppender">
    <target>System.err</target>
    <encoder><pattern>%d %p %m \(%c\)%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="out"/></root>
</configuration>
`

func (r *RocketMQ) describe(p *pod) (err error) {
	cfg := r.cfg
	if r.certs, err = newCertificates(cfg.TLS); err != nil {
		return err
	}
	p.files = merge(r.certs.files, map[string]string{"logback.xml": rocketMQLogging})
	if cfg.isVersion4() {
		maps.Copy(p.files, r.version4Files())
	}
	ports, err := p.publish(3 + cfg.Brokers*cfg.Replication.nodes())
	if err != nil {
		return err
	}
	r.nameServer, r.controller, r.proxy, r.direct, r.advertised = ports[0], ports[1], ports[2], ports[3:], slices.Clone(ports[3:])

	settings := properties(map[string]string{"listenPort": fmt.Sprint(r.nameServer)}, r.controllerSettings(), cfg.NameServerSettings)
	p.add("the RocketMQ name server", r.server("org.apache.rocketmq.namesrv.NamesrvStartup", settings, r.javaFlags(false)), r.nameServerReady)

	for i := range r.direct {
		if cfg.Proxy != nil {
			if r.advertised[i], err = cfg.Proxy.front(r.direct[i]); err != nil {
				return err
			}
			// A broker advertises the port it listens on, so it takes the proxy's number.
			p.published[r.direct[i]] = r.advertised[i]
		}
		settings := properties(r.brokerSettings(i), r.replicaSettings(i), cfg.Settings)
		flags := append(r.javaFlags(cfg.FullSpeed), cfg.JavaFlags...)
		p.add(fmt.Sprint("RocketMQ ", r.nameOf(i), " at ", r.advertised[i]), r.server("org.apache.rocketmq.broker.BrokerStartup", settings, flags),
			func(ctx context.Context) error { return r.brokerReady(ctx, i) })
	}
	return nil
}

func (r *RocketMQ) brokerSettings(i int) map[string]string {
	s := map[string]string{
		"brokerClusterName":     rocketMQCluster,
		"brokerName":            r.nameOf(i),
		"brokerIP1":             loopback.String(),
		"brokerIP2":             loopback.String(),
		"listenPort":            fmt.Sprint(r.advertised[i]),
		"haListenPort":          fmt.Sprint(9090 + i), // not published
		"namesrvAddr":           r.nameServer.addr(),
		"autoCreateTopicEnable": "false",
		// The lowest allowed: it bounds the wait when the name server starts second.
		"registerNameServerPeriod": "10000",

		// A small store, which does not purge itself on a disk that is nearly full.
		"mappedFileSizeCommitLog":    "67108864",
		"mappedFileSizeConsumeQueue": "2000000",
		"maxHashSlotNum":             "10000",
		"maxIndexNum":                "400000",
		"enableCompaction":           "false",
		"cleanFileForciblyEnable":    "false",
		"diskMaxUsedSpaceRatio":      "95",

		// A busy machine must not make the broker refuse sends.
		"brokerFastFailureEnable":     "false",
		"osPageCacheBusyTimeOutMills": "60000",
	}
	if c := r.cfg.Credentials; c.set() && r.cfg.isVersion4() {
		s["aclEnable"] = "true"
	} else if c.set() {
		const auth = "org.apache.rocketmq.auth."
		s["authenticationEnabled"], s["authorizationEnabled"] = "true", "true"
		s["authenticationMetadataProvider"] = auth + "authentication.provider.LocalAuthenticationMetadataProvider"
		s["authorizationMetadataProvider"] = auth + "authorization.provider.LocalAuthorizationMetadataProvider"
		s["initAuthenticationUser"] = fmt.Sprintf(`{"username":%q,"password":%q}`, c.User, c.Password)
		s["innerClientAuthenticationCredentials"] = fmt.Sprintf(`{"accessKey":%q,"secretKey":%q}`, c.User, c.Password)
	}
	return s
}

// version4Files are what 4.x reads from its home directory.
func (r *RocketMQ) version4Files() map[string]string {
	logging := strings.ReplaceAll(rocketMQLogging, "org.apache.rocketmq.logging.", "")
	return map[string]string{
		"conf/logback_namesrv.xml": logging, "conf/logback_broker.xml": logging, "conf/logback_tools.xml": logging,
		"conf/plain_acl.yml": fmt.Sprintf("accounts:\n- {accessKey: %q, secretKey: %q, admin: true}\n",
			r.cfg.Credentials.User, r.cfg.Credentials.Password),
	}
}
