//go:build containers

package upgrade_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/mod/modfile"

	"github.com/evenkeel/evenkeel/itest/internal/manual"
)

// exampleHelpers has a function that one of the examples calls.
const exampleHelpers = "core/allocate/helpers_test.go"

// TestReleasedProgramsStillWork puts the release's examples into a user's module that depends on today's code.
func TestReleasedProgramsStillWork(t *testing.T) {
	t.Parallel()
	user := newUserModule(t)
	var sources, blocks []string
	must(t, fs.WalkDir(os.DirFS(released), ".", func(name string, entry fs.DirEntry, err error) error {
		isProgram := strings.HasPrefix(name, "examples/") && strings.HasSuffix(name, ".go") && !strings.HasSuffix(name, "_test.go")
		isExample, isPage := strings.HasSuffix(name, "example_test.go") || name == exampleHelpers, strings.HasSuffix(name, ".md")
		if err != nil || entry.IsDir() || !isProgram && !isExample && !isPage {
			return err
		}
		content, err := os.ReadFile(filepath.Join(released, name))
		if err != nil || isPage {
			blocks = append(blocks, manual.GoBlocks(content)...)
			return err
		}
		sources = append(sources, string(content))
		return writeFile(filepath.Join(user, name), content)
	}))
	if len(blocks) == 0 {
		t.Fatal("the release's docs have no code")
	}
	for _, block := range blocks {
		if !slices.ContainsFunc(sources, func(source string) bool { return manual.Quotes(block, source) }) {
			t.Errorf("this code of the release's docs is in no example, so it is not checked:\n%s", block)
		}
	}

	_, err := run(t.Context(), user, "go", "vet", "-mod=mod", "./...")
	must(t, err)
	out, err := run(t.Context(), user, "go", "run", "./examples/orders")
	if must(t, err); !strings.Contains(string(out), "30 messages") {
		t.Errorf("the orders example printed:\n%s", out)
	}
}

func newUserModule(t *testing.T) (dir string) {
	dir = t.TempDir()
	today, err := filepath.Abs(checkout)
	must(t, err)
	text, err := os.ReadFile(filepath.Join(today, "go.mod"))
	must(t, err)
	module, err := modfile.Parse("go.mod", text, nil)
	must(t, err)
	must(t, module.AddModuleStmt("example.com/user"))
	must(t, module.AddRequire(modulePath, "v0.0.0"))
	must(t, module.AddReplace(modulePath, "", today, ""))
	must(t, writeFile(filepath.Join(dir, "go.mod"), modfile.Format(module.Syntax)))
	sums, err := os.ReadFile(filepath.Join(today, "go.sum"))
	must(t, err)
	must(t, writeFile(filepath.Join(dir, "go.sum"), sums))
	return dir
}
