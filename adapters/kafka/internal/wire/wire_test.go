package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
)

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		" a:1 , b:2,a:1 ":         "[a:1 b:2]",
		"localhost":               "[localhost:9092]",
		"SASL_SSL://kafka-0:993/": "[kafka-0:993]",
		"::1 [::1] [::1]:7":       "[[::1]:9092 [::1]:7]",
		"[fe80::1%eth0]:7":        "[[fe80::1%eth0]:7]",
		" , ":                     "no broker address",
		"a:port":                  `the port of "a:port"`,
		"a:70000":                 `the port of "a:70000"`,
		":9092":                   "not a host:port",
		"a:1;b:2":                 "not a host:port",
		"user:hunter2@a:1":        "holds credentials",
	} {
		addresses, err := Addresses([]string{typed})
		if got := fmt.Sprint(addresses, err); !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%q gave %s, want %s", typed, got, want)
		}
	}
}

type cannedConn struct {
	net.Conn
	answer *bytes.Reader
}

func (c cannedConn) Read(p []byte) (int, error) { return c.answer.Read(p) }

func TestAnotherProtocolIsNamedAsSuch(t *testing.T) {
	for _, answer := range []string{"HTTP/1.1 400 Bad Request\r\n", "\x15\x03\x03\x00\x02\x02\x50", "\xff\xff\xff\xff\x00\x00\x00\x01"} {
		c := conn{Conn: cannedConn{answer: bytes.NewReader([]byte(answer))}, correlation: 1}
		if _, err := c.readAnswer(new([]byte)); !errors.Is(err, errNotKafka) {
			t.Errorf("%q gave %v", answer, err)
		}
	}
}

func TestAnswerPastTheTrustedSizeIsReadWhole(t *testing.T) {
	want := bytes.Repeat([]byte("abc"), trustedSize)
	answer := append(binary.BigEndian.AppendUint32(nil, uint32(4+len(want))), 0, 0, 0, 1)
	c := conn{Conn: cannedConn{answer: bytes.NewReader(append(answer, want...))}, correlation: 1}
	if body, err := c.readAnswer(new([]byte)); err != nil || !bytes.Equal(body, want) {
		t.Errorf("got %d bytes of %d, and %v", len(body), len(want), err)
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x06\x00\x00\x00\x01ok"))
	f.Add([]byte("\x7f\xff\xff\xff\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, answer []byte) {
		c, buffer := conn{Conn: cannedConn{answer: bytes.NewReader(answer)}, correlation: 1}, new([]byte)
		body, err := c.readAnswer(buffer)
		if err == nil && !bytes.HasPrefix(answer[8:], body) {
			t.Errorf("the body is %q", body)
		}
		if cap(*buffer) > 2*(len(answer)+trustedSize) {
			t.Errorf("%d bytes made a buffer of %d", len(answer), cap(*buffer))
		}
	})
}

func FuzzAddresses(f *testing.F) {
	f.Add("PLAINTEXT://a:1, [::1] b")
	f.Fuzz(func(t *testing.T, typed string) {
		clean, err := Addresses([]string{typed})
		if err != nil {
			return
		}
		if again, err := Addresses(clean); err != nil || !slices.Equal(again, clean) {
			t.Errorf("%q became %q and %v", clean, again, err)
		}
	})
}
