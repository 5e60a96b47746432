//go:build containers

package dropins

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
)

const patience = 3 * time.Minute

// await polls until check returns nil, and fails with its last error if it never does.
func await(t *testing.T, check func() error) {
	t.Helper()
	if err := poll(t.Context(), patience, check); err != nil {
		t.Fatal(err)
	}
}

func poll(ctx context.Context, limit time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for pause := retry.New(20*time.Millisecond, 500*time.Millisecond); ; {
		if err := check(); err == nil || !pause.Wait(ctx) {
			return err
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// owners holds the member that reads each queue.
type owners []string

func (o owners) count(member string) (n int) {
	for _, owner := range o {
		if owner == member {
			n++
		}
	}
	return n
}

func (o owners) movedSince(before owners) (moved int) {
	for queue := range o {
		if o[queue] != before[queue] {
			moved++
		}
	}
	return moved
}

// A probe is one message in every queue, all with one body. probeLog records who consumed them.
type probeLog struct {
	mu      sync.Mutex
	readers map[probeKey][]string
	probes  int
}

type probeKey struct {
	probe string
	queue int
}

func (s *probeLog) newProbe() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.probes++
	return fmt.Sprint("probe-", s.probes)
}

func (s *probeLog) record(member, probe string, queue int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readers == nil {
		s.readers = map[probeKey][]string{}
	}
	if key := (probeKey{probe, queue}); !slices.Contains(s.readers[key], member) {
		s.readers[key] = append(s.readers[key], member)
	}
}

// owners fails unless exactly one member has consumed the probe from each queue.
func (s *probeLog) owners(probe string, queues int) (owners, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := make(owners, queues)
	for queue := range found {
		readers := s.readers[probeKey{probe, queue}]
		if len(readers) != 1 {
			return nil, fmt.Errorf("%s in queue %d was read by %v, want exactly one member", probe, queue, readers)
		}
		found[queue] = readers[0]
	}
	return found, nil
}

// survey finds each queue's one reader. A second probe follows the first, so that
// a second reader that merely lags has time to show.
func (s *probeLog) survey(ctx context.Context, limit time.Duration, queues int, send func(probe string) error) (found owners, err error) {
	first, second := s.newProbe(), s.newProbe()
	for _, probe := range []string{first, second} {
		if err := send(probe); err != nil {
			return nil, err
		}
		if err := poll(ctx, limit, func() (err error) { found, err = s.owners(probe, queues); return err }); err != nil {
			return nil, err
		}
	}
	earlier, err := s.owners(first, queues)
	if err == nil && !slices.Equal(earlier, found) {
		err = fmt.Errorf("owners changed from %v to %v", earlier, found)
	}
	return found, err
}
