package route_test

import (
	"bytes"
	"fmt"

	"github.com/evenkeel/evenkeel/core/route"
)

func ExampleModulo() {
	fmt.Println(route.Modulo([]byte("1007"), 4))
	_, err := route.Modulo([]byte("order-7"), 4)
	fmt.Println(err)
	// Output:
	// 3 <nil>
	// route: unroutable key: Modulo needs a non-negative decimal number, but byte 0 of key "order-7" is "o"
}

// A selector of your own can keep related keys in one queue.
func ExampleSelector() {
	byTenant := func(key []byte, queues int) (int, error) {
		tenant, _, _ := bytes.Cut(key, []byte("/"))
		return route.Murmur2(tenant, queues)
	}
	first, _ := byTenant([]byte("acme/order-1"), 16)
	second, _ := byTenant([]byte("acme/order-2"), 16)
	fmt.Println(first == second)
	// Output: true
}
