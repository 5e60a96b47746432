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
	// mustVerify says that the broker may have restarted or changed unseen, as it can behind a proxy.
	mustVerify                bool
	lastFetch, lastCheckpoint time.Time

	// fetching is set during a fetch, and position is next as of the last.
	fetching atomic.Bool
	position atomic.Int64
}

func newReader(l *lease, offset int64) *reader {
	r := &reader{cursor: cursor{lease: l, start: offset, next: offset}, lastFetch: time.Now(), lastCheckpoint: time.Now()}
	r.position.Store(offset)
	return r
}

func (r *reader) unread() int64 { return max(r.end.Load()-r.position.Load(), 0) }

func (r *reader) fetch(ctx context.Context) (driver.Fetched, error) {
	r.fetching.Store(true)
	defer r.fetching.Store(false)
	if r.lookBackDue {
		r.next, r.pulls, r.lookBackDue = r.lookBackFrom, 1, false
	}
	began, from, b := time.Now(), r.next, batch{}
	r.mustVerify = r.mustVerify || began.Sub(r.lastFetch) > refreshEvery
	err := r.read(ctx, &b)
	if err == nil {
		err = r.checkSameQueue(ctx, b.newest, r.next > from)
	}
	if r.lastFetch = time.Now(); err != nil {
		r.next, r.mustVerify = from, true
		return driver.Fetched{}, err
	}
	if !r.puller.Filter.IsZero() && from >= r.start {
		r.subscription.countFiltered(r.member.log, r.next-from, len(b.Messages))
	}
	if r.next == from && !r.lookBackDue {
		retry.Sleep(ctx, idlePause-time.Since(began))
	}
	b.Next = r.next
	r.position.Store(max(r.next, r.start))
	return b.Fetched, nil
}

// checkSameQueue returns errReplaced if what was just read may not continue what was read before. Otherwise it adds
// newest, the last message of the read, to the history. It must run after the pulls and before their messages are used.
func (r *reader) checkSameQueue(ctx context.Context, newest checkpoint, moved bool) error {
	last, found := r.history.last()
	if newest.fingerprint == (remoting.Fingerprint{}) || newest.offset <= last.offset {
		// No new message was read. If a filter has passed over some, the last of those is fetched now and then.
		passedOver := r.next > last.offset+1
		if !passedOver || found && time.Since(r.lastCheckpoint) < checkpointEvery && (!r.mustVerify || !moved) {
			r.history.add(checkpoint{}, r.next)
			return nil
		}
		record, _, err := r.puller.At(ctx, r.next-1)
		if err != nil {
			return err
		}
		newest = checkpoint{r.next - 1, record.Fingerprint}
	}
	if found && (r.mustVerify || !r.ruleOutRecreation(ctx, last, newest)) {
		if err := r.history.verify(ctx, r.puller); err != nil {
			return err
		}
	}
	r.history.add(newest, r.next)
	r.mustVerify, r.lastCheckpoint = false, time.Now()
	return nil
}

// ruleOutRecreation tries to show, without reading a message twice, that the topic was not created again between the
// two. That is all that can happen to a queue while its broker keeps running as the master.
func (r *reader) ruleOutRecreation(ctx context.Context, last, newest checkpoint) bool {
	if newest.fingerprint.RulesOutRecreation(last.fingerprint, newest.offset) {
		return true
	}
	if newest.fingerprint.Host != last.fingerprint.Host || r.member.searchRefused.Load() {
		return false
	}
	// All of a new queue is later than the last checkpoint, so the search would give its first offset.
	offset, err := r.puller.Conn.OffsetNear(ctx, r.queue, last.fingerprint.Stored+1)
	if remoting.Denied(err) {
		r.member.searchRefused.Store(true)
	}
	return err == nil && offset > 0
}
