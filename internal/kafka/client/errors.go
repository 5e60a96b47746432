package client

import (
	"errors"
	"fmt"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// ErrNoAnswer says that a broker's answer lacks something that was asked for.
var ErrNoAnswer = errors.New("the broker's answer leaves it out")

// Code returns the error for a code in an answer, or nil. It matches the kafka-go Error and the kerr.Error of that code.
func Code(code int16) error {
	if code == 0 {
		return nil
	}
	return withCode(kerr.ErrorForCode(code), code)
}

func withCode(cause error, code int16) error {
	err := codedError{cause, kafkago.Error(code)}
	if Is(err, kafkago.TopicAuthorizationFailed, kafkago.GroupAuthorizationFailed, kafkago.ClusterAuthorizationFailed,
		kafkago.InvalidTopic, kafkago.InvalidGroupId, kafkago.InvalidSessionTimeout, kafkago.InconsistentGroupProtocol,
		kafkago.FencedInstanceID, kafkago.UnsupportedVersion, kafkago.UnsupportedForMessageFormat,
		kafkago.UnsupportedCompressionType) {
		return retry.Final(err)
	}
	return err
}

type codedError struct {
	cause error
	code  kafkago.Error
}

func (e codedError) Error() string {
	return fmt.Sprintf("[%d] %s (%v)", e.code, e.code.Title(), e.cause)
}

func (e codedError) Unwrap() []error { return []error{e.code, e.cause} }

// Is reports whether err holds one of the codes.
func Is(err error, codes ...kafkago.Error) bool {
	code, ok := errors.AsType[kafkago.Error](err)
	return ok && slices.Contains(codes, code)
}

// Translate prepares an error that came straight from franz-go for [Is] and [Lasting].
func (c *Client) Translate(err error) error {
	if coded, ok := errors.AsType[*kerr.Error](err); ok {
		err = withCode(err, coded.Code)
	}
	if hungUp(err) {
		err = fmt.Errorf("the broker is down, or else: %w", err)
	}
	if Is(err, kafkago.IllegalSASLState) {
		err = fmt.Errorf("SASL is set, but this listener may take none: %w", err)
	}
	if errors.Is(err, kgo.ErrClientClosed) {
		return retry.Final(err)
	}
	return c.login.Failed(err, Is(err, kafkago.SASLAuthenticationFailed, kafkago.UnsupportedSASLMechanism, kafkago.IllegalSASLState))
}

func hungUp(err error) bool {
	_, ok := errors.AsType[*kgo.ErrFirstReadEOF](err)
	return ok
}

// Lasting reports whether err will not pass until someone changes a setting.
func Lasting(err error) bool { return retry.IsFinal(err) }
