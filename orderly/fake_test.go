package orderly_test

import (
	"bytes"
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeSource is a broker in memory, for virtual time. Its one member takes all the queues again after each handover.
type fakeSource struct {
	// Set these before Consume starts.
	keepsDone bool // like Kafka; otherwise only Next is stored, like RocketMQ
	perFetch  int
	tune      func(*driver.Lease) // changes each lease before it is served

	mu            sync.Mutex
	queues        [][]orderly.Message
	saved         []driver.Progress
	fetched       int
	leases        int
	saveErr       error
	grown         chan struct{}
	revoked, lost chan struct{}
}

func newFakeSource(queues int) *fakeSource {
	return &fakeSource{
		queues: make([][]orderly.Message, queues), saved: make([]driver.Progress, queues), grown: make(chan struct{}),
		perFetch: 8,
	}
}

// put appends one message per key. Each one's value is its offset.
func (s *fakeSource) put(queue int, keys ...string) {
	for _, key := range keys {
		s.putMessage(queue, orderly.Message{Key: []byte(key)})
	}
}

func (s *fakeSource) putMessage(queue int, msg orderly.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	offset := len(s.queues[queue])
	msg.Topic, msg.Origin = "t", orderly.Origin{Queue: queue, Offset: int64(offset)}
	if msg.Value == nil {
		msg.Value = []byte(strconv.Itoa(offset))
	}
	s.queues[queue] = append(s.queues[queue], msg)
	close(s.grown)
	s.grown = make(chan struct{})
}

// locked runs f under the source's lock.
func (s *fakeSource) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *fakeSource) progress(queue int) (p driver.Progress) {
	s.locked(func() { p = s.saved[queue] })
	return p
}

func (s *fakeSource) revoke() { s.locked(func() { closeOnce(s.revoked) }) }
func (s *fakeSource) lose()   { s.locked(func() { closeOnce(s.lost) }) }

func closeOnce(ch chan struct{}) {
	select {
	case <-ch:
	default:
		close(ch)
	}
}

func (s *fakeSource) Run(ctx context.Context, host driver.Host) error {
	for ctx.Err() == nil {
		var serving sync.WaitGroup
		for _, lease := range s.assign() {
			serving.Go(func() { host.Serve(lease) })
		}
		serving.Wait()
	}
	return nil
}

func (s *fakeSource) assign() (leases []driver.Lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leases++
	s.revoked, s.lost = make(chan struct{}), make(chan struct{})
	for id := range s.queues {
		leases = append(leases, s.lease(id))
	}
	return leases
}

func (s *fakeSource) lease(queue int) driver.Lease {
	lease := driver.Lease{Queue: orderly.Queue{Topic: "t", ID: queue}, Saved: s.saved[queue], Revoked: s.revoked, Lost: s.lost}
	lease.Save = func(_ context.Context, p driver.Progress) error { return s.save(queue, p) }
	position := int(lease.Saved.Next)
	lease.Fetch = func(ctx context.Context) (driver.Fetched, error) {
		for {
			s.mu.Lock()
			rest, grown := s.queues[queue][position:], s.grown
			rest = rest[:min(len(rest), s.perFetch)]
			position += len(rest)
			s.fetched += len(rest)
			s.mu.Unlock()
			if len(rest) > 0 {
				return driver.Fetched{Messages: append(driver.Spare(), rest...)}, nil
			}
			select {
			case <-grown:
			case <-ctx.Done():
				return driver.Fetched{}, ctx.Err()
			}
		}
	}
	if s.keepsDone {
		lease.Fits = func(driver.Progress) bool { return true }
	}
	if s.tune != nil {
		s.tune(&lease)
	}
	return lease
}

type fakeWindow struct {
	size    int
	maxHold time.Duration
	failed  func(int64)
}

func (w fakeWindow) Size() int              { return w.size }
func (w fakeWindow) MaxHold() time.Duration { return w.maxHold }

func (w fakeWindow) Failed(offset int64) {
	if w.failed != nil {
		w.failed(offset)
	}
}

func (s *fakeSource) save(queue int, p driver.Progress) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.saveErr != nil {
		return s.saveErr
	}
	if p.Next < s.saved[queue].Next {
		panic("the saved position went back")
	}
	if !s.keepsDone {
		p.Done = nil
	}
	s.saved[queue] = p
	return nil
}

// start runs Consume until the returned function is called, which returns its result.
func start(t *testing.T, source orderly.Source, cfg orderly.ConsumerConfig, handle orderly.Handler) (stop func() error) {
	return startWith(t, orderly.Consume, source, cfg, handle)
}

func startBatches(t *testing.T, source orderly.Source, cfg orderly.ConsumerConfig, handle orderly.BatchHandler) (stop func() error) {
	return startWith(t, orderly.ConsumeBatches, source, cfg, handle)
}

func startWith[H orderly.Handler | orderly.BatchHandler](t *testing.T,
	consume func(context.Context, orderly.Source, H, orderly.ConsumerConfig) error,
	source orderly.Source, cfg orderly.ConsumerConfig, handle H,
) (stop func() error) {
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- consume(ctx, source, handle, cfg) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	t.Cleanup(func() { _ = stop() })
	synctest.Wait()
	return stop
}

// deadLetters records each dead letter as "dead:" and its value.
func deadLetters(tr *trace) func(context.Context, orderly.Message, error) error {
	return func(_ context.Context, m orderly.Message, _ error) error {
		tr.add("dead:" + string(m.Value))
		return nil
	}
}

// pass lets virtual time go by, and everything that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// trace records events from many goroutines.
type trace struct {
	mu     sync.Mutex
	events []string
}

func (tr *trace) add(event string) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.events = append(tr.events, event)
}

// note records a message as its key and value, such as "a0".
func (tr *trace) note(msg orderly.Message) { tr.add(string(msg.Key) + string(msg.Value)) }

func (tr *trace) all() []string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return slices.Clone(tr.events)
}

func (tr *trace) String() string { return strings.Join(tr.all(), " ") }

func (tr *trace) sorted() string { return strings.Join(slices.Sorted(slices.Values(tr.all())), " ") }

// logBook keeps what is logged.
type logBook struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBook) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *logBook) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from %q", part, text)
		}
	}
}

func numbered(prefix string, n int) []string {
	keys := make([]string, n)
	for i := range keys {
		keys[i] = prefix + strconv.Itoa(i)
	}
	return keys
}
