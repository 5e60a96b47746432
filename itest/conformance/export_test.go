package conformance

import (
	"context"
	"slices"
)

// RunCase runs the named case, and returns what it found wrong.
func RunCase(ctx context.Context, h Harness, name string) error {
	cases := casesFor(h)
	_, err := runCase(ctx, h, cases[slices.IndexFunc(cases, func(c testCase) bool { return c.name == name })])
	return err
}
