package allocation

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/core/allocate"
)

// round is one allocation of one topic. Every choice in it depends only
// on what all members see, so that they reach the same plan without talking.
type round struct {
	clientID string

	members []allocate.Member
	ids     []string // client ids, parallel to members
	names   []string // parallel to members
	own     []int    // the members whose queues clientID reads

	running string // the name of the strategy that made the plan
	faults  []string
}

// groupSummary is what the client ids say about the group.
type groupSummary struct {
	stockMembers    bool // a member announces nothing, as a stock Java or Go client does
	otherStrategies bool
	otherFallbacks  bool
	firstOfOurs     string
}

func (r *round) fault(format string, args ...any) {
	r.faults = append(r.faults, fmt.Sprintf(format, args...))
}

// run returns the queues of r.clientID.
func (r *round) run(a *Allocator, queues []allocate.Queue, clientIDs []string) []allocate.Queue {
	strategy := r.choose(a, r.addMembers(a.info, clientIDs))
	queues = pickQueues(queues, queues)

	plan, err := membership.Guard(func() (allocate.Plan, error) {
		r.running = strategy.Name()
		return strategy.Allocate(r.zoned(a.cfg, queues))
	})
	var unread []allocate.Queue
	switch {
	case err != nil:
		r.fault("strategy %q failed: %v", r.running, err)
		plan, unread, r.running = allocate.Plan{}, queues, allocate.Average().Name()
	case strings.HasPrefix(queues[0].Topic, "%RETRY%"):
		// A fixed assignment or a filter is written for the user's own topics, but retried messages need a reader too.
		unread = slices.DeleteFunc(queues, func(queue allocate.Queue) bool {
			_, owned := plan.Owner(queue)
			return owned
		})
	}
	own := r.queuesIn(plan)
	if len(unread) > 0 {
		if plan, err = allocate.Average().Allocate(allocate.Group{Members: r.members, Queues: unread}); err != nil {
			r.fault("%v", err)
		}
		own = append(own, r.queuesIn(plan)...)
	}
	return own
}

// addMembers turns client ids into members.
func (r *round) addMembers(own instanceInfo, clientIDs []string) groupSummary {
	var summary groupSummary
	var repeats []string
	clientIDs = slices.Sorted(slices.Values(clientIDs))
	for i, id := range clientIDs {
		if id == "" {
			continue
		}
		if i > 0 && id == clientIDs[i-1] {
			r.fault("client id %q is in the group more than once: give each consumer its own instance name", id)
			repeats = append(repeats, id)
			continue
		}
		info, ours := parseInstance(id)
		if ours {
			summary.otherStrategies = summary.otherStrategies || info.strategy != own.strategy
			summary.otherFallbacks = summary.otherFallbacks || info.fallback != own.fallback
			if summary.firstOfOurs == "" {
				summary.firstOfOurs = id
			}
		}
		summary.stockMembers = summary.stockMembers || !ours
		r.add(id, id, info, id)
	}
	if len(r.own) == 0 {
		r.fault("the broker does not list this member yet, so it reads nothing")
	}
	if _, ours := parseInstance(r.clientID); !ours {
		r.fault("client id %q announces no strategy: use Strategy.Option, and no consumer.WithInstance after it", r.clientID)
	}
	if summary.stockMembers {
		// Stock clients count a repeated id twice and leave its second share unread.
		// Counting as they do keeps the plans aligned, and one of ours reads that share.
		for i, id := range repeats {
			standIn := id + "\x00" + strconv.Itoa(i) // sorts straight after id
			r.add(standIn, id, instanceInfo{}, summary.firstOfOurs)
		}
	}
	return summary
}

// add adds a member, whose queues the client with the id reader will read.
func (r *round) add(memberID, clientID string, info instanceInfo, reader string) {
	if reader == r.clientID {
		r.own = append(r.own, len(r.members))
	}
	r.members = append(r.members, allocate.Member{ID: memberID, Zone: info.zone, Weight: info.weight})
	r.ids, r.names = append(r.ids, clientID), append(r.names, info.name)
}

// choose returns the strategy that every member will run.
func (r *round) choose(a *Allocator, summary groupSummary) allocate.Strategy {
	// Stock members know members by client id only.
	if !summary.stockMembers {
		if repeated := membership.UseNames(r.members, r.names); len(repeated) > 0 {
			r.fault("member name %q is not unique, so its members go by their client ids", repeated[0])
		}
	}
	switch {
	case summary.stockMembers && summary.otherFallbacks:
		r.fault("members name different fallbacks, so queues may go unread: set StrategyConfig.Fallback alike on all")
		return a.cfg.Fallback
	case summary.stockMembers:
		return a.cfg.Fallback
	case !summary.otherStrategies:
		return a.strategy
	case summary.otherFallbacks:
		return allocate.Average()
	default:
		return a.cfg.Fallback
	}
}

// zoned returns the group with the zones that the user's functions give.
func (r *round) zoned(cfg Config, queues []allocate.Queue) allocate.Group {
	group := allocate.Group{Members: slices.Clone(r.members), Queues: slices.Clone(queues)}
	for i, queue := range queues {
		group.Queues[i].Zone = cfg.QueueZone(queue)
	}
	for i, member := range r.members {
		if member.Zone == "" && cfg.MemberZone != nil {
			group.Members[i].Zone = cfg.MemberZone(r.ids[i])
		}
	}
	return group
}

func (r *round) queuesIn(plan allocate.Plan) []allocate.Queue {
	var own []allocate.Queue
	for _, i := range r.own {
		own = append(own, plan.Of(r.members[i].ID)...)
	}
	return own
}
