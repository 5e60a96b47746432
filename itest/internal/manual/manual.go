// Package manual reads the code in the project's Markdown pages, for the tests that keep it true.
package manual

import (
	"regexp"
	"strings"
)

var goBlock = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")

// GoBlocks returns the page's Go code blocks.
func GoBlocks(page []byte) []string {
	var blocks []string
	for _, match := range goBlock.FindAllSubmatch(page, -1) {
		blocks = append(blocks, string(match[1]))
	}
	return blocks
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

// Quotes reports whether the block stands in the source. A line "// ..." in the block stands for any lines.
func Quotes(block, source string) bool {
	source = squeeze(source)
	for part := range strings.SplitSeq(squeeze(block), "// ...\n") {
		var found bool
		if _, source, found = strings.Cut(source, part); !found {
			return false
		}
	}
	return true
}
