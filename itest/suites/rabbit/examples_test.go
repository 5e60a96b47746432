//go:build containers

package rabbit_test

import (
	"os/exec"
	"regexp"
	"testing"
)

func TestExamples(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		flags []string
		want  string
	}{
		"workqueue": {nil, `round robin .* slow: 5 jobs .* fast: 5 jobs .*\nfair .*\n2 and 4 .*\nadaptive `},
		"orders":    {[]string{"-broker", "rabbitmq"}, `points added`},
	} {
		args := append([]string{"run", "../../../examples/" + name, "-addr", broker.URL()}, c.flags...)
		out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
		if t.Logf("%s:\n%s", name, out); err != nil || !regexp.MustCompile(c.want).Match(out) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}
