package allocate

import "slices"

// subscriptions says who reads what. Members and topics that are alike are grouped, so that the work on a large group
// depends on how many kinds there are.
type subscriptions struct {
	teams  []team
	teamOf []int32 // by member
	// audiences covers the topics that have a subscriber.
	audiences []audience
}

// team is the members that subscribe to the same topics, counting only topics that have queues.
type team struct{ members []int32 }

// audience is the topics that have the same subscribers. Subscriptions are equal when there is just one.
type audience struct {
	topics []stretch
	teams  []int32
	queues int
}

func findSubscriptions(members []Member, t *table) (s subscriptions) {
	var (
		names  numbering[string]
		topics []stretch
	)
	for i, sp := range t.spans {
		if int(names.number(sp.topic)) == len(topics) {
			topics = append(topics, stretch{from: t.start[i]})
		}
		topics[len(topics)-1].to = t.start[i+1]
	}
	s.findAudiences(topics, s.findTeams(members, &names))
	return s
}

// findTeams returns, for each topic, the teams that subscribe to it.
func (s *subscriptions) findTeams(members []Member, names *numbering[string]) (teamsOf [][]int32) {
	teamsOf = make([][]int32, len(names.values))
	s.teamOf = make([]int32, len(members))
	var (
		lists  numbering[string]
		topics []int32
		t      int32
	)
	for m, member := range members {
		if m == 0 || !slices.Equal(member.Topics, members[m-1].Topics) {
			topics = topics[:0]
			for _, name := range member.Topics {
				if i := names.lookup(name); i != none {
					topics = append(topics, i)
				}
			}
			slices.Sort(topics)
			topics = slices.Compact(topics)
			key := "*" // no list has this key, whose length is odd
			if len(member.Topics) > 0 && len(topics) < len(names.values) {
				key = listKey(topics)
			}
			if t = lists.number(key); int(t) == len(s.teams) {
				s.teams = append(s.teams, team{})
				if len(member.Topics) == 0 {
					topics = upTo(len(names.values))
				}
				for _, i := range topics {
					teamsOf[i] = append(teamsOf[i], t)
				}
			}
		}
		s.teams[t].members = append(s.teams[t].members, int32(m))
		s.teamOf[m] = t
	}
	return teamsOf
}

func (s *subscriptions) findAudiences(topics []stretch, teamsOf [][]int32) {
	var subscribers numbering[string]
	for i, t := range topics {
		if len(teamsOf[i]) == 0 {
			continue
		}
		n := subscribers.number(listKey(teamsOf[i]))
		if int(n) == len(s.audiences) {
			s.audiences = append(s.audiences, audience{teams: teamsOf[i]})
		}
		a := &s.audiences[n]
		a.topics = append(a.topics, t)
		a.queues += int(t.to - t.from)
	}
}

// membersOf returns the members of the teams, sorted.
func (s *subscriptions) membersOf(teams []int32) []int32 {
	var members []int32
	for _, t := range teams {
		members = append(members, s.teams[t].members...)
	}
	slices.Sort(members)
	return members
}

// eachTopic calls assign for every topic that has subscribers, with those in sorted order.
func (s *subscriptions) eachTopic(assign func(t stretch, members []int32)) {
	for _, a := range s.audiences {
		members := s.membersOf(a.teams)
		for _, t := range a.topics {
			assign(t, members)
		}
	}
}
