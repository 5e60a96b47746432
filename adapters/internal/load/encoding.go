package load

import (
	"encoding/binary"
	"math"
)

// Size is the length of an encoded load: the high half of a big-endian IEEE 754 single, which is right to within 0.4%.
const Size = 2

// most keeps a peer's number from overflowing a sum.
const most = 1 << 60

// Append encodes a load.
func Append(data []byte, load float64) []byte {
	const half = 1 << 15
	return binary.BigEndian.AppendUint16(data, uint16((math.Float32bits(float32(min(load, most)))+half)>>16))
}

// Decode reads the load at the start of data. Anything that is not one is unknown.
func Decode(data []byte) float64 {
	if len(data) < Size {
		return 0
	}
	load := float64(math.Float32frombits(uint32(binary.BigEndian.Uint16(data)) << 16))
	if load > 0 && load <= most {
		return load
	}
	return 0
}
