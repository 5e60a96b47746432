package roster

import (
	"encoding/json"
	"errors"
	"fmt"
)

// MaxShards is the most shards that a topic may have.
const MaxShards = 1024

const (
	version = 1
	// maxBeatBytes keeps a stray message from costing much.
	maxBeatBytes = 1 << 20
)

// Beat is a member's heartbeat. It holds all that others need to compute the same plan as its sender.
type Beat struct {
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
func (b Beat) Encode() []byte {
	b.Version = version
	data, _ := json.Marshal(b) // nothing in a Beat can fail to marshal
	return data
}

// Decode reads a beat, and ignores fields that it does not know.
func Decode(data []byte) (Beat, error) {
	if len(data) > maxBeatBytes {
		return Beat{}, fmt.Errorf("it takes %d bytes", len(data))
	}
	var b Beat
	if err := json.Unmarshal(data, &b); err != nil {
		return Beat{}, err
	}
	switch {
	case b.Version != version:
		return Beat{}, fmt.Errorf("its version is %d, not %d", b.Version, version)
	case b.ID == "" || b.Session == "" || len(b.Shards) == 0:
		return Beat{}, errors.New("it lacks an id, a session or topics")
	case b.Timeout < 1 || b.Timeout > MaxTimeout.Milliseconds():
		return Beat{}, fmt.Errorf("its timeout is %d ms", b.Timeout)
	case b.Weight < 0:
		return Beat{}, fmt.Errorf("its weight is %d", b.Weight)
	}
	for topic, shards := range b.Shards {
		if topic == "" || shards < 1 || shards > MaxShards {
			return Beat{}, fmt.Errorf("it gives topic %q %d shards", topic, shards)
		}
	}
	return b, nil
}
