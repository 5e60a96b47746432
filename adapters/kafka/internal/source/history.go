package source

import (
	"slices"

	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
)

// keptEpochs bounds a history. Only a truncation past that many leaders costs more replay than it must.
const keptEpochs = 8

// history says which leaders wrote the offsets that have been read. After an unclean election the same offsets can hold
// other messages, and only the epochs show it. Its slice is never changed in place.
type history struct {
	epochs []commitmeta.Epoch
	end    int64
}

func historyOf(c commitmeta.Commit) history { return history{c.Epochs, c.ReadTo} }

// at returns the offset's epoch, or -1.
func (h history) at(offset int64) int32 {
	for _, epoch := range slices.Backward(h.epochs) {
		if epoch.From <= offset && offset < h.end {
			return epoch.Number
		}
	}
	return -1
}

// observe adds that a batch of the epoch ends before end, and follows the offset from with nothing in between. It
// reports false if the history says otherwise.
func (h *history) observe(epoch int32, from, end int64) bool {
	if end <= h.end {
		known := h.at(end - 1)
		return known == epoch || known < 0
	}
	last := h.at(h.end - 1)
	switch {
	case epoch < 0:
		h.epochs = nil
	case epoch < last || from > h.end || last < 0:
		h.epochs = []commitmeta.Epoch{{Number: epoch, From: from}}
	case epoch > last:
		// A gap counts as the later epoch's: a position in it then passes the broker's check.
		h.epochs = append(slices.Clone(h.epochs[max(len(h.epochs)+1-keptEpochs, 0):]), commitmeta.Epoch{Number: epoch, From: h.end})
	}
	h.end = end
	return true
}

// agreesUpTo returns the offset below which the log still holds what was read: the end of the last epoch that both
// have. It is negative if the two parted before the history begins.
func (h history) agreesUpTo(endInLog func(epoch int32) (epochEnd, error)) (int64, error) {
	end := h.end
	for _, epoch := range slices.Backward(h.epochs) {
		answer, err := endInLog(epoch.Number)
		if err != nil || answer.epoch == epoch.Number || answer.offset < 0 {
			return min(answer.offset, end), err
		}
		end = epoch.From
	}
	return -1, nil
}

// truncate takes back what the commit says of the offsets from end on.
func truncate(c commitmeta.Commit, end int64) commitmeta.Commit {
	c.Next, c.ReadTo = min(c.Next, end), min(c.ReadTo, end)
	c.Epochs = slices.DeleteFunc(slices.Clone(c.Epochs), func(e commitmeta.Epoch) bool { return e.From >= end })
	c.SetAside = slices.DeleteFunc(slices.Clone(c.SetAside), func(key commitmeta.SetAside) bool { return key.From >= end })
	c.Done = slices.DeleteFunc(slices.Clone(c.Done), func(span commitmeta.Span) bool { return span.From >= end })
	if n := len(c.Done); n > 0 {
		c.Done[n-1].To = min(c.Done[n-1].To, end)
	}
	return c
}
