//go:build containers

// Package release_test uses the module as a user would: from outside the checkout. It needs no container, but is too
// slow for the quick tests.
package release_test

import (
	"bufio"
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/evenkeel/evenkeel/itest/internal/manual"
)

const (
	modulePath = "github.com/evenkeel/evenkeel"
	checkout   = "../../.."
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, dir string, env []string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v\n%s", command, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func TestReadmeProgramRunsOutsideTheCheckout(t *testing.T) {
	version := module.Version{Path: modulePath, Version: "v0.0.1"}
	proxy := t.TempDir()
	versions := filepath.Join(proxy, modulePath, "@v")
	must(t, os.MkdirAll(versions, 0o755))
	var archive bytes.Buffer
	must(t, zip.CreateFromDir(&archive, version, checkout))
	goMod, err := os.ReadFile(filepath.Join(checkout, "go.mod"))
	must(t, err)
	for name, content := range map[string][]byte{
		"list": []byte("v0.0.1\n"), "v0.0.1.info": []byte(`{"Version":"v0.0.1"}`), "v0.0.1.mod": goMod, "v0.0.1.zip": archive.Bytes(),
	} {
		must(t, os.WriteFile(filepath.Join(versions, name), content, 0o644))
	}

	// A module cache of its own keeps this made-up version out of the user's. Dependencies come from the user's.
	dependencies := "file://" + run(t, checkout, nil, "go", "env", "GOMODCACHE") + "/cache/download"
	env := []string{"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath -mod=mod", "GOSUMDB=off", "GOWORK=off", "GIT_ALLOW_PROTOCOL=file"}

	t.Run("module zip", func(t *testing.T) {
		runReadmeProgram(t, "v0.0.1", append(env, "GOPROXY=file://"+proxy+","+dependencies))
	})
	t.Run("git URL", func(t *testing.T) {
		repository := filepath.Join(t.TempDir(), "evenkeel")
		must(t, zip.Unzip(repository, version, filepath.Join(versions, "v0.0.1.zip")))
		// In a linked worktree .git is a file, which the zip includes. It would send the commit to the real repository.
		must(t, os.RemoveAll(filepath.Join(repository, ".git")))
		run(t, repository, nil, "git", "init", "-q", "-b", "main")
		run(t, repository, nil, "git", "add", ".")
		run(t, repository, nil, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false", "commit", "-qm", "Import")
		runReadmeProgram(t, "main", append(env, "GOPROXY="+dependencies, "GOPRIVATE="+modulePath, "GIT_CONFIG_COUNT=1",
			"GIT_CONFIG_KEY_0=url.file://"+repository+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+modulePath))
	})
}

func runReadmeProgram(t *testing.T, version string, env []string) {
	cluster := kfake.MustCluster(kfake.NumBrokers(1), kfake.SeedTopics(4, "orders"))
	defer cluster.Close()
	readme, err := os.ReadFile(filepath.Join(checkout, "README.md"))
	must(t, err)
	var program string
	for _, block := range manual.GoBlocks(readme) {
		if strings.HasPrefix(block, "package main") {
			program = block
		}
	}
	if !strings.Contains(program, "localhost:9092") {
		t.Fatal("the README has no program whose broker can be replaced")
	}
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(strings.ReplaceAll(program, "localhost:9092", cluster.ListenAddrs()[0])), 0o644))
	run(t, dir, env, "go", "mod", "init", "example.com/shop")
	run(t, dir, env, "go", "get", modulePath+"@"+version)
	run(t, dir, env, "go", "build", "-o", "shop")
	run(t, dir, append(env, "GOBIN="+dir), "go", "install", modulePath+"/cmd/evenkeel@"+version)
	if out := run(t, dir, env, filepath.Join(dir, "evenkeel"), "route", "order-1"); !strings.Contains(out, "Murmur2") {
		t.Errorf("the installed command printed %q", out)
	}

	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	shop := exec.CommandContext(ctx, filepath.Join(dir, "shop"))
	stdout, err := shop.StdoutPipe()
	must(t, err)
	shop.Stderr = t.Output()
	must(t, shop.Start())
	lines := bufio.NewScanner(stdout)
	for _, want := range []string{"order-1 created", "order-1 paid", "order-1 shipped"} {
		if lines.Scan(); lines.Text() != want {
			t.Errorf("printed %q, want %q", lines.Text(), want)
		}
	}
	must(t, shop.Process.Signal(os.Interrupt))
	must(t, shop.Wait())
}

func TestImportsPointOneWay(t *testing.T) {
	clients := map[string]string{"kafka": "github.com/segmentio/kafka-go", "rocketmq": "github.com/apache/rocketmq-client-go", "rabbit": "github.com/rabbitmq/amqp091-go"}
	for pattern, own := range map[string]string{
		"./adapters/kafka": "kafka", "./adapters/rocketmq": "rocketmq", "./adapters/rabbit": "rabbit", "./orderly": "", "./core/...": "",
	} {
		compiled := run(t, checkout, nil, "go", "list", "-deps", pattern)
		for broker, client := range clients {
			if strings.Contains(compiled, client) != (broker == own) {
				t.Errorf("%s compiles %s: %v", pattern, client, broker != own)
			}
		}
		if strings.Contains(compiled, "franz-go/pkg/kgo") != (own == "kafka") {
			t.Errorf("%s compiles franz-go: %v", pattern, own != "kafka")
		}
		for _, unwanted := range []string{"testcontainers", "opentelemetry", modulePath + "/itest"} {
			if strings.Contains(compiled, unwanted) {
				t.Errorf("%s compiles %s", pattern, unwanted)
			}
		}
	}
}

// Every layer may import these, so they import none of the layers.
func TestSharedInternalPackagesDoNotImportCore(t *testing.T) {
	for compiled := range strings.Lines(run(t, checkout, nil, "go", "list", "-deps", "./internal/...")) {
		if strings.HasPrefix(compiled, modulePath) && !strings.HasPrefix(compiled, modulePath+"/internal/") {
			t.Errorf("./internal/... compiles %s", compiled)
		}
	}
}
