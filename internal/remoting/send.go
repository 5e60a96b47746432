package remoting

import (
	"context"
	"strconv"
	"strings"
)

const (
	codeSend      = 310
	codeSendBatch = 320

	flagRolledBack = 3 << 2
)

// Destination is a queue to send to.
type Destination struct {
	Queue
	// FIFO says that the topic's message.type is FIFO. A proxy refuses a send that names another type than the topic's.
	FIFO bool
}

// Receipt says where in its commit log a broker has put a send. The zero Receipt says nothing.
type Receipt struct{ host, position string } // in hexadecimal, of a fixed width

// Follows reports whether one broker has put r after earlier.
func (r Receipt) Follows(earlier Receipt) bool {
	return r.host != "" && r.host == earlier.host && r.position > earlier.position
}

// Send stores a batch of entries, all or none, with one time of birth. It keeps the batch. A refusal comes with a
// receipt if the master has the batch, and only its flush or its replica is missing.
func (c *Conn) Send(ctx context.Context, to Destination, born int64, batch []byte) (Receipt, error) {
	fields := to.sendFields(born, 0)
	fields["m"] = "true" // batch
	return c.send(ctx, Command{Code: codeSendBatch, Body: batch, Fields: fields})
}

// Sync succeeds once the broker has flushed and replicated its commit log so far, as it is set to. It does so by
// storing a rolled-back message, which gets no offset and reaches no consumer.
func (c *Conn) Sync(ctx context.Context, to Destination) (Receipt, error) {
	return c.send(ctx, Command{Code: codeSend, Body: []byte("evenkeel sync"), Fields: to.sendFields(0, flagRolledBack)})
}

func (c *Conn) send(ctx context.Context, request Command) (Receipt, error) {
	reply, err := c.startLarge(ctx, request, 0, nil).result(ctx)
	if reply == nil {
		return Receipt{}, err
	}
	// The field lists an id for each message: the broker's address, and then the position.
	const positionDigits = 16
	ids := reply.Fields["msgId"]
	last := ids[strings.LastIndexByte(ids, ',')+1:]
	split := max(len(last)-positionDigits, 0)
	return Receipt{host: last[:split], position: last[split:]}, err
}

func (d Destination) sendFields(born int64, systemFlags int) Fields {
	properties := "WAIT\x01true\x02" // reply only once flushed and replicated as the broker is set to
	if d.FIFO {
		properties += "__SHARDINGKEY\x01batch\x02" // only a proxy reads this; each entry has its own
	}
	return Fields{
		"a": "evenkeel", // producer group, which only transactions use
		"b": d.Topic,
		"c": d.Topic, // the template for a missing topic: naming the topic itself keeps the broker from creating it
		"d": "1",     // queues of such a topic
		"e": strconv.Itoa(d.ID),
		"f": strconv.Itoa(systemFlags),
		"g": strconv.FormatInt(born, 10),
		"h": "0", // application flag
		"i": properties,
		"n": d.BrokerName, // for a proxy
	}
}
