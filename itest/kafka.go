package itest

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// KafkaConfig describes a KRaft cluster. The zero value is one plain node.
type KafkaConfig struct {
	// Image defaults to $EVENKEEL_KAFKA_IMAGE, or else apache/kafka.
	Image string
	// Nodes is 1 to 4, and defaults to the number of Racks or else 1. Node ids
	// count from 0. A cluster of 3 or 4 survives the loss of any one node; in a
	// cluster of 2, node 0 is the only controller.
	Nodes int
	// Racks is empty, or has the rack of each node.
	Racks []string
	// Settings are server properties for every node. They override the kit's,
	// among which is auto.create.topics.enable=false.
	Settings map[string]string
	// TLS makes the listener at SecureAddrs use TLS.
	TLS bool
	// Credentials make the listener at SecureAddrs ask for SASL: PLAIN,
	// SCRAM-SHA-256 or SCRAM-SHA-512.
	Credentials Credentials
	// Proxy adds the plain listener at ProxyAddrs.
	Proxy Proxy
	// FullSpeed trades a quick start for peak speed, for benchmarks: the
	// optimising compiler, a 2 GiB heap and the default thread pools.
	FullSpeed bool
}

func (c KafkaConfig) validate() error {
	switch {
	case c.Nodes < 1 || c.Nodes > 4:
		return fmt.Errorf("config field Nodes is %d, want 1 to 4", c.Nodes)
	case len(c.Racks) != 0 && len(c.Racks) != c.Nodes:
		return fmt.Errorf("config field Racks has %d entries for %d nodes", len(c.Racks), c.Nodes)
	}
	return c.Credentials.validate()
}

// Kafka is a running cluster.
type Kafka struct {
	pod   *pod
	certs certificates
	// The ports by node id. The proxies at proxies forward to proxied.
	plain, secure, proxied, proxies, controllers []port
}

// StartKafka starts a cluster and waits until it serves producers, groups and
// transactions. The context covers only the start; Close ends the cluster.
func StartKafka(ctx context.Context, cfg KafkaConfig) (*Kafka, error) {
	cfg.Nodes = cmp.Or(cfg.Nodes, len(cfg.Racks), 1)
	if err := cfg.validate(); err != nil {
		return nil, wrap("start Kafka", err)
	}
	k := &Kafka{}
	image := cmp.Or(cfg.Image, os.Getenv("EVENKEEL_KAFKA_IMAGE"), "apache/kafka:4.4.0")
	var err error
	if k.pod, err = launch(ctx, image, func(p *pod) error { return k.describe(p, cfg) }); err != nil {
		return nil, wrap("start Kafka", err)
	}
	if err := k.awaitCoordinators(ctx); err != nil {
		return nil, wrap("start Kafka", errors.Join(err, k.Close()))
	}
	return k, nil
}

// Addrs returns each node's plain listener, which never asks for credentials.
func (k *Kafka) Addrs() []string { return addrs(k.plain) }

// SecureAddrs returns each node's listener for TLS and SASL, if either is configured.
func (k *Kafka) SecureAddrs() []string { return addrs(k.secure) }

// ProxyAddrs returns each node's proxy, if configured. A client that starts from
// these is told only of proxies, while one that starts from Addrs meets none.
func (k *Kafka) ProxyAddrs() []string { return addrs(k.proxies) }

// TLS returns a client configuration that trusts the cluster, or nil without TLS.
func (k *Kafka) TLS() *tls.Config { return k.certs.clientConfig() }

// Nodes returns the nodes, indexed by broker id.
func (k *Kafka) Nodes() []*Node { return slices.Clone(k.pod.nodes) }

// Tools returns the container in which Java runs. It stays up when nodes do not.
func (k *Kafka) Tools() *Container { return k.pod.tools }

// Java runs a main class from Kafka's jars in Tools and returns its standard
// output. For example, kafka-topics.sh is org.apache.kafka.tools.TopicCommand.
func (k *Kafka) Java(ctx context.Context, class string, args ...string) (string, error) {
	return k.pod.tools.Exec(ctx, slices.Concat(kafkaJava(false), []string{class}, args)...)
}

// Close removes the cluster and its data. Further calls do nothing.
func (k *Kafka) Close() error { return wrap("close Kafka", k.pod.close()) }

func (k *Kafka) describe(p *pod, cfg KafkaConfig) (err error) {
	if k.certs, err = newCertificates(cfg.TLS); err != nil {
		return err
	}
	if err := k.choosePorts(p, cfg); err != nil {
		return err
	}
	p.files = merge(k.certs.files, map[string]string{"log4j2.properties": kafkaLogging})
	clusterID := rand.Text()[:21] + "A" // 16 bytes in base64
	for id := range cfg.Nodes {
		p.add(fmt.Sprintf("Kafka node %d", id), process{
			command: []string{"sh", "-c", kafkaScript(cfg, clusterID)},
			files: map[string]string{
				"server.properties": properties(kafkaSettings(cfg), k.nodeSettings(cfg, id), cfg.Settings),
			},
		}, func(ctx context.Context) error { return k.nodeReady(ctx, id) })
	}
	return nil
}

