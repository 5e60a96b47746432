package orderly

import "fmt"

// Resume lets a paused key be sent again. All that was queued behind its failed message has failed too, so resend from
// that message on.
func (p *Producer) Resume(topic string, key []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	k := topicKey{topic, string(key)}
	if _, paused := p.paused[k]; paused {
		delete(p.paused, k)
		p.held--
		p.heldBytes -= len(key)
		p.offerRoom()
	}
}

// pause needs the lock.
func (p *Producer) pause(msg *Message, cause error) {
	k := keyOf(msg)
	if _, paused := p.paused[k]; paused {
		return
	}
	p.paused[k] = cause
	p.held++
	p.heldBytes += len(k.key)
	if p.logLimit.Allow() && p.life.Err() == nil {
		p.cfg.Logger.Error("orderly: a send failed, and its key is paused until Resume",
			"topic", k.topic, "key", k.key, "error", cause)
	}
}

// anyPaused returns the error of some paused key, or nil. It needs the lock.
func (p *Producer) anyPaused() error {
	for k, cause := range p.paused {
		return pausedError(k, cause)
	}
	return nil
}

func pausedError(k topicKey, cause error) error {
	return fmt.Errorf("%w (topic %q, key %.100q): %w", ErrPaused, k.topic, k.key, cause)
}
