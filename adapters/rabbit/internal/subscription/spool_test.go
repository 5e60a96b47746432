package subscription

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
)

func TestSpoolReturnsBodiesInOrderAndFreesItsFiles(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	var s spool
	var held [][]byte
	r, mostFiles := rand.New(rand.NewPCG(1, 2)), 0
	for i := 0; i < 60 || len(held) > 0; i++ {
		if i < 60 && (len(held) == 0 || r.IntN(4) > 0) {
			body := bytes.Repeat([]byte{byte(i)}, 1+r.IntN(2<<20))
			if held = append(held, bytes.Clone(body)); s.put(body) != nil || len(body) > 16 && bytes.Equal(body, held[len(held)-1]) {
				t.Fatal("it was not stored, or not encrypted")
			}
		} else if got, err := s.get(len(held[0])); err != nil || !bytes.Equal(got, held[0]) {
			t.Fatalf("step %d: a wrong body, or %v", i, err)
		} else {
			held = held[1:]
		}
		mostFiles = max(mostFiles, len(s.files))
	}
	if left, _ := os.ReadDir(dir); mostFiles < 2 || len(s.files)+len(left) > 0 {
		t.Fatalf("it had %d files at most, and keeps %d open and %d on disk", mostFiles, len(s.files), len(left))
	}

	t.Setenv("TMPDIR", filepath.Join(dir, "missing"))
	if body := []byte("kept"); s.put(body) == nil || string(body) != "kept" {
		t.Fatalf("after a failure the body is %q", body)
	}
}
