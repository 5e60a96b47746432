package allocate

import (
	"fmt"
	"slices"
	"strings"
)

// Average gives each subscriber of a topic one run of consecutive queues, and the first members one more where they do
// not divide evenly: 10 queues among 4 members are 0-2, 3-5, 6-7 and 8-9. It is Java's AllocateMessageQueueAveragely,
// and the layout of Kafka's range assignor. It ignores zones and weights. Its name is "average".
func Average() Strategy { return average{} }

type average struct{}

func (average) Name() string { return "average" }

func (s average) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (average) assign(d *draft) error {
	d.eachTopic(func(t rowRange, members []int32) {
		owners := d.owner[t.from:t.to]
		for i := 0; len(owners) > 0; i++ {
			left := len(members) - i
			run := (len(owners) + left - 1) / left
			fill(owners[:run], members[i])
			owners = owners[run:]
		}
	})
	return nil
}

// Circle deals each topic's queues to its subscribers in turn: 10 queues among 4 members are 0,4,8; 1,5,9; 2,6 and 3,7.
// It is Java's AllocateMessageQueueAveragelyByCircle. It ignores zones and weights. Its name is "circle".
func Circle() Strategy { return circle{} }

type circle struct{}

func (circle) Name() string { return "circle" }

func (s circle) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (circle) assign(d *draft) error {
	d.eachTopic(func(t rowRange, members []int32) {
		for owners := d.owner[t.from:t.to]; len(owners) > 0; {
			owners = owners[copy(owners, members):]
		}
	})
	return nil
}

// MachineRoom shares out only the queues in the given rooms, and leaves the rest without an owner. A queue's room is its
// Zone, or else the first half of a broker name of the form room@name. Each subscriber of a topic gets an equal run,
// and the queues left over go one each to the first members, as in Java's AllocateMessageQueueByMachineRoom.
// Its name is "rooms-" and a digest of the rooms.
func MachineRoom(rooms ...string) Strategy {
	keys := make([]string, len(rooms))
	for i, room := range rooms {
		keys[i] = zoneKey(room)
	}
	slices.Sort(keys)
	return &machineRoom{slices.Compact(keys)}
}

type machineRoom struct {
	rooms []string // sorted zone keys
}

func (s *machineRoom) Name() string { return "rooms-" + digest(s.rooms) }

func (s *machineRoom) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (s *machineRoom) assign(d *draft) error {
	if len(s.rooms) == 0 || s.rooms[0] == "" {
		return fmt.Errorf("allocate: MachineRoom needs one or more rooms, each with a name; got %q", s.rooms)
	}
	d.eachTopic(func(t rowRange, members []int32) {
		var kept []int32
		for i := t.from; i < t.to; i++ {
			if _, ok := slices.BinarySearch(s.rooms, roomOf(d.queue(i))); ok {
				kept = append(kept, i)
			}
		}
		run := len(kept) / len(members)
		for n, i := range kept {
			if leftover := n - run*len(members); leftover >= 0 {
				d.owner[i] = members[leftover]
			} else {
				d.owner[i] = members[n/run]
			}
		}
	})
	return nil
}

func roomOf(q Queue) string {
	if zone := zoneKey(q.Zone); zone != "" {
		return zone
	}
	// Java's split drops empty parts at the end.
	room, name, found := strings.Cut(strings.TrimRight(q.Broker, "@"), "@")
	if !found || strings.Contains(name, "@") {
		return ""
	}
	return zoneKey(room)
}

// Fixed gives each member the queues that plan lists for it, as far as they are in the group and it subscribes to them.
// All other queues, those of absent members too, have no owner. It is Java's AllocateMessageQueueByConfig for a whole
// group. Its name is "fixed-" and a digest of the plan.
func Fixed(plan Plan) Strategy {
	var parts []string
	for id, queues := range plan.All() {
		for _, q := range queues {
			parts = append(parts, id, q.Topic, q.Broker, fmt.Sprint(q.ID))
		}
	}
	return &fixed{plan: plan, name: "fixed-" + digest(parts)}
}

type fixed struct {
	plan Plan
	name string
}

func (s *fixed) Name() string { return s.name }

func (s *fixed) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (s *fixed) assign(d *draft) error {
	listed := fill(make([]int32, d.rows()), none)
	d.adopt(s.plan, d.membersIn(s.plan), listed)
	d.eachTopic(func(t rowRange, members []int32) {
		for i := t.from; i < t.to; i++ {
			if _, subscribes := slices.BinarySearch(members, listed[i]); subscribes {
				d.owner[i] = listed[i]
			}
		}
	})
	return nil
}

// digest stands in a name for parameters that are too long, or not plain enough, to spell out.
func digest(parts []string) string {
	return fmt.Sprintf("%08x", hashText(parts...)>>32)
}
