package faults

import (
	"strings"
	"testing"

	oc "github.com/evenkeel/evenkeel/itest/ordercheck"
)

func TestWhatEachAllowanceCovers(t *testing.T) {
	allowances := []allowance{{}, {repeats: true}, {repeats: true, cutOff: []int{1}}, {repeats: true, cutOff: []int{everyone}}}
	for _, tc := range []struct {
		finding oc.Finding
		from    int // the first of the allowances that covers it
	}{
		{oc.Finding{Kind: oc.Repeated, Owner: 2, Other: 1}, 1},
		{oc.Finding{Kind: oc.Stale, Owner: 1, Other: 1}, 2},
		{oc.Finding{Kind: oc.Stale, Owner: 2, Other: 2}, 3},
		{oc.Finding{Kind: oc.Overlapped, Owner: 2, Other: 1}, 2},
		{oc.Finding{Kind: oc.Overlapped, Owner: 1, Other: 2}, 2},
		{oc.Finding{Kind: oc.Overlapped, Owner: 2, Other: 3}, 3},
		{oc.Finding{Kind: oc.Overlapped, Owner: 1, Other: 1}, 4},
		{oc.Finding{Kind: oc.Skipped, Owner: 1, Other: 1}, 4},
		{oc.Finding{Kind: oc.Inverted, Owner: 1, Other: 1}, 4},
	} {
		for i, allowed := range allowances {
			result := Result{ByFault: map[string]*Tally{}}
			result.tally("some fault").add(tc.finding, allowed)
			if err := result.Err(); (err == nil) != (i >= tc.from) {
				t.Errorf("%v (%v) under %+v: %v", tc.finding.Kind, tc.finding, allowed, err)
			}
		}
	}
}

func TestALossOrAMishapFailsTheRun(t *testing.T) {
	var check oc.Checker
	check.Next([]byte("k"))
	result := Result{Report: check.Report(), Mishaps: []string{"stood still"}}
	if err := result.Err(); err == nil || !strings.Contains(err.Error(), "1 lost") || !strings.Contains(err.Error(), "stood still") {
		t.Errorf("got %v", err)
	}
}
