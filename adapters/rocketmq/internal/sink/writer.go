package sink

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/cluster"
	"github.com/evenkeel/evenkeel/adapters/rocketmq/internal/codec"
	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// writer stores one queue's batches on that queue's broker, and nowhere else.
type writer struct {
	sink   *Sink
	to     remoting.Destination
	conn   *remoting.Conn
	failed bool

	// pending is set while the broker may have the last batch, and has not confirmed it.
	pending *pendingBatch
}

// pendingBatch is a batch that a broker answered without success.
type pendingBatch struct {
	conn *remoting.Conn
	// stored is where the master has the batch. It is zero if the master has not said so, or may have dropped it since.
	stored remoting.Receipt
}

// wantsType has how a proxy asks for a send of each type, by Destination.FIFO.
var wantsType = map[bool]string{false: "expected type is NORMAL", true: "expected type is FIFO"}

// routeAgeAfterFailure lets the queues of a topic share a look-up.
const routeAgeAfterFailure = time.Second

func (w *writer) write(ctx context.Context, batch driver.Batch) []driver.SinkError {
	if len(batch.Messages) == 0 {
		return nil
	}
	failure := w.attempt(ctx, batch)
	if w.failed = failure.Err != nil; !w.failed {
		return nil
	}
	if w.sink.routes.Closed() {
		failure.Err, failure.Remedy = errClosed, driver.GiveUp
	}
	failure.Err = fmt.Errorf("rocketmq: sending to %s/%s/%d: %w", w.to.Topic, w.to.BrokerName, w.to.ID, failure.Err)
	return []driver.SinkError{failure}
}

func (w *writer) attempt(ctx context.Context, batch driver.Batch) driver.SinkError {
	if !batch.Again {
		w.pending = nil
	}
	if err := w.connect(ctx); err != nil {
		return driver.SinkError{Err: err, Remedy: remedyFor(err)}
	}
	if w.pending == nil {
		return w.send(ctx, batch)
	}
	// While a replica is missing, each send would store one more copy. A sync stores none, and its success covers all
	// that is before it in the same log.
	synced, err := w.conn.Sync(ctx, w.to)
	sameLog := w.conn == w.pending.conn && synced.Follows(w.pending.stored)
	if !sameLog {
		// The master may have restarted or been replaced, and would not have the batch if it came back.
		w.pending.stored = remoting.Receipt{}
	}
	if err == nil && sameLog {
		return driver.SinkError{}
	}
	if err != nil {
		if failure := classify(err); failure.Remedy == driver.Retry {
			return failure
		}
	}
	return w.send(ctx, batch)
}

func (w *writer) send(ctx context.Context, batch driver.Batch) driver.SinkError {
	body, born := codec.EncodeBatch(batch.Messages, batch.Again)
	if limit := w.sink.cfg.MaxBytes; len(body) > limit {
		return driver.SinkError{Remedy: driver.Split, Err: fmt.Errorf(
			"the message takes %d bytes with its properties, and MaxMessageSize is %d", len(body), limit)}
	}
	stored, err := w.conn.Send(ctx, w.to, born, body)
	if remoting.RefusedWith(err, remoting.MessageIllegal, wantsType[!w.to.FIFO]) { // only a refusal tells a topic's type
		w.to.FIFO = !w.to.FIFO
		stored, err = w.conn.Send(ctx, w.to, born, body)
	}
	if w.pending = nil; err == nil {
		return driver.SinkError{}
	}
	failure := classify(err)
	if _, answered := errors.AsType[*remoting.RefusalError](err); answered && failure.MaybeStored {
		w.pending = &pendingBatch{w.conn, stored}
	}
	return failure
}

// connect waits for a fresh route only when it needs a new connection: an old address may be another broker's by now,
// and a broker does not check whose name a send bears.
func (w *writer) connect(ctx context.Context) (err error) {
	maxAge := cluster.RefreshEvery
	if w.failed {
		maxAge = routeAgeAfterFailure
	}
	cached := w.sink.routes.Peek(w.to.Topic, maxAge)
	connected := w.conn != nil && w.conn.Alive().Err() == nil
	if master := cached.Current()[w.to.BrokerName].Master; !connected || master != "" && master != w.conn.Addr() {
		cached = w.sink.routes.Get(ctx, w.to.Topic, routeAgeAfterFailure)
	}
	switch placement := cached.Current()[w.to.BrokerName]; {
	case placement.Master != "" && !placement.Writable: // the broker itself would take the messages
		return errors.New("the topic is read-only on the broker; its keys wait for it")
	case connected && (placement.Master == "" || placement.Master == w.conn.Addr()):
		return nil
	case placement.Master == "":
		return errors.Join(errors.New("no live master is known for the broker; its keys wait for it"), cached.Err)
	default:
		w.conn, err = w.sink.routes.NameServers.Pool.Get(ctx, placement.Master)
		return err
	}
}

// unconfirmed reports whether the master has stored a send, but could not flush or replicate it in time.
func unconfirmed(err error) bool {
	return remoting.Refused(err, remoting.FlushDiskTimeout) || remoting.Refused(err, remoting.FlushReplicaTimeout) ||
		remoting.Refused(err, remoting.ReplicaNotAvailable)
}

// classify says what a failed send means. Whatever is not known to have stored nothing may have.
func classify(err error) driver.SinkError {
	is := func(code int, text string) bool { return remoting.RefusedWith(err, code, text) }
	switch {
	case unconfirmed(err):
		err = fmt.Errorf("the master has the messages; waiting for its flush or its replica: %w", err)
	case is(remoting.SystemBusy, "PC_SYNCHRONIZED"): // also how DLedger reports a missing quorum, after storing
	case is(remoting.MessageIllegal, "expected type is UNSPECIFIED"), is(remoting.TopicNotExist, "No topic route info"):
		return driver.SinkError{Err: fmt.Errorf("the proxy cannot reach the broker: %w", err), Remedy: driver.Retry}
	case is(remoting.MessageIllegal, "TopicMessageType"):
		return driver.SinkError{Err: fmt.Errorf("the topic's message.type must be NORMAL, FIFO or MIXED: %w", err), Remedy: driver.GiveUp}
	case is(remoting.MessageIllegal, ""), is(remoting.SystemError, "size exceeded"):
		return driver.SinkError{Err: err, Remedy: driver.Split}
	case errors.Is(err, remoting.ErrNotSent), is(remoting.SystemBusy, ""), is(remoting.ServiceNotAvailable, ""),
		is(remoting.SystemError, "replicas not enough"),
		is(remoting.NoPermission, "sending message is forbidden"): // read-only for maintenance
		return driver.SinkError{Err: err, Remedy: driver.Retry}
	case remoting.Denied(err), is(remoting.TopicNotExist, ""), is(remoting.InvalidParameter, ""),
		is(remoting.NotSupported, ""), is(remoting.VersionNotSupported, ""),
		is(remoting.SystemError, "is illegal"): // how brokers before 5.3.2 refuse a queue id
		return driver.SinkError{Err: err, Remedy: driver.GiveUp}
	}
	return driver.SinkError{Err: err, Remedy: driver.Retry, MaybeStored: true}
}
