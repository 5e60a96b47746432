package main

import (
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"

	"github.com/dustin/go-humanize"
)

// escape spells out what a terminal would obey or hide. Every name from a cluster or a file passes through it.
func escape(text string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// printJSON also escapes the control characters that JSON lets through.
func printJSON[T any](out io.Writer, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	var text strings.Builder
	for _, r := range string(data) {
		if strconv.IsGraphic(r) {
			text.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&text, `\u%04x`, unit)
		}
	}
	_, err = fmt.Fprintln(out, text.String())
	return err
}

// printTable aligns rows, of which the first is the heading. It escapes every cell, and drops a column whose cells under
// the heading are all empty.
func printTable(out io.Writer, rows [][]string) {
	used := make([]bool, len(rows[0]))
	for _, row := range rows[1:] {
		for i, cell := range row {
			used[i] = used[i] || cell != ""
		}
	}
	var aligned strings.Builder
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			if used[i] {
				fmt.Fprint(table, escape(cell), "\t")
			}
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush() // a Builder does not fail
	for line := range strings.Lines(aligned.String()) {
		fmt.Fprintln(out, strings.TrimRight(line, " \n"))
	}
}

func printNotes(out io.Writer, notes []string) {
	if len(notes) > 0 {
		fmt.Fprintln(out)
	}
	for _, note := range notes {
		fmt.Fprintln(out, "Note:", escape(note))
	}
}

func number[N int | int64](n N) string { return humanize.Comma(int64(n)) }
func size(bytes int64) string          { return humanize.IBytes(uint64(max(bytes, 0))) }

// counted gives "1 broker" or "2 brokers".
func counted[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// maxListed is how many items someOf names.
const maxListed = 8

func someOf[T any](items []T) string {
	var names []string
	for _, item := range items[:min(len(items), maxListed)] {
		names = append(names, fmt.Sprint(item))
	}
	if len(items) > maxListed {
		names = append(names, "and "+number(len(items)-maxListed)+" more")
	}
	return strings.Join(names, ", ")
}

var plainWord = regexp.MustCompile(`^[\w./:,=@+-]+$`)

// shellWord makes text safe to paste into a shell as one argument.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(escape(text), "'", `'\''`) + "'"
}
