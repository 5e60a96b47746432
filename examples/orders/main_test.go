package main

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

func TestDefaultRunShowsEachOrderInItsQueue(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), options{broker: " Kafka ", orders: 10}, &out); err != nil {
		t.Fatal(err)
	}
	for id := 1; id <= 10; id++ {
		line := fmt.Sprintf(`queue %d  order %d +`, id%queues, id)
		if !regexp.MustCompile(`(?s)` + line + `created.*` + line + `stock deducted.*` + line + `points added`).MatchString(out.String()) {
			t.Errorf("order %d is not shown in sequence", id)
		}
	}
	for _, want := range []string{"consumer 1  queue", "consumer 2  queue", "30 messages"} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("%q is missing from:\n%s", want, &out)
		}
	}
}
