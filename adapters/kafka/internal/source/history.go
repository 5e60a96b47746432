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

// agreesUpTo takes the log's answer about the history's last epoch, and returns the offset below which the log still
// holds what was read. It is negative if the two parted before the history begins.
func (h history) agreesUpTo(log epochEnd) int64 {
	switch later := slices.IndexFunc(h.epochs, func(e commitmeta.Epoch) bool { return e.Number > log.epoch }); later {
	case -1:
		return min(log.offset, h.end)
	case 0:
		return -1
	default:
		return min(log.offset, h.epochs[later].From)
	}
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
