package source

import (
	"context"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// patternEvery is how soon a new topic that matches the pattern is noticed. Each check lists all the cluster's topics.
const patternEvery = 10 * time.Second

// group follows franz-go's membership, and starts and ends the ownership of partitions.
type group struct {
	*member
	client *client.Client
	ready  chan struct{} // closed once client is set; franz-go may call back sooner

	mu         sync.Mutex
	holding    bool               // the last join was made while partitions were being worked on
	assignment map[string][]int32 // from the last sync; nil if the session has ended since
	mustRejoin bool
	endCheck   context.CancelFunc // of checkResumed; nil until that has begun
	owned      map[driver.Queue]*ownership
	session    session
}

// ownership is one partition's stay with this member.
type ownership struct {
	queue    driver.Queue
	memberID string
	// wanted ends when the partition should be handed over, and held when it may have another owner already.
	wanted, held context.Context
	revoke, lose context.CancelFunc
	done         chan struct{}
	outage       outage // of finding its position; the group's lock guards it
}

func newGroup(m *member) *group {
	g := &group{member: m, ready: make(chan struct{}), owned: map[driver.Queue]*ownership{}}
	if len(m.cfg.Topics) > 0 { // a member whose pattern matches nothing does not join, and is a spare
		g.session.fault = errNotJoined
	}
	return g
}

func (g *group) join() (err error) {
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(int16(kmsg.OffsetFetch), 9) // later ones name topics by id, and so hide a replaced topic
	opts := []kgo.Opt{
		kgo.WithContext(g.alive), kgo.WithHooks(g), kgo.MaxVersions(versions),
		kgo.ConsumerGroup(g.cfg.Group), kgo.Balancers(g.balancer.Protocols(g)...), kgo.DisableAutoCommit(),
		kgo.SessionTimeout(g.cfg.SessionTimeout), kgo.RebalanceTimeout(g.cfg.RebalanceTimeout), kgo.HeartbeatInterval(g.cfg.HeartbeatInterval),
		// The member rides out a cut connection or a coordinator's restart for as long as the group would wait for it.
		kgo.AlwaysRetryEOF(), kgo.RequestRetries(math.MaxInt32), kgo.RetryTimeoutFn(g.retryTimeout),
		kgo.RequestTimeoutOverhead(min(max(g.cfg.SessionTimeout/2, time.Second), client.Timeout)),
		kgo.OnPartitionsAssigned(g.assigned), kgo.OnPartitionsRevoked(g.revoked),
		// With no offsets, franz-go fetches nothing.
		kgo.AdjustFetchOffsetsFn(func(context.Context, map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
			return nil, nil
		}),
	}
	if g.cfg.InstanceID != "" {
		opts = append(opts, kgo.InstanceID(g.cfg.InstanceID))
	}
	topics := g.cfg.Topics
	if g.cfg.Pattern != nil {
		topics = []string{g.cfg.Pattern.String()}
		for _, topic := range g.cfg.Topics {
			topics = append(topics, "^"+regexp.QuoteMeta(topic)+"$")
		}
		opts = append(opts, kgo.ConsumeRegex(), kgo.MetadataMaxAge(patternEvery))
	}
	g.client, err = g.cluster.Sibling(g.cfg.Cluster, append(opts, kgo.ConsumeTopics(topics...), kgo.MetadataMinAge(time.Second))...)
	return err
}

// retryTimeout counts from a request's first attempt, and a join may rightly have waited for a whole rebalance by then.
func (g *group) retryTimeout(key int16) time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.holding && (kmsg.Key(key) == kmsg.JoinGroup || kmsg.Key(key) == kmsg.SyncGroup) {
		return g.cfg.RebalanceTimeout + g.cfg.SessionTimeout
	}
	return g.cfg.SessionTimeout
}