func (k *Kafka) choosePorts(p *pod, cfg KafkaConfig) (err error) {
	// Two voters would survive no more failures than one, nor four than three.
	voters := 1
	if cfg.Nodes >= 3 {
		voters = 3
	}
	for i := range voters {
		k.controllers = append(k.controllers, port(9090+i)) // not published
	}
	if k.plain, err = p.publish(cfg.Nodes); err != nil {
		return err
	}
	if cfg.TLS || cfg.Credentials.set() {
		if k.secure, err = p.publish(cfg.Nodes); err != nil {
			return err
		}
	}
	if cfg.Proxy == nil {
		return nil
	}
	if k.proxied, err = p.publish(cfg.Nodes); err != nil {
		return err
	}
	for _, target := range k.proxied {
		front, err := cfg.Proxy.front(target)
		if err != nil {
			return err
		}
		k.proxies = append(k.proxies, front)
	}
	return nil
}

func kafkaJava(fullSpeed bool) []string {
	return slices.Concat([]string{"java"}, javaFlags(fullSpeed),
		[]string{"-Dlog4j2.configurationFile=" + configDir + "/log4j2.properties", "-cp", "/opt/kafka/libs/*"})
}

// kafkaScript formats the storage on a node's first start, and runs the broker.
func kafkaScript(cfg KafkaConfig, clusterID string) string {
	java := func(fullSpeed bool) string { return strings.Join(kafkaJava(fullSpeed), " ") }
	server := configDir + "/server.properties"
	format := fmt.Sprintf("%s kafka.tools.StorageTool format --cluster-id %s --config %s", java(false), clusterID, server)
	if c := cfg.Credentials; c.set() {
		for _, mechanism := range []string{"SCRAM-SHA-256", "SCRAM-SHA-512"} {
			format += fmt.Sprintf(" --add-scram '%s=[name=%s,password=%s]'", mechanism, c.User, c.Password)
		}
	}
	return fmt.Sprintf("set -ef; [ -d %s ] || %s; exec %s kafka.Kafka %s", dataDir, format, java(cfg.FullSpeed), server)
}

const kafkaLogging = `appender.out.type=Console
appender.out.name=out
appender.out.target=SYSTEM_ERR
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %m (%c)%n
rootLogger.level=WARN
rootLogger.appenderRef.out.ref=out
`

// kafkaSettings are the server properties that all nodes share.
func kafkaSettings(cfg KafkaConfig) map[string]string {
	replicas := strconv.Itoa(min(cfg.Nodes, 3))
	s := map[string]string{
		"log.dirs":                   dataDir,
		"controller.listener.names":  "CONTROLLER",
		"inter.broker.listener.name": "PLAIN",
		"auto.create.topics.enable":  "false",

		"offsets.topic.num.partitions":             "4",
		"offsets.topic.replication.factor":         replicas,
		"transaction.state.log.num.partitions":     "1",
		"transaction.state.log.replication.factor": replicas,
		"transaction.state.log.min.isr":            "1",

		"group.initial.rebalance.delay.ms": "0",
		"group.min.session.timeout.ms":     "100",
		"broker.heartbeat.interval.ms":     "500",
		// A busy machine must not make a node give up while its peers start.
		"initial.broker.registration.timeout.ms": strconv.FormatInt(waitLimit.Milliseconds(), 10),
		"metadata.max.idle.interval.ms":          "0",
		"log.cleaner.dedupe.buffer.size":         "4194304",
	}
	if !cfg.FullSpeed {
		s["num.network.threads"], s["num.io.threads"], s["background.threads"] = "1", "3", "2"
	}
	secure := "PLAINTEXT"
	if cfg.TLS {
		secure = "SSL"
		s["ssl.keystore.type"], s["ssl.keystore.location"] = "PEM", configDir+"/"+keyStoreFile
	}
	if c := cfg.Credentials; c.set() {
		secure = "SASL_" + secure
		const listener, modules = "listener.name.secure.", "org.apache.kafka.common.security."
		s[listener+"sasl.enabled.mechanisms"] = "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512"
		s[listener+"plain.sasl.jaas.config"] = fmt.Sprintf(`%splain.PlainLoginModule required "user_%s"="%s";`, modules, c.User, c.Password)
		s[listener+"scram-sha-256.sasl.jaas.config"] = modules + "scram.ScramLoginModule required;"
		s[listener+"scram-sha-512.sasl.jaas.config"] = modules + "scram.ScramLoginModule required;"
	}
	s["listener.security.protocol.map"] = "CONTROLLER:PLAINTEXT,PLAIN:PLAINTEXT,PROXIED:PLAINTEXT,SECURE:" + secure
	return s
}

func (k *Kafka) nodeSettings(cfg KafkaConfig, id int) map[string]string {
	s := map[string]string{"node.id": strconv.Itoa(id), "process.roles": "broker"}
	if len(cfg.Racks) > 0 && cfg.Racks[id] != "" {
		s["broker.rack"] = cfg.Racks[id]
	}
	if id < len(k.controllers) {
		s["process.roles"] = "broker,controller"
	}
	var listeners, advertised, voters []string
	listen := func(name string, bound, public []port) {
		if id < len(bound) {
			listeners = append(listeners, fmt.Sprintf("%s://0.0.0.0:%d", name, bound[id]))
			advertised = append(advertised, name+"://"+public[id].addr())
		}
	}
	listen("PLAIN", k.plain, k.plain)
	listen("SECURE", k.secure, k.secure)
	listen("PROXIED", k.proxied, k.proxies)
	listen("CONTROLLER", k.controllers, k.controllers)
	for voter, p := range k.controllers {
		voters = append(voters, fmt.Sprintf("%d@%s", voter, p.addr()))
	}
	s["listeners"] = strings.Join(listeners, ",")
	s["advertised.listeners"] = strings.Join(advertised, ",")
	s["controller.quorum.voters"] = strings.Join(voters, ",")
	return s
}
