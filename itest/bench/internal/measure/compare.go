//go:build unix

package measure

import (
	"slices"
	"testing"
)

// Result is what one round of sending or consuming measured.
type Result struct {
	// Calls counts the calls of a batch handler.
	Messages, Calls, Seconds float64
	Usage
}

// Side is a [Contender] that reports more than a rate.
type Side struct {
	Name string
	Run  func() Result
}

// Compare reports the rates as [Rates] does, and each side's median peak memory, CPU time and calls. Ours comes first.
func Compare(b *testing.B, rounds int, sides ...Side) {
	results, contenders := make([][]Result, len(sides)), make([]Contender, len(sides))
	for i, s := range sides {
		contenders[i] = Contender{Name: s.Name, Run: func() float64 {
			r := s.Run()
			results[i] = append(results[i], r)
			return r.Messages / r.Seconds
		}}
	}
	Rates(b, "msg/s", rounds, contenders[0], contenders[1:]...)
	for i, s := range sides {
		for unit, figure := range map[string]func(Result) float64{
			"MiB":        func(r Result) float64 { return float64(r.PeakBytes) / (1 << 20) },
			"cpu-ns/msg": func(r Result) float64 { return float64(r.CPU) / r.Messages },
			"calls":      func(r Result) float64 { return r.Calls },
		} {
			var figures []float64
			for _, r := range results[i] {
				figures = append(figures, figure(r))
			}
			if slices.Sort(figures); figures[len(figures)/2] > 0 {
				b.ReportMetric(figures[len(figures)/2], s.Name+"-"+unit)
			}
		}
	}
}
