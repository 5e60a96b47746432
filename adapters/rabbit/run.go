package rabbit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/feed"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/link"
	"github.com/evenkeel/evenkeel/internal/retry"
)

// defaultAckTimeout is the broker's default for consumer_timeout.
const defaultAckTimeout = 30 * time.Minute

// named marks an error as this package's.
func named(err error) error {
	if err != nil {
		return fmt.Errorf("rabbit: %w", err)
	}
	return nil
}

// persist repeats attempt, with back-off, until ctx ends or the error is final. What fails is logged as event.
// After ctx has ended, only a fault that may have cost acks is returned.
func persist(ctx context.Context, log *slog.Logger, event string, attempt func() error) error {
	pause := retry.Default()
	for ctx.Err() == nil {
		began := time.Now()
		err := attempt()
		switch {
		case link.IsFinal(err):
			return err
		case errors.Is(err, feed.ErrUnconfirmed):
			return err
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, feed.ErrAckTimeout) || time.Since(began) > retry.DefaultMax:
			pause.Reset()
		}
		log.Warn(event, "error", err)
		pause.Wait(ctx)
	}
	return nil
}

// finalIfRefused marks a missing permission as final.
func finalIfRefused(err error) error {
	if link.Code(err) == amqp.AccessRefused {
		return link.Final(err)
	}
	return err
}

func inRange(field string, value, most int) error {
	if value < 0 || value > most {
		return fmt.Errorf("rabbit: %s is %d; it must be from 1 to %d, or 0 for the default", field, value, most)
	}
	return nil
}

// fillDuration replaces zero with the default. The least value catches a number that was given without its unit.
func fillDuration(field string, value *time.Duration, fallback, least time.Duration) error {
	if *value == 0 {
		*value = fallback
	}
	if *value < least {
		return fmt.Errorf("rabbit: %s is %v; it must be at least %v", field, *value, least)
	}
	return nil
}
