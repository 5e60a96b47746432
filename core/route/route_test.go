package route_test

import (
	"encoding/json"
	"errors"
	"math"
	"math/big"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/evenkeel/evenkeel/core/route"
)

var selectors = map[string]route.Selector{
	"Modulo":        route.Modulo,
	"Single":        route.Single,
	"JavaHash":      route.JavaHash,
	"Murmur2":       route.Murmur2,
	"KafkaGoFNV":    route.KafkaGoFNV,
	"RocketMQGoFNV": route.RocketMQGoFNV,
	"CRC32":         route.CRC32,
	"Jump":          route.Jump,
}

func expect(t *testing.T, name, key string, queues, want int) {
	t.Helper()
	if got, err := selectors[name]([]byte(key), queues); err != nil || got != want {
		t.Fatalf("%s(%q, %d) = %d, %v; want %d", name, key, queues, got, err, want)
	}
}

func TestJavaVectors(t *testing.T) {
	for name, file := range map[string]string{"Murmur2": "kafka-murmur2", "JavaHash": "rocketmq-select"} {
		data, err := os.ReadFile("testdata/" + file + ".jsonl")
		if err != nil {
			t.Fatal(err)
		}
		cases := 0
		for line := range strings.Lines(string(data)) {
			var vector struct {
				Key     string
				N, Want int
			}
			if err := json.Unmarshal([]byte(line), &vector); err != nil {
				t.Fatal(err)
			}
			expect(t, name, vector.Key, vector.N, vector.Want)
			cases++
		}
		if cases != 200 {
			t.Errorf("%s holds %d cases, want 200", file, cases)
		}
	}
}

func TestJavaHashEdges(t *testing.T) {
	expect(t, "JavaHash", "polygenelubricants", 7, 2) // hashes to MinInt32
	expect(t, "JavaHash", "\U0001F600", math.MaxInt32, 0xD83D*31+0xDE00)
	expect(t, "JavaHash", "\xff", math.MaxInt32, 0xFFFD)
}

// The check values of FNV-1a and CRC-32 pin these results whatever the clients do later.
func TestGoldenResults(t *testing.T) {
	const queues = 1_000_003
	expect(t, "RocketMQGoFNV", "foobar", queues, 0xbf9cf968%queues)
	expect(t, "RocketMQGoFNV", "", queues, 0x811c9dc5%queues)
	expect(t, "KafkaGoFNV", "foobar", queues, (1<<32-0xbf9cf968)%queues)
	expect(t, "CRC32", "123456789", queues, 0xcbf43926%queues)
	// The paper's floating-point steps give these, from XXH64's check values 0xef46db3751d8e999 and 0x44bc2cf5ad770999.
	expect(t, "Jump", "", queues, 912092)
	expect(t, "Jump", "abc", queues, 304895)
	expect(t, "Jump", "abc", 12, 6)
	expect(t, "Single", "anything", queues, 0)
}

func TestJumpMovesOnlyWhatItMust(t *testing.T) {
	const keys = 24_000
	for _, sizes := range [][2]int{{1, 2}, {4, 6}, {12, 13}, {12, 24}} {
		before, after := sizes[0], sizes[1]
		counts := make([]float64, after)
		for i := range keys {
			key := []byte(strconv.Itoa(i))
			from, _ := route.Jump(key, before)
			to, _ := route.Jump(key, after)
			if to != from && to < before {
				t.Fatalf("from %d queues to %d, key %s moves between the old queues %d and %d", before, after, key, from, to)
			}
			counts[to]++
		}
		for queue, count := range counts {
			if fair := float64(keys / after); math.Abs(count-fair) > 4*math.Sqrt(fair) {
				t.Errorf("queue %d of %d has %v keys, want about %v", queue, after, count, fair)
			}
		}
	}
	if queue, err := route.Jump([]byte("foobar"), math.MaxInt); queue < 0 || err != nil {
		t.Errorf("with the most queues: %d, %v", queue, err)
	}
}

