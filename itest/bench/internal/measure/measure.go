// Package measure runs contenders side by side and reports their medians and ratios.
package measure

import (
	"runtime"
	"slices"
	"testing"
)

// Contender is one side of a comparison. Name holds no spaces. Run does one round and returns its figure.
type Contender struct {
	Name string
	Run  func() float64
}

// Rates compares figures where more is better, such as messages a second. It reports every median, and for each peer
// how many times better ours is, as "x-NAME". It returns the medians, ours first.
func Rates(b *testing.B, unit string, rounds int, ours Contender, peers ...Contender) []float64 {
	medians := compare(b, unit, rounds, append([]Contender{ours}, peers...))
	for i, peer := range peers {
		b.ReportMetric(medians[0]/medians[i+1], "x-"+peer.Name)
	}
	return medians
}

// Costs is Rates for figures where less is better, such as time or memory.
func Costs(b *testing.B, unit string, rounds int, ours Contender, peers ...Contender) []float64 {
	medians := compare(b, unit, rounds, append([]Contender{ours}, peers...))
	for i, peer := range peers {
		b.ReportMetric(medians[i+1]/medians[0], "x-"+peer.Name)
	}
	return medians
}

// compare interleaves the rounds, so that a drift in the machine's speed reaches every contender alike.
func compare(b *testing.B, unit string, rounds int, contenders []Contender) []float64 {
	figures := make([][]float64, len(contenders))
	for range rounds {
		for i, c := range contenders {
			runtime.GC()
			figures[i] = append(figures[i], c.Run())
		}
	}
	medians := make([]float64, len(contenders))
	for i, c := range contenders {
		slices.Sort(figures[i])
		medians[i] = figures[i][rounds/2]
		b.ReportMetric(medians[i], c.Name+"-"+unit)
	}
	b.ReportMetric(0, "ns/op") // the time of a whole comparison means nothing; zero hides it
	return medians
}
