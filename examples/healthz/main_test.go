package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

func TestPagesFollowTheConsumer(t *testing.T) {
	broker := orderlytest.NewBroker("orders")
	err := broker.Append(orderly.Message{Topic: "orders", Key: []byte("7"), Value: []byte("fail")}, orderly.Message{Topic: "orders", Key: []byte("8")})
	listener, listenErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(err, listenErr); err != nil {
		t.Fatal(err)
	}
	var down atomic.Bool
	source := broker.NewSource(orderlytest.SourceConfig{
		Group: "g", Topics: []string{"orders"}, Session: 2 * time.Second,
		Network: func(_ context.Context, deliver func()) error {
			if down.Load() {
				return errors.New("unplugged")
			}
			deliver()
			return nil
		},
	})
	result := make(chan error, 1)
	go func() { result <- serve(t.Context(), source, listener) }()

	await := func(path, want string) {
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
			resp, err := http.Get("http://" + listener.Addr().String() + path)
			if err != nil {
				t.Fatal(err)
			}
			body, err := io.ReadAll(resp.Body)
			got := fmt.Sprint(resp.Status, " ", string(body), errors.Join(err, resp.Body.Close()))
			if strings.Contains(got, want) {
				return
			} else if time.Now().After(deadline) {
				t.Fatalf("%s gives %q, without %q", path, got, want)
			}
		}
	}
	await("/queues", "orders/0: lag 1\n  key \"7\" at offset 0: \"asked to fail\"")
	await("/healthz", "200 OK") // A stuck key is no reason to restart.
	down.Store(true)
	await("/healthz", "503")
	await("/healthz", "unplugged")
	down.Store(false)
	await("/healthz", "200 OK")
	if err := errors.Join(source.Close(), <-result); err != nil {
		t.Error(err)
	}
}
