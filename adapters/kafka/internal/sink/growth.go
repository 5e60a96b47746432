package sink

import (
	"context"
	"fmt"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Written returns the sum of the end offsets of the partitions that [Sink.Queues] last found.
func (s *Sink) Written(ctx context.Context, topic string) (sum int64, err error) {
	ends, err := s.metadata.Offsets(ctx, topic, client.Newest)
	if err != nil {
		return 0, fmt.Errorf("kafka: %w", err)
	}
	for _, end := range ends {
		sum += end
	}
	return sum, nil
}
