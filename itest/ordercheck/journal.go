package ordercheck

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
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
const eventFormat = "%c %d %d %q %d."

// Journal is a file of events that several processes of one machine append to. Each event is a single unbuffered
// write, so the file has them in their true order whatever the clocks say, and keeps them through a kill -9.
type Journal struct {
	file *os.File

	reader  *bufio.Reader
	partial string // the start of an event that is still being written
}

// OpenJournal opens the file, and creates it if need be.
func OpenJournal(path string) (*Journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600) //nolint:gosec // The caller's own file.
	if err != nil {
		return nil, fmt.Errorf("ordercheck: %w", err)
	}
	return &Journal{file: file, reader: bufio.NewReaderSize(io.NewSectionReader(file, 0, 1<<62), 1<<16)}, nil
}

// Record appends the event, with the present as its Time. It may be called from many goroutines at once.
func (j *Journal) Record(e Event) error {
	_, err := fmt.Fprintf(j.file, "\n"+eventFormat, e.Step, time.Now().UnixNano(), e.Owner, e.Key, e.Seq)
	return err
}

// Read calls visit, such as [Checker.Apply], for each event that any process has recorded since the last Read.
// Calls of Read must not overlap.
func (j *Journal) Read(visit func(Event)) error {
	for {
		text, err := j.reader.ReadString('\n')
		if err != nil && !errors.Is(err, io.EOF) {
			return fmt.Errorf("ordercheck: %w", err)
		}
		line := strings.TrimSuffix(j.partial+text, "\n")
		j.partial = ""
		if e, whole := parseEvent(line); whole {
			visit(e)
		} else if err != nil {
			j.partial = line
		}
		if err != nil {
			return nil
		}
	}
}

// Close closes the file.
func (j *Journal) Close() error { return j.file.Close() }

func parseEvent(line string) (e Event, whole bool) {
	var nanos int64
	_, err := fmt.Sscanf(line, eventFormat, &e.Step, &nanos, &e.Owner, &e.Key, &e.Seq)
	e.Time = time.Unix(0, nanos)
	return e, err == nil
}
