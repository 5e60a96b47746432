package allocate

import (
	"cmp"
	"slices"
	"strings"
)

// table holds distinct queues, sorted by topic, broker and ID. Strategies know a queue by its row number.
// Rows are small and free of pointers, because copying and scanning Queue values would dominate a large allocation.
type table struct {
	rows  []row
	spans []span   // sorted
	start []int32  // span s is rows[start[s]:start[s+1]]
	zones []string // sorted, as the caller spelled them
}

type row struct {
	id         int
	span, zone int32
}

// span stands for the queues of one topic on one broker.
type span struct{ topic, broker string }

func compareSpans(a, b span) int {
	return cmp.Or(strings.Compare(a.topic, b.topic), strings.Compare(a.broker, b.broker))
}

func (t *table) queue(i int32) Queue {
	r := t.rows[i]
	s := &t.spans[r.span]
	return Queue{Topic: s.topic, Broker: s.broker, ID: r.id, Zone: t.zones[r.zone]}
}

// rowsOf returns the range of rows that s stands for, which is empty if the table has none.
func (t *table) rowsOf(s span) (from, to int32) {
	i, found := slices.BinarySearchFunc(t.spans, s, compareSpans)
	if !found {
		return 0, 0
	}
	return t.start[i], t.start[i+1]
}

// search returns the first row from from on whose ID is at least id, or else to. The range lies within one span.
func (t *table) search(from, to int32, id int) (int32, bool) {
	i, found := slices.BinarySearchFunc(t.rows[from:to], id, func(r row, id int) int { return cmp.Compare(r.id, id) })
	return from + int32(i), found
}

// collector gathers queues in any order, repeats included, and sorts them into a table.
type collector struct {
	rows  []row
	spans numbering[span]
	zones numbering[string]
}

func (c *collector) add(queues []Queue) {
	c.rows = slices.Grow(c.rows, len(queues))
	var r row
	for i := range queues {
		// Neighbours mostly share these strings, and comparing is cheaper than hashing.
		q, before := &queues[i], &queues[max(i-1, 0)]
		if i == 0 || q.Topic != before.Topic || q.Broker != before.Broker {
			r.span = c.spans.number(span{q.Topic, q.Broker})
		}
		if i == 0 || q.Zone != before.Zone {
			r.zone = c.zones.number(q.Zone)
		}
		r.id = q.ID
		c.rows = append(c.rows, r)
	}
}

// table uses up the collector. Of a repeated queue it keeps the last, and repeat is the row of the first such queue, or
// none. source says when each row was added; it is nil if that is the row's own number.
func (c *collector) table() (t table, source []int32, repeat int32) {
	var spanRank, zoneRank []int32
	t.spans, spanRank = c.spans.sorted(compareSpans)
	t.zones, zoneRank = c.zones.sorted(strings.Compare)
	t.start = make([]int32, len(t.spans)+1)
	t.rows, repeat = c.rows, none
	inOrder, before := true, row{span: none}
	for i, r := range t.rows {
		r.span, r.zone = spanRank[r.span], zoneRank[r.zone]
		inOrder = inOrder && (before.span < r.span || before.span == r.span && before.id < r.id)
		t.rows[i], t.start[r.span+1], before = r, int32(i+1), r
	}
	if inOrder {
		return t, nil, none
	}

	source = sortRows(c.rows, len(t.spans))
	t.rows = make([]row, len(source))
	n := int32(0)
	for _, i := range source {
		r := c.rows[i]
		if n > 0 && t.rows[n-1].id == r.id && t.rows[n-1].span == r.span {
			n--
			if repeat == none {
				repeat = n
			}
		}
		t.rows[n], source[n] = r, i
		n++
		t.start[r.span+1] = n
	}
	t.rows = t.rows[:n]
	return t, source[:n], repeat
}

// sortRows returns the row numbers ordered by span and ID. Equal rows keep their order.
func sortRows(rows []row, spans int) []int32 {
	keys := make([]int32, len(rows))
	for i, r := range rows {
		keys[i] = r.span
	}
	bySpan := groupBy(keys, spans)
	for s := range int32(spans) {
		part := bySpan.of(s)
		if !placeByID(part, rows, keys[:len(part)]) {
			slices.SortFunc(part, func(a, b int32) int {
				return cmp.Or(cmp.Compare(rows[a].id, rows[b].id), cmp.Compare(a, b))
			})
		}
	}
	return bySpan.items
}

// placeByID sorts part in linear time if its IDs run from 0 without gaps or repeats, as a broker's do.
func placeByID(part []int32, rows []row, scratch []int32) bool {
	fill(scratch, none)
	for _, i := range part {
		id := rows[i].id
		if id < 0 || id >= len(scratch) || scratch[id] != none {
			return false
		}
		scratch[id] = i
	}
	copy(part, scratch)
	return true
}
