package subscription

import (
	"context"
	"errors"
	"log/slog"

	"github.com/evenkeel/evenkeel/internal/retry"
)

// ErrDeliveryLimit is rabbit.ErrDeliveryLimit.
var ErrDeliveryLimit = errors.New("a message is close to the queue's delivery limit")

// Repeat calls attempt again, with back-off, until ctx ends or the error is final. What fails is logged as event, and
// told to unhealthy unless it is routine. After ctx has ended, only a final fault or [ErrUnconfirmed] is returned.
func Repeat(ctx context.Context, log *slog.Logger, event string, unhealthy func(error), attempt func() error) error {
	pause := retry.Default()
	return pause.Persist(ctx, func() error {
		err := attempt()
		if errors.Is(err, ErrUnconfirmed) {
			return retry.Final(err)
		}
		return err
	}, func(err error) {
		level := slog.LevelWarn
		switch {
		case errors.Is(err, ErrAckTimeout):
			pause.Reset()
		case errors.Is(err, ErrCompetitor):
			level = slog.LevelError
		default:
			unhealthy(err)
		}
		log.Log(ctx, level, event, "error", err)
	})
}
