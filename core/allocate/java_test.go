package allocate_test

import (
	"encoding/json"
	"maps"
	"os"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

func TestMatchesJavaClient(t *testing.T) {
	file, err := os.Open("testdata/rocketmq-allocate.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	cases := 0
	for decoder := json.NewDecoder(file); decoder.More(); {
		var vector struct {
			Strategy     string
			VirtualNodes int `json:"virtual_nodes"`
			Queues       []allocate.Queue
			Members      []allocate.Member
			Want         map[string][]int
		}
		if err := decoder.Decode(&vector); err != nil {
			t.Fatal(err)
		}
		cases++
		strategy := map[string]allocate.Strategy{
			"average":         allocate.Average(),
			"circle":          allocate.Circle(),
			"consistent_hash": allocate.ConsistentHash(vector.VirtualNodes),
			"nearby_average":  allocate.Nearby(allocate.Average()),
			"nearby_circle":   allocate.Nearby(allocate.Circle()),
		}[vector.Strategy]
		want := map[string][]allocate.Queue{}
		for id, indices := range vector.Want {
			want[id] = nil
			for _, i := range indices {
				want[id] = append(want[id], vector.Queues[i])
			}
		}
		got := mustAllocate(t, strategy, allocate.Group{Members: vector.Members, Queues: vector.Queues})
		if !samePlan(got, mustPlan(t, want)) {
			t.Errorf("line %d, %s:\n got %v\nwant %v", cases, vector.Strategy, maps.Collect(got.All()), want)
		}
	}
	if cases != 150 {
		t.Errorf("read %d vectors, want 150", cases)
	}
}
