package ordercheck_test

import (
	"fmt"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
)

func Example() {
	var check ordercheck.Checker
	key := []byte("order-7")
	var sent [][]byte
	for range 4 {
		sent = append(sent, ordercheck.Stamp(check.Next(key), 100))
	}

	// A consumer crashes after the third message, and its successor starts at the second.
	for owner, values := range [][][]byte{sent[:3], sent[1:]} {
		for _, value := range values {
			call := check.Begin(owner, key, ordercheck.Seq(value))
			call.End(true)
		}
	}

	report := check.Report()
	fmt.Println(report.Err(ordercheck.Repeated))
	fmt.Println(report.Err())
	// Output:
	// <nil>
	// ordercheck: 2 repeated, such as key "order-7": 2 by owner 1 came after 3 by owner 0
}
