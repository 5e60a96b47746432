package link

import (
	"errors"
	"regexp"

	amqp "github.com/rabbitmq/amqp091-go"
)

type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// Final marks a fault that trying again will not mend.
func Final(err error) error { return finalError{err} }

// IsFinal reports whether [Final] marked the error.
func IsFinal(err error) bool { return errors.As(err, new(finalError)) }

// Code returns the AMQP reply code in err, or zero.
func Code(err error) int {
	if refusal, ok := errors.AsType[*amqp.Error](err); ok {
		return refusal.Code
	}
	return 0
}

// Existing is an argument of a queue or an exchange, as the broker has it.
type Existing struct {
	Name, Value string
	// Type is the broker's name for the value's type. It may be empty.
	Type string
}

var inequivalent = regexp.MustCompile(
	`^PRECONDITION_FAILED - inequivalent arg '([^']+)' .* but current is (?:the value )?'(.*?)'(?: of type '(\w+)')?$`)

// Mismatch reads the broker's refusal of a declaration that differs from what exists. AMQP has no other way to learn
// an argument. It finds nothing if the argument is not set, or if long names pushed it past the reply's 255 bytes.
func Mismatch(err error) (Existing, bool) {
	refusal, ok := errors.AsType[*amqp.Error](err)
	if !ok || refusal.Code != amqp.PreconditionFailed {
		return Existing{}, false
	}
	m := inequivalent.FindStringSubmatch(refusal.Reason)
	if m == nil {
		return Existing{}, false
	}
	return Existing{Name: m[1], Value: m[2], Type: m[3]}, true
}
