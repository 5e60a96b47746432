package assign

import (
	"reflect"
	"strings"
	"testing"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// FuzzUserData has one member of three send anything at all.
func FuzzUserData(f *testing.F) {
	claims := encodeClaims(map[string][]int{"a": {0, 2, 900}, "b": {1}})
	f.Add(userData{weight: 2, token: 7, epoch: 3, zone: "zone-1", name: "two", claims: claims, loads: []byte("\x3f\x80\x7f\xc0\x41")}.encode())
	f.Add([]byte(magic))
	f.Fuzz(func(t *testing.T, data []byte) {
		if first, ok := decodeUserData(data); ok {
			if second, _ := decodeUserData(first.encode()); !reflect.DeepEqual(first, second) {
				t.Errorf("%+v came back as %+v", first, second)
			}
		}
		g := newGroup(t, allocate.ByLoad(), 4, "a", "b")
		for _, id := range []string{"one", "two", "three"} {
			g.add(id, Config{})
		}
		g.forged["three"] = data
		g.rebalance()
		if log := g.log.String(); strings.Contains(log, "the strategy failed") {
			t.Error(log)
		}
	})
}
