package orderly

import (
	"context"
	"fmt"
	"time"

	"github.com/evenkeel/evenkeel/internal/retry"
	"github.com/evenkeel/evenkeel/internal/wake"
	"github.com/evenkeel/evenkeel/orderly/driver"
)

// progressed notes that the feed has something new to save. It needs the lock.
func (f *feed) progressed() {
	if !f.unsaved {
		f.unsaved = true
		wake.Up(f.lease.unsaved)
	}
	f.hurrySave()
}

// hurrySave asks for a save ahead of time when the feed nears MaxAhead and a save would help. It needs the lock.
func (f *feed) hurrySave() {
	gain, ahead, most := f.ledger.floor()-f.savedFloor, f.ledger.read-f.savedFloor, int64(f.c.cfg.MaxAhead)
	if f.unsaved && gain > 0 && (gain >= most/2 || ahead >= most) {
		wake.Up(f.lease.saveNow)
	}
}

// keepSaving saves progress as it is made, until running ends. A save that is under way then is left to finish,
// because an abandoned request could reach the broker after the last one, and move the position back.
func (l *lease) keepSaving(held, running context.Context) {
	pause := retry.Default()
	for running.Err() == nil {
		select {
		case <-l.unsaved:
		case <-running.Done():
			return
		}
		if err := l.save(held); err != nil {
			if held.Err() == nil {
				l.c.cfg.Logger.Warn("orderly: saving progress failed; retrying", "error", err)
			}
			pause.Wait(running)
			continue
		}
		pause.Reset()
		if l.SaveEvery > 0 {
			select {
			case <-time.After(l.SaveEvery):
			case <-l.saveNow:
			case <-running.Done():
			}
		}
	}
}

// saveLast tries until the progress is stored or held ends.
func (l *lease) saveLast(held context.Context) error {
	pause := retry.New(retry.DefaultMin, time.Second)
	for {
		err := l.save(held)
		if err == nil {
			return nil
		}
		if isClosed(l.Lost) || !pause.Wait(held) {
			return fmt.Errorf("orderly: progress was not saved: %w", err)
		}
	}
}

func (l *lease) save(held context.Context) error {
	var feeds []*feed
	var floors []int64
	var changed []driver.Progress
	l.c.mu.Lock()
	for _, f := range l.feeds {
		if f.unsaved {
			f.unsaved = false
			feeds, floors = append(feeds, f), append(floors, f.ledger.floor())
			changed = append(changed, f.ledger.progress())
		}
	}
	l.c.mu.Unlock()
	if len(changed) == 0 {
		return nil
	}

	err := errLost
	if !isClosed(l.Lost) {
		ctx, cancel := context.WithTimeout(held, driver.SaveTimeout)
		err = l.Save(ctx, changed[0])
		cancel()
	}

	l.c.mu.Lock()
	defer l.c.mu.Unlock()
	select {
	case <-l.saveNow: // it was asked for on the strength of the old floors
	default:
	}
	for i, f := range feeds {
		if err != nil {
			f.progressed()
			continue
		}
		f.savedFloor, f.savedNext = floors[i], changed[i].Next
		f.offerRoom()
	}
	for _, f := range l.feeds {
		f.hurrySave()
	}
	return err
}
