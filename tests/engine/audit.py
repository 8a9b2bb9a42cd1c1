from collections import Counter


def audit(store, holders):
    """Reference counts, committed memory and the budget all agree with what is really held."""
    used = 0
    for index, allocator in enumerate(store.allocators):
        held = Counter(page for holder in holders for page in holder.tables[index].pages)
        assert held == {page: count for page, count in enumerate(allocator.references) if count}
        assert {*held, *allocator.spares} == set(allocator.pool.pages)
        used += len(held) * allocator.page_bytes
    assert store.used_bytes == used <= store.budget.limit
    assert sum(len(a.pool.pages) * a.page_bytes for a in store.allocators) <= store.budget.limit


def snapshots_of(cache):
    return [each.snapshot for each in (*cache.entries, *filter(None, [cache.saving]))]


def assert_only_the_cache_holds_pages(core):
    assert core.stats().running == 0
    core.limit_state(0)
    assert core.model.executor.committed_bytes == 0
    core.limit_state(core.model.state_budget)
