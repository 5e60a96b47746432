package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"
)

const (
	assignment = `{"version":1,"partitions":[
{"topic":"orders","partition":0,"replicas":[1,2],"log_dirs":["any","/data"]},
{"topic":"orders","partition":1,"replicas":[1,3],"log_dirs":["any","any"]},
{"topic":"orders","partition":2,"replicas":[1,2]},
{"topic":"audit","partition":7,"replicas":[3]}]}
`
	logDirs = `Querying brokers for log directories information
Received log directory information from brokers 1,2,3
{"brokers":[{"broker":1,"logDirs":[{"partitions":[{"partition":"orders-0","size":1024},{"partition":"orders-1","size":2048},
{"partition":"orders-2","size":1024}]}]},{"broker":3,"logDirs":[{"partitions":[{"partition":"audit-7","size":0}]}]}],"version":1}
`
)

func TestShow(t *testing.T) {
	file := tempFile(t, "a.json", assignment)
	wantText(t, succeed(t, "replicas --file "+file+" --racks 1=a,2=a,3=b --fail 1,2"),
		"3 brokers, 2 topics, 4 partitions", "1 a 3 3 #################### 2 brokers take over 1 to 2 each", "1 partition offline",
		"orders 3 1 to 3 0 to 3", "2 partitions could be on more racks: orders-0, orders-2",
		"broker 3 takes over 1 leader; 2 partitions offline (orders-0, orders-2)", "only some partitions of audit")
	wantText(t, succeed(t, "replicas show --topic orders --file "+file), "BROKER 1 2 3 0 L 2 . 1 L . 2 2 L 2 .", "give --racks")
}

func TestEveryPlanOffline(t *testing.T) {
	source := " --file " + tempFile(t, "a.json", assignment) + " --sizes " + tempFile(t, "sizes.txt", logDirs)
	for action, want := range map[string]string{
		"rebalance":                  "copies 1 replica",
		"leaders":                    "changes 2 partitions, copies 0 replicas (0 B) and moves 2 leaders",
		"bytes --add 4":              "copies 1 replica (2.0 KiB)",
		"drain 2":                    "changes 2 partitions, copies 2 replicas (2.0 KiB) and moves 0 leaders",
		"drain 4 --add 4":            "nothing to change",
		"Replace 3 4 --add 4":        "changes 2 partitions, copies 2 replicas (2.0 KiB) and moves 1 leader",
		"factor 3 --topics orders":   "copies 3 replicas (4.0 KiB)",
		"factor 1":                   "min.insync.replicas",
		"rebalance --remove 1":       "1 3 -> 0 3 -> 0 4.0 KiB -> 0 B",
		"drain 2 --step-bytes 1.5kB": "in 2 steps",
		"new a.b 1 1 --remove 1,3":   "--topic a.b --replica-assignment 2 --create",
		"grow orders 4":              "--replica-assignment 1:2,1:3,1:2,2:3 --alter --partitions 4",
	} {
		wantText(t, succeed(t, "replicas "+action+source), want)
	}
}

func TestStepsAndRollbacksAreWritten(t *testing.T) {
	line := "replicas replace 3 4 --add 4 --out plan --step-partitions 1 --file " + tempFile(t, "a.json", assignment)
	r := decode[replicasReport](t, line)
	if r.Plan.Copies != 2 || r.Plan.Bytes != nil || len(r.Plan.Steps) != 2 || r.After.Brokers[3].Replicas != 2 {
		t.Errorf("got %+v", r.Plan)
	}
	refuse(t, strings.Replace(line, "replace 3", "replace 2", 1), "already holds a plan")
	for name, want := range map[string]string{
		"step-1": `"audit","partition":7,"replicas":[4]`, "rollback-1": `"audit","partition":7,"replicas":[3]`,
		"step-2": `"orders","partition":1,"replicas":[1,4]`, "rollback-2": `"orders","partition":1,"replicas":[1,3]`,
	} {
		if got, err := os.ReadFile("plan/" + name + ".json"); err != nil || string(got) != `{"version":1,"partitions":[{"topic":`+want+"}]}\n" {
			t.Errorf("%s: got %s, %v", name, got, err)
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := decode[replicasReport](t, "replicas --file "+tempFile(t, "a.json", assignment)).Before
	generated := "Current partition replica assignment\n" + assignment +
		"\nProposed partition reassignment configuration\n" + strings.ReplaceAll(assignment, "[1,", "[9,")
	var powerShell []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + generated)) {
		powerShell = binary.LittleEndian.AppendUint16(powerShell, unit)
	}
	for name, text := range map[string]string{
		"generate":   generated,
		"notepad":    "\ufeff" + strings.ReplaceAll(generated, "\n", "\r\n"),
		"powershell": string(powerShell),
	} {
		got := decode[replicasReport](t, "replicas --file "+tempFile(t, name, text))
		if !reflect.DeepEqual(got.Before, want) || !strings.Contains(got.Notes[0], "current assignment") {
			t.Errorf("%s: got %+v", name, got)
		}
	}
	stdout, _, _ := invoke(t, process{stdin: strings.NewReader(assignment)}, "replicas", "--file", "-", "--racks", "1 = a, 2:b; 3=c")
	wantText(t, stdout, "1 a 3 3", "2 b 2 0", "3 c 2 1")
}

