package main

import (
	"fmt"
	"strings"

	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	lineWidth = 72 // for queues, after the label
	maxLines  = 4  // for each strategy; the figures cover the queues that are not drawn too
)

// picture draws each queue as the name of its owner.
type picture struct {
	scenario
	process
}

func (p picture) printf(format string, args ...any) { fmt.Fprintf(p.stdout, format, args...) }

func (p picture) draw(r planReport) {
	p.printf("%s among %s\njoining: %s; leaving: %s\n", counted(len(p.queues), "queue"), p.list(p.before), p.list(p.joined), p.list(p.left))
	p.printf("Each queue is drawn as its owner, with a gap between topics and ^ where it moved.\n")
	for _, o := range r.Strategies {
		p.printf("\n%s: %d moved; %d to %d each, busiest at %.2fx its share", o.Name, o.Moved, o.Queues[0], o.Queues[1], o.Busiest)
		if o.InZone != nil {
			p.printf("; %d of %d in their zone", *o.InZone, len(p.queues))
		}
		p.printf("\n")
		next := 0
		for line := 0; line < maxLines && next < len(p.queues); line++ {
			next = p.drawLine(o, next)
		}
		if next < len(p.queues) {
			p.printf("  and %d more queues\n", len(p.queues)-next)
		}
	}
	p.printf("\n")
	rows := [][]string{{"FOR", "PICK", "WHY"}}
	for _, a := range r.Advice {
		rows = append(rows, []string{a.When, a.Use, a.Why})
	}
	printTable(p.stdout, rows)
}

func (p picture) list(members []allocate.Member) string {
	if len(members) == 0 {
		return "none"
	}
	if len(members) > maxListed {
		return counted(len(members), "member")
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

func (p picture) paint(id string) string {
	if !p.color {
		return id
	}
	backgrounds := [...]int{117, 216, 157, 183, 229, 210, 123, 250, 149, 218, 111, 180, 79}
	return fmt.Sprintf("\x1b[30;48;5;%dm%s\x1b[0m", backgrounds[int(id[len(id)-1]-'A')%len(backgrounds)], id)
}

// drawLine draws as many queues as fit, from the given one on, and returns the next.
func (p picture) drawLine(o outcome, next int) int {
	var zoneRow, beforeRow, afterRow, movedRow string
	for ; next < len(p.queues) && len(movedRow) < lineWidth; next++ {
		q, was, is := p.queues[next], o.Before[next], o.After[next]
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
	return next
}
