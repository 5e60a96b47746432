package allocate

// Sticky changes [Group.Previous] as little as it can. Of all plans it picks, in this order of importance, one that
//
//  1. is even by weight across all topics,
//  2. has the most queues in their owner's zone,
//  3. is even by weight within each topic, and
//  4. moves the fewest queues.
//
// With equal subscriptions, even means that every member has its exact share, rounded down or up. With mixed ones it
// means the least sum of count²/weight, so that no move, nor any chain of moves, improves the balance.
// With equal subscriptions and no zones, every member also has its exact share of each topic, rounded down or up.
// To put zones before balance, use Nearby(Sticky()). Its name is "sticky".
func Sticky() Strategy { return sticky{} }

type sticky struct{}

func (sticky) Name() string { return "sticky" }

func (sticky) NeedsHistory() bool { return true }

func (s sticky) Allocate(g Group) (Plan, error) { return allocateGroup(s, g) }

func (sticky) assign(d *draft) error {
	p := newPlacer(d)
	for _, t := range d.tiers() {
		p.place(t)
	}
	return nil
}
