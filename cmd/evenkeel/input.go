package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxInput is room for a million partitions, indented and with their log directories.
const maxInput = 1 << 30

// readText reads a file, or stdin for "-", in UTF-8 or whatever its byte-order mark says.
func readText(path string, stdin io.Reader) (string, error) {
	in := stdin
	if path != "-" || stdin == nil {
		file, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer file.Close()
		in = file
	}
	var text strings.Builder
	n, err := io.Copy(&text, io.LimitReader(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), maxInput+1))
	if n > maxInput {
		return "", fmt.Errorf("%s is larger than %s", path, size(maxInput))
	}
	return text.String(), err
}
