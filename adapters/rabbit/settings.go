package rabbit

import (
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel/evenkeel/adapters/internal/membership"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/group"
	"github.com/evenkeel/evenkeel/adapters/rabbit/internal/topology"
	"github.com/evenkeel/evenkeel/core/allocate"
)

const (
	// defaultAckTimeout is the broker's default for consumer_timeout.
	defaultAckTimeout = 30 * time.Minute
	// longestDuration stands for any longer one, so that sums of durations cannot overflow.
	longestDuration = 10 * 365 * 24 * time.Hour
)

// named marks an error as this package's.
func named(err error) error {
	if err != nil {
		return fmt.Errorf("rabbit: %w", err)
	}
	return nil
}

func inRange(field string, value, most int) error {
	if value < 0 || value > most {
		return fmt.Errorf("rabbit: %s is %d; it must be from 1 to %d, or 0 for the default", field, value, most)
	}
	return nil
}

// fillDuration replaces zero with the default. The least value catches a number that was given without its unit.
func fillDuration(field string, value *time.Duration, fallback, least time.Duration) error {
	if *value == 0 {
		*value = fallback
	}
	if *value = min(*value, longestDuration); *value < least {
		return fmt.Errorf("rabbit: %s is %v; it must be at least %v", field, *value, least)
	}
	return nil
}

func checkDeliveryLimit(config string, limit int) error {
	if limit == -1 {
		return nil
	}
	return inRange(config+".DeliveryLimit", min(limit, math.MaxInt32), math.MaxInt32)
}

// checkName takes a user's name, and the longest name on the broker that is made of it.
func checkName(field, name, onBroker string) error {
	if err := topology.CheckName(name, onBroker); err != nil {
		return fmt.Errorf("rabbit: %s %w", field, err)
	}
	return nil
}

// cleanNames returns the names sorted, each once.
func cleanNames(field string, names []string, onBroker func(string) string) ([]string, error) {
	if len(names) == 0 {
		return nil, fmt.Errorf("rabbit: %s is empty", field)
	}
	for i, name := range names {
		if err := checkName(fmt.Sprintf("%s[%d]", field, i), name, onBroker(name)); err != nil {
			return nil, err
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names))), nil
}

// refuseLists catches several names in one element.
func refuseLists(field string, names []string) error {
	if i := slices.IndexFunc(names, func(name string) bool { return strings.ContainsAny(name, ",;") }); i >= 0 {
		return fmt.Errorf("rabbit: %s[%d] is %q, which looks like several names; give each its own element", field, i, names[i])
	}
	return nil
}

// fillMember checks a member's settings, and fills in their defaults.
func fillMember(config string, m *group.Config) error {
	return errors.Join(fillHeartbeats(config, m), fillIdentity(config, m))
}

func fillHeartbeats(config string, m *group.Config) error {
	err := errors.Join(
		fillDuration(config+".HeartbeatTimeout", &m.Timeout, max(10*time.Second, 2*min(m.Interval, group.MaxTimeout/2)), 10*time.Millisecond),
		fillDuration(config+".WarmUp", &m.WarmUp, 5*time.Second, 0),
	)
	switch {
	case err != nil:
		return err
	case m.Timeout > group.MaxTimeout:
		return fmt.Errorf("rabbit: %s.HeartbeatTimeout must be at most %v", config, group.MaxTimeout)
	case m.Interval > m.Timeout/2:
		return fmt.Errorf("rabbit: %s.HeartbeatInterval (%v) must be at most half of HeartbeatTimeout (%v)", config, m.Interval, m.Timeout)
	}
	return fillDuration(config+".HeartbeatInterval", &m.Interval, m.Timeout/10, time.Millisecond)
}

func fillIdentity(config string, m *group.Config) error {
	if m.ID == "" {
		host, _ := os.Hostname() // it only helps whoever reads the log
		m.ID = strings.TrimPrefix(host+"-"+rand.Text()[:10], "-")
	} else if err := checkName(config+".MemberID", m.ID, m.ID); err != nil {
		return err
	}
	if err := membership.Check("", "", m.Weight); err != nil {
		return fmt.Errorf("rabbit: %s.%w", config, err)
	}
	if m.Strategy == nil {
		m.Strategy = allocate.Stable()
	}
	if _, err := membership.Guard(func() (string, error) { return m.Strategy.Name(), membership.Probe(m.Strategy) }); err != nil {
		return fmt.Errorf("rabbit: %s.Strategy: %w", config, err)
	}
	if allocate.NeedsHistory(m.Strategy) {
		return fmt.Errorf("rabbit: %s.Strategy %s needs the previous plan, which members without a leader cannot agree on; use allocate.Stable", config, m.Strategy.Name())
	}
	return nil
}
