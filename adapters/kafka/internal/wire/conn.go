package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// conn carries one request at a time.
type conn struct {
	net.Conn
	correlation int32
	used        time.Time
}

var requestBuffers = sync.Pool{New: func() any { return new([]byte) }}

var errNotKafka = errors.New("the answer is not Kafka's; check the port, and whether the listener needs TLS")

func (c *conn) exchange(formatter *kmsg.RequestFormatter, req kmsg.Request, resp kmsg.Response, buffer *[]byte) error {
	c.correlation++
	out, _ := requestBuffers.Get().(*[]byte)
	*out = formatter.AppendRequest((*out)[:0], req, c.correlation)
	_, err := c.Write(*out)
	requestBuffers.Put(out)
	if err != nil {
		return err
	}
	body, err := c.readAnswer(buffer)
	if err != nil {
		return err
	}
	resp.SetVersion(req.GetVersion())
	if req.IsFlexible() && len(body) > 0 {
		body = body[1:] // the header's tagged fields, of which no version of Kafka has any
	}
	return resp.ReadFrom(body)
}

// trustedSize is how much room an answer gets on its word. Beyond that, its buffer grows as its bytes arrive.
const trustedSize = 16 << 20

func (c *conn) readAnswer(buffer *[]byte) ([]byte, error) {
	const header = 8 // the size, then the correlation id
	in := slices.Grow((*buffer)[:0], 512)
	n, err := io.ReadAtLeast(c, in[:cap(in)], header)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return nil, errNotKafka
	case errors.Is(err, io.EOF):
		return nil, fmt.Errorf("the broker closed the connection (it may be restarting, or need TLS or SASL): %w", err)
	case err != nil:
		return nil, err
	}
	in = in[:n]
	size := 4 + int(int32(binary.BigEndian.Uint32(in)))
	if int32(binary.BigEndian.Uint32(in[4:])) != c.correlation || size < n {
		return nil, errNotKafka
	}
	for err == nil && len(in) < size {
		have, more := len(in), min(size-len(in), max(len(in), trustedSize))
		in = slices.Grow(in, more)[:have+more]
		_, err = io.ReadFull(c, in[have:])
	}
	*buffer = in
	return in[header:], err
}
