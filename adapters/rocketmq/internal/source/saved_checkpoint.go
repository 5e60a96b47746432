package source

import (
	"context"
	"errors"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// clockSlack allows for a broker whose clock is behind after a restart or a switch of masters.
const clockSlack = time.Minute

// savedCheckpoint is a checkpoint for the queue's next owner. A broker keeps nothing for a group but one number per
// queue, so it is saved as the offset of a queue that does not exist. Zero means none. See docs/formats.md.
type savedCheckpoint int64

const offsetBits, offsetSpan = 20, 1 << 20

func packCheckpoint(c checkpoint) savedCheckpoint {
	return savedCheckpoint(c.fingerprint.Stored<<offsetBits | max(c.offset, 0)%offsetSpan)
}

func (s savedCheckpoint) stored() int64 { return int64(s) >> offsetBits }

// offsetFrom returns the first offset, from floor on, that the checkpoint can have.
func (s savedCheckpoint) offsetFrom(floor int64) int64 {
	return floor + (int64(s)-floor)&(offsetSpan-1)
}

func checkpointQueue(q remoting.Queue) remoting.Queue {
	q.ID += remoting.MaxQueues
	return q
}

// saveCheckpoint must run before the offset is saved. Consuming goes on with a server that refuses it.
func (l *lease) saveCheckpoint(ctx context.Context) error {
	last, _ := l.history.last()
	packed := packCheckpoint(last)
	if packed == l.savedCheckpoint {
		return nil
	}
	err := l.puller.Conn.SaveOffset(ctx, l.puller.Group, checkpointQueue(l.queue), int64(packed))
	if err == nil {
		l.savedCheckpoint = packed
	}
	return ignoreRefusal(err)
}

func (l *lease) loadCheckpoint(ctx context.Context) error {
	packed, _, err := l.puller.Conn.SavedOffset(ctx, l.puller.Group, checkpointQueue(l.queue))
	l.savedCheckpoint = savedCheckpoint(packed)
	return ignoreRefusal(err)
}

// ignoreRefusal returns only errors that a retry may mend.
func ignoreRefusal(err error) error {
	if refusal, ok := errors.AsType[*remoting.RefusalError](err); ok && refusal.Code != remoting.SystemBusy && refusal.Code != remoting.SystemError {
		return nil
	}
	return err
}

// compare is [history.compare] for what an earlier owner has read.
func (s savedCheckpoint) compare(ctx context.Context, puller *remoting.Puller, saved int64) (mismatch, error) {
	storedAt := func(offset int64) (bool, remoting.Bounds, error) {
		record, bounds, err := puller.At(ctx, offset)
		return record.Fingerprint.Stored == s.stored() || offset < bounds.Oldest, bounds, err
	}
	if s <= 0 || saved == 0 {
		return mismatch{}, nil
	}
	same, bounds, err := storedAt(s.offsetFrom(max(saved-offsetSpan/2, 0)))
	if same || err != nil {
		return mismatch{}, err
	}
	// Other clients or an operator may have moved the group far from the checkpoint.
	stored := time.UnixMilli(s.stored())
	first, err := firstStoredAt(ctx, puller, bounds, stored)
	if err != nil || first == bounds.Oldest && first > 0 { // retention has come this far
		return mismatch{}, err
	}
	if same, _, err = storedAt(s.offsetFrom(first)); same || err != nil {
		return mismatch{}, err
	}
	// Whatever has taken the place of lost messages was stored after the checkpoint.
	first, err = firstStoredAt(ctx, puller, bounds, stored.Add(-clockSlack))
	return mismatch{cause: errReplaced.Error(), sameUpTo: first}, err
}

// firstStoredAt searches by pulling, since a 4.x broker's own search gives the nearest message, before or after.
func firstStoredAt(ctx context.Context, puller *remoting.Puller, bounds remoting.Bounds, t time.Time) (_ int64, err error) {
	t = t.Truncate(time.Millisecond) // as the broker's times are
	low, high := bounds.Oldest, bounds.End
	for low < high && err == nil {
		var record remoting.Record
		middle := low + (high-low)/2
		if record, _, err = puller.At(ctx, middle); time.UnixMilli(record.Fingerprint.Stored).Before(t) {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return low, err
}
