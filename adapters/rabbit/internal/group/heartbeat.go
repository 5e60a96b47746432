package group

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
)

const (
	version = 1
	// maxHeartbeatBytes keeps a stray message from costing much.
	maxHeartbeatBytes = 1 << 20
)

// Heartbeat holds all that others need to compute the same plan as its sender.
type Heartbeat struct {
	Version int    `json:"v"`
	ID      string `json:"id"`
	// Session is new with each connection. Started is when that began, in Unix milliseconds by the sender's clock; it
	// is only ever compared with other Started values.
	Session string `json:"session"`
	Started int64  `json:"started"`
	// Warm says that the session has lasted the sender's warm-up period.
	Warm bool `json:"warm,omitempty"`
	// Leaving is set on a session's last beat.
	Leaving bool `json:"leaving,omitempty"`
	// Timeout is how many milliseconds of silence mean that the sender is gone.
	Timeout int64 `json:"timeout"`

	Strategy string         `json:"strategy"`
	Weight   int            `json:"weight,omitempty"`
	Shards   map[string]int `json:"shards"`
}

// Encode returns the beat as it is sent.
func (b Heartbeat) Encode() []byte {
	b.Version = version
	data, _ := json.Marshal(b) // nothing in a Heartbeat can fail to marshal
	return data
}

// Decode reads a beat, and ignores fields that it does not know.
func Decode(data []byte) (Heartbeat, error) {
	if len(data) > maxHeartbeatBytes {
		return Heartbeat{}, fmt.Errorf("it takes %d bytes", len(data))
	}
	var b Heartbeat
	if err := json.Unmarshal(data, &b); err != nil {
		return Heartbeat{}, err
	}
	switch {
	case b.Version != version:
		return Heartbeat{}, fmt.Errorf("its version is %d, not %d", b.Version, version)
	case b.ID == "" || b.Session == "" || len(b.Shards) == 0:
		return Heartbeat{}, errors.New("it lacks an id, a session or topics")
	case b.Timeout < 1 || b.Timeout > MaxTimeout.Milliseconds():
		return Heartbeat{}, fmt.Errorf("its timeout is %d ms", b.Timeout)
	case b.Weight < 0:
		return Heartbeat{}, fmt.Errorf("its weight is %d", b.Weight)
	}
	for topic, shards := range b.Shards {
		if topic == "" || shards < 1 || shards > topology.MaxShards {
			return Heartbeat{}, fmt.Errorf("it gives topic %q %d shards", topic, shards)
		}
	}
	return b, nil
}
