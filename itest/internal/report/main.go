// Report turns the output of go test -json into a line for each package, with
// the output of the tests that failed, were skipped or never ended. Unlike go
// test, it can fail because a test was skipped.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
)

func main() {
	noSkips := flag.Bool("no-skips", false, "fail if a test was skipped")
	flag.Parse()
	if err := report(os.Stdin, os.Stdout, *noSkips); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

type event struct {
	Action, Package, Test, Output string
	Elapsed                       float64
}

func report(events io.Reader, out io.Writer, noSkips bool) error {
	held := map[string]map[string][]string{} // output by package and test, until these end
	var problems []error
	for decoder := json.NewDecoder(events); ; {
		var e event
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) {
			return errors.Join(problems...)
		} else if err != nil {
			return fmt.Errorf("read the test events: %w", err)
		}
		if held[e.Package] == nil {
			held[e.Package] = map[string][]string{}
		}
		tests := held[e.Package]
		var lines []string
		switch e.Action {
		case "build-output":
			lines = []string{e.Output}
		case "output":
			if !strings.HasPrefix(e.Output, "=== ") {
				tests[e.Test] = append(tests[e.Test], e.Output)
			}
		case "pass", "fail", "skip":
			lines = ending(e, tests)
			delete(tests, e.Test)
			if e.Action == "fail" || e.Action == "skip" && e.Test != "" && noSkips {
				problems = append(problems, fmt.Errorf("%s: %s %s", e.Action, e.Package, e.Test))
			}
		}
		if _, err := io.WriteString(out, strings.Join(lines, "")); err != nil {
			return err
		}
	}
}

// ending returns what to print when a test or a package ends.
func ending(e event, tests map[string][]string) []string {
	switch {
	case e.Test != "" && e.Action != "pass":
		return tests[e.Test]
	case e.Test == "" && e.Action == "pass":
		return []string{fmt.Sprintf("ok   %s %.1fs\n", e.Package, e.Elapsed)}
	case e.Test == "" && e.Action == "fail":
		// After a panic or a timeout, the cause is in a test that never ended.
		var lines []string
		for _, test := range slices.Backward(slices.Sorted(maps.Keys(tests))) {
			lines = append(lines, tests[test]...)
		}
		return lines
	}
	return nil
}
