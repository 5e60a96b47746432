package rocketmq

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// writer stores one queue's batches on that queue's broker, and nowhere else.
type writer struct {
	sink   *Sink
	queue  remoting.Queue
	conn   *remoting.Conn
	failed bool
}

// routeAgeAfterFailure lets the queues of a topic share a look-up.
const routeAgeAfterFailure = time.Second

func (w *writer) write(ctx context.Context, batch driver.Batch) []driver.SinkError {
	if len(batch.Messages) == 0 {
		return nil
	}
	failure := w.send(ctx, batch)
	if w.failed = failure.Err != nil; !w.failed {
		return nil
	}
	if w.sink.nameServers.Pool.Closed() {
		failure.Err, failure.Remedy = errSinkClosed, driver.GiveUp
	}
	failure.Err = fmt.Errorf("rocketmq: sending to %s/%s/%d: %w", w.queue.Topic, w.queue.BrokerName, w.queue.ID, failure.Err)
	return []driver.SinkError{failure}
}

func (w *writer) send(ctx context.Context, batch driver.Batch) driver.SinkError {
	if err := w.connect(ctx); err != nil {
		return driver.SinkError{Err: err, Remedy: remedyFor(err)}
	}
	body, born := encodeBatch(batch.Messages, batch.Again)
	if len(body) > w.sink.maxBytes {
		return driver.SinkError{Remedy: driver.Split, Err: fmt.Errorf(
			"the message takes %d bytes with its properties, and MaxMessageSize is %d", len(body), w.sink.maxBytes)}
	}
	if err := w.conn.Send(ctx, w.queue, born, body); err != nil {
		return judgeSend(err)
	}
	return driver.SinkError{}
}

// connect waits for a fresh route only when it needs a new connection: an old address may be another broker's by now,
// and a broker does not check whose name a send bears.
func (w *writer) connect(ctx context.Context) error {
	connected, maxAge := w.conn != nil && w.conn.Alive().Err() == nil, refreshEvery
	if w.failed || !connected {
		maxAge = routeAgeAfterFailure
	}
	route, err := w.sink.routes.get(ctx, w.queue.Topic, maxAge, !connected)
	switch placement := route[w.queue.BrokerName]; {
	case placement.Master != "" && !placement.Writable: // the broker itself would take the messages
		return errors.New("the topic is read-only on the broker; its keys wait for it")
	case connected && (placement.Master == "" || placement.Master == w.conn.Addr()):
		return nil
	case placement.Master == "":
		return errors.Join(errors.New("no live master is known for the broker; its keys wait for it"), err)
	default:
		w.conn, err = w.sink.nameServers.Pool.Get(ctx, placement.Master)
		return err
	}
}

// judgeSend says what a failed send means. Whatever is not known to have stored nothing may have.
func judgeSend(err error) driver.SinkError {
	refusal, ok := errors.AsType[*remoting.RefusalError](err)
	if !ok {
		return driver.SinkError{Err: err, Remedy: driver.Retry, MaybeStored: !errors.Is(err, remoting.ErrNotSent)}
	}
	says := func(text string) bool { return strings.Contains(refusal.Remark, text) }
	switch code := refusal.Code; {
	case code == remoting.FlushDiskTimeout, code == remoting.FlushReplicaTimeout, code == remoting.ReplicaNotAvailable:
		// The master has the batch, so each further attempt would store one more copy.
		err = fmt.Errorf("the master has the messages, but could not confirm its flush or its replica: %w", err)
		return driver.SinkError{Err: err, Remedy: driver.GiveUp, MaybeStored: true}
	case code == remoting.MessageIllegal, code == remoting.SystemError && says("size exceeded"):
		return driver.SinkError{Err: err, Remedy: driver.Split}
	case code == remoting.SystemBusy, code == remoting.ServiceNotAvailable,
		code == remoting.NoPermission && says("sending message is forbidden"): // read-only for maintenance
		return driver.SinkError{Err: err, Remedy: driver.Retry}
	case remoting.Denied(err), code == remoting.TopicNotExist, code == remoting.InvalidParameter, code == remoting.NotSupported,
		code == remoting.SystemError && says("is illegal"): // how brokers before 5.3.2 refuse a queue id
		return driver.SinkError{Err: err, Remedy: driver.GiveUp}
	}
	return driver.SinkError{Err: err, Remedy: driver.Retry, MaybeStored: true}
}
