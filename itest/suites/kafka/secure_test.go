//go:build containers

package kafka_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/internal/harness"
)

func mechanisms(t *testing.T, password string) []sasl.Mechanism {
	all := []sasl.Mechanism{plain.Mechanism{Username: credentials.User, Password: password}}
	for _, algorithm := range []scram.Algorithm{scram.SHA256, scram.SHA512} {
		mechanism, err := scram.Mechanism(algorithm, credentials.User, password)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, mechanism)
	}
	return all
}

func (t *trial) secureConfigs(tls *tls.Config, mechanism sasl.Mechanism) (kafka.SinkConfig, kafka.SourceConfig) {
	source := t.sourceConfig()
	source.Brokers, source.TLS, source.SASL = cluster.SecureAddrs(), tls, mechanism
	return kafka.SinkConfig{Brokers: cluster.SecureAddrs(), TLS: tls, SASL: mechanism}, source
}

func TestTLSAndSASL(tt *testing.T) {
	for _, mechanism := range mechanisms(tt, credentials.Password) {
		tt.Run(mechanism.Name(), func(tt *testing.T) {
			t := newTrial(tt, itest.KafkaTopic{})
			sink, source := t.secureConfigs(cluster.TLS(), mechanism)
			t.must(t.producer(sink).Send(t.ctx, t.messages("k", "secure")...))
			t.start(source, t.keep)
			t.expect("secure")
		})
	}
}

func TestWrongCredentialsAreReturnedWithoutTheSecret(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	refused := func(tls *tls.Config, mechanism sasl.Mechanism, cause string) {
		sink, source := t.secureConfigs(tls, mechanism)
		for _, err := range []error{t.producer(sink).Send(t.ctx, t.messages("k", "v")...), t.consume(t.ctx, source, nil, t.keep)} {
			if text := fmt.Sprint(err); !strings.Contains(text, cause) || strings.Contains(text+t.logged(), "-secret") || t.ctx.Err() != nil {
				t.Errorf("%s: got %v", mechanism.Name(), err)
			}
		}
	}
	for _, mechanism := range mechanisms(tt, "wrong-secret") {
		refused(cluster.TLS(), mechanism, "SASL Authentication Failed")
	}
	refused(new(tls.Config), mechanisms(tt, credentials.Password)[0], "certificate")
}

func TestForgottenTLSIsNamed(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	_, source := t.secureConfigs(nil, nil)
	t.start(source, t.keep)
	t.await("a hint", func() bool { return strings.Contains(t.logged(), "TLS") })
}

func TestSecureSchemeNeverConnectsInClearText(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	sink, source := t.secureConfigs(nil, mechanisms(tt, credentials.Password)[0])
	sink.Brokers = []string{"SASL_SSL://" + sink.Brokers[0]}
	source.Brokers = sink.Brokers
	// Only a handshake could find that the system does not trust the test's certificate.
	for _, err := range []error{t.producer(sink).Send(t.ctx, t.messages("k", "v")...), t.consume(t.ctx, source, nil, t.keep)} {
		if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); !untrusted {
			t.Errorf("got %v", err)
		}
	}
}

// Each client must log in again on a connection that is already open.
func TestSessionsAreRenewed(tt *testing.T) {
	t := newTrial(tt, itest.KafkaTopic{})
	mechanism := mechanisms(tt, credentials.Password)[0]
	sinkLogins, sourceLogins, adminLogins := harness.CountLogins(mechanism), harness.CountLogins(mechanism), harness.CountLogins(mechanism)
	sink, source := t.secureConfigs(cluster.TLS(), nil)
	sink.SASL, sink.Dial, source.SASL, source.Dial = sinkLogins, sinkLogins.Dial, sourceLogins, sourceLogins.Dial
	admin, err := kafka.NewAdmin(kafka.AdminConfig{Brokers: sink.Brokers, TLS: sink.TLS, SASL: adminLogins, Dial: adminLogins.Dial})
	t.must(err)
	defer admin.Close()
	producer := t.producer(sink)
	t.start(source, t.keep)

	var values []string
	t.await("two renewals by each client", func() bool {
		if len(values) > 0 {
			time.Sleep(saslLifetime)
		}
		values = counted("", len(values)+1)
		t.must(producer.Send(t.ctx, t.messages("k", values[len(values)-1])...))
		_, err := admin.Cluster(t.ctx)
		t.must(err)
		t.expect(values...)
		return min(sinkLogins.Renewals(), sourceLogins.Renewals(), adminLogins.Renewals()) >= 2
	})
}
