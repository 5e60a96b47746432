package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

const passwordVariable = "EVENKEEL_PASSWORD"

var connectionFlags = []string{"brokers", "tls", "tls-ca", "tls-cert", "tls-key", "sasl", "user", "password-file", "timeout"}

// connection holds the flags that say how to reach a cluster.
type connection struct {
	flags                    *flagSet
	brokers                  []string
	tls                      bool
	ca, cert, key            string
	sasl, user, passwordFile string
	timeout                  time.Duration
	spacedPassword           bool // it starts or ends with a space, which may be a slip
}

func addConnectionFlags(f *flagSet) *connection {
	c := &connection{flags: f}
	f.list(&c.brokers, "brokers", "`addresses` of some brokers, as host:port")
	f.alias("bootstrap-server", "brokers")
	f.BoolVar(&c.tls, "tls", false, "use TLS; the next three flags and SSL:// addresses imply it")
	f.StringVar(&c.ca, "tls-ca", "", "PEM `file` of the authorities to trust, instead of the system's")
	f.StringVar(&c.cert, "tls-cert", "", "PEM `file` of a client certificate")
	f.StringVar(&c.key, "tls-key", "", "PEM `file` of its key, if that is not in the same file")
	f.StringVar(&c.sasl, "sasl", "", "SASL `mechanism`: plain, scram-sha-256 or scram-sha-512")
	f.StringVar(&c.user, "user", "", "SASL user `name`")
	f.StringVar(&c.passwordFile, "password-file", "", "`file` that holds the password; or set "+passwordVariable)
	f.DurationVar(&c.timeout, "timeout", time.Minute, "`time` allowed for reading the cluster")
	f.section("A live cluster (each flag is also a variable, such as EVENKEEL_TLS_CA)", connectionFlags...)
	return c
}

// config fills in from the environment what the command line leaves out.
func (c *connection) config(getenv func(string) string) (cfg client.Config, err error) {
	for _, name := range connectionFlags {
		variable := "EVENKEEL_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		if value := strings.TrimSpace(getenv(variable)); value != "" && c.flags.given(name) == "" {
			if err := c.flags.Set(name, value); err != nil {
				return cfg, usagef("%s is %q, which --%s does not take", variable, value, name)
			}
		}
	}
	if len(c.brokers) == 0 {
		return cfg, errNoCluster
	}
	if c.timeout <= 0 {
		return cfg, usagef("--timeout is %v, but must be above 0", c.timeout)
	}
	cfg.Brokers = c.brokers
	if cfg.TLS, err = c.tlsConfig(); err != nil {
		return cfg, err
	}
	if cfg.SASL, err = c.mechanism(getenv(passwordVariable)); err != nil {
		return cfg, err
	}
	if cfg, err = cfg.Clean(); err != nil {
		return cfg, usagef("--brokers%s", strings.TrimPrefix(err.Error(), "Brokers"))
	}
	return cfg, nil
}

var errNoCluster = usagef("name a cluster with --brokers or EVENKEEL_BROKERS")

func (c *connection) tlsConfig() (*tls.Config, error) {
	if !c.tls && c.ca+c.cert+c.key == "" {
		return nil, nil
	}
	cfg := &tls.Config{}
	if c.ca != "" {
		pem, err := readText(c.ca, nil)
		if err != nil {
			return nil, fmt.Errorf("--tls-ca: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); !cfg.RootCAs.AppendCertsFromPEM([]byte(pem)) {
			return nil, fmt.Errorf("--tls-ca: %s holds no PEM certificate; export one from a Java trust store with keytool -exportcert -rfc", c.ca)
		}
	}
	if c.cert == "" && c.key != "" {
		return nil, usagef("--tls-key needs --tls-cert")
	}
	if c.cert != "" {
		pair, err := readKeyPair(c.cert, cmp.Or(c.key, c.cert))
		if err != nil {
			return nil, fmt.Errorf("--tls-cert: %w", err)
		}
		cfg.Certificates = []tls.Certificate{pair}
	}
	return cfg, nil
}

func readKeyPair(certFile, keyFile string) (tls.Certificate, error) {
	cert, certErr := readText(certFile, nil)
	key, keyErr := readText(keyFile, nil)
	if err := cmp.Or(certErr, keyErr); err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair([]byte(cert), []byte(key))
}

// blankEnd is the line break after a password, with any blank lines. Spaces before it may belong to the password.
var blankEnd = regexp.MustCompile(`[\r\n]\s*$`)

func (c *connection) mechanism(password string) (sasl.Mechanism, error) {
	name := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(c.sasl)), "_", "-")
	switch {
	case name == "" && c.user+c.passwordFile == "":
		return nil, nil
	case !slices.Contains([]string{"plain", "scram-sha-256", "scram-sha-512"}, name):
		return nil, usagef("--sasl is %q, but must be plain, scram-sha-256 or scram-sha-512", c.sasl)
	case c.user == "":
		return nil, usagef("--sasl needs --user")
	}
	if c.passwordFile != "" {
		text, err := readText(c.passwordFile, nil)
		if err != nil {
			return nil, fmt.Errorf("--password-file: %w", err)
		}
		password = blankEnd.ReplaceAllString(text, "")
	}
	if password == "" {
		return nil, usagef("--sasl needs a password, in %s or --password-file", passwordVariable)
	}
	c.spacedPassword = password != strings.TrimSpace(password)
	if name == "plain" {
		return plain.Mechanism{Username: c.user, Password: password}, nil
	}
	algorithm := scram.SHA256
	if name == "scram-sha-512" {
		algorithm = scram.SHA512
	}
	mechanism, err := scram.Mechanism(algorithm, c.user, password)
	if err != nil { // its text quotes the password
		return nil, errors.New("the user name or the password has a character that SCRAM forbids")
	}
	return mechanism, nil
}

// explain adds what to try to the failures whose own words do not say.
func (c *connection) explain(err error) error {
	if c.spacedPassword {
		err = fmt.Errorf("%w (the password starts or ends with a space, and was sent so)", err)
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("%w (--timeout is %v)", err, c.timeout)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("%w (check that --tls and --sasl match the listener)", err)
	}
	return err
}
