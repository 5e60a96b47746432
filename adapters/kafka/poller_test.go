package kafka

import "testing"

func TestReadAheadIsBoundedPerBroker(t *testing.T) {
	for partitions, want := range map[int]int{10: 10, 200: 1} {
		p := &poller{f: &fetcher{generation: new(generation)}}
		for range partitions {
			p.f.partitions = append(p.f.partitions, &partition{poller: p, queued: 100 << 10})
		}
		p.f.partitions[0].queued = 0
		if p.choose(); len(p.asked) != want {
			t.Errorf("of %d partitions, %d are fetched for, want %d", partitions, len(p.asked), want)
		}
	}
}
