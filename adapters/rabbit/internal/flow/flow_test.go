package flow

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/core/prefetch"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const ms = time.Millisecond

var epoch = time.Unix(1000, 0)

// holding returns a fixed window that has fetched the tags from 1 to n, each of the given size.
func holding(window, n, size int) (*Window[int], *Consumer) {
	w := New[int](Config{Prefetch: window, CountEvery: time.Second}, epoch, ms)
	c := w.Resize(epoch).Add
	for tag := range uint64(n) {
		w.Add(Arrival[int]{Tag: tag + 1, Consumer: c, Size: size}, epoch)
	}
	w.Take(nil, 0)
	return w, c
}

func wantAcks(t *testing.T, got []Settlement, want ...Settlement) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestAcksAreJoinedOnlyBelowTheFirstUnfinished(t *testing.T) {
	w, _ := holding(9, 9, 0)
	w.Save(driver.Progress{Next: 4, Done: []driver.Span{{From: 5, To: 7}}})
	wantAcks(t, w.Acks(nil, epoch), Settlement{Tag: 3, Multiple: true}, Settlement{Tag: 5}, Settlement{Tag: 6})
	// Naming tag 6 again would close the channel.
	w.Decide(8, Reject)
	w.Save(driver.Progress{Next: 10})
	wantAcks(t, w.LastAcks(nil, epoch), Settlement{Tag: 7, Multiple: true}, Settlement{Tag: 8, Verdict: Reject}, Settlement{Tag: 9})
}

func TestAcksGoAtOnceAfterAPauseAndThenInBatches(t *testing.T) {
	w, _ := holding(160, 160, 0)
	w.Save(driver.Progress{Next: 2})
	wantAcks(t, w.Acks(nil, epoch), Settlement{Tag: 1})
	if w.Save(driver.Progress{Next: 21}); w.AcksDue() {
		t.Fatal("19 are not a batch")
	}
	wantAcks(t, w.Acks(nil, epoch))
	w.Save(driver.Progress{Next: 22, Done: []driver.Span{{From: 30, To: 31}}})
	wantAcks(t, w.Acks(nil, epoch), Settlement{Tag: 21, Multiple: true})
	wantAcks(t, w.Acks(nil, w.NextDeadline(epoch)), Settlement{Tag: 30})
}

func TestABatchWaitsBrieflyForItsGapUnlessThatWasInVain(t *testing.T) {
	w, _ := holding(160, 160, 0)
	finish := func(next, from, to int64) {
		w.Save(driver.Progress{Next: next, Done: []driver.Span{{From: from, To: to}}})
	}
	finish(2, 2, 2)
	w.Acks(nil, epoch)
	finish(2, 3, 30)
	wantAcks(t, w.Acks(nil, epoch))
	finish(30, 30, 30)
	wantAcks(t, w.Acks(nil, epoch.Add(ms)), Settlement{Tag: 29, Multiple: true})

	finish(30, 31, 61)
	wantAcks(t, w.Acks(nil, epoch.Add(ms)))
	now := w.NextDeadline(epoch)
	if n := len(w.Acks(nil, now)); n != 30 || now.Sub(epoch) != 3*ms {
		t.Fatalf("%d acks after %v", n, now.Sub(epoch))
	}
	if finish(30, 31, 91); len(w.Acks(nil, now)) != 30 {
		t.Fatal("it waited again for a delivery that is stuck")
	}
}

func TestBodiesBeyondTheBudgetWaitTheirTurn(t *testing.T) {
	const budget = 250
	w, c := holding(9, 2, 100)
	for tag := uint64(3); tag <= 5; tag++ {
		if !w.ShouldSpool(100, budget) {
			t.Fatalf("tag %d stays in memory", tag)
		}
		w.Add(Arrival[int]{Tag: tag, Consumer: c, Size: 100, Spooled: true}, epoch)
	}
	for _, step := range []struct{ next, budget, want int }{{1, budget, 0}, {2, budget, 1}, {4, 1, 1}, {5, budget, 1}} {
		w.Save(driver.Progress{Next: int64(step.next)})
		if got := w.Take(nil, step.budget); len(got) != step.want {
			t.Fatalf("%+v: took %v", step, got)
		}
	}
	if w.ShouldSpool(100, budget) {
		t.Error("it goes on spooling")
	}
}

func TestBodiesThatCouldNotBeSpooledHoldUpNoEarlierOnes(t *testing.T) {
	w, c := holding(9, 2, 100)
	w.Add(Arrival[int]{Tag: 3, Consumer: c, Size: 100, Spooled: true}, epoch)
	w.Add(Arrival[int]{Tag: 4, Consumer: c, Size: 100}, epoch) // the disk was full
	// Tag 1 is stuck, and tag 2 makes room.
	w.Save(driver.Progress{Next: 1, Done: []driver.Span{{From: 2, To: 3}}})
	if got := w.Take(nil, 250); len(got) != 2 {
		t.Fatalf("took %v", got)
	}
}

