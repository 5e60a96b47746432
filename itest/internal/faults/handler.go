//go:build unix

package faults

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// hotKey gets messages only while it is stuck or busy.
const hotKey = "hot"

type keyState int32

const (
	normal keyState = iota
	stuck
	busy
)

var errOnPurpose = errors.New("failing on purpose")

// luck returns a number below 1,000.
func (c *child) luck() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.random.IntN(1000)
}

// mayFail fails or panics, a little more than once in a hundred, while the consumer is failing.
func (c *child) mayFail() error {
	switch luck := c.luck(); {
	case !c.failing.Load():
	case luck < 10:
		return errOnPurpose
	case luck < 15:
		panic(errOnPurpose)
	}
	return nil
}

func (c *child) handle(_ context.Context, msg orderly.Message) error {
	return c.recorded(msg, func() error {
		c.takeTime(isHot(msg))
		return errors.Join(c.failIfStuck(msg), c.mayFail())
	})
}

// handleBatch fails either as a whole, before it has done anything, or at one message.
func (c *child) handleBatch(_ context.Context, msgs []orderly.Message) error {
	if len(msgs) > 1 {
		c.batched.Do(func() { c.note(gotBatch) })
	}
	for i, msg := range msgs {
		err := c.recorded(msg, func() error {
			if i == 0 {
				c.takeTime(slices.ContainsFunc(msgs, isHot))
				return errors.Join(c.failIfStuck(msg), c.mayFail())
			}
			if c.failing.Load() && c.luck() < 15 {
				return errOnPurpose
			}
			return c.failIfStuck(msg)
		})
		if err != nil && i == 0 {
			return err
		} else if err != nil {
			return &orderly.BatchError{Index: i, Err: err}
		}
	}
	return nil
}

func isHot(msg orderly.Message) bool { return string(msg.Key) == hotKey }

func (c *child) takeTime(hot bool) {
	time.Sleep(time.Duration(c.linger.Swap(0)))
	if hot && keyState(c.hotKey.Load()) == busy {
		time.Sleep(time.Second)
	} else if !hot && c.luck() < 10 {
		time.Sleep(20 * time.Millisecond)
	}
}

func (c *child) failIfStuck(msg orderly.Message) error {
	if isHot(msg) && keyState(c.hotKey.Load()) == stuck {
		return errOnPurpose
	}
	return nil
}

// recorded writes the start and the end of the work to the journal.
func (c *child) recorded(msg orderly.Message, work func() error) error {
	c.record(ordercheck.Began, msg)
	result := ordercheck.Failed // A panic leaves it so.
	defer func() { c.record(result, msg) }()
	err := work()
	if err == nil {
		result = ordercheck.Succeeded
	}
	return err
}

func (c *child) record(step ordercheck.Step, msg orderly.Message) {
	c.write(ordercheck.Event{Step: step, Key: string(msg.Key), Seq: ordercheck.Seq(msg.Value)})
}
