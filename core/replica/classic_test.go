package replica_test

import (
	"encoding/json"
	"math"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

func TestClassicMatchesKafka(t *testing.T) {
	file, err := os.Open("testdata/kafka-replica.jsonl")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	cases := 0
	for vectors := json.NewDecoder(file); vectors.More(); {
		var v struct {
			Brokers              []replica.Broker
			Partitions, Replicas int
			StartIndex           int `json:"start_index"`
			FirstPartition       int `json:"first_partition"`
			Want                 replica.Layout
		}
		if err := vectors.Decode(&v); err != nil {
			t.Fatal(err)
		}
		cases++
		spec := replica.Spec{Partitions: v.Partitions, Replicas: v.Replicas, StartIndex: v.StartIndex, FirstPartition: v.FirstPartition}
		if got, err := replica.Classic(v.Brokers, spec); err != nil || !reflect.DeepEqual(got, v.Want) {
			t.Errorf("line %d: got %v, %v; want %v", cases, got, err, v.Want)
		}
	}
	if cases != 120 {
		t.Errorf("read %d cases, want 120", cases)
	}
}

func TestExtremeSpecsStayValid(t *testing.T) {
	brokers := racked("aabbc")
	spec := replica.Spec{Partitions: 7, Replicas: 4, StartIndex: math.MaxInt, FirstPartition: math.MaxInt32 - 7}
	for _, lay := range placers {
		got, err := lay(brokers, spec)
		if err != nil {
			t.Fatal(err)
		}
		checkValid(t, brokers, classic(t, brokers, 7, 4), got)
	}
}

func TestRowsDoNotShareSpace(t *testing.T) {
	from := classic(t, racked("---"), 3, 2)
	for _, layout := range []replica.Layout{from, rebalance(t, racked("---"), from)} {
		if grown := append(layout[0], 99); layout[1][0] == 99 {
			t.Errorf("growing a row to %v overwrote the next", grown)
		}
	}
}

var placers = []func([]replica.Broker, replica.Spec) (replica.Layout, error){
	replica.Classic,
	func(brokers []replica.Broker, spec replica.Spec) (replica.Layout, error) {
		return replica.Place(brokers, spec, replica.Layout{{0}, {0}, {0}, {0}, {0}, {0}})
	},
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %q", err, text)
	}
}

func TestBadBrokers(t *testing.T) {
	for text, brokers := range map[string][]replica.Broker{
		"no brokers":              nil,
		"id 4 is listed twice":    {{ID: 4}, {ID: 1}, {ID: 4}},
		"id -1 is outside":        {{ID: -1}},
		`"a" but broker 1 has no`: racked("a-a"),
		`"b" but broker 0 has no`: racked("--b"),
	} {
		for _, lay := range placers {
			_, err := lay(brokers, replica.Spec{Partitions: 1, Replicas: 1})
			wantError(t, err, text)
		}
		_, err := replica.Rebalance(brokers, replica.Layout{{0}})
		wantError(t, err, text)
		_, err = replica.Inspect(brokers, replica.Layout{{0}})
		wantError(t, err, text)
	}
}

func TestBadSpecs(t *testing.T) {
	for text, spec := range map[string]replica.Spec{
		"Partitions is 0":         {Replicas: 1},
		"Replicas is -1":          {Partitions: 1, Replicas: -1},
		"more than the 3 brokers": {Partitions: 1, Replicas: 4},
		"more than 20000000":      {Partitions: math.MaxInt, Replicas: 3},
		"StartIndex is -1":        {Partitions: 1, Replicas: 1, StartIndex: -1},
		"FirstPartition is -1":    {Partitions: 1, Replicas: 1, FirstPartition: -1},
		"from 0 to 2147483645":    {Partitions: 2, Replicas: 1, FirstPartition: math.MaxInt32},
	} {
		for _, lay := range placers {
			_, err := lay(racked("---"), spec)
			wantError(t, err, text)
		}
	}
}

func TestBadLayouts(t *testing.T) {
	brokers := racked("---")
	for text, layout := range map[string]replica.Layout{
		"partition 1 has no replicas":      {{0}, nil},
		"partition 0 names broker 2 twice": {{2, 1, 2}},
		"partition 1 names broker -3":      {{0}, {1, -3}},
	} {
		_, err := replica.Rebalance(brokers, layout)
		wantError(t, err, text)
		_, err = replica.Inspect(brokers, layout)
		wantError(t, err, text)
		_, err = replica.Place(brokers, replica.Spec{Partitions: 1, Replicas: 1}, layout)
		wantError(t, err, text)
	}
	_, err := replica.Rebalance(brokers, replica.Layout{{0}, {0, 1, 2, 3}})
	wantError(t, err, "partition 1 has 4 replicas, more than the 3 brokers")
	if got, err := replica.Rebalance(brokers, nil); err != nil || len(got) != 0 {
		t.Errorf("an empty layout gave %v, %v", got, err)
	}
}
