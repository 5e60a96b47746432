package client

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

var (
	secureListener = regexp.MustCompile(`(?i)(ssl|tls|https).*://`)
	legalTopicName = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)
)

// CheckTopicName returns why Kafka would refuse name, or nil.
func CheckTopicName(name string) error {
	if !legalTopicName.MatchString(name) || name == "." || name == ".." {
		return fmt.Errorf("%.300q is not a topic name, which has 1 to 249 letters, digits, dots, dashes and underscores", name)
	}
	return nil
}

// addresses turns a broker list, as people type it, into host:port pairs. An entry may hold several addresses with
// commas or spaces between them, may start with a listener name (PLAINTEXT://), and may leave out port 9092.
// secure reports whether some listener name asks for TLS.
func addresses(list []string) (clean []string, secure bool, err error) {
	for _, typed := range strings.FieldsFunc(strings.Join(list, ","), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		address, err := cleanAddress(typed)
		if err != nil {
			return nil, false, err
		}
		if !slices.Contains(clean, address) {
			clean = append(clean, address)
		}
		secure = secure || secureListener.MatchString(typed)
	}
	if len(clean) == 0 {
		return nil, false, errors.New("no broker address is given")
	}
	return clean, secure, nil
}

func cleanAddress(typed string) (string, error) {
	if strings.Contains(typed, "@") {
		return "", errors.New("a broker address holds credentials; give them as a SASL mechanism")
	}
	address := typed
	if _, rest, found := strings.Cut(address, "://"); found {
		address = rest
	}
	address = strings.TrimSuffix(address, "/")
	if ip, err := netip.ParseAddr(strings.Trim(address, "[]")); err == nil && !strings.ContainsAny(ip.Zone(), "[]:") {
		address = net.JoinHostPort(ip.String(), "9092")
	} else if !strings.Contains(address, ":") {
		address += ":9092"
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil || host == "" || strings.ContainsAny(host, `/;"'`) {
		return "", fmt.Errorf("%q is not a host:port address", typed)
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", fmt.Errorf("the port of %q is not a number from 1 to 65535", typed)
	}
	return address, nil
}
