//go:build unix

package faults

import (
	"context"
	"errors"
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

// Growth is how a topic gets more queues.
type Growth struct {
	// Step is how many it gets at a time.
	Step int
	// Grow makes the topic that many queues wide.
	Grow func(ctx context.Context, topic string, queues int) error
	// AwaitUse returns once the last of that many queues has a message.
	AwaitUse func(ctx context.Context, topic string, queues int) error
}

// fault returns once it has undone what it did. It says what it allows before it does anything. A fault of a client
// calls meanwhile at its height, which is where a second fault strikes.
type fault struct {
	name   string
	inject func(r *run, place int, meanwhile func())
}

const cutSenderName = "cut sender"

// byForce lists the faults that take a consumer's queues without its consent.
var byForce = []fault{{"kill -9", kill}, {"freeze", freeze}, {"black hole", blackhole}, {"cut consumer", cutConsumer}}

func (r *run) clientFaults() []fault {
	all := append([]fault{
		{cutSenderName, cutSender},
		{"delay", delay},
		{"failing handlers", failHandlers},
		{"rolling restart", rollingRestart},
	}, byForce...)
	if r.KeyBacklog > 0 {
		all = append(all, fault{"stuck key", stuckKey}, fault{"busy key", busyKey})
	}
	return all
}

func (r *run) brokerFaults() (all []fault) {
	for _, f := range r.BrokerFaults {
		all = append(all, fault{f.Name, func(r *run, place int, _ func()) {
			r.allowed.add(allowance{repeats: true, cutOff: []int{everyone}})
			r.must(f.Inject(r.ctx, r.topic, place, func() {
				r.carryOn()
				r.replace(place)
				r.carryOn()
			}))
		}})
	}
	return all
}

func (r *run) faults() []fault {
	all := r.brokerFaults()
	if r.OnlyBrokerFaults {
		return all
	}
	all = append(append(all, r.clientFaults()...), fault{"two at once", twoAtOnce})
	if r.DeleteTopic != nil {
		all = append(all, fault{"recreate the topic", recreateTopic})
	}
	if r.Growth != nil {
		all = append(all, fault{"grow the topic", growTopic}, fault{"grow and kill -9", growAndKill})
	}
	return all
}

func nothing() {}

// twoAtOnce has a second fault strike another consumer, or the broker, at the height of a first.
func twoAtOnce(r *run, place int, _ func()) {
	pick := func(faults []fault) fault { return faults[r.random.IntN(len(faults))] }
	first, second := pick(r.clientFaults()), pick(append(r.brokerFaults(), byForce...))
	r.Logf("%s during %s", second.name, first.name)
	// A new owner cannot know the copy of a message that the old owner has handled.
	r.allowed.add(allowance{copies: r.sender.StoresCopies && first.name == cutSenderName})
	struck := false
	first.inject(r, place, func() {
		struck = true
		second.inject(r, (place+1)%members, nothing)
	})
	if !struck {
		r.mishap("%s left no room for %s", first.name, second.name)
	}
}

// strike readies a consumer for a fault that takes its queues by force: some of its calls fail, and one is slow, so
// that it has unfinished work and gaps in what it has saved.
func (r *run) strike(place int, linger time.Duration) *consumer {
	c := r.consumers[place]
	r.allowed.add(allowance{repeats: true, cutOff: []int{c.owner}})
	c.tell(order{Failing: new(true), Linger: linger})
	r.sleep(r.between(300*time.Millisecond, time.Second))
	return c
}

func kill(r *run, place int, meanwhile func()) {
	c := r.strike(place, 2*time.Second)
	c.signal(syscall.SIGKILL)
	r.expect("the consumer to die", c.exited.Load)
	r.must(r.start(place))
	meanwhile()
}

func freeze(r *run, place int, meanwhile func()) {
	c := r.strike(place, 2*time.Second)
	c.signal(syscall.SIGSTOP)
	meanwhile()
	r.sleep(r.Session)
	r.must(r.journal.Read(r.apply))
	before := r.handledBy[c.owner]
	if r.carryOn(); r.handledBy[c.owner] > before {
		r.mishap("the frozen consumer went on working")
	}
	c.signal(syscall.SIGCONT)
	c.tell(order{Failing: new(false)})
}

func blackhole(r *run, place int, meanwhile func()) {
	c := r.strike(place, 2*r.Session)
	c.tell(order{Failing: new(false), Blackhole: new(true)})
	meanwhile()
	r.sleep(r.Session)
	r.carryOn()
	c.tell(order{Blackhole: new(false)})
}

func cutConsumer(r *run, place int, meanwhile func()) {
	c, before := r.strike(place, time.Second), r.notes[lostConnection]
	for range 3 {
		r.sleep(r.between(0, 500*time.Millisecond))
		c.tell(order{Failing: new(false), Cut: true})
	}
	r.expect("a connection to be cut", func() bool { return r.notes[lostConnection] > before })
	meanwhile()
}

// cutSender allows nothing: a retry stores no copy, or one that its consumer knows.
func cutSender(r *run, _ int, meanwhile func()) {
	// With a delay, most cuts fall between a request and its answer.
	r.via.Delay(20 * time.Millisecond)
	for range 3 {
		r.sleep(r.between(0, 500*time.Millisecond))
		r.via.Cut()
	}
	r.via.Delay(0)
	// These requests arrive after their retries.
	r.carryOn()
	release := r.stallRequest()
	r.sleep(100 * time.Millisecond)
	r.via.Cut()
	meanwhile()
	r.carryOn()
	release()
}

// stallRequest stalls the sender's connections, and returns once that holds up a request.
func (r *run) stallRequest() (release func()) {
	release, since := r.via.Stall(), time.Now()
	r.expect("a request to be held up", func() bool {
		if r.via.Held() > 0 {
			return true
		}
		// A stall may catch only answers, and then the sender has nothing more to ask.
		if time.Since(since) > time.Second {
			release()
			r.sleep(50 * time.Millisecond)
			release, since = r.via.Stall(), time.Now()
		}
		return false
	})
	return release
}

func delay(r *run, _ int, meanwhile func()) {
	d := r.between(20*time.Millisecond, 200*time.Millisecond)
	r.via.Delay(d)
	defer r.via.Delay(0)
	defer r.tellAll(order{Delay: &d}, order{Delay: new(time.Duration)})()
	began := time.Now()
	if r.send([][]byte{[]byte("delayed")}); time.Since(began) < d {
		r.mishap("a send was not delayed")
	}
	meanwhile()
	r.sleep(2*time.Second - time.Since(began))
}

func failHandlers(r *run, _ int, meanwhile func()) {
	defer r.tellAll(order{Failing: new(true)}, order{Failing: new(false)})()
	before := r.tally.FailedCalls
	r.expect("handlers to fail", func() bool { return r.tally.FailedCalls >= before+30 })
	meanwhile()
}

func rollingRestart(r *run, first int, meanwhile func()) {
	r.allowed.add(allowance{repeats: r.Client.LosesLastAcks})
	for i := range r.consumers {
		place := (first + i) % len(r.consumers)
		r.consumers[place].tell(order{Linger: time.Second})
		r.sleep(r.between(100*time.Millisecond, 500*time.Millisecond))
		if r.replace(place); i == 0 {
			meanwhile()
		}
	}
}

// stuckKey has one key fail while its backlog is as long as the broker allows, and passes it from owner to owner.
func stuckKey(r *run, place int, meanwhile func()) {
	r.allowed.add(allowance{repeats: !r.SavesGaps})
	defer r.burden(stuck)()
	rollingRestart(r, place, meanwhile)
	r.carryOn()
}

func busyKey(r *run, _ int, meanwhile func()) {
	defer r.burden(busy)()
	meanwhile()
	r.carryOn()
}

// burden gives the hot key a backlog that it cannot get through, and returns once the other keys have gone past it.
func (r *run) burden(state keyState) (relieve func()) {
	undo := r.tellAll(order{HotKey: &state}, order{HotKey: new(normal)})
	r.carryOn() // By now the order has reached every consumer.
	before := r.hotCalls
	last := r.sendHot(r.KeyBacklog)
	r.expect("the hot key to reach a handler", func() bool { return r.hotCalls > before })
	r.carryOn()
	if state == stuck && r.check.Highest([]byte(hotKey)) > last-uint64(r.KeyBacklog) {
		r.mishap("the stuck key was handled")
	}
	return func() {
		undo()
		r.expect("the hot key to catch up", func() bool { return r.check.Highest([]byte(hotKey)) == last })
	}
}

// recreateTopic deletes the topic once all is handled, and writes past the old offsets before the consumers can notice.
func recreateTopic(r *run, _ int, _ func()) {
	const mostToOvertake = 30_000
	r.allowed.add(allowance{repeats: true, cutOff: []int{everyone}})
	r.traffic.paused.Lock()
	defer r.traffic.paused.Unlock()
	r.expect("every message to be handled", r.allHandled)
	defer r.tellAll(order{Blackhole: new(true)}, order{Blackhole: new(false)})()
	r.must(r.DeleteTopic(r.ctx, r.topic, r.queues, r.group))
	// A RocketMQ topic keeps its queues: a broker that restarts puts the deleted messages back into those that are unused.
	if r.Client.NewGrownSender == nil {
		r.queues = queues
	}
	r.must(r.Client.CreateTopic(r.ctx, r.topic, r.queues, []string{r.group}))
	if r.queues > queues {
		r.replaceSender(r.Client.NewSender(r.via, r.topic, r.queues, r.senderLog))
	}
	_, before := r.check.Progress()
	for sent := before; sent-before < min(2*before, mostToOvertake) && r.ctx.Err() == nil; _, sent = r.check.Progress() {
		for stream := range streams {
			r.sendRound(stream)
		}
	}
}

// growTopic allows nothing, though keys change their queue.
func growTopic(r *run, _ int, _ func()) { r.grow(4 * time.Second) }

// growAndKill kills a consumer just after keys have moved, while the queues still wait for each other.
func growAndKill(r *run, place int, _ func()) {
	r.grow(7 * time.Second)
	kill(r, place, nothing)
}

// grow adds queues during slow calls, which leave older messages behind in the old ones.
func (r *run) grow(linger time.Duration) {
	for _, c := range r.consumers {
		c.tell(order{Linger: linger})
	}
	before := r.queues
	r.queues += r.Growth.Step
	r.must(r.Growth.Grow(r.ctx, r.topic, r.queues))
	if r.Client.NewGrownSender != nil {
		r.sleep(time.Second) // A round from the old sender lands behind the slow calls.
		r.traffic.paused.Lock()
		r.replaceSender(r.Client.NewGrownSender(r.via, r.topic, before, r.queues, r.senderLog))
		r.traffic.paused.Unlock()
	}
	ctx, cancel := context.WithTimeoutCause(r.ctx, r.Patience, errors.New("nothing was sent to the new queue"))
	defer cancel()
	r.must(r.Growth.AwaitUse(ctx, r.topic, r.queues))
}
