//go:build containers

package rabbit_test

import (
	"maps"
	"strconv"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit"
)

// queue is a plain client's view of a queue.
type queue struct {
	t    *testing.T
	name string
	ch   *amqp.Channel
	sent int
}

func openQueue(t *testing.T, name string) *queue {
	t.Helper()
	ch, err := connect(t).Channel()
	check(t, err)
	check(t, ch.Confirm(false))
	return &queue{t: t, name: name, ch: ch}
}

func newQueue(t *testing.T, kind rabbit.QueueType, args amqp.Table) *queue {
	t.Helper()
	all := amqp.Table{amqp.QueueTypeArg: string(kind)}
	maps.Copy(all, args)
	for try := 1; ; try++ {
		q := openQueue(t, unique())
		// A busy broker may let the forming of a quorum queue time out.
		if _, err := q.ch.QueueDeclare(q.name, true, false, false, false, all); err == nil || try == 4 {
			check(t, err)
			return q
		}
	}
}

// fill publishes n more messages, whose bodies count from 1.
func (q *queue) fill(n int) {
	q.t.Helper()
	var confirms []*amqp.DeferredConfirmation
	for range n {
		q.sent++
		c, err := q.ch.PublishWithDeferredConfirm("", q.name, false, false, amqp.Publishing{Body: []byte(strconv.Itoa(q.sent))})
		check(q.t, err)
		confirms = append(confirms, c)
	}
	for _, c := range confirms {
		if !c.Wait() {
			q.t.Fatal("a message was not confirmed")
		}
	}
}

func (q *queue) state() amqp.Queue {
	q.t.Helper()
	state, err := q.ch.QueueDeclarePassive(q.name, true, false, false, false, nil)
	check(q.t, err)
	return state
}

func (q *queue) awaitReady(n int) {
	q.t.Helper()
	eventually(q.t, strconv.Itoa(n)+" messages are ready", func() bool { return q.state().Messages == n })
}

func newQueueWithDeadLetters(t *testing.T, kind rabbit.QueueType, args amqp.Table) (q, dead *queue) {
	t.Helper()
	dead = newQueue(t, rabbit.Classic, nil)
	check(t, dead.ch.ExchangeDeclare(dead.name, amqp.ExchangeFanout, true, false, false, false, nil))
	check(t, dead.ch.QueueBind(dead.name, "", dead.name, false, nil))
	all := amqp.Table{"x-dead-letter-exchange": dead.name}
	maps.Copy(all, args)
	return newQueue(t, kind, all), dead
}

// giveBack uses up deliveries of the first message, as consumers that crash would.
func (q *queue) giveBack(times int) {
	q.t.Helper()
	for range times {
		eventually(q.t, "the message is back", func() bool {
			d, ok, err := q.ch.Get(q.name, false)
			check(q.t, err)
			return ok && d.Reject(true) == nil
		})
	}
}
