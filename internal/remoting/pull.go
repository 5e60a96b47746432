package remoting

import (
	"context"
	"errors"
	"fmt"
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

	// pullHold is how long the broker may hold a pull of an empty queue. It looks at held pulls every 5 s.
	pullHold, pullHoldSlack = 15 * time.Second, 5 * time.Second
	// recheckAfter is when a held pull is followed by a plain one; see Poll.
	recheckAfter = 100 * time.Millisecond
)

// ErrNotMaster says that a pull was answered by a broker that has become a slave.
var ErrNotMaster = errors.New("the broker is no longer the master")

// ErrReset says that a pull was answered with an operator's reset, which the Listener has been told.
var ErrReset = errors.New("the group's offset was reset")

// matchNothing makes a pull whose reply has no body.
var matchNothing = Filter{Tags: []string{"evenkeel-probe"}}

// Bounds says that a queue holds the offsets from Oldest up to, but not including, End.
type Bounds struct{ Oldest, End int64 }

// PullResult is the answer to a pull.
type PullResult struct {
	// Records holds the messages as they are stored; see ReadRecords.
	Records []byte
	// The pull has covered the offsets from From up to Next. If From is out of bounds, the two are equal.
	From, Next int64
	Bounds
}

// Puller reads one queue. Its methods may be called side by side, but Poll and Close only one at a time.
//
// A broker tells of an operator's reset in one reply only, whichever that is. So every reply goes past the dialer's
// Listener, also one that nobody waits for any more.
type Puller struct {
	Conn   *Conn
	Group  string
	Queue  Queue
	Filter Filter

	// held is the one pull that the broker may be holding. It cannot be withdrawn, and will be answered.
	held     *call
	heldFrom int64
}

// Poll is a long poll for up to count messages at offset. It may return the answer to an earlier Poll, which starts
// before offset and may have nothing new.
func (p *Puller) Poll(ctx context.Context, offset int64, count int) (PullResult, error) {
	if p.held == nil {
		p.held, p.heldFrom = p.start(ctx, p.Filter, offset, count, pullHold), offset
	}
	reply, err := p.held.wait(ctx, time.After(recheckAfter))
	if reply == nil && err == nil {
		// A message that is stored just as the broker decides to hold a pull does not wake it, and would wait up to 5 s.
		plain, plainErr := p.pullOne(ctx, p.Filter, offset, count)
		if plainErr != nil || len(plain.Records) > 0 || offset > plain.End {
			return plain, plainErr
		}
		reply, err = p.held.wait(ctx, nil)
	}
	p.Close()
	if err != nil {
		return PullResult{}, err
	}
	return p.decode(reply, p.heldFrom)
}

// Close stops waiting for the held pull.
func (p *Puller) Close() {
	if p.held != nil {
		p.held.end()
		p.held = nil
	}
}

// Pull sends one pull for each count, all at once, each starting where the one before should end. It does not wait for
// new messages. Through a proxy it uses only the last few counts.
func (p *Puller) Pull(ctx context.Context, offset int64, counts []int) ([]PullResult, error) {
	if p.Conn.proxied() {
		counts = counts[max(len(counts)-proxyPulls, 0):]
	}
	calls, results := make([]*call, len(counts)), make([]PullResult, len(counts))
	for i, count := range counts {
		calls[i], results[i].From = p.start(ctx, p.Filter, offset, count, 0), offset
		defer calls[i].end()
		offset += int64(count)
	}
	for i, call := range calls {
		var err error
		if results[i], err = p.await(ctx, call, results[i].From); err != nil {
			return nil, err
		}
	}
	return results, nil
}

// Bounds reads no message. It pulls near offset, since the requests made for this need a right that an ACL may not
// give to consumers.
func (p *Puller) Bounds(ctx context.Context, offset int64) (Bounds, error) {
	result, err := p.pullOne(ctx, matchNothing, offset, 1)
	return result.Bounds, err
}

// At returns the record at offset as it is stored, whatever the filter. It is zero if there is none.
func (p *Puller) At(ctx context.Context, offset int64) (record Record, _ Bounds, _ error) {
	result, err := p.pullOne(ctx, Filter{}, offset, 1)
	if err == nil && len(result.Records) > 0 {
		record, _, err = readRecord(&decoder{rest: result.Records})
	}
	return record, result.Bounds, err
}

func (p *Puller) pullOne(ctx context.Context, filter Filter, offset int64, count int) (PullResult, error) {
	call := p.start(ctx, filter, offset, count, 0)
	defer call.end()
	return p.await(ctx, call, offset)
}

func (p *Puller) start(ctx context.Context, filter Filter, offset int64, count int, hold time.Duration) *call {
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
	fields["subscription"], fields["expressionType"] = filter.String(), filter.kind()
	fields["subVersion"] = "0"
	return p.Conn.startLarge(ctx, Command{Code: codePull, Fields: fields}, hold, p.reportReset)
}

func isReset(reply *Command) bool { return reply.Remark == "OFFSET_RESET" }

func (p *Puller) reportReset(reply *Command) {
	if listener := p.Conn.dialer.Listener; listener != nil && isReset(reply) {
		if offset, err := reply.number("nextBeginOffset"); err == nil {
			listener.Reset(p.Queue, offset, true)
		}
	}
}

func (p *Puller) await(ctx context.Context, call *call, from int64) (PullResult, error) {
	reply, err := call.wait(ctx, nil)
	if err != nil {
		return PullResult{}, err
	}
	return p.decode(reply, from)
}

func (p *Puller) decode(reply *Command, from int64) (PullResult, error) {
	refusal := p.Conn.refusal
	switch reply.Code {
	case 0, pullNotFound, pullOffsetMoved:
	case pullNoMatch:
		if reply.Remark == "OFFSET_OVERFLOW_ONE" { // a slave does not hold a pull, but sends it to the master
			return PullResult{}, ErrNotMaster
		}
	default:
		if RefusedWith(refusal(reply), SystemBusy, "REJECTREQUEST") {
			return PullResult{}, fmt.Errorf("%w, or acts as one without slaveReadEnable: %w", ErrNotMaster, refusal(reply))
		}
		return PullResult{}, refusal(reply)
	}
	if isReset(reply) {
		return PullResult{}, ErrReset
	}
	next, nextErr := reply.number("nextBeginOffset")
	oldest, oldestErr := reply.number("minOffset")
	end, endErr := reply.number("maxOffset")
	if from < oldest || from > end {
		next = from
	}
	return PullResult{Records: reply.Body, From: from, Next: next, Bounds: Bounds{oldest, end}}, errors.Join(nextErr, oldestErr, endErr)
}
