package orderly

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/growth"
)

// Hold describes a queue that waits for others, because its topic has grown and they may still have older messages of
// its keys.
type Hold struct {
	// Offset is that of the first message that is held back, and Age is for how long it has been.
	Offset int64
	Age    time.Duration
	// For lists the queues that it waits for. Err is why it cannot tell how far they are, or nil.
	For []Queue
	Err error
}

// growthGate stands between a lease and the scheduler. It takes the marks off messages, and hands over none beyond a
// mark at which the queue must wait. So all that the scheduler does obeys a hold. Package growth has the rules.
type growthGate struct {
	lease   driver.Lease
	topic   *topicViews
	logger  *slog.Logger
	askSave func(early bool)

	// These belong to fetch. withheld is what the source has given and the scheduler has not got.
	withheld driver.Fetched
	begun    int64 // the last request for a view that began before withheld was fetched
	hold     *growth.Hold
	lastText []byte
	read     bool

	next     atomic.Int64 // the offset below which everything has been handed over
	unhanded atomic.Int64 // how many messages are withheld

	// The topic's lock guards these.
	tracker *growth.Tracker
	oldest  int64 // everything below it is finished
	saved   growth.Routing
	shown   *Hold
	since   time.Time
}

// gate returns the lease as the scheduler is to see it.
func (v *groupViews) gate(lease driver.Lease, logger *slog.Logger, askSave func(early bool)) (driver.Lease, *growthGate) {
	saved := growth.ParseRouting(lease.Saved.Routing)
	lease.Saved.Routing = nil
	g := &growthGate{
		lease: lease, topic: v.topic(lease.Queue.Topic), logger: logger, read: saved.Read,
		askSave: askSave, oldest: lease.Saved.Oldest(), saved: saved, tracker: growth.NewTracker(lease.Queue, saved),
	}
	if lease.Peers == nil {
		return lease, g
	}
	if lease.Saved.Next <= 0 {
		// The topic may have been deleted and created again, and then its clock has started afresh.
		g.locked(func() { g.topic.calm = growth.Passed{} })
	}
	g.next.Store(lease.Saved.Next)
	lease.Fetch, lease.Save = g.fetch, g.save
	if lease.Reread != nil {
		lease.Reread = g.reread
	}
	if lease.Unread != nil {
		lease.Unread = func() int64 { return g.lease.Unread() + g.unhanded.Load() }
	}
	if lease.Fits != nil {
		lease.Fits = g.fits
	}
	return lease, g
}

func (g *growthGate) fetch(ctx context.Context) (driver.Fetched, error) {
	for {
		if err := g.wait(ctx); err != nil {
			return driver.Fetched{}, err
		}
		fetched, resumed := g.withheld, len(g.withheld.Messages) > 0
		if !resumed {
			var err error
			if fetched, err = g.lease.Fetch(ctx); err != nil {
				return fetched, err
			}
			g.begun = g.topic.begun.Load()
		}
		msgs, from := fetched.Messages, g.next.Load()
		free := g.meetMarks(msgs, from)
		if g.withheld = (driver.Fetched{}); free < len(msgs) {
			g.withheld = driver.Fetched{Messages: msgs[free:], Next: fetched.Next, Unreadable: fetched.Unreadable}
			if !resumed {
				g.withheld.Messages = slices.Clone(msgs[free:]) // the slice is recycled
				clear(msgs[free:])
			}
			fetched.Messages, fetched.Next = msgs[:free], g.withheld.Messages[0].Origin.Offset
		}
		if resumed {
			fetched.Messages = append(driver.Spare(), fetched.Messages...)
		}
		g.unhanded.Store(int64(len(g.withheld.Messages)))
		if free > 0 {
			g.next.Store(max(from, fetched.Next, msgs[free-1].Origin.Offset+1))
			g.noteRead()
		} else if g.next.Store(max(from, fetched.Next)); g.hold != nil && fetched.Next <= from {
			continue
		}
		return fetched, nil
	}
}

// meetMarks takes the marks off the messages until it meets a hold, and returns how many come before that.
func (g *growthGate) meetMarks(msgs []Message, from int64) int {
	for i := range msgs {
		msg := &msgs[i]
		if len(msg.Headers) == 0 {
			continue
		}
		text := growth.Strip(msg)
		if text == nil || msg.Origin.Offset < from || bytes.Equal(text, g.lastText) {
			continue
		}
		mark, ok := growth.ParseMark(text, g.topic.check)
		if !ok {
			continue
		}
		g.lastText = append(g.lastText[:0], text...)
		g.locked(func() { g.hold = g.tracker.Meet(msg.Origin.Offset, mark, &g.topic.calm, time.Now) })
		if g.hold != nil {
			return i
		}
	}
	return len(msgs)
}

