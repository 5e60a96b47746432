package topology

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"regexp"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/transport"
	"github.com/evenkeel/evenkeel/internal/retry"
)

const (
	argDeliveryLimit = "x-delivery-limit"
	argDeadLetter    = "x-dead-letter-exchange"
	argMaxPriority   = "x-max-priority"

	// NoLimit is the DeliveryLimit of a queue that takes a message back any number of times.
	NoLimit = -1
	// defaultLimit is that of a quorum queue from RabbitMQ 4.0 on.
	defaultLimit = 20
)

// Queue is what is known of a queue. Policies do not show over AMQP.
type Queue struct {
	Name string
	// Type is empty if it is unknown.
	Type string
	// Unknown says why the queue's arguments could not all be read. While it is set, false may mean unknown below.
	Unknown string

	SingleActive, AutoDelete, Priorities bool
	// DeadLetters says that the queue has a dead-letter exchange. DeadLetterExchange is empty if that is the default
	// exchange, or if its name is unknown.
	DeadLetters        bool
	DeadLetterExchange string
	// DeliveryLimit is how often a message may come back before the broker drops or dead-letters it, or [NoLimit].
	DeliveryLimit int64
	// LimitAssumed says that DeliveryLimit is only the broker's default, which a policy may well replace.
	LimitAssumed bool
	// LimitWanted says that the user wants the broker to act on the limit.
	LimitWanted bool
	// Countable says that the user may ask how many messages and consumers the queue has.
	Countable bool
}

// Stated is what the user says of a queue's policies.
type Stated struct {
	// DeliveryLimit is zero if nothing is said, and -1 to leave it to the broker.
	DeliveryLimit int
	DeadLetters   bool
}

// With returns the queue with what the user has stated.
func (q Queue) With(stated Stated) Queue {
	q.DeadLetters = q.DeadLetters || stated.DeadLetters
	q.LimitWanted = stated.DeliveryLimit < 0
	if stated.DeliveryLimit > 0 && q.Type != Classic {
		q.DeliveryLimit, q.LimitAssumed = int64(stated.DeliveryLimit), false
	}
	return q
}

// Drops reports whether the broker drops a message that comes back too often.
func (q Queue) Drops() bool { return q.DeliveryLimit >= 0 && !q.DeadLetters && !q.LimitWanted }

// NearLimit reports whether a message that has come back this often has used up half of the delivery limit. The other
// half is left for crashes, each of which costs a delivery before anything can be done.
func (q Queue) NearLimit(returns int64) bool {
	return q.DeliveryLimit >= 0 && returns >= q.DeliveryLimit-q.DeliveryLimit/2
}

// MayGiveBack reports whether a message that has come back this often may be requeued merely to be handled sooner.
func (q Queue) MayGiveBack(returns int64) bool {
	const leastLikelyLimit = 2
	return !q.NearLimit(returns) && (!q.LimitAssumed || returns < leastLikelyLimit)
}

// LogUnknown says what [Inspect] could not check.
func (q Queue) LogUnknown(log *slog.Logger) {
	if q.Unknown != "" {
		log.Warn("rabbit: the queue's delivery limit, dead-letter exchange, single active consumer and auto-delete could not be checked",
			"reason", q.Unknown, "type", q.Type, "assumed_limit", q.DeliveryLimit)
	}
}

// Inspect learns what it can of a queue that exists, and changes nothing. It refuses a stream.
func Inspect(ctx context.Context, conn *transport.Conn, name string) (Queue, error) {
	_, err := Count(ctx, conn, name)
	countable := err == nil
	if !countable && transport.Code(err) != amqp.AccessRefused { // some releases ask for the configure permission
		return Queue{}, fmt.Errorf("looking at queue %q: %w", name, err)
	}
	d := newDeclaration()
	for again := true; again; {
		attempt := d
		attempt.args = maps.Clone(d.args)
		err := conn.Try(ctx, func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(name, attempt.durable, attempt.autoDelete, false, false, attempt.args)
			return err
		})
		if again, err = d.learn(err); err != nil {
			return Queue{}, fmt.Errorf("looking at queue %q: %w", name, err)
		}
	}
	if d.queueType == "" {
		if d.queueType, err = readType(ctx, conn, name); err != nil {
			return Queue{}, fmt.Errorf("looking at queue %q: %w", name, err)
		}
	}
	if d.queueType == Stream {
		return Queue{}, retry.Final(fmt.Errorf("queue %q is a stream, where acks remove nothing and a new consumer skips what is stored; use a classic or quorum queue", name))
	}
	q := d.describe(conn.Version())
	q.Name, q.Countable = name, countable
	return q, nil
}

// declaration is a guess at how a queue was declared. AMQP cannot read that, but the broker's refusal of a wrong guess
// names one difference.
type declaration struct {
	durable, autoDelete bool
	args                amqp.Table
	corrected           map[string]bool

	queueType string // once it is known
	unknown   string
}

