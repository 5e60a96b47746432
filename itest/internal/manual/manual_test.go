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

func TestCodeInTheDocsIsCompiled(t *testing.T) {
	var sources []string
	for _, source := range files(t, ".go") {
		sources = append(sources, string(source))
	}
	for name, page := range files(t, ".md") {
		for _, block := range GoBlocks(page) {
			if !slices.ContainsFunc(sources, func(source string) bool { return Quotes(block, source) }) {
				t.Errorf("%s has code that is in no Go file:\n%s", name, block)
			}
		}
	}
}

func TestLinksInTheDocsLeadSomewhere(t *testing.T) {
	link := regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`)
	pages := files(t, ".md")
	for name, page := range pages {
		for _, match := range link.FindAllStringSubmatch(goBlock.ReplaceAllString(string(page), ""), -1) {
			target, anchor := name, match[2]
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			if _, err := fs.Stat(project, target); err != nil {
				t.Errorf("%s: %v", name, err)
			} else if anchor != "" && !slices.Contains(anchors(pages[target]), anchor) {
				t.Errorf("%s: %s has no heading for #%s", name, target, anchor)
			}
		}
	}
}

var (
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

// anchors returns the names by which links refer to the page's headings.
func anchors(page []byte) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(string(page), -1) {
		names = append(names, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
