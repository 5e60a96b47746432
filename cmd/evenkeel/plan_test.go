package main

import (
	"regexp"
	"strings"
	"testing"
)

func TestPicture(t *testing.T) {
	const want = `12 queues among A B C
joining: D; leaving: none
Each queue is drawn as its owner, with a gap between topics and ^ where it moved.

average: 6 moved; 3 to 3 each, busiest at 1.00x its share
  before  AAAABBBBCCCC
  after   AAABBBCCCDDD
             ^  ^^ ^^^

stable: 5 moved; 3 to 3 each, busiest at 1.00x its share
  before  BABBCCCAACBA
  after   DABBCCCBDADA
          ^      ^^^^

`
	if got := succeed(t, "plan -queues 12 --members=3 -strategy average,stable"); !strings.HasPrefix(got, want) {
		t.Errorf("got\n%s", got)
	}
}

func TestFigures(t *testing.T) {
	for args, want := range map[string]string{
		"":                            "sticky: 4 moved; 4 to 5 each",
		"-leave b,D":                  "sticky: 12 moved; 12 to 12 each",
		"-leave 1 -join 1":            "joining: E; leaving: B",
		"-join 0":                     "circle: 0 moved",
		"-weights 4 -strategy STICKY": "3 to 12 each, busiest at 1.00x its share",
		"-zones 3 -topics 2":          "8 to 16 each, busiest at 1.67x its share; 48 of 48 in their zone",
		"-queues 6 -members 2 -join 0 -loads 5 -strategy load": "1 to 5 each, busiest at 1.00x its share",
		"-loads 2":   "Kafka ByLoad()",
		"-members 3": "Kafka Sticky()",
		"-zones 2":   "Nearby(...)",
		"-queues 1000 -members 100 -strategy nearby-hash-3,sticky": "sticky: 9 moved; 9 to 10 each",
	} {
		if got := succeed(t, "plan "+args); !strings.Contains(squeeze(got), want) {
			t.Errorf("%s: want %q in\n%s", args, want, got)
		}
	}
}

func TestColorChangesNothingElse(t *testing.T) {
	plain := succeed(t, "plan -zones 2")
	colored, _, _ := invoke(t, process{color: true}, "plan", "-zones", "2")
	if colored == plain || regexp.MustCompile("\x1b[^m]*m").ReplaceAllString(colored, "") != plain {
		t.Errorf("without its colors, the picture is not the plain one:\n%s", colored)
	}
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, want := range map[string]string{
		"-queues 0":               "-queues is 0",
		"-members -1":             "-members is -1",
		"-topics 99999":           "-topics is 99999",
		"-leave 5":                "-leave is 5",
		"-leave 4":                "no members",
		"-leave x":                `"X", but the members are A to D`,
		"-weights 1,two":          `-weights has "two"`,
		"-weights 1,1,1,1,1,1":    "more entries",
		"-strategy nearby-best":   `-strategy has "nearby-best"`,
		"-strategy hash-99999999": "virtual nodes",
		"-loads NaN":              `-loads has "NaN"`,
		"sticky":                  `unexpected argument "sticky"`,
	} {
		refuse(t, "plan "+args, want)
	}
}

func TestPlanAsJSON(t *testing.T) {
	r := decode[planReport](t, "plan --queues 4 --members 1 --strategy average")
	if o := r.Strategies[0]; o.Moved != 2 || strings.Join(o.After, "") != "AABB" || r.Advice[0].Use != "Sticky()" {
		t.Errorf("got %+v", r)
	}
}
