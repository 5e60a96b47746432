// Command timeline shows that a failing key holds up no other. It consumes five keys from one queue of a broker in memory, and
// draws when each message was handled. It is the README's picture.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/evenkeel/evenkeel/orderly"
	"github.com/evenkeel/evenkeel/orderly/orderlytest"
)

const (
	column = 10 * time.Millisecond
	width  = 64
	// The key "order-3" fails from its second message on, until outageEnds.
	outageEnds = 30 * column
)

// takes is how many columns each key's handler needs.
var takes = []int{3, 5, 3, 9, 4}

func main() {
	if err := draw(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func draw(out io.Writer) error {
	broker := orderlytest.NewBroker()
	err := broker.CreateTopic("orders", 1)
	for step := byte('1'); step <= '6'; step++ {
		for order := range takes {
			err = errors.Join(err, broker.Append(orderly.Message{Topic: "orders", Key: fmt.Append(nil, "order-", order+1), Value: []byte{step}}))
		}
	}
	if err != nil {
		return err
	}

	var mu sync.Mutex
	rows, began := make([]string, len(takes)), time.Now()
	paint := func(row int, text string) {
		mu.Lock()
		defer mu.Unlock()
		rows[row] = fmt.Sprintf("%-*s%s", min(int(time.Since(began)/column), width), rows[row], text)
	}
	source := broker.NewSource(orderlytest.SourceConfig{Group: "shop", Topics: []string{"orders"}, StopAtEnd: true})
	err = orderly.Consume(context.Background(), source, func(_ context.Context, msg orderly.Message) error {
		row := int(msg.Origin.Offset) % len(takes)
		if string(msg.Key) == "order-3" && msg.Value[0] > '1' && time.Since(began) < outageEnds {
			paint(row, "x")
			return errors.New("the row is locked")
		}
		paint(row, string(msg.Value)+strings.Repeat("=", takes[row]-1))
		time.Sleep(time.Duration(takes[row]) * column)
		return nil
	}, orderly.ConsumerConfig{RetryMin: 7 * column, RetryMax: 7 * column, Logger: slog.New(slog.DiscardHandler)})

	fmt.Fprintln(out, "one queue, five keys; 1== is a key's first message in its handler, x a failed call; time runs to the right")
	for i, row := range rows {
		fmt.Fprintf(out, "order-%d  %s\n", i+1, row)
	}
	return err
}
