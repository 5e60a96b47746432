package source

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// checkpointEvery bounds how long a filter may pass over messages before one of them is made a checkpoint.
	checkpointEvery = 30 * time.Second
	// idlePause keeps a broker that answers at once with nothing from being asked without end.
	idlePause = 50 * time.Millisecond
)

// reader is the main cursor of a lease. It hands over nothing that comes from another queue than the one it began on.
type reader struct {
	cursor
	// suspect says that the broker may have restarted or changed unseen, as it can behind a proxy.
	suspect                   bool
	lastFetch, lastCheckpoint time.Time

	// fetching is set during a fetch, and position is next as of the last.
	fetching atomic.Bool
	position atomic.Int64
}

func newReader(l *lease, offset int64) *reader {
	r := &reader{cursor: cursor{lease: l, start: offset, next: offset, messageSize: assumedSize}, lastFetch: time.Now(), lastCheckpoint: time.Now()}
	r.position.Store(offset)
	return r
}

func (r *reader) unread() int64 { return max(r.end.Load()-r.position.Load(), 0) }

func (r *reader) fetch(ctx context.Context, spare []driver.Message) (driver.Fetched, error) {
	r.fetching.Store(true)
	defer r.fetching.Store(false)
	if r.recalling {
		r.next, r.pulls, r.recalling = r.recall, 1, false
	}
	began, from, b := time.Now(), r.next, batch{Fetched: driver.Fetched{Messages: spare}}
	r.suspect = r.suspect || began.Sub(r.lastFetch) > refreshEvery
	err := r.read(ctx, &b)
	if err == nil {
		err = r.checkSameQueue(ctx, b.newest, r.next > from)
	}
	if r.lastFetch = time.Now(); err != nil {
		r.next, r.suspect = from, true
		return driver.Fetched{}, err
	}
	if !r.puller.Filter.IsZero() && from >= r.start {
		r.subscription.countFiltered(r.member.log, r.next-from, len(b.Messages))
	}
	if r.next == from && !r.recalling {
		retry.Sleep(ctx, idlePause-time.Since(began))
	}
	b.Next = r.next
	r.position.Store(max(r.next, r.start))
	return b.Fetched, nil
}

// checkSameQueue comes before anything that was read is handed over, and after the replies that it vouches for.
func (r *reader) checkSameQueue(ctx context.Context, newest checkpoint, moved bool) error {
	last, found := r.history.last()
	if newest.stamp == (remoting.Stamp{}) || newest.offset <= last.offset {
		passedOver := r.next > last.offset+1
		if !passedOver || found && time.Since(r.lastCheckpoint) < checkpointEvery && (!r.suspect || !moved) {
			r.history.add(checkpoint{}, r.next)
			return nil
		}
		record, _, err := r.puller.At(ctx, r.next-1)
		if err != nil {
			return err
		}
		newest = checkpoint{r.next - 1, record.Stamp}
	}
	if found && (r.suspect || !r.followsCheaply(ctx, last, newest)) {
		if err := r.history.verify(ctx, r.puller); err != nil {
			return err
		}
	}
	r.history.add(newest, r.next)
	r.suspect, r.lastCheckpoint = false, time.Now()
	return nil
}

// followsCheaply shows, if it can without reading a message twice, that the topic was not made anew between the two.
// That is all that can happen to a queue while its broker keeps running as the master.
func (r *reader) followsCheaply(ctx context.Context, last, newest checkpoint) bool {
	if newest.stamp.TooCloseForANewQueue(last.stamp, newest.offset) {
		return true
	}
	if newest.stamp.Host != last.stamp.Host || r.member.searchRefused.Load() {
		return false
	}
	// All of a new queue is later than the last checkpoint, so the search would give its first offset.
	offset, err := r.puller.Conn.OffsetNear(ctx, r.queue, last.stamp.Stored+1)
	if remoting.Denied(err) {
		r.member.searchRefused.Store(true)
	}
	return err == nil && offset > 0
}
