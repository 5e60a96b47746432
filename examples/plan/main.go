// Command plan draws how each strategy shares queues among a group, and what it moves when the group changes.
//
//	go run ./examples/plan -queues 24 -members 4 -join 1
//	go run ./examples/plan -members 6 -zones 3 -weights 2,1,1 -leave B
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"github.com/evenkeel/evenkeel/core/allocate"
)

func main() {
	err := run(os.Args[1:], os.Stdout, wantsColor())
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "plan:", err)
		os.Exit(2)
	}
}

func wantsColor() bool {
	info, err := os.Stdout.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0 && os.Getenv("NO_COLOR") == ""
}

func run(args []string, out io.Writer, color bool) error {
	s, err := parseScenario(args)
	if err != nil {
		return err
	}
	p := newPicture(s, color)
	for _, strategy := range s.strategies {
		before, err := strategy.Allocate(allocate.Group{Members: s.before, Queues: s.queues})
		if err != nil {
			return err
		}
		after, err := strategy.Allocate(allocate.Group{Members: s.after, Queues: s.queues, Previous: before})
		if err != nil {
			return err
		}
		p.add(strategy.Name(), before, after)
	}
	_, err = io.WriteString(out, p.String())
	return err
}
