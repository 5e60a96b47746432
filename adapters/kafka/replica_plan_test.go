package kafka_test

import (
	"errors"
	"io"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	kafkago "github.com/segmentio/kafka-go"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/core/replica"
)

// clusterToPlan has racks a, b, c and c. Broker 3 holds some of orders and none of audit.
func clusterToPlan() *kafka.Cluster {
	return &kafka.Cluster{
		Brokers: []replica.Broker{{ID: 0, Rack: "a"}, {ID: 1, Rack: "b"}, {ID: 2, Rack: "c"}, {ID: 3, Rack: "c"}},
		Topics: map[string]replica.Layout{
			"orders": {{0, 1, 2}, {1, 3, 0}, {2, 0, 1}, {3, 1, 0}},
			"audit":  {{0, 1}, {1, 2}, {2, 0}},
		},
	}
}

func wantAdminError(t *testing.T, err, cause error, text string) {
	t.Helper()
	if err == nil || cause != nil && !errors.Is(err, cause) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q caused by %v", err, text, cause)
	}
}

func TestPlanTopicCountsOtherTopics(t *testing.T) {
	plan, err := clusterToPlan().PlanTopic("new", 2, 1)
	if err != nil || !slices.Equal(slices.Sorted(slices.Values(slices.Concat(plan.Layout...))), []int{2, 3}) {
		t.Errorf("got %v, %v; want a partition on each of the two emptiest brokers", plan, err)
	}
	plan, err = clusterToPlan().PlanPartitions("audit", 4)
	if err != nil || plan.FirstPartition != 3 || len(plan.Layout) != 1 || len(plan.Layout[0]) != 2 || plan.Layout[0][0] != 3 {
		t.Errorf("got %v, %v; want one partition led by broker 3", plan, err)
	}
}

func TestPlanRebalanceDrainsAndChangesNothing(t *testing.T) {
	c := clusterToPlan()
	remaining, err := c.Without(3)
	if err != nil {
		t.Fatal(err)
	}
	moves, err := remaining.PlanRebalance("orders", "audit", "orders")
	if err != nil || moves.Copies() != 2 {
		t.Fatalf("got %v, %v; want 2 copies", moves, err)
	}
	if all, err := remaining.PlanRebalance(); err != nil || !reflect.DeepEqual(all, moves) {
		t.Errorf("all topics gave %v, %v; want %v", all, err, moves)
	}
	if !reflect.DeepEqual(c, clusterToPlan()) {
		t.Errorf("planning changed the cluster to %v", c)
	}
	for _, m := range moves {
		if slices.Contains(m.To, 3) || !slices.Equal(m.From, c.Topics[m.Topic][m.Partition]) {
			t.Errorf("move %v", m)
		}
		c.Topics[m.Topic][m.Partition] = m.To
	}
	if again, err := remaining.PlanRebalance(); err != nil || len(again) != 0 {
		t.Errorf("a second plan gave %v, %v", again, err)
	}
	for _, m := range moves.Reverse() {
		c.Topics[m.Topic][m.Partition] = m.To
	}
	if !reflect.DeepEqual(c, clusterToPlan()) {
		t.Errorf("the reverse led to %v", c)
	}
}

func TestPlansWithABrokerDown(t *testing.T) {
	down := func(id int, rack string) *kafka.Cluster {
		c := clusterToPlan()
		c.Brokers, c.Down = slices.Delete(c.Brokers, id, id+1), []replica.Broker{{ID: id, Rack: rack}}
		return c
	}
	_, err := down(3, "c").PlanRebalance()
	wantAdminError(t, err, kafka.ErrBrokerDown, `broker 3 holds partition 1 of "orders"`)
	if moves, err := down(3, "c").PlanRebalance("audit"); err != nil || len(moves) != 0 {
		t.Errorf("a topic that is not on the broker gave %v, %v", moves, err)
	}
	for _, c := range []struct {
		id       int
		rack     string
		replicas int
		refused  bool
	}{
		{3, "c", 3, false}, {3, "", 3, false}, {3, "c", 4, true},
		{0, "a", 2, false}, {0, "a", 3, true}, {0, "", 3, true}, {0, "b", 3, false},
	} {
		_, err := down(c.id, c.rack).PlanTopic("new", 4, c.replicas)
		if (err != nil) != c.refused || errors.Is(err, kafka.ErrBrokerDown) != c.refused {
			t.Errorf("%+v: got %v", c, err)
		}
	}
	gone, err := down(3, "c").Without(3)
	if err != nil {
		t.Fatal(err)
	}
	if moves, err := gone.PlanRebalance("orders"); err != nil || moves.Copies() != 2 {
		t.Errorf("removing it gave %v, %v", moves, err)
	}
}

