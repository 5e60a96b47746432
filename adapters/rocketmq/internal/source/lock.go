package source

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

var (
	errLockLapsed = errors.New("the queue's lock was not renewed in time")
	errLockTaken  = errors.New("another member has the queue's lock")
)

// lock tracks whether the broker's lock on a queue is still ours. Once lost it stays lost, even if a later request
// succeeds: another member may have locked, saved and unlocked in between.
type lock struct {
	// held ends with the connection too, because a broker that has restarted has forgotten its locks.
	held context.Context
	lose context.CancelCauseFunc
	// validFor runs from when a request was made, which is before the broker's own clock starts.
	validFor time.Duration

	mu     sync.Mutex
	until  time.Time
	expiry *time.Timer
}

func newLock(conn *remoting.Conn, asked time.Time, validFor time.Duration) *lock {
	l := &lock{validFor: validFor, until: asked.Add(validFor)}
	l.held, l.lose = context.WithCancelCause(conn.Alive())
	l.expiry = time.AfterFunc(time.Until(l.until), func() { l.lose(errLockLapsed) })
	return l
}

// check returns why the lock may be gone. It reads the clocks itself, since after a pause of the process the timer
// may not have run yet, and only the wall clock counts the time for which a machine was suspended.
func (l *lock) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := time.Now(); !now.Before(l.until) || !now.Round(0).Before(l.until) {
		l.lose(errLockLapsed)
	}
	return context.Cause(l.held)
}

// extend records a renewal.
func (l *lock) extend(asked time.Time) {
	if l.check() != nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until = asked.Add(l.validFor)
	l.expiry.Reset(time.Until(l.until))
}

func (l *lock) release() {
	l.lose(context.Canceled)
	l.expiry.Stop()
}
