package retry

import (
	"context"
	"crypto/tls"
	"errors"
	"sync/atomic"
	"time"
)

type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// Final marks an error that trying again will not fix. It returns nil for nil.
func Final(err error) error {
	if err == nil {
		return nil
	}
	return finalError{err}
}

// IsFinal reports whether [Final] marked the error, or one that it wraps.
func IsFinal(err error) bool {
	_, ok := errors.AsType[finalError](err)
	return ok
}

// Persist calls try until it returns nil or a [Final] error, and returns that. It returns nil once ctx has ended.
// Every other error is given to failed, before a wait. The waits start again from the shortest after a try that
// lasted longer than the longest.
func (b *Backoff) Persist(ctx context.Context, try func() error, failed func(error)) error {
	for ctx.Err() == nil {
		began := time.Now()
		err := try()
		if err == nil || IsFinal(err) {
			return err
		}
		if ctx.Err() != nil {
			break
		}
		if time.Since(began) > b.exponential.MaxInterval {
			b.Reset()
		}
		failed(err)
		b.Wait(ctx)
	}
	return nil
}

// Login decides when refused credentials or certificates are final: if they have never worked, and were refused twice.
// One refusal may be a connection that broke during the handshake, and a refusal of what has worked may come from a
// broker that is still loading its users. The zero value is ready to use, from many goroutines.
type Login struct {
	worked   atomic.Bool
	refusals atomic.Int64
}

// Worked records that a broker accepted the client.
func (l *Login) Worked() { l.worked.Store(true) }

// Failed returns err, marked as [Final] if it is. denied says that the broker's protocol calls err a refusal of the
// credentials; an untrusted certificate and a port that does not speak TLS count without it.
func (l *Login) Failed(err error, denied bool) error {
	if (denied || RefusesTLS(err)) && !l.worked.Load() && l.refusals.Add(1) > 1 {
		return Final(err)
	}
	return err
}

// RefusesTLS reports whether err is an untrusted certificate, or an answer that is not TLS.
func RefusesTLS(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return untrusted || notTLS
}