func (g *growthGate) locked(f func()) {
	g.topic.mu.Lock()
	defer g.topic.mu.Unlock()
	f()
}

// noteRead tells the other queues' owners what this one starts with. The next regular save is soon enough: few wait
// for this, and only once.
func (g *growthGate) noteRead() {
	if !g.read {
		g.read = true
		if g.locked(g.tracker.Read); g.lease.Fits != nil {
			g.askSave(false)
		}
	}
}

// wait returns nil once there is no hold.
func (g *growthGate) wait(ctx context.Context) error {
	if g.hold == nil {
		return nil
	}
	g.publish()
	h, seen, logAfter := g.hold, g.begun, time.Second
	for {
		var ended bool
		var waitsFor []Queue
		view, err := g.topic.view(ctx, g.lease.Peers, &seen, h.NeedsBounds())
		if err == nil {
			g.locked(func() { ended, waitsFor, err = h.Judge(view, time.Now()) })
		}
		if ended {
			break
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err == nil && len(waitsFor) == 0 {
			continue
		}
		age := time.Since(h.Since)
		var unsaved bool
		g.locked(func() {
			unsaved = g.oldest < h.Offset
			// Without signs of a change, a short wait is only the time that it takes to ask.
			if h.Changed() || age >= time.Second {
				g.shown, g.since = &Hold{Offset: h.Offset, For: waitsFor, Err: err}, h.Since
			}
		})
		if g.publish(); unsaved && age < time.Second {
			g.askSave(true) // the others may be waiting to hear that this queue has come so far
		}
		if age >= logAfter && g.topic.logLimit.Allow() {
			logAfter = age + 30*time.Second
			g.logger.Warn("orderly: a queue waits for others, which may hold older messages of its keys if the topic has grown",
				"queue", g.lease.Queue.String(), "offset", h.Offset, "for", names(waitsFor), "queues", len(waitsFor),
				"age", age.Round(time.Second), "error", err)
		}
		retry.Sleep(ctx, min(max(age/4, 25*time.Millisecond), time.Second))
	}
	g.hold, g.read = nil, true
	g.locked(func() { g.shown = nil })
	g.publish()
	return nil
}

func names(queues []Queue) (first []string) {
	for _, q := range queues[:min(len(queues), 8)] {
		first = append(first, q.String())
	}
	return first
}

// state returns the hold that the queue waits at, or nil.
func (g *growthGate) state() (hold *Hold) {
	g.locked(func() {
		if g.shown != nil {
			hold = &Hold{Offset: g.shown.Offset, Age: time.Since(g.since), For: slices.Clone(g.shown.For), Err: g.shown.Err}
		}
	})
	return hold
}

func (g *growthGate) reread(ctx context.Context, from, to int64) (driver.Fetched, error) {
	fetched, err := g.lease.Reread(ctx, from, to)
	limit := max(to, g.next.Load())
	for i := range fetched.Messages {
		if fetched.Messages[i].Origin.Offset >= limit {
			fetched.Messages = slices.Delete(fetched.Messages, i, len(fetched.Messages))
			fetched.Next = limit
			break
		}
		growth.Strip(&fetched.Messages[i])
	}
	return fetched, err
}

var largestRouting = make([]byte, driver.MaxRouting)

func (g *growthGate) fits(progress driver.Progress) bool {
	progress.Routing = largestRouting
	return g.lease.Fits(progress)
}

func (g *growthGate) save(ctx context.Context, progress driver.Progress) error {
	var routing growth.Routing
	g.locked(func() { g.oldest, routing = progress.Oldest(), g.tracker.Routing(progress.Oldest()) })
	if g.lease.Fits != nil {
		progress.Routing = routing.Bytes()
	}
	err := g.lease.Save(ctx, progress)
	if err == nil {
		g.locked(func() { g.saved = routing })
	}
	return err
}

// publish asks for a save if the other queues' owners have something to learn. With a key that is stuck, or at a hold,
// the scheduler has no reason of its own to save.
func (g *growthGate) publish() {
	var news bool
	g.locked(func() { news = g.tracker.Routing(g.oldest).IsNewsAfter(g.saved) })
	if news && g.lease.Fits != nil {
		g.askSave(true)
	}
}