func TestNothingOvertakesADeliveryThatIsBeingMoved(t *testing.T) {
	w, c := holding(9, 0, 0)
	for _, a := range []Arrival[int]{{Tag: 2, Move: true}, {Tag: 3}, {Tag: 1, Move: true}} {
		a.Consumer = c
		if move := w.Add(a, epoch); move != (a.Tag == 1) || len(w.Take(nil, 0)) > 0 {
			t.Fatalf("after tag %d", a.Tag)
		}
	}
	w.Moved(1, true)
	w.Moved(2, false)
	if got := w.Take(nil, 0); len(got) != 2 || got[0].Tag != 2 {
		t.Fatalf("took %v", got)
	}
	wantAcks(t, w.Acks(nil, epoch), Settlement{Tag: 1})
}

// world is a queue, a network and some workers around an adaptive window, in steps of tick. The queue fails the test
// for whatever a broker would punish.
type world struct {
	*testing.T
	w   *Window[int]
	r   *rand.Rand
	now time.Time
	// A delivery takes trip to arrive. So does the reply to a request, and no ack is sent until busyUntil.
	tick, trip time.Duration
	busyUntil  time.Time

	workers      int
	takes        func(job int) time.Duration // negative for a job that fails for ever
	singleActive bool
	others       int // consumers of the queue, which take nothing

	ready     []int
	consumers []*Consumer
	unacked   map[uint64]Arrival[int]
	held      map[*Consumer]int
	inTransit []transit
	tag       uint64
	published int

	fetched  []Arrival[int]
	running  map[uint64]time.Time
	finished map[uint64]bool
	handled  map[int]int
	returned int
}

type transit struct {
	Arrival[int]
	due time.Time
}

func newWorld(t *testing.T, seed uint64, workers int, takes func(int) time.Duration) *world {
	controller, err := prefetch.New(prefetch.Config{Workers: workers, GivesBack: true})
	if err != nil {
		t.Fatal(err)
	}
	cfg := Config{Controller: controller, Workers: workers, MaxWait: time.Hour, CountEvery: time.Second}
	return &world{
		T: t, w: New[int](cfg, epoch, ms), r: rand.New(rand.NewPCG(seed, 1)), now: epoch, tick: ms, workers: workers, takes: takes,
		unacked: map[uint64]Arrival[int]{}, held: map[*Consumer]int{},
		running: map[uint64]time.Time{}, finished: map[uint64]bool{}, handled: map[int]int{},
	}
}

func (s *world) publish(n int) {
	for range n {
		s.published++
		s.ready = append(s.ready, s.published)
	}
}

func (s *world) run(length time.Duration) {
	s.Helper()
	for end := s.now.Add(length); s.now.Before(end); s.now = s.now.Add(s.tick) {
		s.deliver()
		if s.work(); s.now.Before(s.busyUntil) {
			continue
		}
		s.settle(s.w.Acks(nil, s.now))
		if !s.now.Before(s.w.NextCount()) {
			s.w.Counted(Count{Ready: len(s.ready), Consumers: len(s.consumers) + s.others}, s.now, max(s.trip, ms))
			s.busyUntil = s.now.Add(s.trip)
		}
		s.resize(s.w.Resize(s.now))
		if len(s.w.entries) > s.w.Size() {
			s.Fatalf("it holds %d with a window of %d", len(s.w.entries), s.w.Size())
		}
	}
}

// deliver lets the deliveries of different consumers overtake each other.
func (s *world) deliver() {
	due := 0
	for due < len(s.inTransit) && !s.inTransit[due].due.After(s.now) {
		due++
	}
	for _, i := range s.r.Perm(due) {
		s.w.Add(s.inTransit[i].Arrival, s.now)
	}
	s.inTransit = s.inTransit[due:]
	for i, c := range s.consumers {
		for ; s.held[c] < c.Prefetch && len(s.ready) > 0 && (i == 0 || !s.singleActive); s.held[c]++ {
			s.tag++
			a := Arrival[int]{Tag: s.tag, Value: s.ready[0], Consumer: c}
			s.unacked[a.Tag], s.inTransit, s.ready = a, append(s.inTransit, transit{a, s.now.Add(s.trip)}), s.ready[1:]
		}
	}
}

func (s *world) work() {
	for tag, since := range s.running {
		if job := s.unacked[tag].Value; s.now.Sub(since) >= s.takes(job) {
			delete(s.running, tag)
			if s.w.Returned(s.now.Sub(since)); s.takes(job) < 0 {
				s.w.Fail(tag)
				continue
			}
			s.handled[job]++
			s.finished[tag] = true
			s.w.Save(driver.Progress{Done: []driver.Span{{From: int64(tag), To: int64(tag) + 1}}})
		}
	}
	for s.fetched = s.w.Take(s.fetched, 0); len(s.fetched) > 0 && len(s.running) < s.workers; s.fetched = s.fetched[1:] {
		if tag := s.fetched[0].Tag; s.w.Claim(tag) {
			s.running[tag] = s.now
		}
	}
}

