package itest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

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
