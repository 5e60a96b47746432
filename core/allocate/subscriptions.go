package allocate

import "slices"

// subscriptions says who reads what. Members and topics that are alike form classes, so that the work on a large group
// depends on how many classes there are.
type subscriptions struct {
	memberClasses []memberClass
	classOf       []int32 // by member
	// topicClasses covers the topics that have a subscriber.
	topicClasses []topicClass
}

// memberClass is the members that subscribe to the same topics, counting only topics that have queues.
type memberClass struct{ members []int32 }

// topicClass is the topics that have the same subscribers. Subscriptions are equal when there is just one.
type topicClass struct {
	topics        []rowRange
	memberClasses []int32
	queues        int
}

func findSubscriptions(members []Member, t *table) (s subscriptions) {
	var (
		names  numbering[string]
		topics []rowRange
	)
	for i, sp := range t.spans {
		if int(names.number(sp.topic)) == len(topics) {
			topics = append(topics, rowRange{from: t.start[i]})
		}
		topics[len(topics)-1].to = t.start[i+1]
	}
	s.findTopicClasses(topics, s.findMemberClasses(members, &names))
	return s
}

// findMemberClasses returns, for each topic, the member classes that subscribe to it.
func (s *subscriptions) findMemberClasses(members []Member, names *numbering[string]) (classesOf [][]int32) {
	classesOf = make([][]int32, len(names.values))
	s.classOf = make([]int32, len(members))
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
			if t = lists.number(key); int(t) == len(s.memberClasses) {
				s.memberClasses = append(s.memberClasses, memberClass{})
				if len(member.Topics) == 0 {
					topics = upTo(len(names.values))
				}
				for _, i := range topics {
					classesOf[i] = append(classesOf[i], t)
				}
			}
		}
		s.memberClasses[t].members = append(s.memberClasses[t].members, int32(m))
		s.classOf[m] = t
	}
	return classesOf
}

func (s *subscriptions) findTopicClasses(topics []rowRange, classesOf [][]int32) {
	var subscribers numbering[string]
	for i, t := range topics {
		if len(classesOf[i]) == 0 {
			continue
		}
		n := subscribers.number(listKey(classesOf[i]))
		if int(n) == len(s.topicClasses) {
			s.topicClasses = append(s.topicClasses, topicClass{memberClasses: classesOf[i]})
		}
		a := &s.topicClasses[n]
		a.topics = append(a.topics, t)
		a.queues += int(t.to - t.from)
	}
}

// membersOf returns the members of the member classes, sorted.
func (s *subscriptions) membersOf(memberClasses []int32) []int32 {
	var members []int32
	for _, t := range memberClasses {
		members = append(members, s.memberClasses[t].members...)
	}
	slices.Sort(members)
	return members
}

// eachTopic calls assign for every topic that has subscribers, with those in sorted order.
func (s *subscriptions) eachTopic(assign func(t rowRange, members []int32)) {
	for _, a := range s.topicClasses {
		members := s.membersOf(a.memberClasses)
		for _, t := range a.topics {
			assign(t, members)
		}
	}
}
