package itest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"
	"github.com/moby/moby/client"
	"github.com/testcontainers/testcontainers-go"
	"golang.org/x/sync/errgroup"
)

const (
	// ownerLabel holds a port that the container's creator keeps locked.
	ownerLabel = "evenkeel.itest.owner"
	configDir  = "/etc/itest"
	dataDir    = "/tmp/itest"
)

// A pod is the containers of one broker installation. They share the network of
// an idle container that publishes every port, so an address means the same to
// the test, to the other nodes and to tools, whichever nodes are running.
type pod struct {
	image     string
	docker    client.APIClient
	owner     port
	locks     []io.Closer
	published map[port]port     // on the host -> in the pod
	files     map[string]string // for every container, as in process
	idle      []string          // what the idle container runs
	tools     *Container
	nodes     []*Node
	close     func() error
}

// launch runs build, which describes the nodes, and starts them all.
func launch(ctx context.Context, image string, build func(*pod) error) (*pod, error) {
	p := &pod{image: image, published: map[port]port{}, files: map[string]string{}, idle: []string{"sleep", "2147483647"}}
	p.close = sync.OnceValue(p.remove)
	if err := p.start(ctx, build); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

func (p *pod) start(ctx context.Context, build func(*pod) error) error {
	var err error
	if p.docker, err = connect(ctx); err != nil {
		return err
	}
	p.removeOrphans(ctx)
	if p.owner, err = p.reserve(); err != nil {
		return err
	}
	if err := build(p); err != nil {
		return err
	}
	if p.tools, err = p.create(ctx, process{command: p.idle}); err != nil {
		return err
	}
	if err := p.tools.inner.Start(ctx); err != nil {
		return err
	}
	for _, n := range p.nodes {
		if n.Container, err = p.create(ctx, n.process); err != nil {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, n := range p.nodes {
		group.Go(func() error { return n.start(ctx) })
	}
	return group.Wait()
}

// removeOrphans removes what a test binary left running when it panicked, timed
// out or was killed. It is a courtesy, so its failures do not fail this start.
func (p *pod) removeOrphans(ctx context.Context) {
	found, _ := p.list(ctx, ownerLabel)
	for _, c := range found {
		owner, err := strconv.ParseUint(c.Labels[ownerLabel], 10, 16)
		if err != nil {
			continue
		}
		if lock, err := port(owner).lock(); err == nil {
			_ = p.removeContainer(ctx, c.ID)
			_ = lock.Close()
		}
	}
}

func (p *pod) list(ctx context.Context, label string) ([]container.Summary, error) {
	found, err := p.docker.ContainerList(ctx, client.ContainerListOptions{All: true, Filters: client.Filters{}.Add("label", label)})
	return found.Items, err
}

func (p *pod) removeContainer(ctx context.Context, id string) error {
	_, err := p.docker.ContainerRemove(ctx, id, client.ContainerRemoveOptions{Force: true, RemoveVolumes: true})
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}

// remove goes by label, to include a container whose creation was interrupted.
func (p *pod) remove() error {
	if p.docker == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	found, err := p.list(ctx, fmt.Sprintf("%s=%d", ownerLabel, p.owner))
	var group errgroup.Group
	for _, c := range found {
		group.Go(func() error { return p.removeContainer(ctx, c.ID) })
	}
	err = errors.Join(err, group.Wait(), p.docker.Close())
	for _, lock := range p.locks {
		err = errors.Join(err, lock.Close())
	}
	return err
}

func (p *pod) reserve() (port, error) {
	reserved, lock, err := reservePort()
	if err == nil {
		p.locks = append(p.locks, lock)
	}
	return reserved, err
}

// publish reserves n ports, each with the same number in the pod and on the host.
func (p *pod) publish(n int) ([]port, error) {
	ports := make([]port, n)
	for i := range ports {
		var err error
		if ports[i], err = p.reserve(); err != nil {
			return nil, err
		}
		p.published[ports[i]] = ports[i]
	}
	return ports, nil
}

// A process is what a container runs.
type process struct {
	command []string
	env     map[string]string
	files   map[string]string // contents, by name within configDir
}

// add describes a node. Its ready function returns nil once it serves clients.
func (p *pod) add(name string, run process, ready func(context.Context) error) *Node {
	n := &Node{name: name, process: run, ready: ready}
	p.nodes = append(p.nodes, n)
	return n
}

func (p *pod) create(ctx context.Context, run process) (*Container, error) {
	request := testcontainers.ContainerRequest{
		Image:      p.image,
		Entrypoint: run.command,
		Env:        run.env,
		Labels:     map[string]string{ownerLabel: fmt.Sprint(p.owner)},
		// The images differ in their users, and copied files belong to root.
		ConfigModifier: func(c *container.Config) { c.User = "0" },
	}
	for name, content := range merge(p.files, run.files) {
		request.Files = append(request.Files, testcontainers.ContainerFile{
			Reader: strings.NewReader(content), ContainerFilePath: configDir + "/" + name, FileMode: 0o644,
		})
	}
	if p.tools != nil {
		request.HostConfigModifier = func(c *container.HostConfig) {
			c.NetworkMode = container.NetworkMode("container:" + p.tools.inner.GetContainerID())
		}
	} else {
		bindings := network.PortMap{}
		for outer, inner := range p.published {
			exposed := fmt.Sprintf("%d/tcp", inner)
			request.ExposedPorts = append(request.ExposedPorts, exposed)
			bindings[network.MustParsePort(exposed)] = []network.PortBinding{{HostIP: loopback, HostPort: fmt.Sprint(outer)}}
		}
		request.HostConfigModifier = func(c *container.HostConfig) { c.PortBindings = bindings }
	}
	created, err := testcontainers.GenericContainer(ctx, testcontainers.GenericContainerRequest{ContainerRequest: request})
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", p.image, err)
	}
	return &Container{inner: created, docker: p.docker}, nil
}
