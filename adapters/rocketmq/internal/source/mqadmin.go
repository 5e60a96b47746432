package source

import (
	"github.com/evenkeel/evenkeel/internal/remoting"
)

// Reset implements [remoting.Listener].
func (m *member) Reset(queue remoting.Queue, offset int64, alone bool) {
	m.claimsMu.Lock()
	defer m.claimsMu.Unlock()
	switch c := m.claims[queue]; {
	case c != nil && !c.finished:
		m.log.Info("rocketmq: the group's offset was reset", "queue", c.name.String(), "to", offset)
		c.reset.Store(&offset)
		if l := c.lease.Load(); l != nil {
			l.revoke()
		}
	case alone:
		m.logMissedReset(queue, offset)
	}
}

func (m *member) logMissedReset(queue remoting.Queue, offset int64) {
	m.log.Warn("rocketmq: a reset of the group's offset reached this member, which does not own the queue; check the offset, and repeat it if need be",
		"topic", queue.Topic, "broker", queue.BrokerName, "queue", queue.ID, "to", offset)
}

// Status implements [remoting.Listener].
func (m *member) Status() remoting.Status {
	status := remoting.Status{Started: m.started, Workers: m.host.Workers, Subscriptions: m.subscriptions(), Saved: map[remoting.Queue]int64{}}
	for _, l := range m.currentLeases() {
		status.Saved[l.queue] = l.saved.Load()
	}
	return status
}

func (m *member) currentLeases() (leases []*lease) {
	m.claimsMu.Lock()
	defer m.claimsMu.Unlock()
	for _, c := range m.claims {
		if l := c.lease.Load(); l != nil {
			leases = append(leases, l)
		}
	}
	return leases
}
