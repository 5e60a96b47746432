package wire

import (
	"crypto/tls"
	"errors"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
)

// Code returns the error for a code in a response, or nil.
func Code(code int16) error {
	if code == 0 {
		return nil
	}
	return kafkago.Error(code)
}

// Is reports whether err holds one of the codes.
func Is(err error, codes ...kafkago.Error) bool {
	code, ok := errors.AsType[kafkago.Error](err)
	return ok && slices.Contains(codes, code)
}

type unsentError struct{ error }

func (e unsentError) Unwrap() error { return e.error }

// Unsent reports whether a failed request is sure not to have reached the broker.
func Unsent(err error) bool {
	_, ok := errors.AsType[unsentError](err)
	return ok
}

type lastingError struct{ error }

func (e lastingError) Unwrap() error { return e.error }

// Lasting reports whether err will not pass until someone changes a setting. Credentials and certificates count only
// if they have never worked and have failed twice: kafka-go reports a connection cut during SASL as a wrong password.
func Lasting(err error) bool {
	_, ok := errors.AsType[lastingError](err)
	return ok || errors.Is(err, ErrClosed) || Is(err,
		kafkago.TopicAuthorizationFailed, kafkago.GroupAuthorizationFailed, kafkago.ClusterAuthorizationFailed,
		kafkago.InvalidTopic, kafkago.InvalidGroupId, kafkago.InvalidSessionTimeout, kafkago.InconsistentGroupProtocol,
		kafkago.UnsupportedVersion, kafkago.UnsupportedForMessageFormat, kafkago.UnsupportedCompressionType)
}

func refusesUs(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return untrusted || notTLS ||
		Is(err, kafkago.SASLAuthenticationFailed, kafkago.UnsupportedSASLMechanism, kafkago.IllegalSASLState)
}
