package main

import (
	"os"
	"strings"
	"testing"
	"testing/synctest"
)

func TestTheReadmeShowsThisPicture(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var picture strings.Builder
		if err := draw(&picture); err != nil {
			t.Fatal(err)
		}
		readme, err := os.ReadFile("../../README.md")
		if err != nil {
			t.Fatal(err)
		}
		if !strings.Contains(string(readme), "```\n"+picture.String()+"```") {
			t.Errorf("the README does not have:\n%s", picture.String())
		}
	})
}
