package remoting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
)

const (
	codeQueryOffset  = 14
	codeUpdateOffset = 15
	codeSearchOffset = 29
	codeMaxOffset    = 30
	codeAllOffsets   = 43

	offsetNotFound = 22
)

// fields has the broker's name too, by which a proxy passes the request on.
func (q Queue) fields() Fields {
	return Fields{"topic": q.Topic, "queueId": strconv.Itoa(q.ID), "bname": q.BrokerName}
}

func queueFields(group string, q Queue) Fields {
	fields := q.fields()
	fields["consumerGroup"] = group
	return fields
}

// SavedOffset returns where the group resumes the queue. If the group has saved nothing, a 4.x broker may still claim
// to have found a 0; see HasSaved.
func (c *Conn) SavedOffset(ctx context.Context, group string, q Queue) (offset int64, found bool, err error) {
	reply, err := c.queryOffset(ctx, group, q)
	if reply == nil {
		return 0, false, err
	}
	offset, err = reply.number("offset")
	return offset, true, err
}

// queryOffset returns no reply if the broker says that the group has saved nothing.
func (c *Conn) queryOffset(ctx context.Context, group string, q Queue) (*Command, error) {
	fields := queueFields(group, q)
	fields["setZeroIfNotFound"] = "false"
	reply, err := c.Do(ctx, Command{Code: codeQueryOffset, Fields: fields})
	switch {
	case Refused(err, offsetNotFound):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return reply, nil
}

// HasSaved reports whether the group has an offset in the queue.
func (c *Conn) HasSaved(ctx context.Context, group string, q Queue) (bool, error) {
	reply, err := c.queryOffset(ctx, group, q)
	if reply == nil || reply.Version >= version500 || reply.Fields["offset"] != "0" {
		return reply != nil, err
	}
	// A 4.x broker makes up a 0 for a young queue. Only its whole table tells that from a saved one.
	if reply, err = c.Do(ctx, Command{Code: codeAllOffsets}); err != nil {
		return false, err
	}
	var data struct{ OffsetTable map[string]json.RawMessage }
	var offsets map[int]int64
	err = json.Unmarshal(quoteKeys(reply.Body), &data)
	if own := data.OffsetTable[q.Topic+"@"+group]; own != nil {
		err = json.Unmarshal(own, &offsets)
	}
	if err != nil {
		return false, fmt.Errorf("reading the table of offsets: %w", err)
	}
	_, saved := offsets[q.ID]
	return saved, nil
}

// SaveOffset stores where the group resumes the queue. The broker does not check who holds the lock.
func (c *Conn) SaveOffset(ctx context.Context, group string, q Queue, offset int64) error {
	// A broker makes its table for a topic and group at the first save, without a lock, so saves that arrive together
	// can replace each other's table. Until one has succeeded, they go one at a time.
	table := q.Topic + "@" + group
	if _, exists := c.offsetTables.Load(table); !exists {
		select {
		case c.firstSave <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		if _, exists = c.offsetTables.Load(table); exists {
			<-c.firstSave
		} else {
			defer func() { <-c.firstSave }()
		}
	}
	fields := queueFields(group, q)
	fields["commitOffset"] = strconv.FormatInt(offset, 10)
	err := c.saveInTurn(ctx, groupQueue{group, q}, Command{Code: codeUpdateOffset, Fields: fields})
	if err == nil {
		c.offsetTables.LoadOrStore(table, true)
	}
	return err
}

type groupQueue struct {
	group string
	queue Queue
}

// saveInTurn first waits a while for the reply to a save that was given up. A broker works on requests side by side,
// and could store that one last.
func (c *Conn) saveInTurn(ctx context.Context, of groupQueue, request Command) error {
	c.mu.Lock()
	abandoned := c.abandonedSaves[of]
	c.mu.Unlock()
	if abandoned != nil {
		select {
		case <-abandoned:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	unanswered, answered := context.WithTimeout(c.alive, 2*c.dialer.Timeout)
	reply, err := c.start(ctx, request, 0, func(*Command) { answered() }).result(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	if reply == nil && !errors.Is(err, ErrNotSent) {
		c.abandonedSaves[of] = unanswered.Done()
	} else {
		delete(c.abandonedSaves, of)
		answered()
	}
	return err
}

// OffsetNear returns the offset of a message that was stored about then, in Unix milliseconds. For a time before
// them all it is the oldest.
func (c *Conn) OffsetNear(ctx context.Context, q Queue, stored int64) (int64, error) {
	fields := q.fields()
	fields["timestamp"] = strconv.FormatInt(stored, 10)
	return c.askOffset(ctx, Command{Code: codeSearchOffset, Fields: fields})
}

// EndOffset returns the offset that the queue's next message will get.
func (c *Conn) EndOffset(ctx context.Context, q Queue) (int64, error) {
	return c.askOffset(ctx, Command{Code: codeMaxOffset, Fields: q.fields()})
}

func (c *Conn) askOffset(ctx context.Context, request Command) (int64, error) {
	reply, err := c.Do(ctx, request)
	if err != nil {
		return 0, err
	}
	return reply.number("offset")
}
