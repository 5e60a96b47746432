package rocketmq

import (
	"net/url"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// An instance name is the only thing that members of a group learn about each other:
//
//	evenkeel1#<strategy>#<fallback>#<zone>#<weight>#<name>#<token>
//
// Fields are query-escaped, which keeps them clear of this separator, of the
// client id's "@", and of the "/" that would split a broadcast offset path.
const (
	instanceVersion   = "evenkeel1"
	instanceSeparator = "#"
	instanceFields    = 7
)

// instanceInfo is what an instance name says about its member.
type instanceInfo struct {
	strategy, fallback string
	zone, name         string
	weight             int
}

func (i instanceInfo) format(token string) string {
	fields := []string{instanceVersion, i.strategy, i.fallback, i.zone, strconv.Itoa(i.weight), i.name, token}
	for n, field := range fields {
		fields[n] = url.QueryEscape(field)
	}
	return strings.Join(fields, instanceSeparator)
}

// parseInstance reads a client id, <address>@<instance>[@<unit>]. It reports
// false for any member that does not speak this version of the format.
func parseInstance(clientID string) (instanceInfo, bool) {
	_, instance, _ := strings.Cut(clientID, "@")
	instance, _, _ = strings.Cut(instance, "@")
	fields := strings.Split(instance, instanceSeparator)
	if len(fields) < instanceFields || fields[0] != instanceVersion {
		return instanceInfo{}, false
	}
	for n, field := range fields {
		var err error
		if fields[n], err = url.QueryUnescape(field); err != nil {
			return instanceInfo{}, false
		}
	}
	weight, err := strconv.Atoi(fields[4])
	if err != nil || weight < 0 || weight > allocate.MaxWeight {
		return instanceInfo{}, false
	}
	return instanceInfo{strategy: fields[1], fallback: fields[2], zone: fields[3], weight: weight, name: fields[5]}, true
}
