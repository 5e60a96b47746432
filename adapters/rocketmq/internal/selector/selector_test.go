package selector

import (
	"bytes"
	"testing"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

func FuzzBatchKeys(f *testing.F) {
	f.Add(remoting.AppendEntry(remoting.AppendEntry(nil, []byte("body"), []byte("SHARDING_KEY\x01k\x02")), nil, nil))
	f.Fuzz(func(t *testing.T, batch []byte) {
		keys, err := batchKeys(batch)
		if err == nil && len(keys)*remoting.EntryOverhead > len(batch) {
			t.Errorf("%d bytes gave %d keys", len(batch), len(keys))
		}
		for _, key := range keys {
			if !bytes.Contains(batch, key) {
				t.Errorf("the key %q is not in the batch", key)
			}
		}
	})
}
