package manual

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var project = os.DirFS("../../..")

// files returns the project's files that have the extension, by path.
func files(t *testing.T, extension string) map[string][]byte {
	found := map[string][]byte{}
	err := fs.WalkDir(project, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		if err == nil && path.Ext(name) == extension {
			found[name], err = fs.ReadFile(project, name)
		}
		return err
	})
	if err != nil || len(found) == 0 {
		t.Fatalf("reading the %s files: %v", extension, err)
	}
	return found
}

// squeeze drops indentation, alignment and blank lines.
func squeeze(code string) string {
	var out strings.Builder
	for line := range strings.Lines(code) {
		if words := strings.Fields(line); len(words) > 0 {
			out.WriteString(strings.Join(words, " ") + "\n")
		}
	}
	return out.String()
}

// quotes reports whether the block stands in the source. A line "// ..." in the block stands for any lines.
func quotes(block, source string) bool {
	for part := range strings.SplitSeq(block, "// ...\n") {
		var found bool
		if _, source, found = strings.Cut(source, part); !found {
			return false
		}
	}
	return true
}

func TestCodeInTheDocsIsCompiled(t *testing.T) {
	var sources []string
	for _, source := range files(t, ".go") {
		sources = append(sources, squeeze(string(source)))
	}
	for name, page := range files(t, ".md") {
		for _, block := range GoBlocks(page) {
			if !slices.ContainsFunc(sources, func(source string) bool { return quotes(squeeze(block), source) }) {
				t.Errorf("%s has code that is in no Go file:\n%s", name, block)
			}
		}
	}
}

func TestLinksInTheDocsLeadSomewhere(t *testing.T) {
	link := regexp.MustCompile(`\]\(([\w./-]+)(#[\w-]*)?\)`)
	for name, page := range files(t, ".md") {
		for _, match := range link.FindAllSubmatch(goBlock.ReplaceAll(page, nil), -1) {
			if _, err := fs.Stat(project, path.Join(path.Dir(name), string(match[1]))); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}
