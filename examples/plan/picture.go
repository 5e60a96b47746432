package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	lineWidth = 72 // for queues, after the label
	maxLines  = 4  // for each strategy; the figures cover the queues that are not drawn too
	maxNamed  = 8  // members named in a list
)

// picture draws each queue as the name of its owner.
type picture struct {
	scenario
	strings.Builder
	color   bool
	members map[string]allocate.Member
}

func newPicture(s scenario, color bool) *picture {
	p := &picture{scenario: s, color: color, members: map[string]allocate.Member{}}
	for _, m := range slices.Concat(s.before, s.joined) {
		p.members[m.ID] = m
	}
	p.printf("%d queues among %s\njoining: %s; leaving: %s\n", len(s.queues), p.list(s.before), p.list(s.joined), p.list(s.left))
	p.printf("Each queue is drawn as its owner, with a gap between topics and ^ where it moved.\n")
	return p
}

func (p *picture) printf(format string, args ...any) { fmt.Fprintf(&p.Builder, format, args...) }

func (p *picture) list(members []allocate.Member) string {
	if len(members) == 0 {
		return "none"
	}
	if len(members) > maxNamed {
		return fmt.Sprintf("%d members", len(members))
	}
	var names []string
	for _, m := range members {
		name := p.paint(m.ID)
		if m.Weight > 1 {
			name += fmt.Sprintf("*%d", m.Weight)
		}
		if m.Zone != "" {
			name += "@" + m.Zone
		}
		names = append(names, name)
	}
	return strings.Join(names, " ")
}

func (p *picture) paint(id string) string {
	if !p.color {
		return id
	}
	backgrounds := [...]int{117, 216, 157, 183, 229, 210, 123, 250, 149, 218, 111, 180, 79}
	return fmt.Sprintf("\x1b[30;48;5;%dm%s\x1b[0m", backgrounds[int(id[len(id)-1]-'A')%len(backgrounds)], id)
}

func (p *picture) add(name string, before, after allocate.Plan) {
	moves, local := 0, 0
	for _, q := range p.queues {
		was, _ := before.Owner(q)
		is, _ := after.Owner(q)
		if was != is {
			moves++
		}
		if p.members[is].Zone == q.Zone {
			local++
		}
	}
	p.printf("\n%s: %d moved; %s", name, moves, p.balance(after))
	if p.zoned {
		p.printf("; %d of %d in their zone", local, len(p.queues))
	}
	p.printf("\n")

	queues := p.queues
	for line := 0; line < maxLines && len(queues) > 0; line++ {
		queues = p.drawLine(queues, before, after)
	}
	if len(queues) > 0 {
		p.printf("  and %d more queues\n", len(queues))
	}
}

// balance gives the range of the counts, and how the busiest member compares with its exact share by weight.
func (p *picture) balance(plan allocate.Plan) string {
	var totalWeight, busiest float64
	var counts []int
	for id, queues := range plan.All() {
		weight := float64(p.members[id].Weight)
		totalWeight += weight
		busiest, counts = max(busiest, float64(len(queues))/weight), append(counts, len(queues))
	}
	return fmt.Sprintf("%d to %d each, busiest at %.2fx its share",
		slices.Min(counts), slices.Max(counts), busiest*totalWeight/float64(len(p.queues)))
}

// drawLine draws as many queues as fit, and returns the rest.
func (p *picture) drawLine(queues []allocate.Queue, before, after allocate.Plan) []allocate.Queue {
	var zoneRow, beforeRow, afterRow, movedRow string
	for ; len(queues) > 0 && len(movedRow) < lineWidth; queues = queues[1:] {
		q := queues[0]
		was, _ := before.Owner(q)
		is, _ := after.Owner(q)
		width, gap, mark := max(len(is), len(q.Zone)), "", " "
		if movedRow != "" && width > 1 {
			gap = " "
		}
		if movedRow != "" && q.ID == 0 {
			gap += " "
		}
		if was != is {
			mark = "^"
		}
		pad := gap + strings.Repeat(" ", width-len(is))
		zoneRow += fmt.Sprintf("%s%*s", gap, width, q.Zone)
		beforeRow += pad + p.paint(was)
		afterRow += pad + p.paint(is)
		movedRow += pad + strings.Repeat(mark, len(is))
	}
	if p.zoned {
		p.printf("  zone    %s\n", zoneRow)
	}
	p.printf("  before  %s\n  after   %s\n%s\n", beforeRow, afterRow, strings.TrimRight("          "+movedRow, " "))
	return queues
}
