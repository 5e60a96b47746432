package allocation

import (
	"encoding/base64"
	"encoding/binary"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// An instance name is the only thing that members of a group learn about each other:
//
//	evenkeel1#<strategy>#<fallback>#<zone>#<weight>#<name>#<token>[#<topics>]
//
// Fields are query-escaped, which keeps them clear of this separator, of the
// client id's "@", and of the "/" that would split a broadcast offset path.
const (
	instanceVersion   = "evenkeel1"
	instanceSeparator = "#"
	instanceFields    = 7

	topicHashLength = 5
	// maxTopics keeps a client id short enough for the file that mqadmin names after it.
	maxTopics = 24
)

// instanceInfo is what an instance name says about its member.
type instanceInfo struct {
	strategy, fallback string
	zone, name         string
	weight             int
	// topics has the hash of each topic that the member reads, or is empty if it does not say.
	topics string
}

func (i instanceInfo) format(token string) string {
	fields := []string{instanceVersion, i.strategy, i.fallback, i.zone, strconv.Itoa(i.weight), i.name, token}
	if i.topics != "" {
		fields = append(fields, i.topics)
	}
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
	info := instanceInfo{strategy: fields[1], fallback: fields[2], zone: fields[3], weight: weight, name: fields[5]}
	if len(fields) > instanceFields && len(fields[instanceFields])%topicHashLength == 0 {
		info.topics = fields[instanceFields]
	}
	return info, true
}

func hashTopics(topics []string) string {
	if len(topics) > maxTopics {
		return ""
	}
	var hashes strings.Builder
	for _, topic := range slices.Sorted(slices.Values(topics)) {
		hashes.WriteString(base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint64(nil, xxhash.Sum64String(topic)))[:topicHashLength])
	}
	return hashes.String()
}

// AllNameTopics reports whether every client id says which topics its member reads.
func AllNameTopics(clientIDs []string) bool {
	return !slices.ContainsFunc(clientIDs, func(id string) bool {
		info, _ := parseInstance(id)
		return info.topics == ""
	})
}

// subscribers leaves out the members that do not read the topic. A member that does not name its topics counts all the
// others, so beside one nobody is left out.
func subscribers(clientIDs []string, topic string) []string {
	if !AllNameTopics(clientIDs) {
		return clientIDs
	}
	hash := hashTopics([]string{topic})
	return slices.DeleteFunc(slices.Clone(clientIDs), func(id string) bool {
		info, _ := parseInstance(id)
		for rest := info.topics; rest != ""; rest = rest[topicHashLength:] {
			if rest[:topicHashLength] == hash {
				return false
			}
		}
		return true
	})
}
