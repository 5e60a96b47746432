package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
)

func TestRun(t *testing.T) {
	fake, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(2, "orders"))
	if err != nil {
		t.Fatal(err)
	}
	defer fake.Close()
	cluster := "-brokers " + fake.ListenAddrs()[0]
	for args, want := range map[string]string{
		"":                           "partition 4 L . 2 3",
		"-fail 0,1,2":                "offline partitions: 0, 6, 9, 12;",
		"-racks a,b,c -partitions 1": "rack a b c partition 0 L 2 3 replicas 1 1 1 leaders 1 0 0",
		"-add 2":                     "copies 16 replicas",
		"-remove 3 -fail 3":          "copies 12 replicas",
		"-rebalance":                 "Already balanced",
		cluster + " -topic orders":   "partition 1",
		cluster + " -topic none":     `error: topic "none" does not exist`,
		cluster + " -topic a -add 1": "error: -nodes, -racks",
		cluster:                      "error: -brokers and -topic go together",
		"-replicas 5":                "error: replica: Replicas is 5, more than the 4 brokers",
		"-nodes -1":                  "error: -nodes must be",
		"-remove x":                  `"x" is not a broker id`,
		"-remove 1, 2":               `error: unexpected argument "2"`,
		"-fail 9":                    "error: replica: failed broker 9",
	} {
		var out strings.Builder
		if err := run(t.Context(), strings.Fields(args), &out); err != nil {
			out.WriteString("error: " + err.Error())
		}
		if !strings.Contains(strings.Join(strings.Fields(out.String()), " "), want) {
			t.Errorf("%q: want %q in\n%s", args, want, &out)
		}
	}
}

func TestWritesTheReassignment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "moves.json")
	if err := run(t.Context(), []string{"-nodes", "2", "-partitions", "2", "-replicas", "1", "-remove", " 1 ", "-json", path}, t.Output()); err != nil {
		t.Fatal(err)
	}
	got, err := os.ReadFile(path)
	if want := `{"version":1,"partitions":[{"topic":"example","partition":1,"replicas":[0]}]}` + "\n"; err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}
