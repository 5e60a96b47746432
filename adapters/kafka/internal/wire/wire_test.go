package wire

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
)

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		" a:1 , b:2,a:1 ":         "[a:1 b:2]",
		"localhost":               "[localhost:9092]",
		"SASL_SSL://kafka-0:993/": "[kafka-0:993]",
		"::1 [::1] [::1]:7":       "[[::1]:9092 [::1]:7]",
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
