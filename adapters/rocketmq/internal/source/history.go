package source

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

var errReplaced = errors.New("the queue no longer holds what was read from it")

// maxCheckpoints bounds a history, whose checkpoints thin out with age.
const maxCheckpoints = 48

// checkpoint is a message that was read.
type checkpoint struct {
	offset      int64
	fingerprint remoting.Fingerprint
}

// history lets a member tell whether a queue is still the one that it has read. An offset alone cannot: a topic that
// is made anew, or a log that has lost its tail, gives the same offsets to other messages. A history outlasts
// connections and claims, until the queue is handed over cleanly.
type history struct {
	// owned says that the member has served the queue, and has not seen it assigned to another since.
	owned atomic.Bool

	mu          sync.Mutex
	checkpoints []checkpoint // by offset
	// readTo is how far the queue was read. Beyond the last checkpoint the filter matched nothing.
	readTo int64
}

func (h *history) last() (_ checkpoint, found bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.checkpoints) == 0 {
		return checkpoint{offset: -1}, false
	}
	return h.checkpoints[len(h.checkpoints)-1], true
}

// add records that the queue was read up to an offset, with newest as the last message on the way, if there was one.
func (h *history) add(newest checkpoint, readTo int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.readTo = max(h.readTo, readTo)
	if n := len(h.checkpoints); newest.fingerprint == (remoting.Fingerprint{}) || n > 0 && newest.offset <= h.checkpoints[n-1].offset {
		return
	}
	if h.checkpoints = append(h.checkpoints, newest); len(h.checkpoints) <= maxCheckpoints {
		return
	}
	// Drop the one that leaves the smallest gap for its age, so that going back never replays many times what was lost.
	cost := func(i int) float64 {
		return float64(h.checkpoints[i+1].offset-h.checkpoints[i-1].offset) / float64(newest.offset-h.checkpoints[i].offset)
	}
	drop := 1
	for i := 2; i < maxCheckpoints; i++ {
		if cost(i) < cost(drop) {
			drop = i
		}
	}
	h.checkpoints = slices.Delete(h.checkpoints, drop, drop+1)
}

func (h *history) forgetFrom(offset int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.checkpoints = slices.DeleteFunc(h.checkpoints, func(c checkpoint) bool { return c.offset >= offset })
	h.readTo = min(h.readTo, offset)
}

func (h *history) clear() { h.forgetFrom(0) }

// rescanFrom goes back over what the filter passed over after the last checkpoint, since a change there would not show.
// If the queue is the same, nothing there matches.
func (h *history) rescanFrom(saved int64) int64 {
	last, found := h.last()
	h.mu.Lock()
	defer h.mu.Unlock()
	if found && saved <= h.readTo {
		return min(saved, last.offset+1)
	}
	return saved
}

// checkpointBefore makes the message before offset the last checkpoint.
func (h *history) checkpointBefore(ctx context.Context, puller *remoting.Puller, offset int64) error {
	h.forgetFrom(offset)
	if last, _ := h.last(); last.offset == offset-1 {
		return nil
	}
	record, _, err := puller.At(ctx, offset-1)
	if err == nil {
		h.add(checkpoint{offset - 1, record.Fingerprint}, offset)
	}
	return err
}

// stillStored reports whether the queue still has the message. One that retention has removed counts as the same.
func (c checkpoint) stillStored(ctx context.Context, puller *remoting.Puller) (bool, error) {
	record, bounds, err := puller.At(ctx, c.offset)
	removed := record.Fingerprint == remoting.Fingerprint{} && c.offset < bounds.End
	return record.Fingerprint == c.fingerprint || removed, err
}

// verify returns errReplaced if the last checkpoint does not hold.
func (h *history) verify(ctx context.Context, puller *remoting.Puller) error {
	last, found := h.last()
	if !found {
		return nil
	}
	same, err := last.stillStored(ctx, puller)
	if err == nil && !same {
		return errReplaced
	}
	return err
}

// mismatch says why a saved offset cannot be used, and up to where the queue is unchanged. An empty cause means that
// it can.
type mismatch struct {
	cause    string
	sameUpTo int64
}

// compare finds up to where the queue is known to be the same. For an offset past the end the broker suggests the end,
// which would skip whatever was stored since.
func (h *history) compare(ctx context.Context, puller *remoting.Puller, saved int64) (mismatch, error) {
	h.mu.Lock()
	checkpoints, readTo := slices.Clone(h.checkpoints), h.readTo
	h.mu.Unlock()
	bounds, err := puller.Bounds(ctx, saved)
	if err != nil {
		return mismatch{}, err
	}
	v := mismatch{sameUpTo: bounds.Oldest}
	if max(saved, readTo) > bounds.End {
		v.cause = "the offset is past the end of the queue"
	}
	for _, c := range slices.Backward(checkpoints) {
		same, err := c.stillStored(ctx, puller)
		if err != nil {
			return mismatch{}, err
		}
		if same {
			v.sameUpTo = c.offset + 1
			break
		}
		if v.cause == "" {
			v.cause = errReplaced.Error()
		}
	}
	return v, nil
}
