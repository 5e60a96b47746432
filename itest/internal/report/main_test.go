package main

import (
	"strings"
	"testing"
)

func TestReport(t *testing.T) {
	const (
		output = `{"Action":"output","Package":"p","Test":"T","Output":"detail\n"}`
		passed = `{"Action":"pass","Package":"p","Elapsed":1.5}`
		failed = `{"Action":"fail","Package":"p"}`
	)
	end := func(action string) string { return `{"Action":"` + action + `","Package":"p","Test":"T"}` }
	for _, c := range []struct {
		name, events, want string
		noSkips, fails     bool
	}{
		{name: "pass", events: output + end("pass") + passed, want: "ok   p 1.5s\n", noSkips: true},
		{name: "fail", events: output + end("fail") + failed, want: "detail\n", fails: true},
		{name: "timeout", events: output + failed, want: "detail\n", fails: true},
		{name: "skip allowed", events: output + end("skip") + passed, want: "detail\nok   p 1.5s\n"},
		{name: "skip refused", events: output + end("skip") + passed, want: "detail\nok   p 1.5s\n", noSkips: true, fails: true},
		{name: "no test files", events: `{"Action":"skip","Package":"p"}`, noSkips: true},
		{name: "build error", events: `{"Action":"build-output","Output":"bad\n"}` + failed, want: "bad\n", fails: true},
		{name: "not JSON", events: "go: no such package", fails: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			var out strings.Builder
			err := report(strings.NewReader(c.events), &out, c.noSkips)
			if out.String() != c.want || (err != nil) != c.fails {
				t.Errorf("printed %q and returned %v", &out, err)
			}
		})
	}
}
