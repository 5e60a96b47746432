package client

// ConvertIDs converts broker or partition ids between franz-go's int32 and kafka-go's int.
func ConvertIDs[To, From int | int32](ids []From) []To {
	converted := make([]To, len(ids))
	for i, id := range ids {
		converted[i] = To(id)
	}
	return converted
}
