//go:build unix

package faults

import (
	"context"
	"syscall"
	"time"
)

// BrokerFault is something that is done to the broker.
type BrokerFault struct {
	Name string
	// Inject returns once the broker is whole again. It may call carryOn to show that the group can work, and
	// replace a member, while a node is down. The number, from 0 to 2, is for it to choose by.
	Inject func(ctx context.Context, topic string, number int, carryOn func()) error
}

// fault returns once it has undone what it did. It sets r.allowed before it does anything.
type fault struct {
	name   string
	inject func(r *run, place int)
}

func (r *run) faults() []fault {
	all := []fault{
		{"kill -9", kill},
		{"freeze", freeze},
		{"black hole", blackhole},
		{"cut consumer", cutConsumer},
		{"cut sender", cutSender},
		{"delay", delay},
		{"failing handlers", failHandlers},
		{"rolling restart", rollingRestart},
	}
	if r.OnlyBrokerFaults {
		all = nil
	}
	for _, f := range r.BrokerFaults {
		all = append(all, fault{f.Name, func(r *run, place int) {
			r.allowed = allowance{repeats: true, cutOff: everyone}
			r.must(f.Inject(r.ctx, r.topic, place, func() {
				r.carryOn()
				r.stop(r.consumers[place])
				r.must(r.start(place))
				r.carryOn()
			}))
		}})
	}
	return all
}

// strike readies a consumer for a fault that takes its queues by force: some of its calls fail, and one is slow, so
// that it has unfinished work and gaps in what it has saved.
func (r *run) strike(place int, linger time.Duration) *consumer {
	c := r.consumers[place]
	r.allowed = allowance{repeats: true, cutOff: c.owner}
	c.tell(order{Failing: true, Linger: linger})
	r.sleep(r.between(300*time.Millisecond, time.Second))
	return c
}

func kill(r *run, place int) {
	c := r.strike(place, 2*time.Second)
	c.signal(syscall.SIGKILL)
	r.await(c.exited.Load)
	r.must(r.start(place))
}

func freeze(r *run, place int) {
	c := r.strike(place, 2*time.Second)
	c.signal(syscall.SIGSTOP)
	r.sleep(r.Session)
	r.carryOn()
	c.signal(syscall.SIGCONT)
	c.tell(order{})
}

func blackhole(r *run, place int) {
	c := r.strike(place, 2*r.Session)
	c.tell(order{Blackhole: true})
	r.sleep(r.Session)
	r.carryOn()
	c.tell(order{})
}

func cutConsumer(r *run, place int) {
	c := r.strike(place, time.Second)
	for range 3 {
		c.tell(order{Cut: true})
		r.sleep(r.between(0, 500*time.Millisecond))
	}
}

// cutSender allows nothing: a retry stores no copy, or one that its consumer knows.
func cutSender(r *run, _ int) {
	// With a delay, most cuts fall between a request and its answer.
	r.via.Delay(20 * time.Millisecond)
	for range 3 {
		r.sleep(r.between(0, 500*time.Millisecond))
		r.via.Cut()
	}
	r.via.Delay(0)
	// These requests arrive after their retries.
	r.carryOn()
	release := r.via.Stall()
	r.await(func() bool { return r.via.Held() > 0 })
	r.sleep(100 * time.Millisecond)
	r.via.Cut()
	r.carryOn()
	release()
}

func delay(r *run, _ int) {
	d := r.between(20*time.Millisecond, 200*time.Millisecond)
	r.via.Delay(d)
	r.tellAll(order{Delay: d})
	r.sleep(2 * time.Second)
	r.via.Delay(0)
	r.tellAll(order{})
}

func failHandlers(r *run, _ int) {
	r.tellAll(order{Failing: true})
	before := r.tally.FailedCalls
	r.await(func() bool { return r.tally.FailedCalls >= before+30 })
	r.tellAll(order{})
}

func rollingRestart(r *run, first int) {
	r.allowed = allowance{repeats: r.Client.LosesLastAcks}
	for i := range r.consumers {
		place := (first + i) % len(r.consumers)
		r.consumers[place].tell(order{Linger: time.Second})
		r.sleep(r.between(100*time.Millisecond, 500*time.Millisecond))
		r.stop(r.consumers[place])
		r.must(r.start(place))
	}
}
