package orderlytest

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	fetchMessages, fetchBytes = 256, 1 << 20
	// savedEntries is about how many spans and keys fit into the metadata of a Kafka commit.
	savedEntries = 256
)

// lease reads and saves one queue for one member.
type lease struct {
	*client
	grant        *grant
	revoke, lose func()
	saves        int // belongs to save

	// The Broker's lock guards these.
	position int64
	acked    driver.Progress
	room     signal
}

func newLease(c *client, grant *grant) (*lease, driver.Lease) {
	revoked, lost := make(chan struct{}), make(chan struct{})
	l := &lease{
		client: c, grant: grant, position: grant.from.Next, acked: grant.from,
		revoke: sync.OnceFunc(func() { close(revoked) }), lose: sync.OnceFunc(func() { close(lost) }),
	}
	contract := driver.Lease{Queue: grant.queue.id, Saved: cloneProgress(grant.from), Fetch: l.fetch, Save: l.save, Revoked: revoked, Lost: lost}
	contract.Unread = func() int64 { return locked(c.broker, l.unread) }
	contract.Observe = func(messages int, _ time.Duration) { c.attempts.Add(int64(messages)) }
	switch c.cfg.Like {
	case Kafka:
		contract.Fits, contract.Reread = l.Fits, l.Reread
	case RocketMQ:
		contract.HiddenKeys, contract.Reread = true, l.Reread
	case RabbitMQ:
		contract.Window = l
	}
	return l, contract
}

func (l *lease) unread() int64 { return l.grant.queue.end() - l.position }

func (l *lease) fetch(ctx context.Context) (driver.Fetched, error) {
	for {
		l.broker.mu.Lock()
		from, count := l.position, l.deliverable()
		appended, room := l.grant.queue.appended.next(), l.room.next()
		l.broker.mu.Unlock()
		if count > 0 {
			fetched, err := l.Reread(ctx, from, from+count)
			l.broker.mu.Lock()
			l.position = max(from, fetched.Next)
			l.broker.mu.Unlock()
			return fetched, err
		}
		select {
		case <-appended:
		case <-room:
		case <-ctx.Done():
			return driver.Fetched{}, ctx.Err()
		}
	}
}

// deliverable returns how many messages may be fetched now.
func (l *lease) deliverable() int64 {
	if l.cfg.Like != RabbitMQ {
		return l.unread()
	}
	unacked := max(l.position-l.acked.Next, 0)
	for _, span := range l.acked.Done {
		unacked -= max(min(span.To, l.position)-span.From, 0)
	}
	return min(l.unread(), int64(l.cfg.Prefetch)-unacked)
}

// Reread is one of [driver.Extras].
func (l *lease) Reread(ctx context.Context, from, to int64) (driver.Fetched, error) {
	ctx, cancel := context.WithTimeout(ctx, l.cfg.Session)
	defer cancel()
	stored, err := request(ctx, l.broker, l.cfg.Network, func() []orderly.Message { return l.grant.queue.messages })
	if err != nil {
		return driver.Fetched{}, err
	}
	next := from
	for size := 0; next < min(to, from+fetchMessages) && size < fetchBytes; next++ {
		size += driver.Size(&stored[next])
	}
	return driver.Fetched{Messages: append(driver.Spare(), stored[from:next]...), Next: next}, nil
}

// Fits is one of [driver.Extras].
func (*lease) Fits(p driver.Progress) bool { return len(p.Done)+len(p.SetAside) <= savedEntries }

// Size implements [driver.Window].
func (l *lease) Size() int { return l.cfg.Prefetch }

// MaxHold implements [driver.Window].
func (*lease) MaxHold() time.Duration { return 0 }

// Failed implements [driver.Window].
func (*lease) Failed(int64) {}

func (l *lease) save(ctx context.Context, p driver.Progress) error {
	switch like := l.cfg.Like; {
	case like == RocketMQ, like == Kafka && len(p.SetAside) > savedEntries:
		p = driver.Progress{Next: p.Oldest()}
	case like == Kafka && !l.Fits(p):
		p.Done = slices.Clip(p.Done[:savedEntries-len(p.SetAside)])
	}
	l.saves++
	number := l.saves
	refused, err := request(ctx, l.broker, l.cfg.Network, func() error {
		err := l.group.save(l.grant, number, p)
		if err == nil && l.cfg.Like == RabbitMQ {
			l.acked = l.group.saved[l.grant.queue]
			l.room.notify()
		}
		return err
	})
	return cmp.Or(err, refused)
}
