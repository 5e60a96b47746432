package main

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func invoke(t *testing.T, p process, args ...string) (stdout, stderr string, status int) {
	t.Helper()
	var out, errs strings.Builder
	if p.stdout = &out; p.getenv == nil {
		p.getenv = func(string) string { return "" }
	}
	status = run(t.Context(), args, p, &errs)
	return out.String(), errs.String(), status
}

func succeed(t *testing.T, line string) string {
	t.Helper()
	stdout, stderr, status := invoke(t, process{}, strings.Fields(line)...)
	if status != 0 || stderr != "" {
		t.Fatalf("%s: status %d: %s", line, status, stderr)
	}
	return stdout
}

func decode[T any](t *testing.T, line string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(succeed(t, line+" --json")), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

// refuse demands a failure with one line and no other output.
func refuse(t *testing.T, line, want string) string {
	t.Helper()
	stdout, stderr, status := invoke(t, process{}, strings.Fields(line)...)
	if status == 0 || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) {
		t.Errorf("%s: status %d, output %q and error %q; want %q", line, status, stdout, stderr, want)
	}
	return stderr
}

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

func wantText(t *testing.T, got string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(squeeze(got), want) {
			t.Errorf("want %q in\n%s", want, got)
		}
	}
}

// tempFile returns a path relative to the working directory, which it changes, so that the path has no spaces.
func tempFile(t *testing.T, name, text string) string {
	t.Helper()
	if dir, _ := os.Getwd(); !strings.HasPrefix(dir, filepath.Dir(t.TempDir())) {
		t.Chdir(t.TempDir())
	}
	if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return name
}

func TestHelpAndItsExamples(t *testing.T) {
	for _, command := range []string{"", "replicas", "group", "plan", "route"} {
		help := succeed(t, command+" --help")
		if !strings.Contains(help, "Usage: evenkeel "+command) || help != succeed(t, "help "+command) {
			t.Errorf("%s: got\n%s", command, help)
		}
		for line := range strings.Lines(help) {
			if example, ok := strings.CutPrefix(line, "  evenkeel "); ok && !strings.Contains(line, "--brokers") && !strings.Contains(line, "--file") {
				succeed(t, example)
			}
		}
	}
}

func TestBadCommandLines(t *testing.T) {
	for line, want := range map[string]string{
		"replica":                  `"replica" is not a command`,
		"route":                    "give a key",
		"route k --queues 0":       "--queues is 0",
		"route k --queues x":       `invalid value "x" for flag --queues; see`,
		"route zz --hex":           "not bytes in hexadecimal",
		"route k --nope":           "not defined: --nope",
		"group g":                  "name a cluster",
		"group a b":                "give one group",
		"group --brokers a:b":      "--brokers: the port",
		"group g --password=hush":  "EVENKEEL_PASSWORD",
		"--sasl-password=hush":     "not a command",
		"group --brokers u:hush@a": "holds credentials",

		"group --brokers 127.0.0.1:1 --user u":              `--sasl is ""`,
		"group --brokers 127.0.0.1:1 --sasl PLAIN":          "needs --user",
		"group --brokers 127.0.0.1:1 --sasl plain --user u": "needs a password",
		"group --brokers 127.0.0.1:1 --tls-key k":           "needs --tls-cert",
		"group --brokers 127.0.0.1:1 --tls-ca main.go":      "holds no PEM certificate",
		"group --brokers 127.0.0.1:1 --timeout 0s":          "--timeout is 0s",
	} {
		if stderr := refuse(t, line, want); strings.Contains(stderr, "hush") {
			t.Errorf("%s: the error shows the password: %s", line, stderr)
		}
	}
}

func TestAFailedWriteFails(t *testing.T) {
	reader, closed := io.Pipe()
	var stderr strings.Builder
	_ = reader.CloseWithError(errors.New("disk full"))
	if status := run(t.Context(), []string{"plan"}, process{stdout: closed}, &stderr); status != 1 || !strings.Contains(stderr.String(), "disk full") {
		t.Errorf("status %d: %s", status, &stderr)
	}
}

func TestRoute(t *testing.T) {
	// "abc" hashes to 96354 in Java, and to 0x352441c2 under CRC-32.
	r := decode[routeReport](t, "route abc --queues 1000 1234")
	abc, digits := r.Keys[0].Selectors, r.Keys[1].Selectors
	if *abc["JavaHash"] != 354 || *abc["CRC32"] != 0x352441c2%1000 || abc["Modulo"] != nil || *digits["Modulo"] != 234 || abc["Jump"] == nil {
		t.Errorf("got %+v", r)
	}
	wantText(t, succeed(t, "route --hex 0x616263 --partitions 1000"), "JavaHash 354", "Modulo refused")
	wantText(t, succeed(t, "route -- --json"), `SELECTOR "--json"`)
}