func newDeclaration() declaration {
	// Only streams take x-max-age. A queue that exists ignores it, and one that was deleted just now is not made again.
	return declaration{durable: true, args: amqp.Table{amqp.QueueTypeArg: Quorum, "x-max-age": "never"}, corrected: map[string]bool{}}
}

// learn takes the broker's answer to the guess, and reports whether there is a better one to try.
func (d *declaration) learn(answer error) (again bool, err error) {
	have, ok := readMismatch(answer)
	switch code := transport.Code(answer); {
	case answer == nil:
		d.queueType, _ = d.args[amqp.QueueTypeArg].(string)
	case code == amqp.ResourceLocked:
		d.queueType, d.autoDelete = Classic, true // it is exclusive, and goes with its connection
	case code == amqp.AccessRefused:
		d.unknown = "the user lacks the configure permission"
	case code != amqp.PreconditionFailed:
		return false, answer
	case !ok || d.corrected[have.name]:
		d.unknown = "the broker's answer was not understood"
	default:
		d.corrected[have.name] = true
		return d.correct(have), nil
	}
	return false, nil
}

func (d *declaration) correct(have mismatch) (again bool) {
	number, notNumber := strconv.ParseInt(have.value, 10, 64)
	switch {
	case have.name == "durable":
		d.durable = false
	case have.name == "auto_delete":
		d.autoDelete = true
	case have.name == amqp.SingleActiveConsumerArg:
		d.args[have.name] = have.value != "false"
	case have.name == "x-max-age":
		d.queueType = Stream
		return false
	case have.name == amqp.QueueTypeArg && !have.found:
		d.args[have.name] = Classic
	case !have.found:
		d.args[have.name] = nil
		d.unknown = "long names left no room for them in the broker's answer"
		return false
	case have.kind == "bool":
		d.args[have.name] = have.value == "true"
	case have.kind == "longstr" || notNumber != nil:
		d.args[have.name] = have.value
	default:
		d.args[have.name] = number
	}
	return true
}

func (d *declaration) describe(version string) Queue {
	q := Queue{Type: d.queueType, Unknown: d.unknown, AutoDelete: d.autoDelete, DeliveryLimit: NoLimit}
	q.SingleActive, _ = d.args[amqp.SingleActiveConsumerArg].(bool)
	_, q.Priorities = d.args[argMaxPriority]
	_, q.DeadLetters = d.args[argDeadLetter]
	q.DeadLetterExchange, _ = d.args[argDeadLetter].(string)
	if limit, ok := d.args[argDeliveryLimit].(int64); ok {
		q.DeliveryLimit = max(limit, NoLimit)
	} else if q.LimitAssumed = q.Type != Classic; q.LimitAssumed && !strings.HasPrefix(version, "3.") {
		q.DeliveryLimit = defaultLimit
	}
	if q.DeliveryLimit >= unreachableLimit {
		q.DeliveryLimit = NoLimit
	}
	return q
}

// readType needs only the read permission. Other types refuse a stream's argument, and name themselves. A stream
// refuses a consumer with no prefetch, unless the broker sets a default one.
func readType(ctx context.Context, conn *transport.Conn, name string) (string, error) {
	err := conn.Try(ctx, func(ch *amqp.Channel) error {
		_, err := ch.Consume(name, "", false, false, false, false, amqp.Table{"x-stream-offset": "next"})
		return err
	})
	for text, queueType := range map[string]string{"type rabbit_classic": Classic, "type rabbit_quorum": Quorum, "prefetch count is not set": Stream} {
		if transport.Says(err, amqp.PreconditionFailed, text) {
			return queueType, nil
		}
	}
	switch {
	case err == nil:
		return Stream, nil
	case transport.Code(err) == amqp.PreconditionFailed:
		return "", nil
	}
	return "", transport.FinalIfRefused(err)
}

// mismatch is an argument of a queue or an exchange that differs from a declaration's.
type mismatch struct {
	name string
	// found is false if the argument is not set, or if long names pushed its value past the reply's 255 bytes.
	found bool
	// kind is the broker's name for the value's type. It may be empty.
	value, kind string
}

var inequivalent = regexp.MustCompile(
	`^PRECONDITION_FAILED - inequivalent arg '([^']+)'(.* but current is (?:the value )?'(.*?)'(?: of type '(\w+)')?$)?`)

func readMismatch(err error) (mismatch, bool) {
	refusal, ok := errors.AsType[*amqp.Error](err)
	if !ok {
		return mismatch{}, false
	}
	m := inequivalent.FindStringSubmatch(refusal.Reason)
	if m == nil {
		return mismatch{}, false
	}
	return mismatch{name: m[1], found: m[2] != "", value: m[3], kind: m[4]}, true
}
