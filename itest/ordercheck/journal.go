package ordercheck

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"
)

// Step is what an [Event] reports.
type Step rune

const (
	// Began is [Checker.Begin].
	Began Step = 'B'
	// Succeeded is [Call.End] with true.
	Succeeded Step = 'S'
	// Failed is [Call.End] with false.
	Failed Step = 'F'
	// Died is [Checker.Gone]. Whoever saw the process die records it; the event has no Key or Seq.
	Died Step = 'D'
)

// Event is one report to a [Checker], in a form that can be recorded.
type Event struct {
	Step  Step
	Owner int
	Key   string
	Seq   uint64
	// Time is for the reader. The order of events is the order in which they are applied.
	Time time.Time
}

// Apply makes the report that the event stands for.
func (c *Checker) Apply(e Event) {
	switch e.Step {
	case Began:
		c.Begin(e.Owner, []byte(e.Key), e.Seq)
	case Succeeded, Failed:
		s, h := c.lock([]byte(e.Key))
		s.mu.Unlock()
		Call{c, s, h, e.Owner, e.Seq}.End(e.Step == Succeeded)
	case Died:
		c.Gone(e.Owner)
	}
}

// eventFormat is written after a line break and ends in a full stop, so that a write that is cut short by the death of
// its process is seen to be, and spoils no other event.
const eventFormat = "%c %d %d %d %q."

// Journal is a file of events that several processes of one machine append to. Each event is a single unbuffered
// write, so the file has them in their true order whatever the clocks say, and keeps them through a kill -9.
type Journal struct {
	file *os.File
	read int64 // how far Read has come
}

// OpenJournal opens the file, and creates it if need be.
func OpenJournal(path string) (*Journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600) //nolint:gosec // The caller's own file.
	if err != nil {
		return nil, fmt.Errorf("ordercheck: %w", err)
	}
	return &Journal{file: file}, nil
}

// Record appends the event, with the present as its Time. It may be called from many goroutines at once.
func (j *Journal) Record(e Event) error {
	_, err := fmt.Fprintf(j.file, "\n"+eventFormat, e.Step, time.Now().UnixNano(), e.Owner, e.Seq, e.Key)
	return err
}

// Read calls visit, such as [Checker.Apply], for each event that any process has recorded since the last Read. It
// leaves what is recorded meanwhile to the next call, so busy writers cannot keep it from returning. Calls of Read must
// not overlap.
func (j *Journal) Read(visit func(Event)) error {
	info, err := j.file.Stat()
	if err != nil {
		return fmt.Errorf("ordercheck: %w", err)
	}
	lines := bufio.NewReader(io.NewSectionReader(j.file, j.read, info.Size()-j.read))
	for err == nil {
		var line string
		line, err = lines.ReadString('\n')
		e, whole := parseEvent(strings.TrimSuffix(line, "\n"))
		if whole {
			visit(e)
		}
		// The last line may still be being written.
		if whole || err == nil {
			j.read += int64(len(line))
		}
	}
	if !errors.Is(err, io.EOF) {
		return fmt.Errorf("ordercheck: %w", err)
	}
	return nil
}

// Close closes the file.
func (j *Journal) Close() error { return j.file.Close() }

// parseEvent reads eventFormat. Sscanf would cost more than all the rest of a test.
func parseEvent(line string) (e Event, whole bool) {
	line, whole = strings.CutSuffix(line, ".")
	fields := strings.SplitN(line, " ", 5)
	if !whole || len(fields) != 5 || len(fields[0]) != 1 {
		return e, false
	}
	nanos, timeErr := strconv.ParseInt(fields[1], 10, 64)
	owner, ownerErr := strconv.Atoi(fields[2])
	seq, seqErr := strconv.ParseUint(fields[3], 10, 64)
	key, keyErr := strconv.Unquote(fields[4])
	return Event{Step(fields[0][0]), owner, key, seq, time.Unix(0, nanos)}, errors.Join(timeErr, ownerErr, seqErr, keyErr) == nil
}
