// Package membership holds what the adapters' group hooks have in common: they
// run inside a client that takes no error and does not survive a panic, on data
// that other members sent.
package membership

import (
	"fmt"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// maxText is the longest zone or name, in bytes, that a member may announce.
const maxText = 255

// Check reports a setting that a member may not announce. The error starts with
// the field's name, for the caller to put its configuration type's in front.
func Check(zone, name string, weight int) error {
	for field, text := range map[string]string{"Zone": zone, "Name": name} {
		if len(text) > maxText {
			return fmt.Errorf("%s must be at most %d bytes long, got %d", field, maxText, len(text))
		}
	}
	if weight < 0 || weight > allocate.MaxWeight {
		return fmt.Errorf("%s must be from 0 to %d, got %d", "Weight", allocate.MaxWeight, weight)
	}
	return nil
}

// Probe tries strategy on the smallest group, so that bad parameters show at
// construction and not at the first rebalance.
func Probe(strategy allocate.Strategy) error {
	_, err := Guard(func() (allocate.Plan, error) {
		return strategy.Allocate(allocate.Group{Members: []allocate.Member{{ID: "probe"}}, Queues: []allocate.Queue{{Topic: "probe"}}})
	})
	if err != nil {
		return fmt.Errorf("strategy %q fails on a group of one: %w", strategy.Name(), err)
	}
	return nil
}

// UseNames replaces each member's id with its name, where names[i] is set and is
// no other member's name or id. It returns the names that were not unique.
func UseNames(members []allocate.Member, names []string) (repeated []string) {
	var uses map[string]int
	for i, name := range names {
		if name == "" {
			continue
		}
		if uses == nil {
			uses = make(map[string]int, 2*len(members))
			for j, member := range members {
				uses[member.ID]++
				uses[names[j]]++
			}
		}
		if uses[name] == 1 {
			members[i].ID = name
		} else {
			repeated = append(repeated, name)
		}
	}
	return repeated
}

// Guard runs a user's code and turns its panic into an error.
func Guard[T any](run func() (T, error)) (result T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return run()
}
