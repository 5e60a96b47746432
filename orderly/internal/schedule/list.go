package schedule

import "iter"

// list is a doubly linked list whose links lie in its elements, so that it allocates nothing.
type list[T any] struct {
	first, last *link[T]
	len         int
}

// link is an element's place in at most one list.
type link[T any] struct {
	prev, next *link[T]
	owner      *T // nil while it is in no list
}

func (l *link[T]) linked() bool { return l.owner != nil }

// element returns the owner of a link that may be nil.
func (l *link[T]) element() *T {
	if l == nil {
		return nil
	}
	return l.owner
}

func (l *list[T]) front() *T { return l.first.element() }

func (l *list[T]) push(e *link[T], owner *T) {
	e.owner, e.prev = owner, l.last
	if l.last == nil {
		l.first = e
	} else {
		l.last.next = e
	}
	l.last = e
	l.len++
}

func (l *list[T]) remove(e *link[T]) {
	if e.prev == nil {
		l.first = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		l.last = e.prev
	} else {
		e.next.prev = e.prev
	}
	*e = link[T]{}
	l.len--
}

// all yields the elements in order. The loop may remove the one that it was given, but no other.
func (l *list[T]) all() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for e := l.first; e != nil; {
			next := e.next
			if !yield(e.owner) {
				return
			}
			e = next
		}
	}
}
