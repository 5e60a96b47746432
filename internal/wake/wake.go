// Package wake lets one goroutine tell another that there is something to look at.
package wake

// Up leaves a note in a channel of capacity 1, unless one is there already.
func Up(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
