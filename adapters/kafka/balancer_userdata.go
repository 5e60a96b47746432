package kafka

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"math"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// balancerMagic opens user data: "ek" and the format's version.
const balancerMagic = "ek\x01"

// balancerUserData is what a member tells the leader when it joins. On the wire
// it is the magic and then the fields in this order, numbers as unsigned varints
// and the rest with such a length in front. Later releases may append fields.
type balancerUserData struct {
	weight int
	token  uint64 // tells one join from all others in a group's description; 0 if nobody will look
	epoch  uint64 // the newer of two claims to a partition has the greater epoch
	zone   string
	name   string
	claims []byte // see encodeBalancerClaims; left encoded until the partitions are known
}

func (d balancerUserData) encode() []byte {
	data := []byte(balancerMagic)
	for _, number := range []uint64{uint64(d.weight), d.token, d.epoch} {
		data = binary.AppendUvarint(data, number)
	}
	for _, field := range [][]byte{[]byte(d.zone), []byte(d.name), d.claims} {
		data = append(binary.AppendUvarint(data, uint64(len(field))), field...)
	}
	return data
}

// decodeBalancerUserData returns the zero value and false for anything unreadable.
func decodeBalancerUserData(data []byte) (balancerUserData, bool) {
	r := balancerReader{data: data}
	magic := r.take(uint64(len(balancerMagic)))
	weight, token, epoch := r.number(), r.number(), r.number()
	zone, name, claims := r.take(r.number()), r.take(r.number()), r.take(r.number())
	if r.failed || string(magic) != balancerMagic || weight > allocate.MaxWeight {
		return balancerUserData{}, false
	}
	return balancerUserData{weight: int(weight), token: token, epoch: epoch, zone: string(zone), name: string(name), claims: claims}, true
}

// balancerTopicKey stands for a topic's name, which would otherwise be most of
// the user data. Two topics with one key share their history, which costs moves.
func balancerTopicKey(topic string) uint32 { return crc32.ChecksumIEEE([]byte(topic)) }

// encodeBalancerClaims writes, for each topic, its key in 4 bytes, the number of
// partitions, and each partition's distance from the one before it.
func encodeBalancerClaims(owned map[string][]int) []byte {
	var claims []byte
	for _, topic := range slices.Sorted(maps.Keys(owned)) {
		claims = binary.BigEndian.AppendUint32(claims, balancerTopicKey(topic))
		claims = binary.AppendUvarint(claims, uint64(len(owned[topic])))
		previous := 0
		for _, partition := range slices.Sorted(slices.Values(owned[topic])) {
			claims = binary.AppendUvarint(claims, uint64(partition-previous))
			previous = partition
		}
	}
	return claims
}

// decodeBalancerClaim reads the first topic of claims, and appends its partitions to buffer.
// At a fault it returns the partitions so far, and no rest.
func decodeBalancerClaim(claims []byte, buffer []int) (topicKey uint32, partitions []int, rest []byte) {
	if len(claims) < 4 {
		return 0, buffer, nil
	}
	topicKey = binary.BigEndian.Uint32(claims)
	count, size := binary.Uvarint(claims[4:])
	at, partition := 4+size, uint64(0)
	for ; count > 0 && size > 0; count-- {
		var step uint64
		step, size = binary.Uvarint(claims[at:])
		if partition += step; size <= 0 || partition > math.MaxInt32 {
			return topicKey, buffer, nil
		}
		buffer, at = append(buffer, int(partition)), at+size
	}
	if size <= 0 {
		return topicKey, buffer, nil
	}
	return topicKey, buffer, claims[at:]
}

// balancerReader yields zero values once it has failed, so callers check only at the end.
type balancerReader struct {
	data   []byte
	failed bool
}

func (r *balancerReader) number() uint64 {
	number, size := binary.Uvarint(r.data)
	if size <= 0 {
		*r = balancerReader{failed: true}
		return 0
	}
	r.data = r.data[size:]
	return number
}

func (r *balancerReader) take(size uint64) []byte {
	if size > uint64(len(r.data)) {
		*r = balancerReader{failed: true}
		return nil
	}
	taken := r.data[:size]
	r.data = r.data[size:]
	return taken
}
