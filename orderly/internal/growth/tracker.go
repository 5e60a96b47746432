package growth

import (
	"cmp"
	"math"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	never          = math.MaxInt64
	overlapSeconds = int64(Overlap / time.Second)
)

// Tracker follows the marks of one queue for one owner.
type Tracker struct {
	queue   driver.Queue
	routing Routing
	passed  Passed
	// settlesAt is the offset of the first mark that is Overlap later than routing.LowerAt.
	settlesAt int64
	// clock becomes routing.Clock once the queue is finished up to clockAt, the last mark that others may wait to hear of.
	clock, clockAt int64
	waiting        bool
	// hiddenCount is the count of the last marks if some of those queues are out of sight, as they are since hiddenSince.
	hiddenCount int
	hiddenSince time.Time
}

// NewTracker starts from what the last owner saved.
func NewTracker(queue driver.Queue, saved Routing) *Tracker {
	return &Tracker{queue: queue, routing: saved, settlesAt: never, clockAt: never}
}

// Read notes that the queue has been read.
func (t *Tracker) Read() { t.routing.Read = true }

// Meet takes the queue's next mark. If it returns a Hold, neither this message nor a later one may be handled until
// that has ended. calm is shared by the member's queues of the topic.
func (t *Tracker) Meet(offset int64, mark Mark, calm *Passed, now func() time.Time) *Hold {
	r := &t.routing
	t.count(offset, mark)
	if mark.Clock == 1 || t.passed.covers(mark, true) {
		return nil // the topic was empty, or all that came before has been seen to
	}
	changed := mark.Kind != Steady || r.lastBelow(mark.Count) != 0
	if !changed && calm.covers(mark, r.Checked) {
		t.pass(mark)
		return nil
	}
	if changed {
		// The queue's signs of a change may lapse at this very mark, so the same save must say that it waits.
		t.clockAt, t.waiting = offset, true
	}
	return &Hold{
		Offset: offset, Since: now(), tracker: t, mark: mark, clock: mark.Clock, calm: calm,
		changed: changed, ends: map[driver.Queue]int64{},
	}
}

func (t *Tracker) count(offset int64, mark Mark) {
	r := &t.routing
	lower := func(count int, at int64) {
		r.Lower, r.LowerAt, t.settlesAt = min(cmp.Or(r.Lower, count), count), max(r.LowerAt, at), never
	}
	if r.Read = true; mark.Count < r.Count {
		lower(mark.Count, mark.At)
		return
	}
	if mark.Count > r.Count && r.Count != 0 {
		lower(r.Count, r.At)
	}
	r.Count, r.At = mark.Count, mark.At
	if r.Lower != 0 && mark.At-r.LowerAt > overlapSeconds {
		t.settlesAt = min(t.settlesAt, offset)
	}
}

func (t *Tracker) pass(mark Mark) {
	t.passed.add(mark, true)
	t.routing.Checked, t.waiting = true, false
}

// Routing returns what to save with a progress in which everything below oldest is finished.
func (t *Tracker) Routing(oldest int64) Routing {
	r := &t.routing
	if oldest >= t.settlesAt {
		r.Lower, r.LowerAt, t.settlesAt = 0, 0, never
	}
	if oldest >= t.clockAt {
		r.Clock = max(r.Clock, t.clock)
	}
	r.Held = t.waiting && oldest >= t.clockAt
	return *r
}

// Passed remembers marks that need no more judging. Its zero value is empty.
type Passed struct{ clocks map[passKey]int64 }

type passKey struct {
	kind    Kind
	checked bool
	count   int
	unread  int64 // the Clock of a mark that has no reading, which stands only for itself
}

func keyOf(mark Mark, checked bool) passKey {
	return passKey{mark.Kind, checked, mark.Count, min(mark.Clock, 0)}
}

func (p *Passed) covers(mark Mark, checked bool) bool {
	if clock, found := p.clocks[keyOf(mark, checked)]; found && clock >= mark.Clock {
		return true
	}
	mark.Clock = -mark.Clock // as it is added if it proved to be of an earlier topic
	_, found := p.clocks[keyOf(mark, checked)]
	return found && mark.Clock < 0
}

func (p *Passed) add(mark Mark, checked bool) {
	const most = 256 // to forget costs only a second judgement
	if p.clocks == nil || len(p.clocks) >= most {
		p.clocks = map[passKey]int64{}
	}
	if !p.covers(mark, checked) {
		p.clocks[keyOf(mark, checked)] = mark.Clock
	}
}
