package toolfile_test

import (
	"reflect"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/cmd/evenkeel/internal/toolfile"
	"github.com/evenkeel/evenkeel/core/replica"
)

const (
	first  = `{"topic":"a","partition":0,"replicas":[1,2],"log_dirs":["any","any"]}`
	second = `{"topic":"a","partition":1,"replicas":[2,1]}`
	clean  = `{"version":1,"partitions":[` + first + "," + second + `]}`
	other  = `{"version":1,"partitions":[{"topic":"a","partition":0,"replicas":[8,9]}]}`
)

var readable = map[string]string{
	"clean":          clean,
	"generate":       "Current partition replica assignment\n" + clean + "\n\nProposed partition reassignment configuration\n" + other,
	"proposal first": "Proposed partition reassignment configuration\n" + other + "\nCURRENT partition replica assignment " + clean,
	"proposal alone": "Proposed partition reassignment configuration\n" + clean,
	"execute":        "Current partition replica assignment\n\n" + clean + "\n\nSave this to use as the --reassignment-json-file option during rollback\n",
	"logs":           "[2026-01-01] WARN {clientId=admin} Map{a: b}\n" + `{"level":"warn","version":"4.4","topic":"a"}` + "\n" + clean,
	"steps joined":   `{"partitions":[` + second + `]}{"partitions":[` + first + "," + second + `]}`,
	"jq lines":       first + "\n" + second,
	"jq array":       "[" + first + "," + second + "]",
	"loose numbers":  `{"Version":1.0,"Partitions":[` + first + `,{"topic":" a ","partition":"1","replicas":["2",1.0]}]}`,
}

func TestReadAssignment(t *testing.T) {
	want := map[toolfile.Partition][]int{{"a", 0}: {1, 2}, {"a", 1}: {2, 1}}
	for name, text := range readable {
		got, err := toolfile.ReadAssignment(text)
		if err != nil || !reflect.DeepEqual(got.Replicas, want) || got.SkippedProposal != strings.Contains(text, other) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestReadAssignmentNamesTheFault(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(clean, from, to, 1) }
	for text, want := range map[string]string{
		"":                                  "holds no reassignment JSON",
		"{\x00\"\x00":                       "UTF-16",
		`{"topics":[{"topic":"a"}]}`:        "topics to move",
		`{"version":1,"partitions":[]}`:     "lists no partitions",
		"title\n" + clean[:60]:              "starts at line 2, column 1 is cut off",
		clean + other:                       "partition 0 of a: it is listed twice",
		edit(`:1,`, `:2,`):                  "version is 2",
		edit(`[2,1]`, "[2,\n1,]"):           "line 2, column 3: not JSON",
		edit(`[2,1]`, `"2,1"`):              `"partitions.replicas" cannot be a JSON string`,
		edit(`[2,1]`, `[2,2]`):              "broker 2 twice",
		edit(`[2,1]`, `[2,-1]`):             "-1 is not a broker id",
		edit(`[2,1]`, `[2,null]`):           "null is not a broker id",
		edit(`[2,1]`, `[]`):                 "has 0 replicas",
		edit(`"partition":1,`, ``):          "the partition is missing",
		edit(`"a"`, `"a b"`):                "not a topic name",
		strings.ReplaceAll(clean, `"`, `'`): "line 1, column 2: not JSON",
		strings.ReplaceAll(clean, `"`, ``):  "line 1, column 2: not JSON",
	} {
		if _, err := toolfile.ReadAssignment(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

const sizes = `Querying brokers for log directories information
{"brokers":[{"logDirs":[{"partitions":[{"partition":"a-b-10","size":7}]},{"partitions":[{"partition":"a-b-10","size":5}]}]}]}`

func TestReadSizes(t *testing.T) {
	if got, err := toolfile.ReadSizes(sizes); err != nil || !reflect.DeepEqual(got, map[toolfile.Partition]int64{{"a-b", 10}: 7}) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, bad := range []string{clean, strings.Replace(sizes, "a-b-10", "10", 1), strings.Replace(sizes, "7", "9223372036854775807", 1)} {
		if got, err := toolfile.ReadSizes(bad); err == nil {
			t.Errorf("%s gave %v", bad, got)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(sizes)
	for _, text := range readable {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if a, err := toolfile.ReadAssignment(text); err == nil {
			for p, ids := range a.Replicas {
				if err := (replica.Layout{ids}).Validate(); err != nil || p.ID < 0 {
					t.Errorf("accepted %v on %v: %v", p, ids, err)
				}
			}
		}
		read, _ := toolfile.ReadSizes(text)
		for p, size := range read {
			if size < 0 {
				t.Errorf("accepted %d bytes for %v", size, p)
			}
		}
	})
}
