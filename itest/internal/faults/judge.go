package faults

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
)

// everyone stands for all owners in an allowance.
const everyone = -1

// allowance is what the promises let a fault cause, from its start until the group has settled again. The zero value
// allows nothing, and none allows a loss, a skip or an inversion.
type allowance struct {
	repeats bool
	// copies allows a message that was stored twice to be handled out of place.
	copies bool
	// cutOff lists the owners that may lose their queues without knowing, and so go on beside their successors.
	cutOff []int
}

func (a *allowance) add(more allowance) {
	a.repeats, a.copies, a.cutOff = a.repeats || more.repeats, a.copies || more.copies, append(a.cutOff, more.cutOff...)
}

func (a allowance) covers(f ordercheck.Finding) bool {
	isCutOff := func(owner int) bool { return slices.Contains(a.cutOff, everyone) || slices.Contains(a.cutOff, owner) }
	switch f.Kind {
	case ordercheck.Repeated:
		return a.repeats
	case ordercheck.Stale:
		return a.copies || isCutOff(f.Owner)
	case ordercheck.Overlapped:
		return f.Owner != f.Other && (isCutOff(f.Owner) || isCutOff(f.Other))
	default:
		return false
	}
}

// Tally is what came of all the faults of one kind.
type Tally struct {
	Times int
	// Found counts the findings, and Forbidden those of them that the fault does not allow.
	Found, Forbidden map[ordercheck.Kind]int
	// FailedCalls counts the calls of handlers that returned an error or panicked.
	FailedCalls int

	example ordercheck.Finding // the first that is forbidden
}

func (t *Tally) add(f ordercheck.Finding, allowed allowance) {
	t.Found[f.Kind]++
	if !allowed.covers(f) {
		if len(t.Forbidden) == 0 {
			t.example = f
		}
		t.Forbidden[f.Kind]++
	}
}

// Result is what came of a run.
type Result struct {
	Report ordercheck.Report
	Faults int
	// ByFault is keyed by the fault's name.
	ByFault map[string]*Tally
	// Mishaps lists what else went wrong: a group that did not recover, a process that ended or would not.
	Mishaps []string
}

func (r *Result) tally(fault string) *Tally {
	if r.ByFault[fault] == nil {
		r.ByFault[fault] = &Tally{Found: map[ordercheck.Kind]int{}, Forbidden: map[ordercheck.Kind]int{}}
	}
	return r.ByFault[fault]
}

// Err describes every broken promise.
func (r *Result) Err() error {
	errs := []error{r.Report.Err(ordercheck.Repeated, ordercheck.Stale, ordercheck.Overlapped)}
	for _, fault := range slices.Sorted(maps.Keys(r.ByFault)) {
		if t := r.ByFault[fault]; len(t.Forbidden) > 0 {
			errs = append(errs, fmt.Errorf("%s does not allow %v; first %v: %v", fault, t.Forbidden, t.example.Kind, t.example))
		}
	}
	for _, mishap := range r.Mishaps {
		errs = append(errs, errors.New(mishap))
	}
	return errors.Join(errs...)
}

// String returns a table of the findings by fault.
func (r *Result) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d faults, %d mishaps; %v\n", r.Faults, len(r.Mishaps), r.Report)
	rows := []string{"fault\ttimes\tfailed calls\trepeated\tskipped\tinverted\tstale\toverlapped\tforbidden"}
	for _, fault := range slices.Sorted(maps.Keys(r.ByFault)) {
		t, forbidden := r.ByFault[fault], 0
		row := fmt.Sprintf("%s\t%d\t%d", fault, t.Times, t.FailedCalls)
		for kind := ordercheck.Repeated; kind <= ordercheck.Overlapped; kind++ {
			row += fmt.Sprintf("\t%d", t.Found[kind])
			forbidden += t.Forbidden[kind]
		}
		rows = append(rows, fmt.Sprintf("%s\t%d", row, forbidden))
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(rows, "\n"))
	_ = table.Flush() // A strings.Builder takes everything.
	return text.String()
}