func TestReplicasRefusesBadInput(t *testing.T) {
	file := " --file " + tempFile(t, "a.json", assignment)
	var many []string
	for id := range maxBrokers + 1 {
		many = append(many, fmt.Sprint(id))
	}
	refuse(t, "replicas --add "+strings.Join(many, ",")+file, "10,001 brokers")
	for line, want := range map[string]string{
		"":                                "or use --file or --example",
		"--brokers 127.0.0.1:1" + file:    "give only one",
		"--add 4":                         "either --file or --example",
		"--file missing":                  "no such file",
		"--file .":                        "is a directory",
		"balance" + file:                  "not an action",
		"rebalance orders" + file:         "any topics in --topics",
		"drain" + file:                    "drain ID...",
		"drain x" + file:                  `"x" is not a whole number`,
		"drain 9" + file:                  "no broker 9",
		"drain 1 2" + file:                "more than the 1 brokers",
		"factor 4" + file:                 "the replication factor is 4",
		"bytes" + file:                    "--sizes",
		"bytes --sizes a.json" + file:     "holds no sizes",
		"grow audit 9" + file:             "only some partitions",
		"new orders 1 1" + file:           "already exists",
		"--topics Orders" + file:          `though "orders" does`,
		"--topics=" + file:                "the list is empty",
		"--fail 9" + file:                 "no broker 9",
		"--out d" + file:                  "does not go with the action show",
		"--racks a,b" + file:              `--racks has "a"`,
		"--racks 1=a" + file:              "leaves out broker 2",
		"--racks 1=a,1=b" + file:          "two racks",
		"--racks 8=a" + file:              "--add 8",
		"leaders --step-bytes 0" + file:   "a size such as",
		"leaders --step-partitions 10001": "from 1 to 10000",

		"--sizes " + tempFile(t, "few", strings.ReplaceAll(logDirs, "audit", "other")) + file: "no size for partition 7 of audit",
	} {
		refuse(t, "replicas "+line, want)
	}
}

// hostile would set a terminal's title, move its cursor, forge a line and reverse the text after it.
const hostile = "x\x1b]0;owned\a\u009b2J\r\ny\u202e"

func wantInert(t *testing.T, output string) {
	t.Helper()
	if strings.ContainsAny(output, "\x1b\a\u009b\r\u202e") || !strings.Contains(output, "owned") {
		t.Errorf("got %q", output)
	}
}

func TestNamesCannotDriveTheTerminal(t *testing.T) {
	rack := strings.NewReplacer(";", "", "\r\n", "").Replace(hostile)
	for _, args := range [][]string{
		{"replicas", "--file", tempFile(t, "topic", fmt.Sprintf(`{"topic":"%s","partition":0,"replicas":[1]}`, `\u001b]0;owned\u009b`))},
		{"replicas", "--file", tempFile(t, hostile, "")},
		{"replicas", "--example", "--racks", "0=a,1=a,2=a,3=" + rack},
		{"replicas", "--example", "--racks", "0=a,1=a,2=a,3=" + rack, "--json"},
		{"replicas", "drain", "0", "--example", "--out", hostile + "d"},
		{"route", hostile},
		{"route", hostile, "--json"},
	} {
		stdout, stderr, _ := invoke(t, process{}, args...)
		wantInert(t, stdout+stderr)
	}
}
