package remoting

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"time"
)

const (
	codePull = 11

	pullNotFound    = 19
	pullNoMatch     = 20
	pullOffsetMoved = 21

	pullMayHold         = 2
	pullHasSubscription = 4

	// pullMessages is above the broker's default cap of 32, for brokers on which that was raised.
	pullMessages = 1024
	// pullHold is how long the broker may hold a pull of an empty queue. It looks at held pulls every 5 s.
	pullHold, pullHoldSlack = 15 * time.Second, 5 * time.Second
	// recheckAfter is when a held pull is followed by a plain one; see Poll.
	recheckAfter = 100 * time.Millisecond
)

// Pulled is a stretch of a queue.
type Pulled struct {
	// Records holds the messages as they are stored; see ReadRecords.
	Records []byte
	// Next is the offset to pull next. The queue holds those from Oldest up to, but not including, End.
	Next, Oldest, End int64
	// Moved says that Next does not follow from what was asked: that is outside the queue, or the group was reset.
	Moved bool
}

// Puller reads one queue.
type Puller struct {
	Conn  *Conn
	Group string
	Queue Queue
	Tags  []string
	// OnReset, if set, is told of an operator's reset. The broker says so in one reply only, whichever that is.
	OnReset func(offset int64)
}

// Poll returns what follows offset, and waits a while if there is nothing.
func (p *Puller) Poll(ctx context.Context, offset int64) (Pulled, error) {
	held := p.start(ctx, offset, pullMessages, pullHold)
	defer held.end()
	reply, err := held.wait(ctx, time.After(recheckAfter))
	if reply == nil && err == nil {
		// A message that is stored just as the broker decides to hold a pull does not wake it, and would wait up to 5 s.
		plain, plainErr := p.Pull(ctx, offset, pullMessages, 1)
		if plainErr != nil {
			return Pulled{}, plainErr
		}
		if plain[0].Moved || plain[0].Next != offset && len(held.replies) == 0 {
			return plain[0], nil
		}
		reply, err = held.wait(ctx, nil)
	}
	if err != nil {
		return Pulled{}, err
	}
	return p.decode(reply)
}

// Pull asks at once for several consecutive stretches of up to stride messages, and does not wait for new ones.
func (p *Puller) Pull(ctx context.Context, offset int64, stride, stretches int) ([]Pulled, error) {
	calls := make([]*call, stretches)
	for i := range calls {
		calls[i] = p.start(ctx, offset+int64(i*stride), stride, 0)
	}
	defer func() {
		for _, call := range calls {
			call.end()
		}
	}()
	pulled := make([]Pulled, stretches)
	var failure error
	for i, call := range calls {
		reply, err := call.wait(ctx, nil)
		if err == nil {
			pulled[i], err = p.decode(reply)
		}
		failure = cmp.Or(failure, err) // a later reply may still tell of a reset
	}
	return pulled, failure
}

func (p *Puller) start(ctx context.Context, offset int64, count int, hold time.Duration) *call {
	fields, flags := queueFields(p.Group, p.Queue), pullHasSubscription
	fields["suspendTimeoutMillis"] = strconv.FormatInt(hold.Milliseconds(), 10)
	if hold > 0 {
		flags |= pullMayHold
		hold += pullHoldSlack
	}
	fields["sysFlag"] = strconv.Itoa(flags)
	fields["queueOffset"] = strconv.FormatInt(offset, 10)
	fields["maxMsgNums"] = strconv.Itoa(count)
	fields["commitOffset"] = "0" // required, and ignored without its flag
	fields["subscription"] = Subscription{Tags: p.Tags}.expression()
	fields["subVersion"] = "0"
	return p.Conn.start(ctx, Command{Code: codePull, Fields: fields}, hold)
}

func (p *Puller) decode(reply *Command) (Pulled, error) {
	switch reply.Code {
	case 0, pullNotFound, pullNoMatch, pullOffsetMoved:
	default:
		return Pulled{}, p.Conn.refusal(reply)
	}
	next, nextErr := reply.number("nextBeginOffset")
	oldest, oldestErr := reply.number("minOffset")
	end, endErr := reply.number("maxOffset")
	moved := reply.Code == pullOffsetMoved
	if moved && reply.Remark == "OFFSET_RESET" && nextErr == nil && p.OnReset != nil {
		p.OnReset(next)
	}
	return Pulled{Records: reply.Body, Next: next, Oldest: oldest, End: end, Moved: moved}, errors.Join(nextErr, oldestErr, endErr)
}
