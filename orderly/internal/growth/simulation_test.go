package growth_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

var seeds = flag.Uint64("seeds", 60, "how many histories each simulation tries")

const (
	simKeys      = 12
	simProducers = 3
)

// scenario says what may happen in a history.
type scenario struct {
	grows bool
	// declared is RocketMQ: a count changes only with a restart, and nothing but an offset is saved.
	declared bool
	// noReadings lets producers start without reading the clock, which promises no deadlock but not always order.
	noReadings bool
	// recreated starts the producers with the count and the clock of an earlier topic of this name, which had more queues.
	recreated bool
	// noMarks shows that the simulation notices disorder.
	noMarks bool
}

// world is a topic, its producers and one group, stepped at random.
type world struct {
	scenario
	random    *rand.Rand
	steps     int64
	queues    []*simQueue
	producers [simProducers]growth.Mark
	sent      [simKeys]int
	handled   [simKeys]int
	calm      [2]growth.Passed // one for each member
	views     []growth.View    // a member may use any that was taken after it met its mark

	disorder   string
	waits      int
	everChange bool
	stale      bool // the producers have yet to notice that the topic was recreated
}

type simMessage struct {
	key, number int
	mark        []byte
}

type simQueue struct {
	id      driver.Queue
	log     []simMessage
	saved   int64
	routing []byte

	// These are the owner's, and are lost in a crash.
	tracker    *growth.Tracker
	next       int64
	unfinished []int64
	hold       *growth.Hold
	nextView   int
}

func newWorld(seed uint64, s scenario) *world {
	w := &world{scenario: s, random: rand.New(rand.NewPCG(seed, 18))}
	w.addQueues(2 + w.random.IntN(3))
	for p := range w.producers {
		w.restart(p)
	}
	if s.recreated {
		// The new topic may come to have the old one's count, or its number of messages.
		old := growth.Mark{Kind: growth.Switched, Count: len(w.queues) + 1 + w.random.IntN(2), Clock: 1 << 30}
		if w.random.IntN(2) == 0 {
			old.Count, old.Clock = 16, 20+w.random.Int64N(200)
		}
		w.producers, w.stale = [simProducers]growth.Mark{old, old, old}, true
	}
	return w
}

// now stays within Patience, since a step is no particular time.
func (w *world) now() time.Time { return time.Unix(1_700_000_000, w.steps) }

func (w *world) addQueues(n int) {
	for range n {
		q := &simQueue{id: driver.Queue{Topic: "t", ID: len(w.queues)}}
		w.queues = append(w.queues, q)
		q.crash()
	}
}

// restart stands for a switch too: in both, all that the producer sent before is stored.
func (w *world) restart(p int) {
	if w.stale {
		w.stale = false
		for p := range w.producers {
			w.restart(p)
		}
		return
	}
	mark := growth.Mark{Kind: growth.Steady, Count: len(w.queues), Clock: 1}
	for _, q := range w.queues {
		mark.Clock += int64(len(q.log))
	}
	if w.declared && w.everChange {
		mark.Kind = growth.Declared
	} else if old := w.producers[p].Count; old != 0 && old != mark.Count && w.random.IntN(2) == 0 {
		mark.Kind = growth.Switched
	}
	if w.recreated {
		mark.Kind = growth.Switched // only a producer that was there knows that the count has fallen
	}
	if w.noReadings && w.random.IntN(2) == 0 {
		mark.Clock = -1 - w.random.Int64N(1<<31)
	}
	w.producers[p] = mark
}

// send writes a batch of one key, which belongs to one producer and its successors.
func (w *world) send(key int) {
	mark := w.producers[key%simProducers]
	mark.At = w.now().Unix()
	id := int(driver.KeyHash([]byte{byte(key)}) % uint64(mark.Count))
	if id >= len(w.queues) {
		w.restart(key % simProducers)
		w.send(key)
		return
	}
	q := w.queues[id]
	for i := range 1 + w.random.IntN(3) {
		msg := simMessage{key: key, number: w.sent[key]}
		if !w.noMarks && (w.declared && mark.Kind == growth.Declared || !w.declared && i == 0) {
			msg.mark = mark.Text("t")
		}
		w.sent[key]++
		q.log = append(q.log, msg)
	}
}

func (q *simQueue) crash() {
	q.tracker, q.next, q.unfinished, q.hold = growth.NewTracker(q.id, growth.ParseRouting(q.routing)), q.saved, nil, nil
}

func (w *world) save(q *simQueue) {
	if q.saved = q.next; len(q.unfinished) > 0 {
		q.saved = q.unfinished[0]
	}
	if !w.declared {
		q.routing = q.tracker.Routing(q.saved).Bytes()
	}
}

