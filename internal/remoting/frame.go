// Package remoting speaks the few requests of RocketMQ's remoting protocol that ordered sending and consuming need.
//
// The stock client keeps its transport and its lock requests private, turns TLS on for the whole process without
// verifying the server, and leaves goroutines behind. Here each connection has its own settings and ends when closed.
package remoting

import (
	"crypto/hmac"
	"crypto/sha1" //nolint:gosec // the protocol fixes HMAC-SHA1
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
)

const (
	languageGo = 9
	// version494 is the first client version to which name servers send standard JSON.
	version494 = 401
	// version500 is the first whose brokers can say that a group has saved nothing.
	version500 = 413

	flagReply  = 1
	flagOneWay = 2

	headerJSON   = 0
	headerBinary = 1

	// maxFrame is four times the Java side's default, which leaves room for brokers that allow larger messages.
	maxFrame = 64 << 20
)

var errMalformed = errors.New("malformed data")

// Fields are the named values in a command's header.
type Fields map[string]string

// Command is a request or a reply. The tags serve the JSON form of the header, which servers may answer in.
type Command struct {
	Code    int    `json:"code"`
	Version int    `json:"version"` // of the sender of what was read
	Opaque  uint32 `json:"-"`
	Flag    int    `json:"flag"`
	Remark  string `json:"remark"`
	Fields  Fields `json:"extFields"`
	Body    []byte `json:"-"`
}

// number reads a field that the protocol requires.
func (c *Command) number(field string) (int64, error) {
	n, err := strconv.ParseInt(c.Fields[field], 10, 64)
	if err != nil {
		return 0, fmt.Errorf("the reply's %s: %w", field, err)
	}
	return n, nil
}

// sign adds the credentials, and a signature over the fields' values in the order of their names and then the body.
func (c *Command) sign(credentials Credentials) {
	fields := Fields{"AccessKey": credentials.AccessKey}
	maps.Copy(fields, c.Fields)
	if credentials.SecurityToken != "" {
		fields["SecurityToken"] = credentials.SecurityToken
	}
	mac := hmac.New(sha1.New, []byte(credentials.SecretKey))
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		mac.Write([]byte(fields[name]))
	}
	mac.Write(c.Body)
	fields["Signature"] = base64.StdEncoding.EncodeToString(mac.Sum(nil))
	c.Fields = fields
}

// AppendHead appends all of the command's frame but the body.
func (c *Command) AppendHead(b []byte) []byte {
	be, start := binary.BigEndian, len(b)
	b = be.AppendUint64(b, 0) // the two lengths, filled in below
	b = be.AppendUint16(b, uint16(c.Code))
	b = append(b, languageGo)
	b = be.AppendUint16(b, version494)
	b = be.AppendUint32(b, c.Opaque)
	b = be.AppendUint32(b, uint32(c.Flag))
	b = append(be.AppendUint32(b, uint32(len(c.Remark))), c.Remark...)
	b = be.AppendUint32(b, 0)
	fieldsStart := len(b)
	for name, value := range c.Fields {
		b = append(be.AppendUint16(b, uint16(len(name))), name...)
		b = append(be.AppendUint32(b, uint32(len(value))), value...)
	}
	be.PutUint32(b[fieldsStart-4:], uint32(len(b)-fieldsStart))
	header := len(b) - start - 8
	be.PutUint32(b[start:], uint32(4+header+len(c.Body)))
	be.PutUint32(b[start+4:], headerBinary<<24|uint32(header))
	return b
}

// ReadCommand reads one frame. The command shares no memory with any other.
func ReadCommand(r io.Reader) (*Command, error) {
	var prefix [4]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size > maxFrame {
		return nil, fmt.Errorf("%w: a frame of %d bytes; check that this is a RocketMQ port, and the TLS setting", errMalformed, size)
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(r, frame); err != nil {
		return nil, err
	}
	return decodeFrame(frame)
}

func decodeFrame(frame []byte) (*Command, error) {
	in := decoder{rest: frame}
	form, header := in.number(1), in.sized(3)
	c := &Command{Body: in.rest}
	switch {
	case in.short:
		return nil, fmt.Errorf("%w: a header is longer than its frame", errMalformed)
	case form == headerBinary:
		return c, c.decodeBinaryHeader(header)
	case form == headerJSON:
		signed := struct {
			*Command
			Opaque int32 `json:"opaque"`
		}{Command: c}
		err := json.Unmarshal(header, &signed)
		c.Opaque = uint32(signed.Opaque)
		return c, err
	}
	return nil, fmt.Errorf("%w: header form %d", errMalformed, form)
}

func (c *Command) decodeBinaryHeader(header []byte) error {
	in := decoder{rest: header}
	c.Code = int(int16(in.number(2)))
	in.take(1) // language
	c.Version = int(in.number(2))
	c.Opaque = uint32(in.number(4))
	c.Flag = int(in.number(4))
	c.Remark = string(in.sized(4))
	fields := decoder{rest: in.sized(4)}
	c.Fields = Fields{}
	for len(fields.rest) > 0 {
		name := string(fields.sized(2))
		c.Fields[name] = string(fields.sized(4))
	}
	if in.short || fields.short {
		return fmt.Errorf("%w: a header is cut short", errMalformed)
	}
	return nil
}

// decoder reads big-endian data. Past the end it yields zeros and sets short, so that its user checks once.
type decoder struct {
	rest  []byte
	short bool
}

// take returns the next n bytes with no spare capacity, so that an append by their user cannot reach what follows.
func (c *decoder) take(n int64) []byte {
	if n < 0 || n > int64(len(c.rest)) {
		c.rest, c.short = nil, true
		return nil
	}
	taken := c.rest[:n:n]
	c.rest = c.rest[n:]
	return taken
}

func (c *decoder) number(width int64) (n int64) {
	for _, b := range c.take(width) {
		n = n<<8 | int64(b)
	}
	return n
}

// sized returns bytes that follow their length.
func (c *decoder) sized(width int64) []byte { return c.take(c.number(width)) }
