//go:build containers

package kafka_test

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"

	"github.com/evenkeel/evenkeel/adapters/kafka"
	"github.com/evenkeel/evenkeel/itest"
	"github.com/evenkeel/evenkeel/itest/ordercheck"
	"github.com/evenkeel/evenkeel/orderly"
)

// These tests show that no key holds up another, with the default ConsumerConfig.

var fullSize = flag.Bool("full-size", false, "run the TestNoKeyWaits tests at their full sizes, one at a time, and measure memory")

// keyedTopic is a topic of numbered messages, with a group of the same name. Keys that start with "hot" are the ones
// that fail or are slow.
type keyedTopic struct {
	*testing.T
	name     string
	producer *orderly.Producer
	check    ordercheck.Checker
	hot      uint64 // messages of such keys that were sent
	// hotCalls counts the calls that failed or were slow. None is once fixed is set.
	hotCalls atomic.Int64
	fixed    atomic.Bool
	monitor  orderly.Monitor
}

func newKeyedTopic(t *testing.T, partitions int) *keyedTopic {
	if !*fullSize {
		t.Parallel()
	}
	k := &keyedTopic{T: t, name: t.Name() + strconv.FormatInt(time.Now().UnixNano(), 36)}
	k.must(cluster.CreateTopic(t.Context(), itest.KafkaTopic{Name: k.name, Partitions: partitions}))
	sink, err := kafka.NewSink(kafka.SinkConfig{Brokers: cluster.Addrs()})
	k.must(err)
	k.producer, err = orderly.NewProducer(sink, orderly.ProducerConfig{})
	k.must(err)
	t.Cleanup(func() { k.must(errors.Join(k.producer.Close(context.Background()), sink.Close())) })
	return k
}

func (k *keyedTopic) must(err error) {
	if err != nil {
		k.Helper()
		k.Fatal(err)
	}
}

func sized(quick, full int) int {
	if *fullSize {
		return full
	}
	return quick
}

func isHot(key []byte) bool { return strings.HasPrefix(string(key), "hot") }

func (k *keyedTopic) fill(messages int, pick func() string) {
	for range messages {
		key := []byte(pick())
		if isHot(key) {
			k.hot++
		}
		k.must(k.producer.SendAsync(k.Context(), orderly.Message{Topic: k.name, Key: key, Value: ordercheck.Stamp(k.check.Next(key), 100)}, nil))
	}
	k.must(k.producer.Flush(k.Context()))
}

// hotKeys picks among 10,000 keys, of which so many are hot. One more hot key has the given share.
func hotKeys(share float64, more int) func() string {
	random := rand.New(rand.NewPCG(1, 2))
	return func() string {
		switch n := random.IntN(10_000); {
		case random.Float64() < share:
			return "hot"
		case n < more:
			return "hot-" + strconv.Itoa(n)
		default:
			return strconv.Itoa(n)
		}
	}
}

var errHotKey = errors.New("failing on purpose")

func failHot() error { return errHotKey }

func consumeKeyed(ctx context.Context, broker, topic, clientID string, monitor *orderly.Monitor, handle orderly.Handler) error {
	source, err := kafka.NewSource(kafka.SourceConfig{
		Brokers: []string{broker}, Group: topic, Topics: []string{topic}, ClientID: clientID, SessionTimeout: trialTimeout,
	})
	if err != nil {
		return err
	}
	return errors.Join(orderly.Consume(ctx, source, handle, orderly.ConsumerConfig{Monitor: monitor, Logger: slog.New(slog.DiscardHandler)}), source.Close())
}

