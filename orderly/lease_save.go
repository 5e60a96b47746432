package orderly

import (
	"context"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/orderly/driver"
	"github.com/evenkeel/evenkeel/orderly/internal/schedule"
)

// askSave asks for a save even if the progress is unchanged.
func (l *lease) askSave(early bool) { l.c.update(func() { l.c.sched.AskSave(l.q, early) }) }

// keepSaving saves for as long as there is new progress, or until the lease has drained. A save that is under way then is
// left to finish, because an abandoned request could reach the broker after the last one, and move the position back.
func (l *lease) keepSaving() {
	pause := retry.Default()
	for more := true; more && l.awaitSave(); {
		if err := l.save(); err == nil {
			pause.Reset()
		} else {
			if l.held.Err() == nil && l.c.logLimit.Allow() {
				l.c.cfg.Logger.Warn("orderly: saving progress failed; retrying", "queue", l.Queue.String(), "error", err)
			}
			pause.Wait(l.handlers)
		}
		l.c.update(func() {
			more = l.q.Unsaved()
			l.saving = more
		})
	}
}

// awaitSave waits for the next multiple of SaveEvery, so that all leases save together. It reports false once the lease
// has drained.
func (l *lease) awaitSave() bool {
	if every := l.SaveEvery; every > 0 {
		timer := time.NewTimer(every - l.c.now()%every)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-l.saveEarly:
		case <-l.handlers.Done():
		}
	}
	return l.handlers.Err() == nil
}

// saveLast tries until the progress is stored or the lease is no longer held.
func (l *lease) saveLast() error {
	pause := retry.New(retry.DefaultMin, time.Second)
	for {
		err := l.save()
		if err == nil {
			if l.incomplete && l.c.logLimit.Allow() {
				l.c.cfg.Logger.Warn("orderly: the broker cannot store all that was finished behind a waiting key; "+
					"the queue's next owner will handle some messages again", "queue", l.Queue.String())
			}
			return nil
		}
		if isClosed(l.Lost) || !pause.Wait(l.held) {
			return fmt.Errorf("orderly: progress was not saved: %w", err)
		}
	}
}

func (l *lease) save() error {
	c := l.c
	var checkpoint schedule.Checkpoint
	var unsaved bool
	c.update(func() {
		if unsaved = l.q.Unsaved(); unsaved {
			checkpoint = c.sched.Checkpoint(l.q)
		}
	})
	if !unsaved {
		return nil
	}
	err := errLost
	if !isClosed(l.Lost) {
		ctx, cancel := context.WithTimeout(l.held, driver.SaveTimeout)
		defer cancel()
		err = l.Save(ctx, checkpoint.Progress)
	}
	c.update(func() {
		c.sched.Saved(l.q, checkpoint, err == nil)
		l.incomplete = checkpoint.Incomplete
	})
	return err
}
