package itest

import (
	"context"
	"crypto/rand"
	"errors"
	"regexp"
	"slices"
)

// Java runs a main class from RocketMQ's jars in Tools and returns its standard
// output. For example, mqadmin is org.apache.rocketmq.tools.command.MQAdminStartup.
// NAMESRV_ADDR is set. A program runs on when ctx ends, until Close.
func (r *RocketMQ) Java(ctx context.Context, class string, args ...string) (string, error) {
	return r.pod.tools.Exec(ctx, r.clientCommand("", class, args)...)
}

// RunJava compiles source, a public class in no package, against RocketMQ's
// jars, and runs it as Java does.
func (r *RocketMQ) RunJava(ctx context.Context, source string, args ...string) (string, error) {
	class, err := publicClass(source)
	if err != nil {
		return "", err
	}
	file := dataDir + "/" + rand.Text() + "/" + class + ".java"
	if err := r.pod.tools.WriteFile(ctx, file, []byte(source)); err != nil {
		return "", err
	}
	return r.pod.tools.Exec(ctx, r.clientCommand(file, class, args)...)
}

// StartJava is RunJava for a program that keeps running, such as a consumer. It
// starts the program as a node of its own and does not wait for it: its output,
// and any compiler error, appear in Logs. Close removes it.
func (r *RocketMQ) StartJava(ctx context.Context, source string, args ...string) (*Node, error) {
	class, err := publicClass(source)
	if err != nil {
		return nil, err
	}
	file := class + ".java"
	n := &Node{name: class, ready: func(context.Context) error { return nil }}
	n.Container, err = r.pod.create(ctx, process{
		command: r.clientCommand(configDir+"/"+file, class, args),
		files:   map[string]string{file: source},
	})
	if err != nil {
		return nil, wrap("start "+class, err)
	}
	if err := n.Start(ctx); err != nil {
		return nil, err
	}
	return n, nil
}

var classDeclaration = regexp.MustCompile(`(?m)^\s*public\s+(?:final\s+)?class\s+(\w+)`)

func publicClass(source string) (string, error) {
	match := classDeclaration.FindStringSubmatch(source)
	if match == nil {
		return "", errors.New(`itest: the Java source has no line that starts with "public class"`)
	}
	return match[1], nil
}

func (r *RocketMQ) clientCommand(file, class string, args []string) []string {
	java := rocketMQJava(file, slices.Concat(r.javaFlags(false), []string{class}, args))
	return append([]string{"env", "NAMESRV_ADDR=" + r.nameServer.addr()}, java...)
}

// rocketMQJava returns a command that compiles file, unless that is "", and runs
// java with RocketMQ's jars. Only the image knows where those are.
func rocketMQJava(file string, args []string) []string {
	const script = `set -e
classes="$ROCKETMQ_HOME/lib/*"
if [ -n "$1" ]; then
	javac -J-XX:TieredStopAtLevel=1 -proc:none -encoding UTF-8 -cp "$classes" "$1"
	classes="$classes:${1%/*}"
fi
shift
exec java -cp "$classes" "$@"`
	return append([]string{"sh", "-c", script, "sh", file}, args...)
}

func (r *RocketMQ) javaFlags(fullSpeed bool) []string {
	flags := append(javaFlags(fullSpeed), "-Duser.home="+dataDir, "-Drmq.logback.configurationFile="+configDir+"/logback.xml")
	for _, name := range []string{"java.nio", "sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc"} {
		flags = append(flags, "--add-opens=java.base/"+name+"=ALL-UNNAMED")
	}
	if r.cfg.isVersion4() {
		flags = append(flags, "-Drocketmq.home.dir="+configDir)
	}
	if r.TLS() != nil {
		flags = append(flags, "-Dtls.enable=true")
	}
	return flags
}
