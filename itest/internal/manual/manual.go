// Package manual reads the code in the project's Markdown pages, for the tests that keep it true.
package manual

import "regexp"

var goBlock = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")

// GoBlocks returns the page's Go code blocks.
func GoBlocks(page []byte) []string {
	var blocks []string
	for _, match := range goBlock.FindAllSubmatch(page, -1) {
		blocks = append(blocks, string(match[1]))
	}
	return blocks
}