func TestMatchesClients(t *testing.T) {
	const most = 300
	partitions := make([]int, most)
	queues := make([]*primitive.MessageQueue, most)
	for i := range most {
		partitions[i], queues[i] = i, &primitive.MessageQueue{QueueId: i}
	}
	balancers := map[string]kafkago.Balancer{
		"Murmur2":    kafkago.Murmur2Balancer{Consistent: true},
		"KafkaGoFNV": &kafkago.Hash{},
		"CRC32":      kafkago.CRC32Balancer{Consistent: true},
	}
	franz := kgo.StickyKeyPartitioner(nil).ForTopic("orders")
	rocket := producer.NewHashQueueSelector()

	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	for range 5000 {
		key, n := make([]byte, random.IntN(40)), 1+random.IntN(most)
		_, _ = source.Read(key)
		for name, balancer := range balancers {
			expect(t, name, string(key), n, balancer.Balance(kafkago.Message{Key: key}, partitions[:n]...))
		}
		expect(t, "Murmur2", string(key), n, franz.Partition(&kgo.Record{Key: key}, n))
		if len(key) > 0 && math.MaxInt > math.MaxInt32 {
			message := primitive.NewMessage("orders", nil).WithShardingKey(string(key))
			expect(t, "RocketMQGoFNV", string(key), n, rocket.Select(message, queues[:n], "").QueueId)
		}
	}
}

func TestModuloMatchesBigIntegers(t *testing.T) {
	keys := []string{"0", "007", "18446744073709551609", "18446744073709551615", "18446744073709551616", strings.Repeat("9", 5000)}
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		key := make([]byte, 1+random.IntN(70))
		for i := range key {
			key[i] = '0' + byte(random.IntN(10))
		}
		keys = append(keys, string(key))
	}
	for _, key := range keys {
		number, _ := new(big.Int).SetString(key, 10)
		for _, n := range []int{1, 4, 7, 1 + random.IntN(math.MaxInt), math.MaxInt} {
			expect(t, "Modulo", key, n, int(new(big.Int).Mod(number, big.NewInt(int64(n))).Int64()))
		}
	}
}

func TestModuloRefusesOtherKeys(t *testing.T) {
	for key, cause := range map[string]string{
		"": "empty", "-1": `"-"`, "+1": `"+"`, "12 ": `" "`, "1.0": `"."`, "0x1": `"x"`, "1:": `":"`, "/": `"/"`, "１": `"\xef"`,
		strings.Repeat("1", 1<<20) + "\n": `"\n"`,
	} {
		_, err := route.Modulo([]byte(key), 4)
		if !errors.Is(err, route.ErrKey) || !strings.HasSuffix(err.Error(), cause) || len(err.Error()) > 200 {
			t.Errorf("Modulo(%.20q) = %.300v; want a short ErrKey that ends in %s", key, err, cause)
		}
	}
}

func TestQueueCountBelowOne(t *testing.T) {
	for name, selector := range selectors {
		for _, n := range []int{0, -1, math.MinInt} {
			if _, err := selector([]byte("1"), n); !errors.Is(err, route.ErrNoQueues) {
				t.Errorf("%s with %d queues: %v", name, n, err)
			}
		}
	}
}

func TestSelectChecksTheAnswer(t *testing.T) {
	for answer, valid := range map[int]bool{-1: false, 0: true, 3: true, 4: false} {
		fixed := route.Selector(func([]byte, int) (int, error) { return answer, nil })
		if got, err := fixed.Select(nil, 4); (err == nil) != valid || valid && got != answer {
			t.Errorf("answer %d of 4 queues: got %d, %v", answer, got, err)
		}
		if _, err := fixed.Select(nil, 0); !errors.Is(err, route.ErrNoQueues) {
			t.Errorf("no queues: %v", err)
		}
	}
	if _, err := route.Selector(nil).Select(nil, 4); err == nil {
		t.Error("a nil selector was accepted")
	}
}

func TestNoAllocations(t *testing.T) {
	key := []byte(strings.Repeat("1234567890", 20))
	for name, selector := range selectors {
		if n := testing.AllocsPerRun(100, func() { _, _ = selector.Select(key, 12) }); n != 0 {
			t.Errorf("%s allocates %v times", name, n)
		}
	}
}

func BenchmarkSelectors(b *testing.B) {
	key := []byte("1234567890123456")
	for name, selector := range selectors {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, _ = selector(key, 12)
			}
		})
	}
}
