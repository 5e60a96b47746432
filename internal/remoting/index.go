package remoting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
)

const codeRuntimeInfo = 28

// indexAllowance is the time given to a broker that does not say how far it has indexed.
const indexAllowance = time.Second

// AwaitIndex returns once the queues' ends count every message that the broker had acknowledged before the call. A
// broker acknowledges a message when it is in the commit log, and adds it to its queue later.
func (c *Conn) AwaitIndex(ctx context.Context) error {
	stored, indexed, err := c.logPositions(ctx)
	for pause := retry.New(time.Millisecond, 100*time.Millisecond); err == nil && indexed < stored; {
		if !pause.Wait(ctx) {
			return fmt.Errorf("the broker has yet to index %d bytes: %w", stored-indexed, ctx.Err())
		}
		_, indexed, err = c.logPositions(ctx)
	}
	// A proxy lacks the request, and an ACL may keep it for operators.
	if _, refused := errors.AsType[*RefusalError](err); refused {
		retry.Sleep(ctx, indexAllowance)
		return ctx.Err()
	}
	return err
}

// logPositions returns the end of the commit log, and how much of it is indexed at least.
func (c *Conn) logPositions(ctx context.Context) (stored, indexed int64, err error) {
	reply, err := c.Do(ctx, Command{Code: codeRuntimeInfo})
	if err != nil {
		return 0, 0, err
	}
	var info struct {
		Table struct {
			End    int64 `json:"commitLogMaxOffset,string"`
			Behind int64 `json:"dispatchBehindBytes,string"`
		}
	}
	if err := json.Unmarshal(reply.Body, &info); err != nil {
		return 0, 0, fmt.Errorf("reading the broker's status: %w", err)
	}
	return info.Table.End, info.Table.End - info.Table.Behind, nil
}
