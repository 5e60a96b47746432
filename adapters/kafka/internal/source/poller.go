package source

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/records"
	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
)

const (
	// How long a broker holds a poll that finds nothing. No partition can join a poll meanwhile, so one that leaves
	// out a busy partition starts at shortWait, and doubles while nothing comes.
	shortWait = 2 * time.Millisecond
	busyWait  = 100 * time.Millisecond
	idleWait  = 2 * time.Second
	// idleAfter is how long a partition has had nothing when it moves to the idle lane.
	idleAfter = 2 * time.Second
	// idlePace, for each partition in it, spaces out the polls of the idle lane, which cost the broker by their length.
	idlePace = 20 * time.Microsecond

	// mostInReply bounds one answer.
	mostInReply = 16 << 20

	// followFor is how long a follower is read before its leader is asked again, and shunned after it has failed.
	followFor = 30 * time.Second
)

// poller fetches from one broker in one lane, one request at a time.
type poller struct {
	f      *fetcher
	broker *broker
	lane   lane
	to     kmsg.Requestor
	wanted chan struct{} // a cursor has come, or has room again

	asks    []ask // the last poll's, for its memory
	round   int64
	largest int // about the largest recent batch
	typical int // about what a partition that is behind brings
}

// ask is one cursor's part of a poll.
type ask struct {
	*cursor
	from int64
}

// poll is a request with what it asks for.
type poll struct {
	kmsg.FetchRequest
	asks      []ask
	partial   bool          // it leaves out a cursor that may soon want in
	sinceOpen time.Duration // since the last partition was opened
}

func (p *poller) run() {
	partialWait := shortWait
	for alive := p.f.alive; alive.Err() == nil; {
		next := p.prepare()
		if len(next.asks) == 0 {
			var again <-chan time.Time
			if next.partial {
				again = time.After(stalledAfter / 5)
			}
			select {
			case <-p.wanted:
			case <-again:
			case <-alive.Done():
			}
			continue
		}
		wait := busyWait
		if p.lane == idleLane {
			// The partitions of a new assignment open one by one, and burden the busy lane until this poll is over.
			wait = min(max(next.sinceOpen, busyWait/5), idleWait)
		} else if next.partial || next.sinceOpen < busyWait { // more may be about to open
			wait = partialWait
		}
		next.MaxWaitMillis = int32(wait.Milliseconds())
		if partialWait = min(2*partialWait, busyWait); p.send(next) {
			partialWait = shortWait
		}
		if p.lane == idleLane {
			retry.Sleep(alive, time.Duration(len(next.asks))*idlePace)
		}
	}
}

// prepare chooses the cursors to fetch for.
func (p *poller) prepare() *poll {
	f := p.f
	f.mu.Lock()
	defer f.mu.Unlock()
	next := &poll{FetchRequest: kmsg.NewFetchRequest(), asks: p.asks[:0], sinceOpen: time.Since(f.lastOpen)}
	clear(p.asks)
	share := p.choose(next)
	p.asks = next.asks
	if len(next.asks) > 0 && f.packed >= f.budget {
		f.reclaim(&f.packed, func(c *cursor) int { return c.packed }, (*cursor).discard)
	}
	if len(next.asks) > 0 && f.packed >= f.budget {
		next.asks, next.partial = nil, true
	}
	reply := min(f.budget/2/len(f.brokers), mostInReply)
	// Only the first partition with data is sure of a whole batch, so those that have waited longest go first. There is
	// no point in listing many more with a backlog than the answer has room for.
	slices.SortStableFunc(next.asks, func(a, b ask) int { return cmp.Compare(a.round, b.round) })
	backlogs := 2 + 2*reply/max(p.typical, 1)
	next.asks = slices.DeleteFunc(next.asks, func(a ask) bool {
		if a.next < a.end {
			backlogs--
		}
		return a.next < a.end && backlogs < 0
	})

	next.IsolationLevel, next.MinBytes, next.MaxBytes = readCommitted, 1, int32(reply)
	if f.cfg.Zone != "" && time.Now().After(f.shunFollowers) {
		next.Rack = f.topics.SpellRack(f.cfg.Zone)
	}
	// A broker fills what is asked for with the start of one more batch, which is of no use.
	wholeBatches := max(share-share%max(p.largest, 1), p.largest)
	for i, a := range next.asks {
		if i == 0 || a.queue.Topic != next.asks[i-1].queue.Topic {
			next.Topics = append(next.Topics, kmsg.FetchRequestTopic{Topic: a.queue.Topic, TopicID: a.lease.begin.TopicID})
		}
		part := kmsg.NewFetchRequestTopicPartition()
		part.Partition, part.FetchOffset, part.PartitionMaxBytes = int32(a.queue.ID), a.from, int32(wholeBatches)
		part.CurrentLeaderEpoch, part.LastFetchedEpoch = a.leader.Epoch, a.history.at(a.from-1)
		topic := &next.Topics[len(next.Topics)-1]
		topic.Partitions = append(topic.Partitions, part)
	}
	return next
}

