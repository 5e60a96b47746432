// Package wake lets one goroutine tell another that there is something to look at.
package wake

// Up signals a channel of capacity 1, unless a signal is already pending.
func Up(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
