// Package retry holds the one back-off policy that every package uses.
package retry

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// The default bounds of a back-off.
const (
	DefaultMin = 100 * time.Millisecond
	DefaultMax = 10 * time.Second
)

// Backoff yields waits that double, with jitter, and stay within its bounds.
type Backoff struct{ exponential backoff.ExponentialBackOff }

// New returns a back-off from shortest to longest.
func New(shortest, longest time.Duration) *Backoff {
	return &Backoff{backoff.ExponentialBackOff{
		InitialInterval: shortest, MaxInterval: longest, Multiplier: 2, RandomizationFactor: 0.2,
	}}
}

// Default returns a back-off from DefaultMin to DefaultMax.
func Default() *Backoff { return New(DefaultMin, DefaultMax) }

// Next returns the next wait.
func (b *Backoff) Next() time.Duration {
	return min(max(b.exponential.NextBackOff(), b.exponential.InitialInterval), b.exponential.MaxInterval)
}

// Reset starts again from the shortest wait.
func (b *Backoff) Reset() { b.exponential.Reset() }

// Wait sleeps for the next wait. It reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Sleep waits for d. It reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
