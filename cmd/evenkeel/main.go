// Evenkeel is the operator's command. It shows and plans Kafka's replicas, shows a consumer group's true lag, compares
// allocation strategies, and says where a key is routed. It never changes a cluster. See docs/command.md.
package main

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
)

const usage = `evenkeel inspects and plans. It never changes a cluster.

Usage: evenkeel COMMAND [flags]

Commands:
  replicas   show where a Kafka cluster keeps its replicas, or plan a change
  group      show a Kafka consumer group's members, true lag and stuck offsets
  plan       compare the strategies that share queues among a group
  route      show where each selector sends a key

Try these, which need no broker:
  evenkeel replicas rebalance --example --add 4,5
  evenkeel plan --members 4 --join 1
  evenkeel route order-42 --queues 12

"evenkeel COMMAND --help" lists a command's flags. Every command takes --json.
`

// process is what a command knows of the world around it.
type process struct {
	stdin  io.Reader
	stdout io.Writer
	getenv func(string) string
	color  bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	// Planning and reading standard input do not watch ctx, so a second interrupt must end the process.
	context.AfterFunc(ctx, stop)
	info, err := os.Stdout.Stat()
	color := err == nil && info.Mode()&os.ModeCharDevice != 0 && os.Getenv("NO_COLOR") == ""
	os.Exit(run(ctx, os.Args[1:], process{os.Stdin, os.Stdout, os.Getenv, color}, os.Stderr))
}

// run returns the exit status: 2 for a command line that makes no sense, and 1 for any other failure.
func run(ctx context.Context, args []string, p process, stderr io.Writer) int {
	// The buffer keeps the first write error, so that commands need not check each write.
	out := bufio.NewWriter(p.stdout)
	p.stdout = out
	err := dispatch(ctx, args, p)
	if errors.Is(err, flag.ErrHelp) {
		err = nil
	}
	if err = errors.Join(err, out.Flush()); err == nil {
		return 0
	}
	fmt.Fprintln(stderr, "evenkeel:", escape(tidyError.Replace(strings.TrimPrefix(err.Error(), "kafka: "))))
	if _, ok := errors.AsType[usageError](err); ok {
		return 2
	}
	return 1
}

// tidyError makes one line of an error, without the names of the library's packages and fields.
var tidyError = strings.NewReplacer("\n", "; ", "replica: Replicas is", "the replication factor is",
	"replica: Partitions is", "the number of partitions is", "replica: ", "", ": parse error", "")

func dispatch(ctx context.Context, args []string, p process) error {
	if len(args) == 0 {
		args = []string{"help"}
	}
	switch command, rest := strings.ToLower(args[0]), args[1:]; command {
	case "replicas":
		return runReplicas(ctx, rest, p)
	case "group":
		return runGroup(ctx, rest, p)
	case "plan":
		return runPlan(rest, p)
	case "route":
		return runRoute(rest, p)
	case "help", "-h", "-help", "--help":
		if len(rest) > 0 && !strings.HasPrefix(rest[0], "-") && rest[0] != command {
			return dispatch(ctx, []string{rest[0], "--help"}, p)
		}
		fmt.Fprint(p.stdout, usage)
		return nil
	}
	name, _, _ := strings.Cut(args[0], "=") // what follows may be a secret
	return usagef("%q is not a command; start with replicas, group, plan or route", name)
}

type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }
