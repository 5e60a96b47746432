package retry

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

var errDown = errors.New("down")

func TestPersistEndsAtSuccessAFinalErrorOrTheContext(t *testing.T) {
	final := fmt.Errorf("joining: %w", Final(errDown))
	for name, c := range map[string]struct{ third, want error }{
		"success": {nil, nil}, "final": {final, final}, "context": {errDown, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			tries, reports := 0, 0
			err := Default().Persist(ctx, func() error {
				if tries++; tries < 3 {
					return errDown
				}
				cancel()
				return c.third
			}, func(error) { reports++ })
			if !errors.Is(err, c.want) || tries != 3 || reports != 2 {
				t.Errorf("%s: got %v after %d tries and %d reports", name, err, tries, reports)
			}
		})
	}
}

func TestPersistWaitsBrieflyAfterALongTry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var failedAt time.Time
		tries := 0
		_ = Default().Persist(t.Context(), func() error {
			switch tries++; tries {
			case 10:
				time.Sleep(time.Minute)
			case 11:
				return nil
			}
			return errDown
		}, func(error) { failedAt = time.Now() })
		if waited := time.Since(failedAt); waited > 2*DefaultMin {
			t.Errorf("it waited %v", waited)
		}
	})
}

func TestLoginIsFinalAtTheSecondRefusalOfWhatNeverWorked(t *testing.T) {
	var fresh, proven Login
	proven.Worked()
	for i, c := range []struct {
		err           error
		denied, final bool
	}{
		{errDown, false, false}, {errDown, true, false}, {errDown, false, false}, {errDown, true, true},
		{&tls.CertificateVerificationError{Err: errDown}, false, true}, {tls.RecordHeaderError{}, false, true},
	} {
		if IsFinal(fresh.Failed(c.err, c.denied)) != c.final || IsFinal(proven.Failed(c.err, c.denied)) {
			t.Errorf("failure %d was misjudged", i)
		}
	}
}
