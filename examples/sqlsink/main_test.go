package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestDefaultRunAppliesAllButTheBadChanges(t *testing.T) {
	var out strings.Builder
	must(t, run(t.Context(), options{topic: "accounts", group: "g", db: ":memory:"}, &out))
	var transactions int
	_, err := fmt.Sscanf(out.String(), "19998 changes in %d transactions; 1000 accounts hold 20000\n", &transactions)
	if err != nil || transactions > 1000 || strings.Count(out.String(), "dead letter") != 2 ||
		!strings.Contains(out.String(), "account 7: ") || !strings.Contains(out.String(), "CHECK constraint failed") {
		t.Errorf("%v\n%s", err, &out)
	}
}

func TestChangesWaitOutALockedDatabase(t *testing.T) {
	opts := options{topic: "accounts", db: filepath.Join(t.TempDir(), "accounts.sqlite")}
	broker := orderlytest.NewBroker("accounts", "accounts-dead")
	for _, change := range [][2]string{
		{"1", `{"owner": "a", "balance": 1}`}, {"2", `{"owner": "b", "balance": 2}`}, {"1", ""}, {"2", `{"owner": "b", "balance": 5}`},
	} {
		must(t, broker.Append(orderly.Message{Topic: "accounts", Key: []byte(change[0]), Value: []byte(change[1])}))
	}
	other, err := openTable(t.Context(), opts.db)
	must(t, err)
	defer other.db.Close()
	_, err = other.db.ExecContext(t.Context(), "BEGIN IMMEDIATE")
	must(t, err)

	// The lock ends when the consumer has logged that it met it.
	locked, met := context.WithCancel(t.Context())
	context.AfterFunc(locked, func() { _, _ = other.db.ExecContext(t.Context(), "ROLLBACK") })
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(io.Discard, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if strings.Contains(a.Value.String(), "locked") {
			met()
		}
		return a
	}})))

	var out strings.Builder
	source := broker.NewSource(orderlytest.SourceConfig{Group: "g", Topics: []string{"accounts"}, StopAtEnd: true})
	must(t, consume(t.Context(), source, broker.NewSink(orderlytest.SinkConfig{}), opts, &out))
	if dead := broker.Messages("accounts-dead"); locked.Err() == nil || len(dead) > 0 || !strings.Contains(out.String(), "1 accounts hold 5") {
		t.Errorf("met the lock: %v; %d dead letters; %s", locked.Err() != nil, len(dead), &out)
	}
}
