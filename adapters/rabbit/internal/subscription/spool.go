package subscription

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"os"
	"sync"
)

// spoolFileBytes is when a new file is begun, so that the space of what has been read is freed.
const spoolFileBytes = 32 << 20

// spool keeps bodies in temporary files, first in, first out. A consumer that keeps order cannot ask the broker for
// fewer, since a quorum queue reorders messages between owners whose windows differ.
type spool struct {
	mu     sync.Mutex
	files  []*spoolFile
	closed bool
}

// spoolFile is encrypted with a key that only this process has, because messages may be secret and the disk shared.
type spoolFile struct {
	*os.File
	block         cipher.Block
	written, read int64
}

func newSpoolFile() (*spoolFile, error) {
	key := make([]byte, 16)
	_, _ = rand.Read(key) // it never fails
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	file, err := os.CreateTemp("", "evenkeel-rabbit-")
	if err != nil {
		return nil, err
	}
	_ = os.Remove(file.Name()) // so that a crash leaves nothing; Windows allows it only after the close
	return &spoolFile{File: file, block: block}, nil
}

// crypt encrypts or decrypts, in place, the body that lies at offset.
func (f *spoolFile) crypt(body []byte, offset int64) {
	iv := make([]byte, aes.BlockSize)
	binary.BigEndian.PutUint64(iv, uint64(offset))
	cipher.NewCTR(f.block, iv).XORKeyStream(body, body)
}

func (f *spoolFile) remove() {
	_ = f.Close()
	_ = os.Remove(f.Name())
}

// put uses up body, unless it fails.
func (s *spool) put(body []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil // nobody will ask for it
	}
	if len(s.files) == 0 || s.files[len(s.files)-1].written >= spoolFileBytes {
		file, err := newSpoolFile()
		if err != nil {
			return err
		}
		s.files = append(s.files, file)
	}
	f := s.files[len(s.files)-1]
	f.crypt(body, f.written)
	if _, err := f.WriteAt(body, f.written); err != nil {
		f.crypt(body, f.written)
		return err
	}
	f.written += int64(len(body))
	return nil
}

// get returns the oldest body, whose size the caller knows.
func (s *spool) get(size int) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f, body := s.files[0], make([]byte, size)
	if _, err := f.ReadAt(body, f.read); err != nil {
		return nil, err
	}
	f.crypt(body, f.read)
	if f.read += int64(size); f.read == f.written {
		f.remove()
		s.files = s.files[1:]
	}
	return body, nil
}

func (s *spool) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.files {
		f.remove()
	}
	s.files, s.closed = nil, true
}
