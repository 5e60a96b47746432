package itest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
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

// connect returns a client of the Docker engine, if that is on this machine.
func connect(ctx context.Context) (client.APIClient, error) {
	settings := testcontainers.ReadConfig().Config
	_, err := os.Stat("/.dockerenv")
	inContainer := err == nil
	err = checkEngine(inContainer, os.Getenv("TESTCONTAINERS_HOST_OVERRIDE"), os.Getenv("DOCKER_HOST"), settings.Host, settings.TestcontainersHost)
	if err != nil {
		return nil, err
	}
	provider, err := testcontainers.NewDockerProvider()
	if err != nil {
		return nil, fmt.Errorf("no Docker engine: %w", err)
	}
	// Some container runtimes name a host of their own.
	host, err := provider.DaemonHost(ctx)
	if err == nil {
		err = RequireLoopback(host)
	}
	if err != nil {
		return nil, errors.Join(err, provider.Close())
	}
	return provider.Client(), nil
}

// checkEngine refuses settings under which testcontainers would dial another
// machine. Empty ones are unset.
func checkEngine(inContainer bool, hostOverride string, engines ...string) error {
	if inContainer && hostOverride == "" {
		return errors.New("in a container, testcontainers would dial the gateway, which is not loopback; " +
			"if the Docker engine shares this network, set TESTCONTAINERS_HOST_OVERRIDE=127.0.0.1")
	}
	for _, endpoint := range append(engines, hostOverride) {
		if endpoint == "" {
			continue
		}
		if err := RequireLoopback(endpoint); err != nil {
			return fmt.Errorf("the Docker engine must be on this machine: %w", err)
		}
	}
	return nil
}
