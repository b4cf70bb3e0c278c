"""The costliest queries of a batch share one exact scan."""

import numpy as np
import pytest
from reference import assert_same, build_index, make_rows_and_queries

from leveret.search.searcher import Searcher

ROWS, QUERIES = make_rows_and_queries(6000, 300)


@pytest.fixture(scope="module")
def index():
    return build_index(ROWS, method="graph", audit="off")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("hard_count", [3, 100])
def test_queries_over_the_limit_are_scanned_unless_they_are_few(index, hard_count, threads):
    data = index._snapshot.data
    options = {"search_index": data.search_index, "effort": 8}
    *expected, costs = Searcher(data.rows, 10, **options).search_batch(QUERIES, 1)
    max_bytes = np.sort(costs)[-hard_count] - 1
    searcher = Searcher(data.rows, 10, **options, max_bytes=max_bytes)
    *result, costs = searcher.search_batch(QUERIES, threads)
    is_scanned, exact = costs > max_bytes, index.search(QUERIES, recall=1)
    assert is_scanned.any() == (hard_count == 100)
    assert (expected[0][is_scanned] != exact.ids[is_scanned]).any() == is_scanned.any()
    for array, exact_array in zip(expected, exact, strict=True):
        array[is_scanned] = exact_array[is_scanned]
    assert_same(result, expected)
