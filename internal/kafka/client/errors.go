package client

import (
	"crypto/tls"
	"errors"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// ErrNoAnswer says that a broker's answer lacks something that was asked for.
var ErrNoAnswer = errors.New("the broker's answer leaves it out")

// Code returns the error for a code in an answer, or nil. It matches the kafka-go Error and the kerr.Error of that code.
func Code(code int16) error {
	if code == 0 {
		return nil
	}
	return codedError{kerr.ErrorForCode(code), kafkago.Error(code)}
}

type codedError struct {
	cause error
	code  kafkago.Error
}

func (e codedError) Error() string   { return e.cause.Error() }
func (e codedError) Unwrap() []error { return []error{e.code, e.cause} }

// Is reports whether err holds one of the codes.
func Is(err error, codes ...kafkago.Error) bool {
	code, ok := errors.AsType[kafkago.Error](err)
	return ok && slices.Contains(codes, code)
}

// Translate prepares an error that came straight from franz-go for [Is] and [Lasting].
func (c *Client) Translate(err error) error {
	if coded, ok := errors.AsType[*kerr.Error](err); ok {
		err = codedError{err, kafkago.Error(coded.Code)}
	}
	if !c.proof.Load() && refusesUs(err) {
		return lastingError{err}
	}
	return err
}

func refusesUs(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return untrusted || notTLS ||
		Is(err, kafkago.SASLAuthenticationFailed, kafkago.UnsupportedSASLMechanism, kafkago.IllegalSASLState)
}

type lastingError struct{ error }

func (e lastingError) Unwrap() error { return e.error }

// Lasting reports whether err will not pass until someone changes a setting. Credentials and certificates count only
// if they have never worked.
func Lasting(err error) bool {
	_, ok := errors.AsType[lastingError](err)
	return ok || errors.Is(err, kgo.ErrClientClosed) || Is(err,
		kafkago.TopicAuthorizationFailed, kafkago.GroupAuthorizationFailed, kafkago.ClusterAuthorizationFailed,
		kafkago.InvalidTopic, kafkago.InvalidGroupId, kafkago.InvalidSessionTimeout, kafkago.InconsistentGroupProtocol,
		kafkago.FencedInstanceID, kafkago.UnsupportedVersion, kafkago.UnsupportedForMessageFormat,
		kafkago.UnsupportedCompressionType)
}