// choose lists the cursors that have room, and returns a cursor's share of the budget. It needs the lock.
func (p *poller) choose(next *poll) (share int) {
	f, now := p.f, time.Now()
	behind := 1
	for _, c := range f.cursors {
		if c.next < c.end || c.packed > 0 || !c.answered {
			behind++
		}
	}
	share = shareOf(f.budget, behind, int(f.pace.at(now)))
	for _, c := range f.cursors {
		if c.broker != p.broker || c.recovering {
			continue
		}
		// The idle lane takes a cursor only as it polls, so that no partition is left unwatched.
		if c.lane == busyLane && c.answered && c.next >= c.end && len(c.chunks) == 0 && now.Sub(c.lastData) > idleAfter {
			if p.lane == idleLane {
				c.lane = idleLane
			} else {
				wake.Up(p.broker[idleLane].wanted)
			}
		}
		if c.lane != p.lane {
			continue
		}
		// Half the budget is kept for cursors that are waited for, or what reclaim frees would be filled again at once.
		waitedFor := len(c.chunks) == 0 && (c.reading || c.lane == idleLane)
		if waitedFor || c.lane == busyLane && c.packed < share && f.packed < f.budget/2 {
			next.asks = append(next.asks, ask{c, c.next})
		} else if c.lane == busyLane {
			next.partial = true
		}
	}
	if len(next.asks) == 0 {
		next.partial = false // a cursor that wants in wakes the poller
	}
	return share
}

// send reports whether the poll brought anything.
func (p *poller) send(poll *poll) (progress bool) {
	f := p.f
	resp, err := poll.RequestWith(f.alive, p.to)
	if err == nil {
		err = client.Code(resp.ErrorCode)
	}
	now := time.Now()
	if err != nil {
		f.clients[p.lane].ForceMetadataRefresh() // the broker may have a new address, and each client keeps its own list
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, a := range poll.asks {
			if p.current(a) {
				p.fail(a, err, now)
			}
		}
		return false
	}

	type key struct {
		id        client.TopicID
		name      string
		partition int32
	}
	asked := make(map[key]ask, len(poll.asks))
	for _, a := range poll.asks {
		if resp.Version >= 13 {
			asked[key{id: a.lease.begin.TopicID, partition: int32(a.queue.ID)}] = a
		} else {
			asked[key{name: a.queue.Topic, partition: int32(a.queue.ID)}] = a
		}
	}
	p.round++
	p.largest -= p.largest / 8
	for _, topic := range resp.Topics {
		for i := range topic.Partitions {
			answer := &topic.Partitions[i]
			if a, ok := asked[key{topic.TopicID, topic.Topic, answer.Partition}]; ok {
				progress = p.accept(a, answer, newChunk(answer), now) || progress
			}
		}
	}
	if !progress { // they have had their turn, and must not crowd out those that were left out
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, a := range poll.asks {
			a.round = p.round
		}
	}
	return progress
}

// current reports whether the cursor still wants what was asked. It needs the lock.
func (p *poller) current(a ask) bool {
	return a.broker == p.broker && a.next == a.from && !a.recovering
}

// fail needs the lock.
func (p *poller) fail(a ask, err error, now time.Time) {
	if !a.followUntil.IsZero() {
		p.f.shunFollowers = now.Add(followFor)
	}
	a.fail(err)
	p.f.report("fetch", err)
}

func (p *poller) accept(a ask, answer *kmsg.FetchResponseTopicPartition, fetched *chunk, now time.Time) (progress bool) {
	f := p.f
	f.mu.Lock()
	defer f.mu.Unlock()
	if !p.current(a) {
		return false
	}
	err, diverged, fromLeader := client.Code(answer.ErrorCode), answer.DivergingEpoch.EndOffset >= 0, a.followUntil.IsZero()
	switch {
	case fromLeader && client.Is(err, kafkago.OffsetOutOfRange):
		a.recovering = true
		f.background.Go(func() { a.recover(a.from) })
	case err != nil:
		p.fail(a, fmt.Errorf("partition %v: %w", a.queue, err), now)
	case diverged && !fromLeader: // it may only be behind
		p.fail(a, fmt.Errorf("partition %v: the follower does not have offset %d", a.queue, a.from), now)
	case diverged:
		a.recovering = true
		a.lease.end(truncated)
	case answer.PreferredReadReplica >= 0 && len(answer.RecordBatches) == 0:
		if answer.PreferredReadReplica != a.leader.Leader {
			a.followUntil = now.Add(followFor)
		}
		f.move(a.cursor, answer.PreferredReadReplica)
	default:
		a.outage.note(nil)
		a.answered, a.lastAnswer, a.end = true, now, answer.LastStableOffset
		return fetched != nil && p.keep(a, fetched, now)
	}
	return false
}

// keep gives the cursor the chunk's whole batches. It needs the lock.
func (p *poller) keep(a ask, fetched *chunk, now time.Time) (progress bool) {
	read, end, rest := a.history, a.from, fetched.batches
	for {
		batch, after, err := records.Cut(rest)
		if err != nil && end == a.from {
			a.recovering = true
			p.f.fail(fmt.Errorf("partition %v: %w", a.queue, err))
		}
		if batch == nil {
			break
		}
		if p.lane != rereadLane && batch.End() > end && !read.observe(batch.Epoch(), end, batch.End()) {
			a.recovering = true
			a.lease.end(truncated)
			return false
		}
		end, rest, p.largest = max(end, batch.End()), after, max(p.largest, len(batch))
	}
	if end == a.from {
		return false
	}
	a.history, a.round, a.lastData, p.typical = read, p.round, now, (7*p.typical+len(fetched.batches))/8
	fetched.batches, fetched.end = fetched.batches[:len(fetched.batches)-len(rest)], end
	a.add(fetched)
	if a.lane == idleLane {
		a.lane = busyLane
		a.wakePoller()
	}
	return true
}
