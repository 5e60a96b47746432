package rocketmq

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	// A broker gives 32 messages a pull, so a backlog is read with several pulls at once, within these bounds.
	maxPulls, maxPullBytes = 16, 1 << 20
	// maxFetchBytes bounds what compressed messages expand to; the last one may pass it.
	maxFetchBytes = 4 << 20
	// recallMessages and recallBytes bound how far a reader looks back for the original of a copy.
	recallMessages, recallBytes = 2048, 32 << 20
)

// reader fetches one queue for one lease.
type reader struct {
	claim  *claim
	puller remoting.Puller
	// The lease began at start, and the next fetch reads from next.
	start, next int64
	// recall is where the next fetch goes back to, if recalling is set; see shouldRecall.
	recall              int64
	recalling, recalled bool

	// stride is how many messages the broker gave to the last open-ended pull, and pulls is how many such stretches
	// to ask for at once. That doubles while the guess holds and there is a backlog.
	stride, pulls int

	// A lease's progress only grows. To start anew at an offset, the reader sets restart and revokes the lease.
	restart atomic.Pointer[int64]
	revoke  func()
	// fetching is set during a fetch, and position is next as of the last. They are for watchForReset.
	fetching atomic.Bool
	position atomic.Int64
}

func newReader(c *claim, conn *remoting.Conn, offset int64, revoke func()) *reader {
	r := &reader{claim: c, start: offset, next: offset, revoke: revoke}
	r.position.Store(offset)
	r.puller = remoting.Puller{Conn: conn, Group: c.member.group, Queue: c.queue, Tags: c.subscription.tags, OnReset: func(to int64) {
		c.member.log.Info("rocketmq: the group's offset was reset", "queue", c.name.String(), "to", to)
		r.restartAt(to)
	}}
	return r
}

func (r *reader) restartAt(offset int64) {
	r.restart.Store(&offset)
	r.revoke()
}

// watchForReset pulls while a full buffer keeps fetch from doing so. Only a pull learns of a reset, and skipping a
// message that blocks its queue is what operators reset for.
func (r *reader) watchForReset(ctx context.Context) {
	for retry.Sleep(ctx, refreshEvery) {
		if !r.fetching.Load() {
			_, _ = r.puller.Pull(ctx, r.position.Load(), 1, 1) // faults are for fetch and the link to report
		}
	}
}

func (r *reader) fetch(ctx context.Context, spare []orderly.Message) (driver.Fetched, error) {
	r.fetching.Store(true)
	defer func() {
		r.position.Store(r.next)
		r.fetching.Store(false)
	}()
	if r.recalling {
		r.next, r.pulls, r.recalling = r.recall, 1, false
	}
	stretches, err := r.pull(ctx)
	if err != nil || r.restart.Load() != nil {
		return driver.Fetched{}, err
	}
	if stretches[0].Moved {
		return r.move(stretches[0])
	}

	msgs, start, size, used := spare, r.next, 0, 0
	for i, stretch := range stretches {
		if r.next != start+int64(i*r.stride) || stretch.Moved {
			break // the one before came up short
		}
		var whole bool
		if msgs, whole, err = r.decode(msgs, stretch, &size); !whole {
			break
		}
		used++
	}
	if len(stretches) == 1 {
		r.stride = int(r.next - start)
	}
	r.pulls = 1
	if used == len(stretches) && r.stride > 0 && len(r.puller.Tags) == 0 {
		backlog := (stretches[used-1].End - r.next) / int64(r.stride)
		r.pulls = int(min(int64(min(2*used, maxPulls, used*maxPullBytes/(size+1))), backlog))
	}
	if r.next > start {
		err = nil // hand over what came before the bad message; the next fetch meets it again
	}
	return driver.Fetched{Messages: msgs, Next: r.next}, err
}

func (r *reader) pull(ctx context.Context) ([]remoting.Pulled, error) {
	if pulls := r.pulls; pulls > 1 {
		r.pulls = 1
		return r.puller.Pull(ctx, r.next, r.stride, pulls)
	}
	stretch, err := r.puller.Poll(ctx, r.next)
	return []remoting.Pulled{stretch}, err
}

