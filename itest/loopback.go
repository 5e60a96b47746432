package itest

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
)

// RequireLoopback returns an error unless every endpoint is on this machine.
// An endpoint is a host, a host:port or a URL. It neither dials nor resolves:
// the only name it accepts is localhost.
func RequireLoopback(endpoints ...string) error {
	for _, endpoint := range endpoints {
		host := strings.TrimSpace(endpoint)
		if strings.Contains(host, "://") {
			u, err := url.Parse(host)
			if err != nil {
				// The parser's message would repeat the URL, password and all.
				return errors.New("itest: an endpoint is not a valid URL, so it may not be loopback")
			}
			if u.Scheme == "unix" || u.Scheme == "npipe" {
				continue
			}
			host = u.Hostname()
		} else if h, _, err := net.SplitHostPort(host); err == nil {
			host = h
		}
		ip, _ := netip.ParseAddr(host)
		if !ip.IsLoopback() && !strings.EqualFold(host, "localhost") {
			return fmt.Errorf("itest: host %q is not loopback", host)
		}
	}
	return nil
}