func TestPlansRefuseBadInput(t *testing.T) {
	c := clusterToPlan()
	_, err := c.PlanTopic("orders", 1, 1)
	wantAdminError(t, err, kafkago.TopicAlreadyExists, "orders")
	_, err = c.PlanTopic("a b", 1, 1)
	wantAdminError(t, err, nil, "not a topic name")
	_, err = c.PlanTopic("new", 1, 5)
	wantAdminError(t, err, nil, "more than the 4 brokers")
	_, err = c.PlanPartitions("orders", 4)
	wantAdminError(t, err, nil, "has 4 partitions")
	_, err = c.PlanPartitions("none", 4)
	wantAdminError(t, err, kafkago.UnknownTopicOrPartition, `"none" does not exist`)
	_, err = c.PlanRebalance(" Orders")
	wantAdminError(t, err, kafkago.UnknownTopicOrPartition, `though "orders" does`)
	_, err = c.Without(9)
	wantAdminError(t, err, nil, "no broker 9; it has [0 1 2 3]")
	_, err = c.PlanReplace(0, 9)
	wantAdminError(t, err, nil, "no broker 9; it has [0 1 2 3]")
	small, _ := c.Without(0, 1)
	_, err = small.PlanRebalance()
	wantAdminError(t, err, nil, `partition 0 of "orders" has 3 replicas, more than the 2 brokers`)

	c.Moving = []string{"orders"}
	_, err = c.PlanRebalance()
	wantAdminError(t, err, kafkago.ReassignmentInProgress, "orders")
	_, err = c.PlanPartitions("orders", 9)
	wantAdminError(t, err, kafkago.ReassignmentInProgress, "orders")
}

func TestEachPlanChangesOnlyTheChosenTopics(t *testing.T) {
	c := &kafka.Cluster{
		Brokers: []replica.Broker{{ID: 0}, {ID: 1}, {ID: 2}, {ID: 3}},
		Topics:  map[string]replica.Layout{"a": {{0, 1}, {0, 1}}, "b": {{0, 2}}},
		Sizes:   map[string][]int64{"a": {100, 10}, "b": {100}},
	}
	move := func(p int, to ...int) kafka.PartitionMove {
		return kafka.PartitionMove{Topic: "a", Partition: p, From: []int{0, 1}, To: to, Bytes: c.Sizes["a"][p]}
	}
	want := func(want ...kafka.PartitionMove) func(kafka.Reassignment, error) {
		return func(got kafka.Reassignment, err error) {
			t.Helper()
			if err != nil || !reflect.DeepEqual(got, kafka.Reassignment(want)) {
				t.Errorf("got %v, %v; want %v", got, err, want)
			}
		}
	}
	want(move(0, 3, 1), move(1, 3, 1))(c.PlanReplace(0, 3, "a"))
	want(move(0, 0), move(1, 0))(c.PlanReplicas(1, "a"))
	want(move(0, 3, 1))(c.PlanBytes("a")) // broker 2 is full of b
	if moves, err := c.PlanLeaders("a"); err != nil || len(moves) != 1 || !slices.Equal(moves[0].To, []int{1, 0}) || moves.Bytes() != 0 {
		t.Errorf("leaders gave %v, %v", moves, err)
	}
	if moves, err := c.PlanDrain([]int{0}, "a"); err != nil || moves.Copies() != 2 || moves.Bytes() != 110 {
		t.Errorf("a drain gave %v, %v", moves, err)
	}

	c.Sizes = nil
	_, err := c.PlanBytes()
	wantAdminError(t, err, nil, "Admin.Sizes")
	c.Brokers, c.Down = c.Brokers[:3], c.Brokers[3:]
	_, err = c.PlanReplace(0, 3)
	wantAdminError(t, err, kafka.ErrBrokerDown, "broker 3, the replacement")
	_, err = c.PlanReplicas(4)
	wantAdminError(t, err, kafka.ErrBrokerDown, "without broker 3")
}

func TestSteps(t *testing.T) {
	var sized kafka.Reassignment
	for p, bytes := range []int64{4, 6, 1, 30, 0, 10} {
		sized = append(sized, kafka.PartitionMove{Partition: p, From: []int{0}, To: []int{1}, Bytes: bytes})
	}
	for _, c := range []struct {
		moves kafka.Reassignment
		limit kafka.StepLimit
		want  []int
	}{
		{nil, kafka.StepLimit{}, nil},
		{sized, kafka.StepLimit{Partitions: 4}, []int{4, 2}},
		{sized, kafka.StepLimit{Bytes: 10}, []int{2, 1, 1, 2}},
		{sized, kafka.StepLimit{Partitions: -1, Bytes: math.MaxInt64}, []int{6}},
		{make(kafka.Reassignment, 10_001), kafka.StepLimit{Partitions: math.MaxInt}, []int{10_000, 1}},
	} {
		steps := c.moves.Steps(c.limit)
		var got []int
		for _, step := range steps {
			got = append(got, len(step))
		}
		if !slices.Equal(got, c.want) || len(steps) > 0 && !reflect.DeepEqual(slices.Concat(steps...), c.moves) {
			t.Errorf("%+v gave steps of %v, want %v", c.limit, got, c.want)
		}
	}
}

func TestReassignmentJSON(t *testing.T) {
	for want, moves := range map[string]kafka.Reassignment{
		`{"version":1,"partitions":[]}`: nil,
		`{"version":1,"partitions":[{"topic":"a","partition":0,"replicas":[2,0]},{"topic":"b.c","partition":7,"replicas":[1]}]}`: {
			{Topic: "a", From: []int{0, 1}, To: []int{2, 0}}, {Topic: "b.c", Partition: 7, From: []int{3}, To: []int{1}},
		},
	} {
		var got strings.Builder
		if err := moves.WriteJSON(&got); err != nil || got.String() != want+"\n" {
			t.Errorf("got %s, %v; want %s", &got, err, want)
		}
	}
	reader, closed := io.Pipe()
	_ = reader.Close()
	wantAdminError(t, kafka.Reassignment{}.WriteJSON(closed), io.ErrClosedPipe, "write the reassignment")
}
