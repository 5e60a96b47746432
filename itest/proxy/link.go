package proxy

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"
)

const (
	chunkSize = 32 << 10
	// chunksInFlight bounds what a direction holds, after which TCP pushes back on the sender.
	chunksInFlight = 256
	// splitWait is how long the end of a reply waits if it may be the start of an address to disguise.
	splitWait = 10 * time.Millisecond
)

// link is one client's connection.
type link struct {
	network *Network
	client  net.Conn
	renames []rename
	gates   []<-chan struct{} // nothing passes while there are any; guarded by network.mu
}

type rename struct{ from, to []byte }

// chunk is some data, or the end of it if there is none.
type chunk struct {
	data []byte
	due  time.Time
}

func (l *link) forward(target string) {
	defer l.client.Close()
	ctx := l.network.ctx
	l.awaitGates(false)
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	hangUp := func() { _, _ = l.client.Close(), server.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	requests, replies := make(chan chunk, chunksInFlight), make(chan chunk, chunksInFlight)
	var pumps sync.WaitGroup
	pumps.Go(func() { l.read(l.client, requests, nil) })
	pumps.Go(func() { l.read(server, replies, l.renames) })
	pumps.Go(func() {
		l.write(server, requests, true)
		// A full close could reset the connection before the broker has read what it was sent.
		if tcp, ok := server.(*net.TCPConn); ok {
			_ = tcp.CloseWrite()
		}
	})
	l.write(l.client, replies, false)
	_ = l.client.Close()
	pumps.Wait()
}

func (l *link) read(from net.Conn, chunks chan<- chunk, renames []rename) {
	defer close(chunks)
	buffer := make([]byte, chunkSize)
	for {
		n, err := from.Read(buffer)
		data := bytes.Clone(buffer[:n])
		for err == nil && n > 0 && endsInsideName(data, renames) {
			_ = from.SetReadDeadline(time.Now().Add(splitWait))
			n, _ = from.Read(buffer) // A lasting error comes again with the next read.
			_ = from.SetReadDeadline(time.Time{})
			data = append(data, buffer[:n]...)
		}
		for _, r := range renames {
			data = bytes.ReplaceAll(data, r.from, r.to)
		}
		chunks <- chunk{data, time.Now().Add(time.Duration(l.network.delay.Load()))}
		if err != nil {
			return
		}
	}
}

// write drains chunks even when nobody takes them, so that read never blocks for good.
func (l *link) write(to net.Conn, chunks <-chan chunk, requests bool) {
	for c := range chunks {
		if wait := time.Until(c.due); wait > 0 {
			select {
			case <-time.After(wait):
			case <-l.network.ctx.Done():
			}
		}
		l.awaitGates(requests && len(c.data) > 0)
		_, _ = to.Write(c.data)
	}
}

func (l *link) awaitGates(countAsHeld bool) {
	n := l.network
	for n.ctx.Err() == nil {
		n.mu.Lock()
		if len(l.gates) == 0 {
			n.mu.Unlock()
			return
		}
		gate := l.gates[0]
		n.mu.Unlock()
		if countAsHeld {
			countAsHeld = false
			n.held.Add(1)
			defer n.held.Add(-1)
		}
		select {
		case <-gate:
		case <-n.ctx.Done():
		}
	}
}

func endsInsideName(data []byte, renames []rename) bool {
	for _, r := range renames {
		for n := 1; n < len(r.from); n++ {
			if bytes.HasSuffix(data, r.from[:n]) {
				return true
			}
		}
	}
	return false
}