// join starts a member. It calls handleHot for hot keys until they are fixed, and otherwise work, if that is set.
func (k *keyedTopic) join(handleHot func() error, work func(msg orderly.Message, stop func())) (stop func()) {
	ctx, cancel := context.WithCancel(k.Context())
	result := make(chan error, 1)
	go func() {
		result <- consumeKeyed(ctx, cluster.Addrs()[0], k.name, "", &k.monitor, func(_ context.Context, msg orderly.Message) (err error) {
			call := k.check.Begin(0, msg.Key, ordercheck.Seq(msg.Value))
			if isHot(msg.Key) && !k.fixed.Load() {
				k.hotCalls.Add(1)
				err = handleHot()
			} else if work != nil {
				work(msg, cancel)
			}
			call.End(err == nil)
			return err
		})
	}()
	stop = sync.OnceFunc(func() { cancel(); k.must(<-result) })
	k.Cleanup(stop)
	return stop
}

// await also checks all the while that the consumer holds no more than about its buffer.
func (k *keyedTopic) await(what string, done func() bool) {
	k.Helper()
	for deadline := time.Now().Add(3 * time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		held := 0
		for _, q := range k.monitor.Snapshot() {
			held += q.Buffered
		}
		if held > 2*4096 || time.Now().After(deadline) {
			k.Fatalf("waiting for %s, with %d messages held: %v", what, held, k.check.Report())
		}
	}
}

func (k *keyedTopic) awaitAllBut(n uint64) {
	k.Helper()
	k.await(fmt.Sprint("all but ", n, " messages"), func() bool {
		handled, sent := k.check.Progress()
		return sent-handled <= n
	})
}

// catchUp fixes the hot keys, and expects every message to have been handled once and in order.
func (k *keyedTopic) catchUp(stop func()) {
	k.Helper()
	if k.fixed.Store(true); k.hotCalls.Load() == 0 {
		k.Error("no hot key was tried")
	}
	k.awaitAllBut(0)
	stop()
	k.must(k.check.Report().Err())
}

func TestNoKeyWaitsForTwentyThatFail(t *testing.T) {
	k, messages := newKeyedTopic(t, 1), sized(120_000, 600_000)
	k.fill(messages, hotKeys(0.07, 19))
	var handled atomic.Int64
	var heaps sync.Map // by tenth of the way
	work := func(_ orderly.Message, stop func()) {
		n := int(handled.Add(1))
		if *fullSize && n%(messages/10) == 0 {
			heaps.Store(n/(messages/10), float64(liveHeap())/(1<<20))
		}
		if n == messages/2 {
			stop()
		}
	}
	stop := k.join(failHot, work)
	k.await("half of the messages", func() bool { return int(handled.Load()) >= messages/2 })
	stop()
	stop = k.join(failHot, work)
	k.awaitAllBut(k.hot)
	if *fullSize {
		var sizes []float64
		for tenth := 1; tenth <= 9; tenth++ {
			size, _ := heaps.Load(tenth)
			sizes = append(sizes, size.(float64))
		}
		t.Logf("%d messages passed %d of failing keys; live MiB by tenth: %.0f", handled.Load(), k.hot, sizes)
		if sizes[8] > max(sizes[0], sizes[1], sizes[2])+12 {
			t.Error("memory grew")
		}
	}
	k.catchUp(stop)
}

func TestNoKeyWaitsForOneOfFive(t *testing.T) {
	k, turn := newKeyedTopic(t, 3), 0
	k.fill(10_000, func() string { turn++; return []string{"hot", "a", "b", "c", "d"}[turn%5] })
	stop := k.join(failHot, nil)
	k.awaitAllBut(2000)
	k.await("the failing key to be tried", func() bool { return k.hotCalls.Load() > 0 })
	k.catchUp(stop)
}

// The busy key is so slow that it cannot keep up on any machine. BenchmarkBusyKey, in itest/bench/engine, has the speed.
func TestNoKeyWaitsForABusyOne(t *testing.T) {
	k, messages := newKeyedTopic(t, 4), sized(100_000, 300_000)
	k.fill(messages, hotKeys(0.06, 0))
	var others atomic.Uint64
	stop := k.join(func() error { time.Sleep(200 * time.Millisecond); return nil }, func(msg orderly.Message, _ func()) {
		if !isHot(msg.Key) {
			time.Sleep(time.Millisecond)
			others.Add(1)
		}
	})
	k.await("the other keys", func() bool { return others.Load() == uint64(messages)-k.hot })
	t.Logf("the other keys were done after %d of the busy key's %d messages", k.hotCalls.Load(), k.hot)
	k.catchUp(stop)
}

