package source

import (
	"context"
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// After a pause of the process, a save or a renewal's reply can run before the lock's timer does.
func TestLapsedLockStaysLostWithoutItsTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := net.Pipe()
		dialer := remoting.Dialer{Connect: func(context.Context, string, string) (net.Conn, error) { return client, nil }, Timeout: time.Second}
		conn, err := dialer.Dial(t.Context(), "broker:1")
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		l := newLock(conn, time.Now(), time.Second)
		l.expiry.Stop()
		time.Sleep(time.Second)
		if l.extend(time.Now()); !errors.Is(l.check(), errLockLapsed) {
			t.Errorf("got %v", l.check())
		}
	})
}

func TestGoingBackCostsLittleMoreThanWasLost(t *testing.T) {
	const end = 100_000
	var h history
	for offset := range int64(end) {
		h.add(checkpoint{offset, remoting.Fingerprint{Stored: 1}}, offset+1)
	}
	if len(h.checkpoints) > maxCheckpoints {
		t.Errorf("%d checkpoints are kept", len(h.checkpoints))
	}
	for lost := int64(1); lost < end; lost *= 3 {
		h.forgetFrom(end - lost)
		if last, _ := h.last(); end-last.offset > 2*lost+2 {
			t.Errorf("after losing %d it goes back %d", lost, end-last.offset)
		}
	}
}