// Joining implements assign.Hooks.
func (g *group) Joining(topics []string, owning bool) (holding bool) {
	<-g.ready
	g.topics.subscribe(topics)
	if g.loads != nil {
		g.loads.joining()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.endCheck != nil {
		g.endCheck()
	}
	if g.session == (session{}) {
		g.session.fault = errNotJoined
	}
	// franz-go keeps its partitions when a join finds that the group has forgotten the member.
	if memberID, _ := g.client.GroupMetadata(); g.session.memberID != "" && g.session.memberID != memberID {
		g.evict(kafkago.UnknownMemberId)
	}
	g.holding = owning && g.session.memberID != ""
	return g.holding
}

// Leading implements assign.Hooks.
func (g *group) Leading(topics []string) []kafkago.Partition { return g.topics.plan(topics) }

// Synced implements assign.Hooks.
func (g *group) Synced(assignment map[string][]int32, cooperative bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.assignment, g.mustRejoin = assignment, g.holding && !cooperative
}

// assigned goes by the whole assignment and not by what franz-go says was added, because the member may have given up
// partitions that franz-go still counts as its own.
func (g *group) assigned(_ context.Context, c *kgo.Client, _ map[string][]int32) {
	<-g.ready
	memberID, generation := c.GroupMetadata()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.assignment == nil {
		return
	}
	g.enter(memberID)
	if g.mustRejoin {
		c.ForceRebalance() // the leader may have held this round's partitions back for our sake
	}
	if g.cfg.InstanceID != "" && g.endCheck == nil {
		ctx, cancel := context.WithCancel(g.running)
		g.endCheck = cancel
		g.background.Go(func() { g.checkResumed(ctx) })
	}
	var added []driver.Queue
	for _, topic := range slices.Sorted(maps.Keys(g.assignment)) {
		for _, partition := range g.assignment[topic] {
			queue := driver.Queue{Topic: topic, ID: int(partition)}
			if before := g.owned[queue]; partition >= 0 && g.running.Err() == nil && (before == nil || before.wanted.Err() != nil) {
				g.own(queue, before)
				added = append(added, queue)
			}
		}
	}
	if len(added) > 0 {
		g.log.Info("kafka: partitions assigned", "generation", generation, "count", len(added), "partitions", fmt.Sprintf("%.1000s", fmt.Sprint(added)))
	}
}

// own needs the lock. before, if not nil, is an ownership that is still ending.
func (g *group) own(queue driver.Queue, before *ownership) {
	o := &ownership{queue: queue, memberID: g.session.memberID, done: make(chan struct{})}
	o.held, o.lose = context.WithCancel(g.alive)
	o.wanted, o.revoke = context.WithCancel(o.held)
	g.owned[queue] = o
	g.owners.Go(func() {
		defer close(o.done)
		defer o.lose()
		defer context.AfterFunc(g.running, o.revoke)()
		if before != nil {
			<-before.done
		}
		g.serve(o)
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.owned[queue] == o {
			delete(g.owned, queue)
		}
	})
}

// revoked returns once the partitions are drained and saved. franz-go sends heartbeats meanwhile.
func (g *group) revoked(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
	var ending []*ownership
	g.mu.Lock()
	for topic, ids := range partitions {
		for _, id := range ids {
			if o := g.owned[driver.Queue{Topic: topic, ID: int(id)}]; o != nil {
				o.revoke()
				ending = append(ending, o)
			}
		}
	}
	g.mu.Unlock()
	for _, o := range ending {
		<-o.done
	}
}

// OnGroupManageError implements kgo.HookGroupManageError. It stands in for OnPartitionsLost, which lacks the cause.
func (g *group) OnGroupManageError(err error) {
	<-g.ready
	err = g.client.Translate(err)
	g.mu.Lock()
	g.evict(err)
	g.mu.Unlock()
	g.report("joining the group", err)
}

// leaveTimeout bounds each attempt to leave. Without one the group merely waits for the session to run out.
const leaveTimeout = 2 * time.Second

// leave waits for the drains first, because franz-go stops its heartbeats when it is told to leave.
func (g *group) leave() {
	g.mu.Lock() // no ownership starts from here on
	owners := &g.owners
	g.mu.Unlock()
	owners.Wait()

	ctx, cancel := context.WithTimeout(g.alive, leaveTimeout)
	defer cancel()
	if g.client.LeaveGroupContext(ctx) == nil || g.cfg.InstanceID != "" {
		return
	}
	// franz-go waits for a join to end, and that may be waiting for another member.
	ctx, cancel = context.WithTimeout(g.alive, leaveTimeout)
	defer cancel()
	if id, _ := g.client.GroupMetadata(); id != "" {
		req := kmsg.LeaveGroupRequest{Group: g.cfg.Group, MemberID: id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: id}}}
		_, _ = req.RequestWith(ctx, g.client)
	}
}
