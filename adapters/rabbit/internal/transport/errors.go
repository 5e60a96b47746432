package transport

import (
	"errors"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// FinalIfRefused marks a missing permission as final.
func FinalIfRefused(err error) error {
	if Code(err) == amqp.AccessRefused {
		return retry.Final(err)
	}
	return err
}

// Says reports whether err is a refusal by the broker that has this code and holds this text.
func Says(err error, code int, text string) bool {
	refusal, ok := errors.AsType[*amqp.Error](err)
	return ok && refusal.Code == code && strings.Contains(refusal.Reason, text)
}

// Code returns the AMQP reply code in err, or zero.
func Code(err error) int {
	if refusal, ok := errors.AsType[*amqp.Error](err); ok {
		return refusal.Code
	}
	return 0
}
