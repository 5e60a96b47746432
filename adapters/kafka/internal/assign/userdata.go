package assign

import (
	"encoding/binary"
	"hash/crc32"
	"iter"
	"maps"
	"math"
	"slices"

	"github.com/evenkeel/evenkeel/core/allocate"
)

// magic opens user data: "ek" and the format's version.
const magic = "ek\x01"

// userData is what a member tells the leader when it joins. On the wire
// it is the magic and then the fields in this order, numbers as unsigned varints
// and the rest with such a length in front. Later releases may append fields.
type userData struct {
	weight int
	token  uint64 // tells one join from all others in a group's description; 0 if nobody will look
	epoch  uint64 // the newer of two claims to a partition has the greater epoch
	zone   string
	name   string
	claims []byte // see encodeClaims; left encoded until the partitions are known
	// holding says that the member is still working on its partitions, although the protocol is eager. It is the
	// lowest bit of a number that is left out if it is 0 and the last field.
	holding bool
	loads   []byte // see encodeLoads; left out if empty
}

func (d userData) encode() []byte {
	data := []byte(magic)
	for _, number := range []uint64{uint64(d.weight), d.token, d.epoch} {
		data = binary.AppendUvarint(data, number)
	}
	for _, field := range [][]byte{[]byte(d.zone), []byte(d.name), d.claims} {
		data = append(binary.AppendUvarint(data, uint64(len(field))), field...)
	}
	if d.holding {
		data = append(data, 1)
	} else if len(d.loads) > 0 {
		data = append(data, 0)
	}
	if len(d.loads) > 0 {
		data = append(binary.AppendUvarint(data, uint64(len(d.loads))), d.loads...)
	}
	return data
}

// decodeUserData returns the zero value and false for anything unreadable.
func decodeUserData(data []byte) (userData, bool) {
	r := reader{data: data}
	opening := r.take(uint64(len(magic)))
	weight, token, epoch := r.number(), r.number(), r.number()
	zone, name, claims := r.take(r.number()), r.take(r.number()), r.take(r.number())
	if r.failed || string(opening) != magic || weight > allocate.MaxWeight {
		return userData{}, false
	}
	return userData{
		weight: int(weight), token: token, epoch: epoch, zone: string(zone), name: string(name), claims: claims,
		holding: r.number()&1 != 0, loads: append([]byte(nil), r.take(r.number())...),
	}, true
}

// topicKey stands for a topic's name, which would otherwise be most of
// the user data. Two topics with one key share their history, which costs moves.
func topicKey(topic string) uint32 { return crc32.ChecksumIEEE([]byte(topic)) }

// encodeClaims writes, for each topic, its key in 4 bytes, the number of
// partitions, and each partition's distance from the one before it.
func encodeClaims(owned map[string][]int) []byte {
	var claims []byte
	for _, topic := range slices.Sorted(maps.Keys(owned)) {
		claims = binary.BigEndian.AppendUint32(claims, topicKey(topic))
		claims = binary.AppendUvarint(claims, uint64(len(owned[topic])))
		previous := 0
		for _, partition := range slices.Sorted(slices.Values(owned[topic])) {
			claims = binary.AppendUvarint(claims, uint64(partition-previous))
			previous = partition
		}
	}
	return claims
}

// decodeClaims yields each topic's key and partitions. It reuses the slice.
func decodeClaims(claims []byte) iter.Seq2[uint32, []int] {
	return func(yield func(uint32, []int) bool) {
		var key uint32
		for partitions := make([]int, 0, 64); len(claims) > 0; {
			if key, partitions, claims = decodeClaim(claims, partitions[:0]); !yield(key, partitions) {
				return
			}
		}
	}
}

// decodeClaim reads the first topic of claims, and appends its partitions to buffer.
// At a fault it returns the partitions so far, and no rest.
func decodeClaim(claims []byte, buffer []int) (topicKey uint32, partitions []int, rest []byte) {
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

// reader yields zero values once it has failed, so callers check only at the end.
type reader struct {
	data   []byte
	failed bool
}

func (r *reader) number() uint64 {
	number, size := binary.Uvarint(r.data)
	if size <= 0 {
		*r = reader{failed: true}
		return 0
	}
	r.data = r.data[size:]
	return number
}

func (r *reader) take(size uint64) []byte {
	if size > uint64(len(r.data)) {
		*r = reader{failed: true}
		return nil
	}
	taken := r.data[:size]
	r.data = r.data[size:]
	return taken
}