// decode appends the stretch's messages and moves past them. It reports whether it got to the end.
func (r *reader) decode(msgs []orderly.Message, stretch remoting.Pulled, size *int) (_ []orderly.Message, whole bool, _ error) {
	name := r.claim.name
	for record, err := range remoting.ReadRecords(stretch.Records) {
		if err != nil || *size > maxFetchBytes {
			return msgs, false, err
		}
		if record.Offset < r.next {
			continue // the start of a batch that is stored as one message
		}
		*size += len(record.Body) + len(record.Properties)
		msg := orderly.Message{Topic: name.Topic, Origin: orderly.Origin{Broker: name.Broker, Queue: name.ID}}
		past := decodeMessage(&msg, detach(record))
		if past.sentAgain && r.shouldRecall(record, stretch.Oldest) {
			return msgs, false, nil
		}
		if r.claim.subscription.retries && len(past.firstTopic) > 0 {
			msg.Topic = r.claim.member.cluster.unqualify(string(past.firstTopic))
		}
		if r.wants(&msg) {
			if err := r.setKey(&msg); err != nil && record.Offset >= r.start {
				return msgs, false, err
			}
			msgs = append(msgs, msg)
		}
		r.next = record.Offset + 1
	}
	r.next = max(r.next, stretch.Next)
	return msgs, true, nil
}

// detach copies a record out of its pull, all of which one waiting message would otherwise keep in memory.
func detach(record remoting.Record) remoting.Record {
	n, own := len(record.Body), slices.Concat(record.Body, record.Properties)
	record.Body, record.Properties = own[:n:n], own[n:]
	return record
}

// shouldRecall plans, once, to read again from before the lease began, when a possible copy turns up so early that its
// original may lie there. Consume handles none of those messages, but can then recognise their copies. Otherwise a
// lease that began inside a batch would see that batch's copy only in part: 3,4 and then 1,2,5.
func (r *reader) shouldRecall(copied remoting.Record, oldest int64) bool {
	if r.recalled {
		return false
	}
	reach := min(recallMessages, 1+recallBytes/(len(copied.Body)+len(copied.Properties)+1))
	r.recall = max(oldest, copied.Offset-int64(reach))
	r.recalling, r.recalled = r.recall < r.start, true
	return r.recalling
}

// wants filters again, because the broker compares only the hashes of tags.
func (r *reader) wants(msg *orderly.Message) bool {
	if len(r.puller.Tags) == 0 {
		return true
	}
	tag, _ := msg.Header(HeaderTag)
	return slices.Contains(r.puller.Tags, string(tag))
}

func (r *reader) setKey(msg *orderly.Message) (err error) {
	key := r.claim.member.cfg.Key
	if key == nil {
		return nil
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("rocketmq: SourceConfig.Key panicked at offset %d: %v", msg.Origin.Offset, cause)
		}
	}()
	msg.Key = key(*msg)
	return nil
}

// move follows the broker to another offset.
func (r *reader) move(to remoting.Pulled) (driver.Fetched, error) {
	from, log := r.next, r.claim.member.log.With("queue", r.claim.name.String())
	switch {
	case from > to.End:
		// The broker suggests the end, which would skip whatever was stored since it lost its tail.
		log.Error("rocketmq: the offset is past the end of the queue, which has lost messages or was made anew; "+
			"starting again at the oldest", "from", from, "to", to.Oldest)
		r.restartAt(to.Oldest)
		return driver.Fetched{}, nil
	case to.Next <= from:
		return driver.Fetched{}, fmt.Errorf("rocketmq: the broker refuses offset %d, and has %d to %d", from, to.Oldest, to.End)
	default:
		if r.next = to.Next; from > 0 && r.next > r.start {
			log.Error("rocketmq: the broker deleted messages before they were handled", "from", from, "to", r.next)
		}
		return driver.Fetched{Next: r.next}, nil
	}
}
