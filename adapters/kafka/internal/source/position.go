package source

import (
	"cmp"
	"context"

	"github.com/evenkeel/evenkeel/internal/kafka/client"
	"github.com/evenkeel/evenkeel/internal/kafka/commitmeta"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// restartCause is why a lease was ended while its partition stayed with this member.
type restartCause int

const (
	noRestart restartCause = iota
	replaced               // the topic has another id
	truncated              // the log's epochs are not those that were read
	pastEnd                // the log does not reach the position
)

// position returns where a lease begins, checked against the log. Anything but the saved position is saved first.
func (m *member) position(ctx context.Context, o *ownership, cause restartCause) (commitmeta.Commit, error) {
	saved, err := m.commits.load(ctx, o.queue)
	if err != nil {
		return commitmeta.Commit{}, err
	}
	topic := m.topics.Topic(o.queue.Topic)
	if _, err := m.topics.leader(o.queue); err != nil {
		return commitmeta.Commit{}, err
	}
	log := m.log.With("partition", o.queue.String())
	var commit commitmeta.Commit
	switch {
	case cause == replaced && saved.Next < 0, saved.TopicID != (client.TopicID{}) && saved.TopicID != topic.ID:
		log.Error("kafka: the topic was deleted and created again; starting it at its oldest message")
		commit, err = m.atOldest(ctx, o.queue)
	case saved.Next < 0:
		commit, err = m.atStart(ctx, o.queue, o.queue.ID < int(saved.firstRun.Partitions))
	default:
		commit, err = m.check(ctx, o.queue, saved, cause)
	}
	if err != nil {
		return commit, err
	}
	commit.TopicID, commit.FirstRun = topic.ID, saved.firstRun
	if commit.TopicID != saved.TopicID || commit.FirstRun != saved.FirstRun || commit.Next != saved.Next ||
		commit.ReadTo != saved.ReadTo || len(commit.Epochs) != len(saved.Epochs) {
		err = m.commits.save(ctx, o, commit)
	}
	return commit, err
}

func (m *member) atOldest(ctx context.Context, queue driver.Queue) (commitmeta.Commit, error) {
	offset, err := m.logs.offset(ctx, queue, oldest)
	return commitmeta.Commit{Next: offset}, err
}

// atStart places a partition that has no commit. existed says that it did when the group first ran.
func (m *member) atStart(ctx context.Context, queue driver.Queue, existed bool) (commitmeta.Commit, error) {
	commit, err := m.atOldest(ctx, queue)
	if err != nil || !existed {
		return commit, err
	}
	first := commit.Next
	end, err := m.logs.offset(ctx, queue, newest) // before the search by time, so that nothing falls between the two
	if at := m.cfg.Start.Time(); m.cfg.Start.Newest() {
		commit.Next = end
	} else if err == nil && at.UnixMilli() > 0 {
		if commit.Next, err = m.logs.offset(ctx, queue, at.UnixMilli()); commit.Next < 0 {
			commit.Next = end
		}
	}
	if err == nil && end > first {
		m.backlogWarning.Do(func() {
			m.log.Warn("kafka: the group has no saved offset for a partition that holds messages: it is new, or its offsets have expired",
				"partition", queue.String(), "to_handle", max(end-commit.Next, 0), "passed_over", commit.Next-first)
		})
	}
	return commit, err
}

// check returns the part of the saved position that the log still bears out.
func (m *member) check(ctx context.Context, queue driver.Queue, saved stored, cause restartCause) (commitmeta.Commit, error) {
	commit, read := saved.Commit, historyOf(saved.Commit)
	reached, valid := commit.Next, commit.Next
	var err error
	if len(read.epochs) > 0 {
		reached = read.end
		valid, err = read.agreesUpTo(func(epoch int32) (epochEnd, error) { return m.logs.epochEnd(ctx, queue, epoch) })
	} else if saved.Version == 0 && saved.epoch >= 0 {
		// Some clients commit the current leader's epoch and not the message's, so only the offset is compared.
		var answer epochEnd
		if answer, err = m.logs.epochEnd(ctx, queue, saved.epoch); answer.offset >= 0 {
			valid = answer.offset
		}
	}
	if err != nil {
		return commit, err
	}
	what := "kafka: the partition's log was cut short; resuming where it parts from what was read"
	if valid >= reached && cause == pastEnd {
		what, valid = "kafka: the offset is past the end of the partition; resuming at the oldest message", -1
	}
	if valid >= reached {
		if cause == truncated {
			commit.Epochs, commit.ReadTo = nil, 0 // or the same epochs would end the next lease too
		}
		return commit, nil
	}
	if commit = truncate(commit, valid); valid < 0 {
		commit, err = m.atOldest(ctx, queue)
	}
	if err == nil {
		m.log.Error(what, "partition", queue.String(), "offset", reached, "resuming_at", commit.Next)
	}
	return commit, err
}

// firstRuns works out, from the group's commits, which partitions existed when it first ran.
type firstRuns struct {
	now    uint32 // the digest of the subscribed topics as they are
	digest uint32 // the group's; 0 if it has never run
	topics map[string]commitmeta.FirstRun
}

// add takes one commit's record. current is false for a commit that was made for an earlier topic of that name.
func (r *firstRuns) add(topic string, run commitmeta.FirstRun, current bool) {
	if run.Digest == 0 {
		return
	}
	if r.digest == 0 || r.digest == r.now {
		r.digest = run.Digest // of two, the one that leads to the oldest message
	}
	if r.topics == nil {
		r.topics = map[string]commitmeta.FirstRun{}
	}
	if known, ok := r.topics[topic]; current && (!ok || run.Partitions < known.Partitions) {
		r.topics[topic] = run
	}
}

// of errs towards "came later", which can only replay.
func (r *firstRuns) of(topic string, partitions int, replaced bool) commitmeta.FirstRun {
	if run, ok := r.topics[topic]; ok {
		return run
	}
	digest := cmp.Or(r.digest, r.now)
	if digest != r.now || replaced {
		partitions = 0
	}
	return commitmeta.FirstRun{Partitions: int32(partitions), Digest: digest}
}
