package allocate

// moveCost is the price of giving a queue to a member that did not have it.
const moveCost = 1

// prices rank Sticky's aims: each is above what any one chain of moves could save on the lesser aims.
type prices struct {
	unevenCost int64 // of each step of share.unevenness
	remoteCost int64 // of a queue outside its zone
	// grain is what unevenness is rounded down to a multiple of. It is 1, except on the way to a hard solution.
	grain int64
}

func newPrices(queues int) prices {
	// The shares on a chain are off by fewer than 2*queues in all, and each has up to 2*maxStiffness steps a queue.
	n := int64(queues) + 1
	return prices{unevenCost: 2 * n, remoteCost: 2 * n * 8 * maxStiffness * n, grain: 1}
}

// ofUnit is the price of a member's nth queue of a topic, when it held some.
func (p *prices) ofUnit(s share, held, n int32) int64 {
	steps := s.unevenness(n)
	if p.grain > 1 {
		steps -= steps % p.grain
	}
	if n > held {
		return steps*p.unevenCost + moveCost
	}
	return steps * p.unevenCost
}

// maxStiffness bounds share.stiffness, so that prices do not overflow.
const maxStiffness = 16

// share is a member's part of a topic by weight: from least to most queues, which are at most 1 apart.
type share struct {
	least int32
	exact bool
	// stiffness is how much more a queue off the share counts than it does for the heaviest member.
	stiffness uint8
}

func newShare(queues, weight, totalWeight, heaviest int64) share {
	s := share{stiffness: 1}
	if due := queues * weight; due >= totalWeight {
		s.least, s.exact = int32(due/totalWeight), due%totalWeight == 0
	}
	if weight < heaviest {
		s.stiffness = uint8(min(heaviest/weight, maxStiffness))
	}
	return s
}

func (s share) most() int32 {
	if s.exact {
		return s.least
	}
	return s.least + 1
}

// clamp returns the count nearest to n that is within the share.
func (s share) clamp(n int32) int32 { return min(max(n, s.least), s.most()) }

// unevenness returns what a member's nth queue of the topic adds to the square of its distance from the middle of the
// share. It is negative while the member is short.
func (s share) unevenness(n int32) int64 {
	return int64(2*n-1-s.least-s.most()) * int64(s.stiffness)
}