const doomedVariable, doomedClient = "EVENKEEL_DOOMED_CONSUMER", "doomed"

// In the process that TestNoKeyWaitsAndACrashReplaysLittle starts, this consumes and prints its count until it is killed.
func init() {
	broker, topic, found := strings.Cut(os.Getenv(doomedVariable), " ")
	if !found {
		return
	}
	var handled atomic.Int64
	go func() {
		for range time.Tick(20 * time.Millisecond) {
			fmt.Println(handled.Load()) // It ends the process if the test has gone.
		}
	}()
	log.Fatal(consumeKeyed(context.Background(), broker, topic, doomedClient, nil, func(_ context.Context, msg orderly.Message) error {
		if isHot(msg.Key) {
			return errHotKey
		}
		handled.Add(1)
		return nil
	}))
}

func (k *keyedTopic) startDoomed() (handled *atomic.Uint64, kill func()) {
	program, err := os.Executable()
	k.must(err)
	cmd := exec.CommandContext(k.Context(), program)
	counts, out := io.Pipe()
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), doomedVariable+"="+cluster.Addrs()[0]+" "+k.name), out, os.Stderr
	k.must(cmd.Start())
	handled = new(atomic.Uint64)
	go func() {
		for lines := bufio.NewScanner(counts); lines.Scan(); {
			if n, err := strconv.ParseUint(lines.Text(), 10, 64); err == nil {
				handled.Store(n)
			}
		}
	}()
	kill = sync.OnceFunc(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), out.Close() })
	k.Cleanup(kill)
	return handled, kill
}

func TestNoKeyWaitsAndACrashReplaysLittle(t *testing.T) {
	k, messages, pick := newKeyedTopic(t, 1), sized(150_000, 10_000_000), hotKeys(0.05, 0)
	k.fill(messages, pick)
	handled, kill := k.startDoomed()
	k.await("the backlog to pass the stuck key", func() bool { return handled.Load() >= uint64(messages)-k.hot })
	client, err := kgo.NewClient(kgo.SeedBrokers(cluster.Addrs()...))
	k.must(err)
	defer client.Close()
	k.await("a commit past the backlog, under traffic", func() bool {
		k.fill(20, pick)
		resp, err := (&kmsg.OffsetFetchRequest{Group: k.name}).RequestWith(t.Context(), client)
		k.must(err)
		saved := resp.Topics[0].Partitions[0]
		return commitmeta.Decode(saved.Offset, *saved.Metadata).Next >= int64(messages)+2000
	})
	kill()
	killed := time.Now()
	k.must(removeMember(t.Context(), client, k.name, doomedClient))

	var mu sync.Mutex
	replayed, oldest := 0, killed
	k.fixed.Store(true)
	stop := k.join(nil, func(msg orderly.Message, _ func()) {
		mu.Lock()
		defer mu.Unlock()
		if isHot(msg.Key) {
			if seq := ordercheck.Seq(msg.Value); seq != uint64(k.hotCalls.Add(1)) {
				t.Errorf("message %d of the stuck key came out of turn", seq)
			}
		} else if replayed++; msg.Time.Before(oldest) {
			oldest = msg.Time
		}
		if !isHot(msg.Key) && msg.Origin.Offset < int64(messages) && !t.Failed() {
			t.Errorf("offset %d came again, though it was handled long before the crash", msg.Origin.Offset)
		}
	})
	k.fill(1, func() string { return "last" })
	k.await("the stuck key to catch up", func() bool { return uint64(k.hotCalls.Load()) >= k.hot && k.check.Highest([]byte("last")) == 1 })
	stop()
	t.Logf("%d messages passed the stuck key; %d came after the crash, from its last %v", handled.Load(), replayed-1, killed.Sub(oldest).Round(time.Millisecond))
}
