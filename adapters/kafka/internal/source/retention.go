package source

import (
	"context"
	"math"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

const retentionCheckEvery = time.Minute

// retentionWatch says when the broker's clean-up reaches a key that is set aside. Such a key causes no reading while it
// fails, so no fetch would show it.
type retentionWatch struct {
	*member
	ctx   context.Context // ends with the lease
	queue driver.Queue

	mu      sync.Mutex
	from    int64 // the lowest offset that is set aside, or -1
	running bool
}

// note takes the progress that is being saved.
func (w *retentionWatch) note(p driver.Progress) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.from = -1; len(p.SetAside) > 0 {
		if w.from = p.SetAside[0].From; !w.running {
			w.running = true
			w.background.Go(w.run)
		}
	}
}

func (w *retentionWatch) run() {
	keptFor, compacted := w.tombstoneLife()
	for ok := true; ok; ok = retry.Sleep(w.ctx, retentionCheckEvery) {
		w.mu.Lock()
		from := w.from
		w.mu.Unlock()
		if from < 0 {
			continue
		}
		log := w.log.With("partition", w.queue.String(), "offset", from)
		if first, err := w.logs.offset(w.ctx, w.queue, oldest); err == nil && first > from {
			log.Error("kafka: messages of a key that is set aside were deleted before it could handle them", "oldest", first)
		} else if compacted {
			recent, err := w.logs.offset(w.ctx, w.queue, max(time.Now().UnixMilli()-keptFor, 0))
			if err == nil && (recent < 0 || recent > from) {
				log.Warn("kafka: a key that is set aside is further behind than the topic's delete.retention.ms, so it may miss its tombstone")
			}
		}
	}
}

// tombstoneLife returns the topic's delete.retention.ms. Without the right to ask, it assumes the worst.
func (w *retentionWatch) tombstoneLife() (milliseconds int64, compacted bool) {
	const policy, life = "cleanup.policy", "delete.retention.ms"
	milliseconds, compacted = (24 * time.Hour).Milliseconds(), true
	req := kmsg.DescribeConfigsRequest{Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: w.queue.Topic, ConfigNames: []string{policy, life}},
	}}
	resp, err := req.RequestWith(w.ctx, w.cluster)
	if err != nil || len(resp.Resources) == 0 {
		return milliseconds, compacted
	}
	for _, config := range resp.Resources[0].Configs {
		switch {
		case config.Value == nil:
		case config.Name == policy:
			compacted = strings.Contains(*config.Value, "compact")
		case config.Name == life:
			if milliseconds, err = strconv.ParseInt(*config.Value, 10, 64); err != nil {
				milliseconds = math.MaxInt64
			}
		}
	}
	return milliseconds, compacted
}
