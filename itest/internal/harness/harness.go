// Package harness connects each adapter to the conformance and fault suites. A function named for a broker takes the
// running broker. One that ends in At takes only addresses, for other processes, and may leave CreateTopic unset.
package harness

import (
	"crypto/rand"
	"time"

	"github.com/evenkeel/evenkeel/itest/conformance"
	"github.com/evenkeel/evenkeel/itest/proxy"
	"github.com/evenkeel/evenkeel/orderly"
)

// Session is how long a silent member keeps its queues: short, but safe on a busy machine.
const Session = 6 * time.Second

// LongSession is for members that are never cut off. It outlasts any stall of the machine.
const LongSession = time.Minute

// SourceFunc is the type of a Harness's NewSource.
type SourceFunc = func(via *proxy.Network, group, topic string) (conformance.Source, error)

// pad adds n bytes to the value that no compression removes.
func pad(msg *orderly.Message, n int) {
	padding := make([]byte, n)
	rand.Read(padding)
	msg.Value = append(msg.Value, padding...)
}
