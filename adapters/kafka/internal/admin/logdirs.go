package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// maxAsked bounds the brokers that are asked at once.
const maxAsked = 16

type logDir = kmsg.DescribeLogDirsResponseDir

// Sizes returns, by topic and partition, the bytes of the largest replica on a live broker.
func (c Client) Sizes(ctx context.Context) (map[string][]int64, error) {
	view, err := metadata(ctx, c)
	if err != nil {
		return nil, err
	}
	dirs, err := c.logDirs(ctx, view.Brokers, nil)
	if err != nil {
		return nil, err
	}
	sizes := make(map[string][]int64, len(view.Topics))
	for _, t := range view.Topics {
		sizes[text(t.Topic)] = make([]int64, len(t.Partitions))
	}
	for _, dir := range slices.Concat(dirs...) {
		for _, t := range dir.Topics {
			for _, p := range t.Partitions {
				if of := sizes[t.Topic]; p.Partition >= 0 && int(p.Partition) < len(of) {
					of[p.Partition] = max(of[p.Partition], p.Size)
				}
			}
		}
	}
	return sizes, nil
}

// logDirs returns each broker's working log directories, with the given topics in them or, for nil, all. If some brokers
// fail, it returns the others' directories too.
func (c Client) logDirs(ctx context.Context, brokers []kmsg.MetadataResponseBroker, topics []kmsg.DescribeLogDirsRequestTopic) ([][]logDir, error) {
	dirs := make([][]logDir, len(brokers))
	var asking errgroup.Group
	asking.SetLimit(maxAsked)
	for i, b := range brokers {
		asking.Go(func() (err error) {
			if dirs[i], err = c.logDirsOf(ctx, b.NodeID, topics); err != nil {
				return fmt.Errorf("the log directories of broker %d: %w", b.NodeID, err)
			}
			return nil
		})
	}
	return dirs, asking.Wait()
}

func (c Client) logDirsOf(ctx context.Context, id int32, topics []kmsg.DescribeLogDirsRequestTopic) ([]logDir, error) {
	resp, err := (&kmsg.DescribeLogDirsRequest{Topics: topics}).RequestWith(ctx, reader{c.Broker(id)})
	if err != nil {
		return nil, err
	}
	if err := client.Code(resp.ErrorCode); err != nil {
		return nil, err
	}
	if resp.Version < 3 && len(resp.Dirs) == 0 { // these versions have no error code to refuse with
		return nil, errors.New("it lists none; reading them needs Describe on the cluster")
	}
	return slices.DeleteFunc(resp.Dirs, func(d logDir) bool { return d.ErrorCode != 0 }), nil
}

func allCordoned(dirs []logDir) bool {
	return len(dirs) > 0 && !slices.ContainsFunc(dirs, func(d logDir) bool { return !d.IsCordoned })
}
