package subscription

import (
	"context"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func (s *Subscription) fetch(ctx context.Context) (driver.Fetched, error) {
	for {
		s.mu.Lock()
		s.taken = s.window.Take(s.taken[:0], s.budget())
		s.mu.Unlock()
		if len(s.taken) > 0 {
			break
		}
		select {
		case <-s.fetchable:
		case <-ctx.Done():
			return driver.Fetched{}, ctx.Err()
		}
	}
	defer clear(s.taken)
	fetched := driver.Fetched{Messages: driver.Spare()}
	for _, a := range s.taken {
		var err error
		if a.Spooled {
			if a.Value.Delivery.Body, err = s.spool.get(a.Size); err != nil {
				// Another fetch would skip what was taken. The broker delivers it again on the next channel.
				s.lose(fmt.Errorf("reading a message from its temporary file: %w", err))
				<-ctx.Done()
				return driver.Fetched{}, ctx.Err()
			}
		}
		msg, err := s.spec.Decode(&a.Value.Delivery)
		msg.Topic, msg.Envelope = s.spec.As.Topic, a.Value
		msg.Origin = driver.Origin{Queue: s.spec.As.ID, Offset: int64(a.Tag)}
		fetched.Messages = append(fetched.Messages, msg)
		if err != nil {
			if fetched.Unreadable == nil {
				fetched.Unreadable = map[int64]error{}
			}
			fetched.Unreadable[msg.Origin.Offset] = err
		}
	}
	return fetched, nil
}

// save leaves the acks to run, which gathers them.
func (s *Subscription) save(_ context.Context, p driver.Progress) error {
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastSave = now
	if s.window.Save(p); s.window.AcksDue() {
		wake.Up(s.changed)
	}
	if s.window.HoldsBack() {
		wake.Up(s.fetchable)
	}
	return nil
}

func (s *Subscription) unread() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.window.Unread()
}

func (s *Subscription) claim(offset int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.window.Claim(uint64(offset))
}

func (s *Subscription) observe(_ int, took time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.window.HoldsBack() {
		wake.Up(s.fetchable)
		wake.Up(s.changed)
	}
	s.window.Returned(took)
}

// leaseWindow implements [driver.Window].
type leaseWindow struct {
	*Subscription
	maxHold time.Duration
}

func (w leaseWindow) MaxHold() time.Duration { return w.maxHold }

func (w leaseWindow) Size() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.window.Size()
}

func (w leaseWindow) Failed(offset int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.window.Fail(uint64(offset)) {
		wake.Up(w.changed)
	}
}
