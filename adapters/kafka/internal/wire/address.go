package wire

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// Addresses turns a broker list, as people type it, into host:port pairs. An entry may hold several addresses with
// commas or spaces between them, may start with a listener name (PLAINTEXT://), and may leave out port 9092.
func Addresses(list []string) ([]string, error) {
	var addresses []string
	for _, typed := range strings.FieldsFunc(strings.Join(list, ","), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		address, err := cleanAddress(typed)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	if len(addresses) == 0 {
		return nil, errors.New("no broker address is given")
	}
	return addresses, nil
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
