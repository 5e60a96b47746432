//go:build unix

package faults

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"github.com/evenkeel/evenkeel/itest/ordercheck"
)

// consumer is the parent's handle on a consumer process.
type consumer struct {
	owner   int
	process *os.Process
	orders  io.WriteCloser
	exited  atomic.Bool
	err     error // once it has exited
}

// start fills a place in the group with a new process.
func (r *run) start(place int) error {
	r.owners++
	text, err := json.Marshal(brief{r.Target, r.topic, r.group, r.journalPath(), r.owners, r.Seed, r.standing})
	if err != nil {
		return err
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(r.Dir, fmt.Sprintf("consumer-%d.log", r.owners)))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.CommandContext(r.ctx, program)
	cmd.Env = append(os.Environ(), childVariable+"="+string(text))
	cmd.Stdout, cmd.Stderr = log, log
	c := &consumer{owner: r.owners}
	if c.orders, err = cmd.StdinPipe(); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	c.process, r.consumers[place] = cmd.Process, c
	r.running.Go(func() {
		c.err = cmd.Wait()
		if err := r.journal.Record(ordercheck.Event{Step: ordercheck.Died, Owner: c.owner}); err != nil {
			r.abort(err)
		}
		c.exited.Store(true)
	})
	return nil
}

// tell and signal fail only for a process that has exited, which the run notices when it settles.
func (c *consumer) tell(o order)              { _ = json.NewEncoder(c.orders).Encode(o) }
func (c *consumer) signal(sig syscall.Signal) { _ = c.process.Signal(sig) }

// tellAll gives an order to every consumer, also to those that start before it is undone.
func (r *run) tellAll(do, undo order) (undoIt func()) {
	tell := func(o, standing order) {
		r.standing = standing
		for _, c := range r.consumers {
			c.tell(o)
		}
	}
	tell(do, do)
	return func() { tell(undo, order{}) }
}

func (r *run) replace(place int) {
	r.stop(r.consumers[place])
	r.must(r.start(place))
}

// stop asks for a clean stop, and kills a process that takes too long, as a supervisor would.
func (r *run) stop(c *consumer) {
	_ = c.orders.Close()
	if !r.await(c.exited.Load) {
		c.signal(syscall.SIGKILL)
		r.await(c.exited.Load)
	}
	if c.exited.Load() && c.err != nil {
		r.mishap("consumer %d did not stop cleanly: %v", c.owner, c.err)
	}
}

// revive replaces the processes that ended by themselves.
func (r *run) revive() {
	for place, c := range r.consumers {
		if c.exited.Load() && r.ctx.Err() == nil {
			r.mishap("consumer %d ended by itself: %v", c.owner, c.err)
			r.must(r.start(place))
		}
	}
}
