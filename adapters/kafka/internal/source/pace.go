package source

import "time"

// paceWindow is the least time that a pace is measured over.
const paceWindow = 25 * time.Millisecond

// pace measures how fast fetched bytes are read.
type pace struct {
	bytes     int // since the window began
	began     time.Time
	perSecond int // in the window before
}

func (p *pace) add(bytes int) { p.bytes += bytes }

func (p *pace) bytesPerSecond(now time.Time) int {
	if elapsed := now.Sub(p.began); elapsed >= paceWindow {
		*p = pace{began: now, perSecond: int(float64(p.bytes) / elapsed.Seconds())}
	}
	return p.perSecond
}
