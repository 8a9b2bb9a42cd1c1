from collections import Counter


def audit(store, holders):
    """Reference counts, committed memory and the budget all agree with what is really held."""
    used = 0
    for index, allocator in enumerate(store.allocators):
        held = Counter(page for holder in holders for page in holder.tables[index].pages)
        assert held == {page: count for page, count in enumerate(allocator.references) if count}
        assert set(held) == set(allocator.pool.pages)
        used += len(held) * allocator.page_bytes
    assert store.used_bytes == used <= store.budget.limit
