package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"modernc.org/sqlite"
	sqlitecodes "modernc.org/sqlite/lib"

	"github.com/evenkeel/evenkeel/orderly"
)

// Both changes may be applied twice with no harm, as they are after a crash.
const (
	schema = `CREATE TABLE IF NOT EXISTS accounts (id TEXT PRIMARY KEY, owner TEXT NOT NULL, balance INTEGER NOT NULL CHECK (balance >= 0))`
	upsert = `INSERT INTO accounts VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, balance = excluded.balance`
	remove = `DELETE FROM accounts WHERE id = $1`
)

type table struct {
	db                    *sql.DB
	changes, transactions atomic.Int64
}

func openTable(ctx context.Context, file string) (*table, error) {
	db, err := sql.Open("sqlite", file)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1) // SQLite has one writer. A database server takes a connection for each worker.
	if _, err := db.ExecContext(ctx, schema); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &table{db: db}, nil
}

// apply writes a batch in one transaction, so an error means that none of it took effect.
func (t *table) apply(ctx context.Context, msgs []orderly.Message) error {
	tx, err := t.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // It does nothing after a commit.
	for _, msg := range msgs {
		if err := write(ctx, tx, msg); err != nil {
			return err // The batch comes again in halves, until a bad change is alone.
		}
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	t.changes.Add(int64(len(msgs)))
	t.transactions.Add(1)
	return nil
}

func write(ctx context.Context, tx *sql.Tx, msg orderly.Message) error {
	if len(msg.Value) == 0 {
		_, err := tx.ExecContext(ctx, remove, string(msg.Key))
		return err
	}
	var row struct {
		Owner   *string
		Balance *int64
	}
	if err := json.Unmarshal(msg.Value, &row); err != nil {
		return orderly.Permanent(err)
	}
	_, err := tx.ExecContext(ctx, upsert, string(msg.Key), row.Owner, row.Balance)
	if refusal, ok := errors.AsType[*sqlite.Error](err); ok && refusal.Code()&0xff == sqlitecodes.SQLITE_CONSTRAINT {
		return orderly.Permanent(err)
	}
	return err
}

func (t *table) report(ctx context.Context, out io.Writer) error {
	var rows, total int64
	if err := t.db.QueryRowContext(ctx, `SELECT COUNT(*), COALESCE(SUM(balance), 0) FROM accounts`).Scan(&rows, &total); err != nil {
		return err
	}
	_, err := fmt.Fprintf(out, "%d changes in %d transactions; %d accounts hold %d\n", t.changes.Load(), t.transactions.Load(), rows, total)
	return err
}
