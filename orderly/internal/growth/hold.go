package growth

import (
	"errors"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Patience is how long a queue waits, once in a group's life, for the owners of the others to say what they have read.
// Another client, or a paused queue, never says.
const Patience = 5 * time.Second

// A declared mark may count more queues than are in sight. Either the view lacks some, or they have been removed since,
// and nothing tells which. So the wait for them is bounded: by how old a view can be, or by a long outage if a whole
// broker is missing.
const (
	MissingQueuesWait = 20 * time.Second
	MissingBrokerWait = time.Hour
)

// ErrHidden says that a queue to wait for may be missing from the list.
var ErrHidden = errors.New("some of the topic's queues are out of sight; their broker may be down")

// View is where the group stood in each queue of a topic.
type View struct {
	Bounds  bool // the peers' Start and End are set
	peers   []peer
	brokers int
}

type peer struct {
	queue       driver.Queue
	oldest, end int64
	Routing
}

// NewView reads a source's answer.
func NewView(topic string, peers []driver.Peer, bounds bool) View {
	v, check := View{Bounds: bounds, peers: make([]peer, len(peers))}, TopicCheck(topic)
	brokers := map[string]bool{}
	for i, p := range peers {
		brokers[p.Queue.Broker] = true
		v.peers[i] = peer{queue: p.Queue, oldest: p.Oldest, end: -1, Routing: ParseRouting(p.Routing)}
		if bounds {
			// What retention has removed will never be handled.
			v.peers[i].oldest, v.peers[i].end = max(p.Oldest, p.Start), p.End
		}
		if head, ok := ParseMark(p.Head, check); ok {
			v.peers[i].Routing = Routing{Read: true, Count: head.Count, At: head.At, Clock: max(head.Clock, 0), Held: true}
		}
	}
	v.brokers = len(brokers)
	return v
}

// Hold is a queue's stop at one mark.
type Hold struct {
	Offset int64
	Since  time.Time

	tracker *Tracker
	calm    *Passed
	mark    Mark
	clock   int64 // the mark's, but negative if that is of an earlier topic of this name
	// changed says that there are signs of a lower count, and doubtful that it takes the queues' ends to tell.
	changed, doubtful bool
	ends              map[driver.Queue]int64 // each as first seen
	firstView         time.Time
}

// Changed reports whether there are signs of a lower count.
func (h *Hold) Changed() bool { return h.changed }

// NeedsBounds reports whether Judge needs a view that has them. A topic that has never changed mostly does without.
func (h *Hold) NeedsBounds() bool { return h.changed || h.doubtful }

// Judge takes a view from after the mark was met. It reports whether the hold has ended, and otherwise what it waits
// for. If that is nothing, it needs another view at once.
func (h *Hold) Judge(v View, now time.Time) (ended bool, waitsFor []driver.Queue, err error) {
	t := h.tracker
	if h.firstView.IsZero() {
		h.firstView = now
	}
	h.noteEnds(v)
	var unfinished, unread []driver.Queue
	signs, othersWait := false, false
	for i := range v.peers {
		p := &v.peers[i]
		if p.queue == t.queue {
			continue
		}
		finished := h.finished(p)
		othersWait = othersWait || p.Held
		if !finished && h.NeedsBounds() {
			unfinished = append(unfinished, p.queue)
		}
		if !finished && !p.Read {
			unread = append(unread, p.queue)
		}
		if lower := p.lastBelow(h.mark.Count); lower != 0 {
			signs = true
			h.changed = h.changed || h.doubtful && v.Bounds && (!finished || h.mark.At-lower <= overlapSeconds)
		}
	}
	// A queue that has not been read may start with the old count.
	// If this one was still empty when the topic was not, it may have been added, and patience does not run out.
	patient := h.Offset == 0 && h.clock > 1 || now.Sub(h.firstView) < Patience
	mustAsk := len(unread) > 0 && (signs || !t.routing.Checked) && patient
	if (signs || othersWait || mustAsk || h.lacksQueues(v)) && !h.NeedsBounds() {
		h.doubtful = true
		return false, nil, nil
	}
	judged := h.mark
	judged.Clock = h.clock // so that an earlier topic's reading covers none of this one's
	switch {
	case h.changed:
		t.clock, t.clockAt, t.waiting = max(t.clock, h.clock), h.Offset, true
		if h.awaitsHidden(v, now) {
			return false, unfinished, ErrHidden
		}
		if len(unfinished) > 0 {
			return false, unfinished, nil
		}
	case mustAsk:
		return false, unread, nil
	case signs || othersWait:
		// This queue need not wait, but others may. Unless they hear of the mark, they wait for all that follows it too.
		if t.clock <= t.routing.Clock {
			t.clock, t.clockAt = h.clock, h.Offset
		}
	default:
		h.calm.add(judged, t.routing.Checked)
	}
	t.pass(judged)
	return true, nil, nil
}

func (h *Hold) noteEnds(v View) {
	if !v.Bounds {
		return
	}
	clock, whole := int64(1), len(v.peers) >= h.mark.Count
	for _, p := range v.peers {
		clock, whole = clock+p.end, whole && p.end >= 0
		if _, seen := h.ends[p.queue]; !seen && p.end >= 0 {
			h.ends[p.queue] = p.end
		}
	}
	// A Producer writes on with its count and its reading when the topic is deleted and created again.
	if h.clock > 0 && (whole && h.clock > clock || h.lacksQueues(v)) {
		h.clock = -h.clock
	}
}

// awaitsHidden reports whether to wait for queues that a declared mark counts and the view lacks. The time runs on from
// mark to mark, or each Producer that used the count would cost another wait.
func (h *Hold) awaitsHidden(v View, now time.Time) bool {
	t := h.tracker
	if h.mark.Kind != Declared || len(v.peers) >= h.mark.Count {
		t.hiddenCount = 0
		return false
	}
	if t.hiddenCount != h.mark.Count {
		t.hiddenCount, t.hiddenSince = h.mark.Count, now
	}
	if v.brokers < h.mark.Brokers {
		return now.Sub(t.hiddenSince) < MissingBrokerWait
	}
	return now.Sub(t.hiddenSince) < MissingQueuesWait
}

// lacksQueues reports whether the topic has fewer queues than the mark counts. A declared count may have some out of sight.
func (h *Hold) lacksQueues(v View) bool {
	return h.mark.Kind != Declared && len(v.peers) < h.mark.Count
}

// finished reports whether the queue holds nothing more that must come before the mark.
func (h *Hold) finished(p *peer) bool {
	if end, seen := h.ends[p.queue]; seen && p.oldest >= end {
		return true
	}
	if h.clock < 0 {
		return p.Held
	}
	return p.Clock >= h.clock
}