func (w *world) look() {
	var peers []driver.Peer
	for _, q := range w.queues {
		p := driver.Peer{Queue: q.id, Oldest: q.saved, End: int64(len(q.log)), Routing: q.routing}
		if w.declared && p.Oldest < p.End {
			p.Head = q.log[p.Oldest].mark
		}
		peers = append(peers, p)
	}
	w.views = append(w.views, growth.NewView("t", peers, true))
}

func (w *world) read(q *simQueue) {
	if q.next == int64(len(q.log)) {
		return
	}
	if q.hold != nil {
		if q.nextView == len(w.views) {
			w.look()
		}
		q.nextView += w.random.IntN(len(w.views) - q.nextView)
		ended, _, _ := q.hold.Judge(w.views[q.nextView], w.now())
		if q.nextView++; !ended {
			if q.hold.Changed() {
				w.waits++
			}
			return
		}
		q.hold = nil
	} else if mark, ok := growth.ParseMark(q.log[q.next].mark, growth.TopicCheck("t")); ok {
		if q.hold, q.nextView = q.tracker.Meet(q.next, mark, &w.calm[q.id.ID%2], w.now), len(w.views); q.hold != nil {
			return
		}
	}
	q.tracker.Read()
	q.unfinished = append(q.unfinished, q.next)
	q.next++
}

// handle finishes the oldest message of some key.
func (w *world) handle(q *simQueue) {
	if len(q.unfinished) == 0 {
		return
	}
	key := q.log[q.unfinished[w.random.IntN(len(q.unfinished))]].key
	i := slices.IndexFunc(q.unfinished, func(offset int64) bool { return q.log[offset].key == key })
	msg := q.log[q.unfinished[i]]
	q.unfinished = slices.Delete(q.unfinished, i, i+1)
	if msg.number > w.handled[key] && w.disorder == "" {
		w.disorder = fmt.Sprintf("key %d: message %d in %v came before message %d", key, msg.number, q.id, w.handled[key])
	}
	w.handled[key] = max(w.handled[key], msg.number+1)
}

func (w *world) consume(crashes bool) {
	// Low queues get few turns, so that those added later run ahead.
	q := w.queues[max(w.random.IntN(len(w.queues)), w.random.IntN(len(w.queues)))]
	switch n := w.random.IntN(100); {
	case n < 50:
		w.read(q)
	case n < 85:
		w.handle(q)
	case n < 99 || !crashes:
		w.save(q)
	default:
		q.crash()
	}
}

func (w *world) run() (finished bool) {
	for key := range simKeys {
		w.send(key)
	}
	// The group keeps up, lags, or starts only at the end.
	consuming := []int{0, 50, 85, 97}[w.random.IntN(4)]
	for growths := 2; w.sent[0] < 16; w.steps++ {
		switch n := w.random.IntN(100); {
		case w.random.IntN(100) < consuming:
			w.consume(true)
		case n < 2 && w.grows && growths > 0:
			growths, w.everChange = growths-1, true
			w.addQueues(1 + w.random.IntN(3))
		case n < 12:
			w.restart(w.random.IntN(simProducers))
		default:
			w.send(w.random.IntN(simKeys))
		}
	}
	for step := range 200_000 {
		if !slices.ContainsFunc(w.queues, func(q *simQueue) bool { return q.saved < int64(len(q.log)) }) {
			return true
		}
		w.consume(step < 5000)
	}
	return false
}

func simulate(t *testing.T, s scenario) (disordered []string, waits int) {
	for seed := range *seeds {
		w := newWorld(seed, s)
		if !w.run() {
			t.Fatalf("seed %d: deadlock", seed)
		}
		if w.disorder != "" {
			disordered = append(disordered, fmt.Sprintf("seed %d: %s", seed, w.disorder))
		}
		waits += w.waits
	}
	return disordered, waits
}

func TestSimulatedGrowthKeepsOrder(t *testing.T) {
	for _, s := range []scenario{{grows: true}, {grows: true, declared: true}, {grows: true, recreated: true}} {
		if disordered, waits := simulate(t, s); len(disordered) > 0 || waits == 0 {
			t.Errorf("%+v: %d waits; %d histories out of order: %q", s, waits, len(disordered), disordered[:min(len(disordered), 3)])
		}
	}
}

func TestSimulatedGrowthWithoutMarksBreaksOrder(t *testing.T) {
	if disordered, _ := simulate(t, scenario{grows: true, noMarks: true}); len(disordered) < int(*seeds/4) {
		t.Errorf("only %d histories are out of order", len(disordered))
	}
}

func TestSimulatedProducersWithoutReadingsCauseNoDeadlock(t *testing.T) {
	simulate(t, scenario{grows: true, noReadings: true})
	simulate(t, scenario{grows: true, noReadings: true, declared: true})
}

func TestSimulatedTopicThatNeverGrowsNeverWaits(t *testing.T) {
	if disordered, waits := simulate(t, scenario{noReadings: true}); len(disordered) > 0 || waits > 0 {
		t.Errorf("%d waits; out of order: %q", waits, disordered)
	}
}
