package orderly

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"reflect"
	"time"

	"golang.org/x/time/rate"

	"github.com/evenkeel/evenkeel/internal/flap"
	"github.com/evenkeel/evenkeel/internal/retry"
)

func notNegative[T int | time.Duration](field string, value T) error {
	if value < 0 {
		return fmt.Errorf("orderly: %s is %v; it must not be negative", field, value)
	}
	return nil
}

// capped bounds a setting far above any real use, so that "no limit" can be written as the largest value and sums of
// settings do not overflow.
func capped[T int | time.Duration](value T) T {
	most := int64(math.MaxInt / 8)
	if _, isDuration := any(value).(time.Duration); isDuration {
		most = int64(flap.Longest)
	}
	return min(value, T(most))
}

// fillRetryBounds lets a default yield to the bound that was set.
func fillRetryBounds(config string, shortest, longest *time.Duration) error {
	if err := errors.Join(notNegative(config+".RetryMin", *shortest), notNegative(config+".RetryMax", *longest)); err != nil {
		return err
	}
	*longest = capped(cmp.Or(*longest, max(retry.DefaultMax, *shortest)))
	*shortest = capped(cmp.Or(*shortest, min(retry.DefaultMin, *longest)))
	if *shortest > *longest {
		return fmt.Errorf("orderly: %s.RetryMin (%v) is above RetryMax (%v)", config, *shortest, *longest)
	}
	return nil
}

// isNil also sees a nil pointer in an interface, as a constructor that failed leaves one.
func isNil[T any](value T) bool {
	v := reflect.ValueOf(value)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

// newLogLimit keeps thousands of keys that fail for one cause from flooding the log.
func newLogLimit() *rate.Limiter { return rate.NewLimiter(5, 50) }

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}
