package allocate

import (
	"cmp"
	"slices"
	"strings"
)

// table holds distinct queues, sorted by topic, broker and ID. Strategies know a queue by its row number.
// It stores little for each row, because copying and scanning Queue values would dominate a large allocation.
type table struct {
	spans []span   // sorted
	start []int32  // span s is the rows from start[s] up to start[s+1]
	zones []string // sorted, as the caller spelled them

	// By row.
	spanOf []int32
	ids    []int     // nil if every span counts from 0 without gaps, as a broker's queues do
	zoneOf []int32   // nil if there is only one zone
	loads  []float64 // nil if all are zero
}

// span stands for the queues of one topic on one broker.
type span struct{ topic, broker string }

func compareSpans(a, b span) int {
	return cmp.Or(strings.Compare(a.topic, b.topic), strings.Compare(a.broker, b.broker))
}

func (t *table) rows() int { return len(t.spanOf) }

func (t *table) id(row int32) int {
	if t.ids == nil {
		return int(row - t.start[t.spanOf[row]])
	}
	return t.ids[row]
}

func (t *table) zone(row int32) int32 {
	if t.zoneOf == nil {
		return 0
	}
	return t.zoneOf[row]
}

func (t *table) queue(row int32) Queue {
	s := &t.spans[t.spanOf[row]]
	q := Queue{Topic: s.topic, Broker: s.broker, ID: t.id(row), Zone: t.zones[t.zone(row)]}
	if t.loads != nil {
		q.Load = t.loads[row]
	}
	return q
}

// rowRange is the half-open range of rows [from, to).
type rowRange struct{ from, to int32 }

// find returns the row of q, or none.
func (t *table) find(q Queue) int32 {
	s, found := slices.BinarySearchFunc(t.spans, span{q.Topic, q.Broker}, compareSpans)
	if !found {
		return none
	}
	return t.findIn(s, q.ID)
}

// findIn returns the row of an ID in span s, or none.
func (t *table) findIn(s, id int) int32 {
	from, to := t.start[s], t.start[s+1]
	found := 0 <= id && id < int(to-from)
	if t.ids != nil {
		id, found = slices.BinarySearch(t.ids[from:to], id)
	}
	if !found {
		return none
	}
	return from + int32(id)
}

// collector gathers queues in any order, repeats included, and sorts them into a table.
type collector struct {
	spans   numbering[span]
	buckets []bucket // by span number
	zones   numbering[string]
	// The latest span and zone. Neighbours mostly share them, and comparing is cheaper than hashing.
	span, zone int32
}

// bucket is the queues of one span, in the order they came. In the usual case it is only a count.
type bucket struct {
	count int
	ids   []int     // nil while they run from 0 in order
	zones []int32   // nil while they are all zone 0
	loads []float64 // nil while they are all zero
}

func collect(queues []Queue) *collector {
	var c collector
	for i := range queues {
		c.add(&queues[i], 1)
	}
	return &c
}

// add adds first and the count-1 queues that follow it by ID.
func (c *collector) add(first *Queue, count int) {
	if s := (span{first.Topic, first.Broker}); len(c.buckets) == 0 || s != c.spans.values[c.span] {
		if c.span = c.spans.number(s); int(c.span) == len(c.buckets) {
			c.buckets = append(c.buckets, bucket{})
		}
	}
	if len(c.zones.values) == 0 || first.Zone != c.zones.values[c.zone] {
		c.zone = c.zones.number(first.Zone)
	}
	p := &c.buckets[c.span]
	if p.ids != nil || first.ID != p.count {
		for len(p.ids) < p.count {
			p.ids = push(p.ids, len(p.ids))
		}
		for n := range count {
			p.ids = push(p.ids, first.ID+n)
		}
	}
	if p.zones != nil || c.zone != 0 {
		for len(p.zones) < p.count {
			p.zones = push(p.zones, 0)
		}
		for range count {
			p.zones = push(p.zones, c.zone)
		}
	}
	if p.loads != nil || first.Load != 0 {
		for len(p.loads) < p.count {
			p.loads = push(p.loads, 0)
		}
		for range count {
			p.loads = push(p.loads, first.Load)
		}
	}
	p.count += count
}

// table uses up the collector. If a queue is repeated, repeat is its row and the table is of use only to name it.
func (c *collector) table() (t table, repeat int32) {
	var spanRank, zoneRank []int32
	t.spans, spanRank = c.spans.sorted(compareSpans)
	t.zones, zoneRank = c.zones.sorted(strings.Compare)
	buckets := make([]bucket, len(c.buckets))
	for s, p := range c.buckets {
		buckets[spanRank[s]] = p
	}

	t.start, repeat = make([]int32, len(buckets)+1), none
	gaps := false
	for s := range buckets {
		p := &buckets[s]
		if p.ids != nil && !p.place() {
			if at := p.sort(); at != none {
				repeat = t.start[s] + at
			}
			gaps = true
		}
		t.start[s+1] = t.start[s] + int32(p.count)
	}

	rows := t.start[len(buckets)]
	t.spanOf = make([]int32, rows)
	if gaps {
		t.ids = make([]int, rows)
	}
	if len(t.zones) > 1 {
		t.zoneOf = fill(make([]int32, rows), zoneRank[0])
	}
	for s, p := range buckets {
		from := int(t.start[s])
		fill(t.spanOf[from:][:p.count], int32(s))
		for i, zone := range p.zones {
			t.zoneOf[from+i] = zoneRank[zone]
		}
		if p.loads != nil {
			if t.loads == nil {
				t.loads = make([]float64, rows)
			}
			copy(t.loads[from:], p.loads)
		}
		if gaps && copy(t.ids[from:], p.ids) == 0 {
			for id := range p.count {
				t.ids[from+id] = id
			}
		}
	}
	return t, repeat
}

// place sorts the bucket in linear time, if its IDs are those from 0 without gaps or repeats.
func (p *bucket) place() bool {
	order := fill(make([]int32, p.count), none)
	for i, id := range p.ids {
		if id < 0 || id >= len(order) || order[id] != none {
			return false
		}
		order[id] = int32(i)
	}
	p.ids = nil
	p.reorder(order)
	return true
}

// sort orders the bucket by ID. It returns the position of an ID that is repeated, or none.
func (p *bucket) sort() (repeat int32) {
	order := upTo(p.count)
	slices.SortFunc(order, func(a, b int32) int { return cmp.Compare(p.ids[a], p.ids[b]) })
	p.reorder(order)
	for i := 1; i < p.count; i++ {
		if p.ids[i] == p.ids[i-1] {
			return int32(i)
		}
	}
	return none
}

func (p *bucket) reorder(order []int32) {
	p.ids, p.zones, p.loads = pick(p.ids, order), pick(p.zones, order), pick(p.loads, order)
}
