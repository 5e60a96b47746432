//go:build containers

// Package upgrade_test checks that users of the last release can move to today's code: their programs compile, and
// their groups roll over under traffic. It needs a clone that has the release's commit.
package upgrade_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const (
	release    = "47d8bdc"
	modulePath = "github.com/evenkeel/evenkeel"
	checkout   = "../../.."
)

// released is the release's tree.
var released string

func TestMain(m *testing.M) {
	var err error
	if released, err = os.MkdirTemp("", "evenkeel-"+release+"-"); err == nil {
		defer os.RemoveAll(released)
		err = extractRelease()
	}
	if err != nil {
		log.Panic(err)
	}
	m.Run()
}

func extractRelease() error {
	archive, err := run(context.Background(), checkout, "git", "archive", release)
	if err != nil {
		return fmt.Errorf("%w(a shallow clone needs git fetch --unshallow)", err)
	}
	for files := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := files.Next()
		if err == nil && header.Typeflag == tar.TypeReg {
			content, readErr := io.ReadAll(files)
			err = errors.Join(readErr, writeFile(filepath.Join(released, header.Name), content))
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func writeFile(path string, content []byte) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
}

func run(ctx context.Context, dir string, command ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), "GOWORK=off"), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%v: %w\n%s%s", command, err, out, &stderr)
	}
	return out, err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
