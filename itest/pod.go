package itest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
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
	tools     *Container
	nodes     []*Node
	close     func() error
}

// launch runs build, which describes the nodes, and starts them all.
func launch(ctx context.Context, image string, build func(*pod) error) (*pod, error) {
	p := &pod{image: image, published: map[port]port{}, files: map[string]string{}}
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
	if p.tools, err = p.create(ctx, process{command: []string{"sleep", "2147483647"}}); err != nil {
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

// connect refuses an engine that is elsewhere before it dials it, and one whose
// containers testcontainers would look for elsewhere before any exists.
func connect(ctx context.Context) (client.APIClient, error) {
	settings := testcontainers.ReadConfig().Config
	for _, host := range []string{os.Getenv("DOCKER_HOST"), settings.Host, settings.TestcontainersHost} {
		if host == "" {
			continue
		}
		if err := RequireLoopback(host); err != nil {
			return nil, fmt.Errorf("the Docker engine must be on this machine: %w", err)
		}
	}
	provider, err := testcontainers.NewDockerProvider()
	if err != nil {
		return nil, fmt.Errorf("no Docker engine: %w", err)
	}
	host, err := provider.DaemonHost(ctx)
	if err != nil {
		return nil, errors.Join(err, provider.Close())
	}
	if err := RequireLoopback(host); err != nil {
		err = fmt.Errorf("%w; if the Docker engine shares this network, set TESTCONTAINERS_HOST_OVERRIDE=127.0.0.1", err)
		return nil, errors.Join(err, provider.Close())
	}
	return provider.Client(), nil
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

// merge lets later layers win.
func merge(layers ...map[string]string) map[string]string {
	merged := map[string]string{}
	for _, layer := range layers {
		maps.Copy(merged, layer)
	}
	return merged
}

// properties renders the merged layers as key=value lines.
func properties(layers ...map[string]string) string {
	merged := merge(layers...)
	var text strings.Builder
	for _, key := range slices.Sorted(maps.Keys(merged)) {
		fmt.Fprintf(&text, "%s=%s\n", key, merged[key])
	}
	return text.String()
}

// javaFlags favours a quick start and a small heap, or else peak speed.
func javaFlags(fullSpeed bool) []string {
	flags := []string{"-XX:+IgnoreUnrecognizedVMOptions", "-XX:-UsePerfData", "-XX:+ExitOnOutOfMemoryError", "-Djava.net.preferIPv4Stack=true"}
	if fullSpeed {
		return append(flags, "-Xms2g", "-Xmx2g", "-XX:+UseG1GC")
	}
	return append(flags, "-Xms128m", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1",
		"-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote")
}
