package growth

import (
	"errors"
	"time"

	"github.com/evenkeel/evenkeel/orderly/driver"
)

// Patience is how long a queue waits, once in a group's life, for the owners of the others to say what they have read.
// Another client, or a paused queue, never says.
const Patience = 5 * time.Second

// ErrHidden says that a queue to wait for may be missing from the list.
var ErrHidden = errors.New("some of the topic's queues are out of sight; their broker may be down")

// View is where the group stood in each queue of a topic.
type View struct {
	Bounds bool // the peers' Start and End are set
	peers  []peer
}

type peer struct {
	queue       driver.Queue
	oldest, end int64
	Routing
}

// NewView reads a source's answer.
func NewView(topic string, peers []driver.Peer, bounds bool) View {
	v, check := View{Bounds: bounds, peers: make([]peer, len(peers))}, TopicCheck(topic)
	for i, p := range peers {
		v.peers[i] = peer{queue: p.Queue, oldest: p.Oldest, end: -1, Routing: ParseRouting(p.Routing)}
		if bounds {
			// What retention has removed will never be handled.
			v.peers[i].oldest, v.peers[i].end = max(p.Oldest, p.Start), p.End
		}
		if head, ok := ParseMark(p.Head, check); ok {
			v.peers[i].Routing = Routing{Read: true, Count: head.Count, At: head.At, Clock: max(head.Clock, 0), Held: true}
		}
	}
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
		if h.mark.Kind == Declared && len(v.peers) < h.mark.Count {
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
