package source

import (
	"context"
	"errors"
	"time"

	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const commitEvery = 500 * time.Millisecond

// lease is the reading of one partition from one position. A position never goes back, so a log that has been
// truncated or replaced needs a new lease.
type lease struct {
	*member
	owner *ownership
	begin commitmeta.Commit
	// end revokes the lease, with a [restartCause].
	end          context.CancelCauseFunc
	main, second *cursor
	meter        *meter // nil unless the strategy reads loads
	retention    retentionWatch
}

func (restartCause) Error() string { return "the position must be checked against the log" }

// serve returns once the ownership has ended and the partition is drained.
func (m *member) serve(o *ownership) {
	cause := noRestart
	for pause := retry.New(retry.DefaultMin, 2*time.Second); m.running.Err() == nil; pause.Wait(o.wanted) {
		var begin commitmeta.Commit
		m.persist(o.wanted, "finding where to resume", func() (err error) {
			begin, err = m.position(o.wanted, o, cause)
			m.group.noteStart(o, err)
			return err
		})
		if o.wanted.Err() != nil || m.running.Err() != nil {
			return
		}
		cause = m.serveLease(o, begin)
	}
}

func (m *member) serveLease(o *ownership, begin commitmeta.Commit) restartCause {
	ctx, end := context.WithCancelCause(o.wanted)
	defer end(nil)
	l := &lease{member: m, owner: o, begin: begin, end: end}
	l.retention = retentionWatch{member: m, ctx: ctx, queue: o.queue}
	l.retention.note(progressOf(begin))
	l.main = m.fetcher.open(l, busyLane, begin.Next, historyOf(begin))
	defer func() { m.fetcher.close(l.main, l.second) }()
	var observe func(int, time.Duration)
	if m.loads != nil {
		defer m.loads.measure(l)()
		observe = l.meter.observe
	}
	m.host.Serve(driver.Lease{
		Queue: o.queue, Saved: progressOf(begin), Fetch: l.main.read, Save: l.save, SaveEvery: commitEvery,
		Revoked: ctx.Done(), Lost: o.held.Done(),
		Extras: driver.Extras{Fits: l.fits, Reread: l.reread, Peers: l.peers, Unread: l.main.unread, Observe: observe},
	})
	cause, _ := errors.AsType[restartCause](context.Cause(ctx))
	return cause
}

func (l *lease) save(ctx context.Context, p driver.Progress) error {
	l.retention.note(p)
	if l.meter != nil {
		return l.meter.save(ctx, l.commitOf(p))
	}
	return l.commits.save(ctx, l.owner, l.commitOf(p))
}

func (l *lease) fits(p driver.Progress) bool { return l.commits.fits(l.commitOf(p)) }

func (l *lease) reread(ctx context.Context, from, _ int64) (driver.Fetched, error) {
	if l.second == nil {
		l.second = l.fetcher.open(l, rereadLane, from, history{})
	}
	l.second.seek(from)
	return l.second.read(ctx)
}

func (l *lease) commitOf(p driver.Progress) commitmeta.Commit {
	read := l.main.readHistory()
	c := commitmeta.Commit{TopicID: l.begin.TopicID, FirstRun: l.begin.FirstRun, Epochs: read.epochs, ReadTo: read.end, Next: p.Next}
	c.Routing = p.Routing
	c.Done = convert(p.Done, func(span driver.Span) commitmeta.Span { return commitmeta.Span(span) })
	c.SetAside = convert(p.SetAside, func(key driver.SetAside) commitmeta.SetAside { return commitmeta.SetAside(key) })
	return c
}

func progressOf(c commitmeta.Commit) driver.Progress {
	return driver.Progress{
		Next:     c.Next,
		Routing:  c.Routing,
		Done:     convert(c.Done, func(span commitmeta.Span) driver.Span { return driver.Span(span) }),
		SetAside: convert(c.SetAside, func(key commitmeta.SetAside) driver.SetAside { return driver.SetAside(key) }),
	}
}

func convert[From, To any](from []From, one func(From) To) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i := range from {
		to[i] = one(from[i])
	}
	return to
}
