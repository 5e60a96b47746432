package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka/internal/wire"
	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const (
	commitEvery = 500 * time.Millisecond
	// topicCheckEvery is how soon a group begins to read partitions that were added, or leaves a silent ex-leader.
	topicCheckEvery = 5 * time.Second
)

// generation is the ownership of some partitions from one rebalance to the next.
type generation struct {
	*member
	seat seat

	// owned ends when the partitions should be handed over, and held when they may have another owner already.
	owned, held  context.Context
	revoke, lose context.CancelFunc

	leaders atomic.Pointer[map[string][]wire.Leader] // as last seen

	mu      sync.Mutex
	fault   error        // the first that will not pass
	rewinds []checkpoint // positions that must go back, which only a new lease can do
}

func serveGeneration(ctx context.Context, m *member, joined *kafkago.Generation) error {
	g := &generation{member: m, seat: seat{joined.MemberID, joined.ID}}
	g.held, g.lose = context.WithCancel(context.WithoutCancel(ctx))
	g.owned, g.revoke = context.WithCancel(g.held)
	defer context.AfterFunc(ctx, g.revoke)()
	var background sync.WaitGroup
	background.Go(g.heartbeat)
	background.Go(g.watchTopics)

	var assigned []orderly.Queue
	for _, topic := range slices.Sorted(maps.Keys(joined.Assignments)) {
		for _, a := range joined.Assignments[topic] {
			assigned = append(assigned, orderly.Queue{Topic: topic, ID: a.ID})
		}
	}
	m.log.Info("kafka: partitions assigned", "generation", joined.ID, "partitions", fmt.Sprint(assigned))
	g.consume(assigned)
	g.lose()
	background.Wait()
	return g.fault
}

type checkpoint struct {
	Queue    orderly.Queue
	Progress driver.Progress
}

func (g *generation) consume(assigned []orderly.Queue) {
	var starts []checkpoint
	g.fail(g.persist(g.owned, "reading the committed offsets", func() (err error) {
		starts, err = g.coordinator.committed(g.owned, assigned)
		return err
	}))
	if g.owned.Err() != nil {
		return
	}
	fetcher := startFetcher(g, starts)
	g.host.Health(nil)
	var serving sync.WaitGroup
	for i, start := range starts {
		serving.Go(func() {
			g.host.Serve(driver.Lease{
				Queue: start.Queue, Saved: start.Progress,
				Fetch: func(ctx context.Context, spare []orderly.Message) (driver.Fetched, error) {
					return fetcher.fetch(ctx, i, spare)
				},
				Save: func(ctx context.Context, p driver.Progress) error {
					return g.save(ctx, []checkpoint{{start.Queue, p}})
				},
				SaveEvery: commitEvery, Revoked: g.owned.Done(), Lost: g.held.Done(),
			})
		})
	}
	<-g.owned.Done()
	serving.Wait()
	g.revoke()
	fetcher.wait()
	if len(g.rewinds) > 0 {
		ctx, cancel := context.WithTimeout(g.held, driver.SaveTimeout)
		defer cancel()
		if err := g.save(ctx, g.rewinds); err != nil {
			g.log.Warn("kafka: moving an offset back failed; the next owner will try again", "error", err)
		}
	}
}

// fail ends the generation, and the member with it, if err is not nil.
func (g *generation) fail(err error) {
	if err == nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.fault == nil {
		g.fault = err
	}
	g.revoke()
}

func (g *generation) rewind(to checkpoint) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.rewinds = append(g.rewinds, to)
	g.revoke()
}

func (g *generation) save(ctx context.Context, changed []checkpoint) error {
	err := g.coordinator.commit(ctx, g.seat, changed)
	g.heed(err)
	return err
}

// heed acts on what the coordinator said to a heartbeat or a commit.
func (g *generation) heed(err error) {
	switch {
	case wire.Is(err, kafkago.RebalanceInProgress):
		g.revoke()
	case wire.Is(err, kafkago.UnknownMemberId, kafkago.IllegalGeneration):
		g.evicted(err)
	case wire.Lasting(err):
		g.fail(err)
	}
}

func (g *generation) evicted(cause error) {
	if g.held.Err() == nil {
		g.lose()
		g.log.Warn("kafka: this member has lost its partitions", "generation", g.seat.generation, "error", cause)
	}
}

var errSessionOver = errors.New("no heartbeat was answered for a whole session timeout")

// heartbeat keeps the member in the group until the generation is over, drain included. It rides out a coordinator's
// move or restart for as long as the group would.
func (g *generation) heartbeat() {
	expiry := time.AfterFunc(g.cfg.SessionTimeout, func() { g.evicted(errSessionOver) })
	defer expiry.Stop()
	failing := false
	for retry.Sleep(g.held, g.cfg.HeartbeatInterval) {
		sent := time.Now()
		ctx, cancel := context.WithTimeout(g.held, g.cfg.SessionTimeout/2)
		err := g.coordinator.heartbeat(ctx, g.seat)
		cancel()
		g.heed(err)
		answered := err == nil || wire.Is(err, kafkago.RebalanceInProgress)
		if answered {
			expiry.Reset(g.cfg.SessionTimeout - time.Since(sent))
		} else if !failing && g.held.Err() == nil {
			g.log.Warn("kafka: heartbeat failed; retrying", "error", err)
		}
		failing = !answered
	}
}

// watchTopics keeps leaders fresh, and ends the generation when the assignment no longer covers the topics.
func (g *generation) watchTopics() {
	for retry.Sleep(g.owned, topicCheckEvery) {
		leaders, err := g.client.Leaders(g.owned, g.cfg.Topics...)
		if wire.Lasting(err) {
			g.fail(err)
		}
		if err != nil {
			continue // fetches and heartbeats report an outage
		}
		g.leaders.Store(&leaders)
		if g.sizes.changed(leaders) {
			g.log.Info("kafka: a topic's partition count has changed; rebalancing")
			g.sizes.adopt(leaders)
			g.revoke()
		}
	}
}

// deposed reports whether the partition is known to have a later leader than the one it is read from. A leader that is
// cut off from its cluster does not say so: it goes on answering that there is nothing new.
func (g *generation) deposed(p *partition) bool {
	leaders := g.leaders.Load()
	return leaders != nil && int(p.partition) < len((*leaders)[p.topic]) && (*leaders)[p.topic][p.partition].Epoch > p.epoch
}
