package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// flagSet takes flags before and after the arguments, with one dash or two, and lists them in titled sections.
type flagSet struct {
	*flag.FlagSet
	intro    string
	sections []flagSection
	json     bool
}

type flagSection struct {
	title string
	names []string
}

func newFlagSet(command, intro string) *flagSet {
	f := &flagSet{FlagSet: flag.NewFlagSet(command, flag.ContinueOnError), intro: intro}
	f.SetOutput(io.Discard)
	f.BoolVar(&f.json, "json", false, "print JSON instead of text")
	return f
}

// section lists flags in the help, in the given order.
func (f *flagSet) section(title string, names ...string) {
	f.sections = append(f.sections, flagSection{title, names})
}

var (
	oneDash    = regexp.MustCompile(`(flag|defined:|argument:|for) -\b`)
	secretFlag = regexp.MustCompile(`(?i)not defined: -\S*(pass|secret)`)
)

// parse returns the arguments that are not flags. After printing the help it returns flag.ErrHelp.
func (f *flagSet) parse(args []string, help io.Writer) (positional []string, err error) {
	var literal []string
	if i := slices.Index(args, "--"); i >= 0 {
		args, literal = args[:i], args[i+1:]
	}
	for {
		switch err := f.Parse(args); {
		case errors.Is(err, flag.ErrHelp):
			f.printHelp(help)
			return nil, err
		case err != nil && secretFlag.MatchString(err.Error()):
			return nil, usagef("a password on the command line is visible to other users; set %s or use --password-file", passwordVariable)
		case err != nil:
			return nil, usagef(`%s; see "evenkeel %s --help"`, oneDash.ReplaceAllString(err.Error(), "$1 --"), f.Name())
		case f.NArg() == 0:
			return append(positional, literal...), nil
		}
		positional, args = append(positional, f.Arg(0)), f.Args()[1:]
	}
}

func (f *flagSet) printHelp(out io.Writer) {
	fmt.Fprint(out, f.intro)
	for _, section := range f.sections {
		fmt.Fprintf(out, "\n%s:\n", section.title)
		for _, name := range section.names {
			value, text := flag.UnquoteUsage(f.Lookup(name))
			if d := f.Lookup(name).DefValue; d != "" && d != "0" && d != "false" {
				text += " (default " + d + ")"
			}
			fmt.Fprintf(out, "  %-23s %s\n", "--"+name+" "+strings.ToUpper(value), text)
		}
	}
}

// given returns the first of the flags that is on the command line, or "".
func (f *flagSet) given(names ...string) (first string) {
	f.Visit(func(set *flag.Flag) {
		if first == "" && slices.Contains(names, set.Name) {
			first = set.Name
		}
	})
	return first
}

// list defines a flag that takes a list, and may be repeated.
func (f *flagSet) list(into *[]string, name, usage string) {
	f.Func(name, usage, func(text string) error {
		items := splitList(text)
		if len(items) == 0 { // an unset shell variable must not widen a plan to every topic
			return errors.New("the list is empty")
		}
		*into = append(*into, items...)
		return nil
	})
}

func (f *flagSet) brokerIDs(into *[]int, name, usage string) {
	f.Func(name, usage, func(text string) error {
		ids, err := parseBrokerIDs(text)
		*into = append(*into, ids...)
		return err
	})
}

// alias lets a flag be spelt as Kafka's own tools spell it.
func (f *flagSet) alias(alias, name string) {
	f.Func(alias, "", func(text string) error { return f.Set(name, text) })
}

func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) })
}

func parseBrokerIDs(list string) (ids []int, err error) {
	for _, text := range splitList(strings.Trim(list, " []")) {
		id, err := strconv.ParseUint(text, 10, 31)
		if err != nil {
			return nil, usagef("%q is not a broker id", text)
		}
		ids = append(ids, int(id))
	}
	return ids, nil
}

func inRange(name string, value, least, most int) error {
	if value < least || value > most {
		return usagef("--%s is %d, but must be from %d to %d", name, value, least, most)
	}
	return nil
}
