"""Limits on the scratch memory that is retained between searches."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_same, build_index, make_rows_and_queries

import leveret as lv
from leveret.scan.candidates import CandidateLists
from leveret.search import scratch, searcher

ROWS, QUERIES = make_rows_and_queries(3000, 120, 16)
LIMIT_BYTES = 2 << 20


@pytest.fixture
def small_limits(monkeypatch):
    for name in ("SINGLE_LIMIT", "BATCH_LIMIT"):
        monkeypatch.setattr(searcher, name, scratch.ScratchLimit(LIMIT_BYTES, 0))


def find_contexts():
    gc.collect()
    return [item for item in gc.get_objects() if type(item) is searcher.SearchContext]


def test_idle_scratch_is_bounded_across_plans_filters_and_threads(small_limits, monkeypatch):
    list_bytes, create_lists = {}, CandidateLists.create
    index, existing = build_index(ROWS, method="flat"), find_contexts()
    initialize = searcher.SearchContext.__init__

    def record_size(context, owner, count, reviewer):
        initialize(context, owner, count, reviewer)
        lists = create_lists(count, 16, owner.k, owner.capacity, True, 1)
        list_bytes[id(context)] = lists.keys.nbytes

    monkeypatch.setattr(searcher.SearchContext, "__init__", record_size)
    filters = [None, *(index.filter(np.arange(start, 3000)) for start in range(12))]

    def search_all(k):
        for allow in filters:
            for queries in (QUERIES[0], QUERIES[:3], QUERIES[:20]):
                index.search(queries, k, allow=allow)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(search_all, range(500, 1000, 50)))
    contexts = [context for context in find_contexts() if context not in existing]
    retained = sum(list_bytes[id(context)] for context in contexts)
    assert 0 < retained < 2 * (LIMIT_BYTES + (1 << 20))


@pytest.mark.parametrize("method", ["flat", "ivf", "kdtree"])
def test_repeated_searches_reuse_their_scratch(method, monkeypatch):
    index = build_index(ROWS, method=method)
    searches = [(queries, k) for queries in (QUERIES[0], QUERIES) for k in (10, 100, 1000)]
    for queries, k in searches:
        index.search(queries, k, threads=1)
    monkeypatch.setattr(searcher, "SearchContext", None)
    for queries, k in searches:
        assert index.search(queries, k, threads=1).ids.shape[-1] == k


def test_scratch_larger_than_the_limit_is_freed_after_its_search(small_limits):
    index, existing = build_index(ROWS, method="flat"), find_contexts()
    assert index.search(QUERIES, 2000, threads=1).ids.shape == (120, 2000)
    assert all(context in existing for context in find_contexts())


@pytest.mark.parametrize("queries", [QUERIES[0], QUERIES])
def test_an_error_or_interrupt_does_not_affect_later_searches(queries):
    index = build_index(ROWS, method="ivf")
    existing, expected = find_contexts(), index.search(queries, threads=1)

    def interrupt():
        raise KeyboardInterrupt

    for context in find_contexts():
        if context not in existing:
            context.run = interrupt
    with pytest.raises(KeyboardInterrupt):
        index.search(queries, threads=1)
    assert_same(index.search(queries, threads=1), expected)
    with pytest.raises(lv.InputError):
        index.search(queries * np.float32("nan"), threads=1)
    assert_same(index.search(queries, threads=1), expected)
