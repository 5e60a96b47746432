package itest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/moby/moby/api/pkg/stdcopy"
	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
)

const (
	waitLimit    = 5 * time.Minute
	attemptLimit = 15 * time.Second
	pollInterval = 200 * time.Millisecond
)

// A Container runs commands next to a broker.
type Container struct {
	inner  testcontainers.Container
	docker client.APIClient
}

// Exec runs a command and returns its standard output. If the command fails,
// the error holds its exit status and all that it printed.
func (c *Container) Exec(ctx context.Context, command ...string) (string, error) {
	if len(command) == 0 {
		return "", errors.New("itest: Exec needs a command")
	}
	status, output, err := c.inner.Exec(ctx, command)
	var stdout, stderr bytes.Buffer
	if err == nil {
		_, err = stdcopy.StdCopy(&stdout, &stderr, output)
	}
	if err == nil && status != 0 {
		err = fmt.Errorf("exit status %d:\n%s%s", status, &stdout, &stderr)
	}
	return stdout.String(), wrap("run "+command[0], err)
}

// WriteFile puts a file at an absolute path, creating its directories.
func (c *Container) WriteFile(ctx context.Context, path string, content []byte) error {
	return wrap("write "+path, c.inner.CopyToContainer(ctx, content, path, 0o644))
}

// A Node is one broker process in a container of its own. Its addresses and its
// data survive Stop and Kill. While it is down, the engine may accept a
// connection to it and close that at once, rather than refuse it.
type Node struct {
	*Container
	name    string
	process process
	ready   func(context.Context) error
}

// Start starts a stopped or killed node and waits until it serves clients. A
// Kafka node needs the controller quorum for that: if several nodes are down,
// start them concurrently.
func (n *Node) Start(ctx context.Context) error { return wrap("start "+n.name, n.start(ctx)) }

func (n *Node) start(ctx context.Context) error {
	if _, err := n.docker.ContainerStart(ctx, n.inner.GetContainerID(), client.ContainerStartOptions{}); err != nil {
		return err
	}
	err := poll(ctx, func(ctx context.Context) error {
		err := n.ready(ctx)
		if err == nil {
			return nil
		}
		if state, stateErr := n.inner.State(ctx); stateErr == nil && !state.Running {
			return backoff.Permanent(fmt.Errorf("exit status %d", state.ExitCode))
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("%w; the log of %s ends:\n%s", err, n.name, n.logTail(ctx))
	}
	return nil
}

// Stop shuts the node down cleanly and waits for that. After a minute it kills it.
func (n *Node) Stop(ctx context.Context) error {
	_, err := n.docker.ContainerStop(ctx, n.inner.GetContainerID(), client.ContainerStopOptions{Timeout: new(60)})
	return wrap("stop "+n.name, err)
}

// Kill ends the node with SIGKILL and waits until it is gone.
func (n *Node) Kill(ctx context.Context) error {
	id := n.inner.GetContainerID()
	if _, err := n.docker.ContainerKill(ctx, id, client.ContainerKillOptions{}); err != nil {
		return wrap("kill "+n.name, err)
	}
	gone := n.docker.ContainerWait(ctx, id, client.ContainerWaitOptions{})
	select {
	case <-gone.Result:
		return nil
	case err := <-gone.Error:
		return wrap("kill "+n.name, err)
	}
}

// Pause freezes the node. Its connections stay open, and nothing answers on them.
func (n *Node) Pause(ctx context.Context) error {
	_, err := n.docker.ContainerPause(ctx, n.inner.GetContainerID(), client.ContainerPauseOptions{})
	return wrap("pause "+n.name, err)
}

// Unpause lets a paused node go on.
func (n *Node) Unpause(ctx context.Context) error {
	_, err := n.docker.ContainerUnpause(ctx, n.inner.GetContainerID(), client.ContainerUnpauseOptions{})
	return wrap("unpause "+n.name, err)
}

// Logs returns all that the node has printed, across restarts.
func (n *Node) Logs(ctx context.Context) (string, error) {
	logs, err := n.inner.Logs(ctx)
	if err != nil {
		return "", wrap("read the log of "+n.name, err)
	}
	defer logs.Close()
	text, err := io.ReadAll(logs)
	return string(text), wrap("read the log of "+n.name, err)
}

func (n *Node) logTail(ctx context.Context) string {
	// The log matters most when ctx has just expired.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	text, err := n.Logs(ctx)
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-50):], "\n")
}

// poll calls try until it returns nil or a backoff.Permanent error. When time
// runs out, the error also says why the last complete attempt failed.
func poll(ctx context.Context, try func(context.Context) error) error {
	var last error
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		attempt, cancel := context.WithTimeout(ctx, attemptLimit)
		defer cancel()
		err := try(attempt)
		if ctx.Err() == nil {
			last = err
		}
		return struct{}{}, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(pollInterval)), backoff.WithMaxElapsedTime(waitLimit))
	if err != nil && ctx.Err() != nil {
		return errors.Join(context.Cause(ctx), last)
	}
	return err
}

func wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("itest: %s: %w", action, err)
}
