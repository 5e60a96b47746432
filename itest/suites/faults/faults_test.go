//go:build containers && unix

// Package faults_test runs the fault suite on the three brokers. docs/faults.md explains it.
package faults_test

import (
	"cmp"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/itest/internal/faults"
)

var (
	seed     = flag.Uint64("seed", 1, "seed of the faults; 0 picks one")
	long     = flag.Bool("long", false, "run more kinds of fault, more often, with -rate 2000 -limit 45m; other flags override it")
	least    = flag.Int("faults", 0, "least number of faults; each kind comes once anyway")
	messages = flag.Int("messages", 0, "least number of messages")
	rate     = flag.Int("rate", 0, "messages sent a second (default 400)")
	limit    = flag.Duration("limit", 0, "time after which a broker's run fails (default 10m)")
	only     = flag.String("only", "", "draw only the faults whose names match this regular expression")
	useStock = flag.Bool("stock", false, "try the stock client's recipe instead, and only report what it does")
	keep     = flag.String("keep", "", "directory in which to keep the journals and the consumers' logs")
)

func TestMain(m *testing.M) {
	faults.ServeConsumer(client)
	flag.Parse()
	if *long {
		*rate, *limit = cmp.Or(*rate, 2000), cmp.Or(*limit, 45*time.Minute)
	}
	*seed = cmp.Or(*seed, rand.Uint64())
	m.Run()
}

// TestFaults starts its subtests itself, because -parallel would keep the third waiting on two cores.
func TestFaults(t *testing.T) {
	var running sync.WaitGroup
	for name, start := range map[string]func(*testing.T) faults.Config{
		"Kafka": startKafka, "RocketMQ": startRocketMQ, "RabbitMQ": startRabbitMQ,
	} {
		running.Go(func() { t.Run(name, func(t *testing.T) { run(t, start(t), fullSize) }) })
	}
	running.Wait()
}

// size is the least that a run must reach.
type size struct{ faults, messages int }

var fullSize = size{faults: 100, messages: 1_000_000}

func run(t *testing.T, cfg faults.Config, ifLong size) {
	if *long {
		cfg.Faults, cfg.Messages = ifLong.faults, ifLong.messages
	}
	cfg.Faults, cfg.Messages = cmp.Or(*least, cfg.Faults), cmp.Or(*messages, cfg.Messages)
	cfg.Seed, cfg.Rate = *seed, cmp.Or(*rate, 400)
	cfg.Patience = cmp.Or(cfg.Patience, 2*time.Minute)
	cfg.Limit, cfg.OutlastMishaps, cfg.Dir = cmp.Or(*limit, 10*time.Minute), *useStock, t.TempDir()
	cfg.Logf = func(format string, args ...any) { t.Logf(cfg.Target.Name+": "+format, args...) }
	var err error
	cfg.Only, err = regexp.Compile(*only)
	must(t, err)
	if *keep != "" {
		cfg.Dir, err = os.MkdirTemp(*keep, cfg.Target.Name+"-")
		must(t, err)
	}

	result, err := faults.Run(t.Context(), cfg)
	t.Logf("%s, seed %d: %v", cfg.Target.Name, cfg.Seed, result)
	if err != nil {
		t.Errorf("the run ended early: %v", err)
	}
	if broken := result.Err(); broken != nil && *useStock {
		t.Log(broken)
	} else if broken != nil {
		t.Error(broken)
	}
	if t.Failed() {
		showLogs(t, cfg.Dir)
	}
}

func showLogs(t *testing.T, dir string) {
	paths, err := filepath.Glob(filepath.Join(dir, "*.log"))
	must(t, err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		must(t, err)
		var lines []string
		for line := range strings.Lines(string(text)) {
			if !strings.Contains(line, "on purpose") {
				lines = append(lines, line)
			}
		}
		t.Logf("the end of %s:\n%s", filepath.Base(path), strings.Join(lines[max(0, len(lines)-25):], ""))
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
