package dedup

import (
	"container/list"
	"context"
	"fmt"
	"slices"
)

// blockedAdd is a call of Add that waits for room. Whoever makes room adds the value on its behalf, so that a later call
// cannot overtake it.
type blockedAdd[K comparable, V any] struct {
	key    K
	value  V
	result chan error    // buffered; sent to under the queue's lock
	turn   *list.Element // in blockedAdds.order
}

type blockedAdds[K comparable, V any] struct {
	order list.List // of *blockedAdd, oldest first
	byKey map[K][]*blockedAdd[K, V]
}

func (b *blockedAdds[K, V]) push(key K, value V) *blockedAdd[K, V] {
	if b.byKey == nil {
		b.byKey = map[K][]*blockedAdd[K, V]{}
	}
	add := &blockedAdd[K, V]{key: key, value: value, result: make(chan error, 1)}
	add.turn = b.order.PushBack(add)
	b.byKey[key] = append(b.byKey[key], add)
	return add
}

// popKey removes the oldest call and all others for its key: together they need room for one.
func (b *blockedAdds[K, V]) popKey() []*blockedAdd[K, V] {
	oldest, _ := b.order.Front().Value.(*blockedAdd[K, V])
	adds := b.byKey[oldest.key]
	delete(b.byKey, oldest.key)
	for _, add := range adds {
		b.order.Remove(add.turn)
	}
	return adds
}

func (b *blockedAdds[K, V]) withdraw(add *blockedAdd[K, V]) {
	b.order.Remove(add.turn)
	i := slices.Index(b.byKey[add.key], add)
	if b.byKey[add.key] = slices.Delete(b.byKey[add.key], i, i+1); len(b.byKey[add.key]) == 0 {
		delete(b.byKey, add.key)
	}
}

func (b *blockedAdds[K, V]) refuseAll(err error) {
	for b.order.Len() > 0 {
		for _, add := range b.popKey() {
			add.result <- err
		}
	}
}

// admitBlocked gives the room of one removed key to the call that has waited longest.
func (q *Queue[K, V]) admitBlocked() {
	for q.blocked.order.Len() > 0 && !q.full() {
		for _, add := range q.blocked.popKey() {
			q.accept(q.keys.index[add.key], add.key, add.value)
			add.result <- nil
		}
	}
}

func (q *Queue[K, V]) await(ctx context.Context, add *blockedAdd[K, V]) error {
	select {
	case err := <-add.result:
		return err
	case <-ctx.Done():
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(add.result) > 0 {
		return <-add.result
	}
	q.blocked.withdraw(add)
	return fmt.Errorf("dedup: no room among %d keys: %w", q.cfg.Capacity, ctx.Err())
}
