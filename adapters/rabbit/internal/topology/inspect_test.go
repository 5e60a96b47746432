package topology

import (
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
)

func refusal(name, received, current string) *amqp.Error {
	return &amqp.Error{Code: amqp.PreconditionFailed, Reason: "PRECONDITION_FAILED - inequivalent arg '" + name +
		"' for queue 'it's' in vhost '/': received " + received + " but current is " + current}
}

func TestAQueueIsLearnedFromRefusals(t *testing.T) {
	limit := refusal("x-delivery-limit", "none", "the value '5' of type 'long'")
	denied := &amqp.Error{Code: amqp.AccessRefused}
	for name, c := range map[string]struct {
		version string
		answers []error
		want    Queue
	}{
		"plain quorum": {"4.2.5", []error{nil}, Queue{Type: Quorum, LimitAssumed: true, DeliveryLimit: 20}},
		"before 4.0":   {"3.13.7", []error{nil}, Queue{Type: Quorum, LimitAssumed: true, DeliveryLimit: NoLimit}},
		"arguments": {"3.13.7", []error{
			refusal("x-dead-letter-exchange", "none", "the value 'dead' of type 'longstr'"),
			refusal("x-single-active-consumer", "none", "the value 'true' of type 'bool'"), limit, nil,
		}, Queue{Type: Quorum, DeliveryLimit: 5, DeadLetters: true, DeadLetterExchange: "dead", SingleActive: true}},
		"classic": {"4.2.5", []error{
			refusal("durable", "'true'", "'false'"), refusal("auto_delete", "'false'", "'true'"),
			refusal("x-max-priority", "none", "the value '9' of type 'byte'"), refusal("x-queue-type", "the value 'quorum' of type 'longstr'", "none"), nil,
		}, Queue{Type: Classic, DeliveryLimit: NoLimit, AutoDelete: true, Priorities: true}},
		"cut short":     {"4.2.5", []error{refusal("x-dead-letter-exchange", "none", "the value 'de...")}, Queue{LimitAssumed: true, DeliveryLimit: 20, DeadLetters: true, Unknown: "long"}},
		"no progress":   {"4.2.5", []error{limit, limit}, Queue{DeliveryLimit: 5, Unknown: "the"}},
		"no permission": {"4.2.5", []error{denied}, Queue{LimitAssumed: true, DeliveryLimit: 20, Unknown: "the"}},
	} {
		d := newDeclaration()
		for i, answer := range c.answers {
			if again, err := d.learn(answer); err != nil || again != (i < len(c.answers)-1) {
				t.Fatalf("%s: answer %d gave %v, %v", name, i, again, err)
			}
		}
		got := d.describe(c.version)
		if got.Unknown, _, _ = strings.Cut(got.Unknown, " "); got != c.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestAMessageThatIsNotNearTheLimitCanBeGivenBack(t *testing.T) {
	for limit := range int64(30) {
		q := Queue{DeliveryLimit: limit}
		if !q.NearLimit(limit) || limit > 0 && q.NearLimit(0) || q.NearLimit(limit/2-1) {
			t.Errorf("limit %d", limit)
		}
	}
}

func TestALimitThatAPolicyMayLowerIsSpared(t *testing.T) {
	assumed := Queue{Type: Quorum, DeliveryLimit: 20, LimitAssumed: true}
	stated := assumed.With(Stated{DeliveryLimit: 20})
	if !assumed.MayGiveBack(1) || assumed.MayGiveBack(2) || !stated.MayGiveBack(9) || stated.MayGiveBack(10) {
		t.Error("a message is given back too often or too seldom")
	}
}

func FuzzReadMismatch(f *testing.F) {
	f.Add(refusal("x-delivery-limit", "none", "the value '5' of type 'long'").Reason)
	f.Add("PRECONDITION_FAILED - inequivalent arg 'x-queue-type' for que...")
	f.Fuzz(func(t *testing.T, reason string) {
		answer := &amqp.Error{Code: amqp.PreconditionFailed, Reason: reason}
		if got, _ := readMismatch(answer); !strings.Contains(reason, got.name) || !strings.Contains(reason, got.value) {
			t.Fatalf("got %+v", got)
		}
		d := newDeclaration()
		_, _ = d.learn(answer)
		if again, _ := d.learn(answer); again {
			t.Fatal("it would ask for ever")
		}
		d.describe("")
	})
}

func TestReadMismatch(t *testing.T) {
	for err, want := range map[error]mismatch{
		refusal("alternate-exchange", "'evenkeel:16'", "'evenkeel:4'"):              {"alternate-exchange", true, "evenkeel:4", ""},
		refusal("x-dead-letter-exchange", "none", "the value '' of type 'longstr'"): {"x-dead-letter-exchange", true, "", "longstr"},
		refusal("alternate-exchange", "the value 'e' of type 'longstr'", "none"):    {name: "alternate-exchange"},
		refusal("alternate-exchange", "'evenkeel:16'", "'evenkeel:1..."):            {name: "alternate-exchange"},
		&amqp.Error{Reason: "PRECONDITION_FAILED - too large but current is 'x'"}:   {},
	} {
		if got, ok := readMismatch(err); got != want || ok != (want.name != "") {
			t.Errorf("%v: got %+v, %v", err, got, ok)
		}
	}
}
