package source

import (
	"math"
	"time"
)

// shareOf returns how many bytes to read ahead in each of the partitions that are behind, given how fast they are read.
func shareOf(budget, behind, bytesPerSecond int) int {
	const leastShare, mostShare, leastTotal = 16 << 10, 4 << 20, 4 << 20
	// A quarter of a second covers the time that a fetch takes. More would only use memory.
	total := min(max(bytesPerSecond/4, leastTotal), budget/2)
	// A broker spends about as much on a small part of a partition as on a large one. So where there are many, they take
	// turns at larger shares, each about once a second.
	turn := min(bytesPerSecond/behind, budget/32)
	return min(max(total/behind, turn, leastShare), mostShare)
}

// paceMemory is about how long bytes that were read count towards the pace.
const paceMemory = 150 * time.Millisecond

// pace is a moving average of the bytes that are read in a second.
type pace struct {
	perSecond float64
	asOf      time.Time
}

func (p *pace) at(now time.Time) float64 {
	return p.perSecond * math.Exp(-now.Sub(p.asOf).Seconds()/paceMemory.Seconds())
}

func (p *pace) add(bytes int, now time.Time) {
	*p = pace{p.at(now) + float64(bytes)/paceMemory.Seconds(), now}
}
