// Package lifetime gives every adapter's Source the same rules for Run and Close.
package lifetime

import (
	"errors"
	"sync"
)

// Guard lets one run go on at a time, and none after Close. Its zero value is ready to use.
type Guard struct {
	mu      sync.Mutex
	closed  bool
	stop    func() // of the run that goes on, or nil
	running sync.WaitGroup
}

// Run calls run, which must return once stop has been called.
func (g *Guard) Run(stop func(), run func() error) error {
	if err := g.begin(stop); err != nil {
		return err
	}
	defer g.end()
	return run()
}

func (g *Guard) begin(stop func()) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.closed:
		return errors.New("the source is closed")
	case g.stop != nil:
		return errors.New("the source is in use; give each Consume its own")
	}
	g.stop = stop
	g.running.Add(1)
	return nil
}

func (g *Guard) end() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.stop = nil
	g.running.Done()
}

// Close stops the run that goes on, and waits for it.
func (g *Guard) Close() {
	g.mu.Lock()
	g.closed = true
	if g.stop != nil {
		g.stop()
	}
	g.mu.Unlock()
	g.running.Wait()
}