func (s *world) settle(settlements []Settlement) {
	for _, m := range settlements {
		a, known := s.unacked[m.Tag]
		if _, running := s.running[m.Tag]; !known || running {
			s.Fatalf("%+v is unknown or running", m)
		}
		if m.Verdict.Requeues() {
			s.ready = slices.Insert(s.ready, 0, a.Value)
			s.returned++
			s.held[a.Consumer]--
			delete(s.unacked, m.Tag)
			continue
		}
		maps.DeleteFunc(s.unacked, func(tag uint64, a Arrival[int]) bool {
			acked := tag == m.Tag || m.Multiple && tag < m.Tag
			if acked && !s.finished[tag] {
				s.Fatalf("%+v covers tag %d, which is unfinished", m, tag)
			}
			if acked {
				s.held[a.Consumer]--
			}
			return acked
		})
	}
}

func (s *world) resize(step Step) {
	if step.Add != nil {
		s.consumers, s.busyUntil = append(s.consumers, step.Add), s.now.Add(2*s.trip)
	}
	if step.Cancel == nil {
		return
	}
	if len(s.consumers) == 1 || s.singleActive && step.Cancel == s.consumers[0] {
		s.Fatal("the only or the active consumer was cancelled")
	}
	s.consumers = slices.DeleteFunc(s.consumers, func(c *Consumer) bool { return c == step.Cancel })
	s.inTransit = slices.DeleteFunc(s.inTransit, func(a transit) bool {
		if a.Consumer == step.Cancel {
			s.w.Add(a.Arrival, s.now)
		}
		return a.Consumer == step.Cancel
	})
	s.w.Cancelled(step.Cancel)
	s.busyUntil = s.now.Add(s.trip)
}

func TestEveryJobIsHandledOnceWhateverTheMix(t *testing.T) {
	for seed := range uint64(24) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			lengths := map[int]time.Duration{}
			s := newWorld(t, seed, []int{1, 4}[seed%2], func(job int) time.Duration { return lengths[job] })
			s.singleActive, s.others = seed%6 == 5, int(seed%3)
			for range 8 {
				usual := []time.Duration{ms, ms, 5 * ms, 60 * ms}[s.r.IntN(4)]
				n := s.r.IntN(int(400 * ms / usual))
				for job := s.published + 1; job <= s.published+n; job++ {
					if lengths[job] = usual; s.r.IntN(150) == 0 {
						lengths[job] = time.Second
					}
				}
				s.publish(n)
				s.run(time.Duration(s.r.IntN(1000)) * ms)
			}
			for i := 0; i < 60 && len(s.unacked)+len(s.ready) > 0; i++ {
				s.run(time.Second)
			}
			for job := 1; job <= s.published; job++ {
				if s.handled[job] != 1 {
					t.Fatalf("job %d was handled %d times", job, s.handled[job])
				}
			}
			if len(s.consumers) > 12 || s.w.bytes+s.w.finished+s.w.running != 0 {
				t.Fatalf("it ends with %d consumers, and %+v", len(s.consumers), s.w)
			}
		})
	}
}

func TestAWorkerWhoseSpeedKeepsChangingStaysBusy(t *testing.T) {
	const slow, quick, slowJobs, jobs, cycles = 3 * ms, 50 * time.Microsecond, 500, 2500, 8
	s := newWorld(t, 1, 1, func(job int) time.Duration {
		if job%jobs < slowJobs {
			return slow
		}
		return quick
	})
	s.tick, s.trip = quick, 7*ms
	s.publish(2 * cycles * jobs)
	for len(s.handled) < cycles*jobs {
		s.run(ms)
	}
	work := cycles * (slowJobs*slow + (jobs-slowJobs)*quick)
	if busy := float64(work) / float64(s.now.Sub(epoch)); busy < 0.95 {
		t.Fatalf("it was busy for %.0f%% of the time", 100*busy)
	}
}

func TestResizesDoNotAddUp(t *testing.T) {
	s := newWorld(t, 1, 1, func(int) time.Duration { return -1 })
	s.publish(1000)
	s.run(5 * time.Second)
	if len(s.unacked) != 65 || s.w.Size() != 65 {
		t.Fatalf("with a failing handler it holds %d, and its window is %d", len(s.unacked), s.w.Size())
	}
}

func TestJobsBehindALongOneGoBackIfAnotherCouldTakeThem(t *testing.T) {
	for others := range 2 {
		s := newWorld(t, 1, 1, func(job int) time.Duration {
			if job == 500 {
				return 10 * time.Second
			}
			return ms
		})
		s.others = others
		s.publish(600)
		for s.handled[499] == 0 {
			s.run(ms)
		}
		s.run(800 * ms)
		if held := len(s.unacked); others == 0 && (held < 10 || s.returned > 0) || others == 1 && held > 2 {
			t.Fatalf("beside %d others it holds %d, and gave back %d", others, held, s.returned)
		}
		// With a backlog nobody is idle, so nothing is gained by giving back more.
		returned := s.returned
		if s.run(5 * time.Second); s.returned != returned {
			t.Fatalf("it gave back %d more", s.returned-returned)
		}
		if s.run(5 * time.Second); len(s.handled) != 600 || s.w.Size() < 10 {
			t.Fatalf("%d were handled, and the window is %d", len(s.handled), s.w.Size())
		}
	}
}
