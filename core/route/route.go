// Package route decides which queue a key belongs to.
//
// Every selector here is a pure function of the key and the queue count. Its
// result is the same in every release and on every architecture, it is safe for
// concurrent use, and it allocates nothing unless it fails. A nil key is the
// empty key.
//
// When the queue count changes, [Jump] moves the fewest keys, and the other
// hashes move most.
package route

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
)

// A Selector maps a key to a queue index in [0, queues). It must give the same
// answer every time, and must neither keep nor modify the key.
type Selector func(key []byte, queues int) (int, error)

var (
	// ErrNoQueues reports a queue count below 1.
	ErrNoQueues = errors.New("route: the queue count must be at least 1")
	// ErrKey reports a key that the selector cannot route. Retrying does not help.
	ErrKey = errors.New("route: unroutable key")
)

// Select calls s and checks that its answer names a queue, which a selector
// from outside this package might not.
func (s Selector) Select(key []byte, queues int) (int, error) {
	if s == nil {
		return 0, errors.New("route: the selector is nil")
	}
	if queues < 1 {
		return 0, noQueues(queues)
	}
	queue, err := s(key, queues)
	if err != nil {
		return 0, err
	}
	if queue < 0 || queue >= queues {
		return 0, fmt.Errorf("route: the selector chose queue %d, outside 0 to %d", queue, queues-1)
	}
	return queue, nil
}

// Modulo reads the key as a non-negative decimal number of any length and
// returns its remainder by the queue count. A key that is empty or holds
// anything but the digits 0 to 9 gets an error that wraps [ErrKey].
func Modulo(key []byte, queues int) (int, error) {
	if queues < 1 {
		return 0, noQueues(queues)
	}
	if len(key) == 0 {
		return 0, fmt.Errorf("%w: Modulo needs a decimal number, but the key is empty", ErrKey)
	}
	var value uint64
	for i, char := range key {
		digit := uint64(char - '0')
		if digit > 9 {
			return 0, fmt.Errorf("%w: Modulo needs a non-negative decimal number, but byte %d of key %.64q is %q",
				ErrKey, i, string(key), string(key[i:i+1]))
		}
		if value < math.MaxUint64/10 {
			value = value*10 + digit
			continue
		}
		// Dividing only when 64 bits overflow makes an ordinary id cost one division.
		high, low := bits.Mul64(value, 10)
		low, carry := bits.Add64(low, digit, 0)
		value = bits.Rem64(high+carry, low, uint64(queues))
	}
	return int(value % uint64(queues)), nil
}

// Single sends every key to queue 0. Consumed in queue order, that gives one
// order across all keys, at the speed of one handler.
func Single(_ []byte, queues int) (int, error) {
	return remainder(0, queues)
}

// remainder maps a hash to a queue. Clients that take the absolute value of a
// signed remainder agree with it when given the absolute value of their hash.
func remainder(hash uint32, queues int) (int, error) {
	if queues < 1 {
		return 0, noQueues(queues)
	}
	return int(uint64(hash) % uint64(queues)), nil
}

func noQueues(queues int) error {
	return fmt.Errorf("%w, got %d", ErrNoQueues, queues)
}
