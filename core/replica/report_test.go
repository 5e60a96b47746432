package replica_test

import (
	"reflect"
	"testing"

	"github.com/evenkeel/evenkeel/core/replica"
)

func TestInspect(t *testing.T) {
	brokers := racked("aabcc")
	layout := replica.Layout{{0, 1}, {0, 2, 3}, {9, 0}, {2}, {0, 1, 2, 3}, {1, 0, 9}, {0, 3}}
	report, err := replica.Inspect(brokers, layout)
	if err != nil {
		t.Fatal(err)
	}
	layout[3][0] = 4 // the report must have its own copy
	loads := []replica.Load{
		{Broker: brokers[0], Replicas: 6, Leaders: 4},
		{Broker: brokers[1], Replicas: 3, Leaders: 1},
		{Broker: brokers[2], Replicas: 3, Leaders: 1},
		{Broker: brokers[3], Replicas: 3},
		{Broker: brokers[4]},
		{Broker: replica.Broker{ID: 9}, Replicas: 2, Leaders: 1},
	}
	if !reflect.DeepEqual(report.Loads, loads) {
		t.Errorf("loads %v, want %v", report.Loads, loads)
	}
	if !reflect.DeepEqual(report.Unlisted, []int{9}) || !reflect.DeepEqual(report.RackViolations, []int{0, 5}) {
		t.Errorf("unlisted %v, rack violations %v", report.Unlisted, report.RackViolations)
	}

	got, err := report.Outage(2, 0, 9, 2)
	want := replica.Outage{Offline: []int{2, 3}, Failovers: []replica.Failover{
		{From: 0, To: 1, Partitions: []int{0, 4}},
		{From: 0, To: 3, Partitions: []int{1, 6}},
	}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("outage %v, %v; want %v", got, err, want)
	}
	_, err = report.Outage(5)
	wantError(t, err, "broker 5")
}

func TestNoRacksMeansNoViolations(t *testing.T) {
	report, err := replica.Inspect(racked("--"), replica.Layout{{0, 1}, {1, 0, 2}})
	if err != nil || len(report.RackViolations) != 0 {
		t.Errorf("got %v, %v", report, err)
	}
}
