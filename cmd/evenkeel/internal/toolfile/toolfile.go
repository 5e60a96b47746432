// Package toolfile reads the JSON of Kafka's command-line tools, with whatever the tool, its log or a shell printed around it.
package toolfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
)

// Partition names a partition.
type Partition struct {
	Topic string
	ID    int
}

// Assignment holds the replicas of some partitions.
type Assignment struct {
	Replicas map[Partition][]int
	// SkippedProposal is set if the text also held the tool's proposal.
	SkippedProposal bool
}

var (
	objectStart     = regexp.MustCompile(`\{\s*\\?["'“]|\{\s*\w+\s*:\s*[\d\[]`)
	proposalHeading = regexp.MustCompile(`(?i)proposed\s+partition`)
	currentHeading  = regexp.MustCompile(`(?i)current\s+partition`)
)

// eachObject decodes every JSON object in text, and passes it on with the text since the one before.
func eachObject[T any](text string, visit func(before string, object T) error) error {
	if strings.ContainsRune(text, 0) {
		return errors.New("it is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
	}
	for at := 0; ; {
		found := objectStart.FindStringIndex(text[at:])
		if found == nil {
			return nil
		}
		start := at + found[0]
		var object T
		decoder := json.NewDecoder(strings.NewReader(text[start:]))
		if err := decoder.Decode(&object); err != nil {
			return describe(err, text, start)
		}
		if err := visit(text[at:start], object); err != nil {
			return err
		}
		at = start + int(decoder.InputOffset())
	}
}

// describe says where the object that starts at the given offset is at fault.
func describe(err error, text string, start int) error {
	position := func(offset int64) string {
		before := text[:min(start+int(offset), len(text))]
		return fmt.Sprintf("line %d, column %d", 1+strings.Count(before, "\n"), len(before)-1-strings.LastIndexByte(before, '\n'))
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("%s: not JSON: %w", position(syntax.Offset), err)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s: %q cannot be a JSON %.40s", position(wrong.Offset), wrong.Field, wrong.Value)
	}
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the JSON that starts at %s is cut off", position(1))
	}
	return fmt.Errorf("the JSON that starts at %s: %w", position(1), err)
}

// Numbers may be in quotes, as scripts and templates leave them.
type entry struct {
	Topic     string        `json:"topic"`
	Partition json.Number   `json:"partition"`
	Replicas  []json.Number `json:"replicas"`
}

// ReadAssignment reads the JSON of kafka-reassign-partitions. Of the two parts that --generate prints, it takes the
// current assignment. It joins any other run of documents, or of bare partitions as jq prints them.
func ReadAssignment(text string) (Assignment, error) {
	type document struct {
		entry
		Version    json.Number     `json:"version"`
		Partitions []entry         `json:"partitions"`
		Topics     json.RawMessage `json:"topics"`
	}
	a := Assignment{Replicas: map[Partition][]int{}}
	var proposed []entry
	missing := errors.New(`it holds no reassignment JSON, which looks like {"version":1,"partitions":[{"topic":"a","partition":0,"replicas":[1,2]}]}`)
	inProposal := false
	err := eachObject(text, func(before string, d document) error {
		inProposal = proposalHeading.MatchString(before) || inProposal && !currentHeading.MatchString(before)
		switch version, _ := parseID(cmp.Or(d.Version, "1")); {
		case d.Partitions != nil && version != 1:
			return fmt.Errorf("its version is %.20s, and only 1 is known", d.Version)
		case d.Partitions != nil:
			missing = errors.New("it lists no partitions")
		case d.Replicas != nil || d.Topic != "" && d.Partition != "":
			d.Partitions = []entry{d.entry}
		case d.Topics != nil:
			missing = errors.New("it lists topics to move, not their replicas; save what kafka-reassign-partitions --generate prints for it")
		}
		if inProposal {
			proposed = append(proposed, d.Partitions...)
			return nil
		}
		return a.add(d.Partitions)
	})
	if err == nil && len(a.Replicas) == 0 {
		err, proposed = a.add(proposed), nil
	}
	if err == nil && len(a.Replicas) == 0 {
		err = missing
	}
	a.SkippedProposal = len(proposed) > 0
	return a, err
}

func (a *Assignment) add(entries []entry) error {
	for i, e := range entries {
		topic := strings.TrimSpace(e.Topic)
		if err := client.CheckTopicName(topic); err != nil {
			return fmt.Errorf("entry %d: %w", i+1, err)
		}
		id, ok := parseID(e.Partition)
		if !ok {
			return fmt.Errorf("entry %d, of topic %s: the partition is %.20s, not a whole number from 0", i+1, topic, cmp.Or(e.Partition, "missing"))
		}
		ids, err := e.brokers()
		if known, twice := a.Replicas[Partition{topic, id}]; err == nil && twice && !slices.Equal(known, ids) {
			err = fmt.Errorf("it is listed twice, on %v and on %v", known, ids)
		}
		if err != nil {
			return fmt.Errorf("partition %d of %s: %w", id, topic, err)
		}
		a.Replicas[Partition{topic, id}] = ids
	}
	return nil
}

// maxReplicas is the largest replication factor that Kafka can express.
const maxReplicas = 1<<15 - 1

func (e entry) brokers() ([]int, error) {
	if len(e.Replicas) == 0 || len(e.Replicas) > maxReplicas {
		return nil, fmt.Errorf("it has %d replicas", len(e.Replicas))
	}
	ids := make([]int, len(e.Replicas))
	for i, text := range e.Replicas {
		id, ok := parseID(text)
		if !ok {
			return nil, fmt.Errorf("%.20s is not a broker id", cmp.Or(text, "null"))
		}
		if slices.Contains(ids[:i], id) {
			return nil, fmt.Errorf("it names broker %d twice", id)
		}
		ids[i] = id
	}
	return ids, nil
}

// parseID also takes 3.0, which is how a data frame writes 3.
func parseID(n json.Number) (int, bool) {
	id, err := strconv.ParseUint(strings.TrimSuffix(string(n), ".0"), 10, 31)
	return int(id), err == nil
}

// ReadSizes reads what kafka-log-dirs --describe prints, and returns the bytes of each partition's largest replica.
func ReadSizes(text string) (map[Partition]int64, error) {
	type document struct {
		Brokers []struct {
			LogDirs []struct {
				Partitions []struct {
					Partition string      `json:"partition"`
					Size      json.Number `json:"size"`
				} `json:"partitions"`
			} `json:"logDirs"`
		} `json:"brokers"`
	}
	sizes := map[Partition]int64{}
	err := eachObject(text, func(_ string, d document) error {
		for _, broker := range d.Brokers {
			for _, dir := range broker.LogDirs {
				for _, p := range dir.Partitions {
					name := strings.TrimSpace(p.Partition)
					dash := strings.LastIndexByte(name, '-')
					id, ok := parseID(json.Number(name[dash+1:]))
					if !ok || dash < 1 {
						return fmt.Errorf("%.300q is not a topic, a dash and a partition", name)
					}
					// Up to a pebibyte, so that no cluster's sum overflows.
					size, err := strconv.ParseUint(strings.TrimSuffix(string(p.Size), ".0"), 10, 50)
					if err != nil {
						return fmt.Errorf("the size of %.300q is %.30s, not a number of bytes", name, cmp.Or(p.Size, "missing"))
					}
					key := Partition{name[:dash], id}
					sizes[key] = max(sizes[key], int64(size))
				}
			}
		}
		return nil
	})
	if err == nil && len(sizes) == 0 {
		err = errors.New("it holds no sizes; save what kafka-log-dirs --describe prints")
	}
	return sizes, err
}
