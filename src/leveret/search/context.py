"""The buffers and the bound kernel calls that search for one block of queries."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import float32, int32, int64
from numpy.typing import NDArray

from leveret.kernels.chain import chain_calls
from leveret.kernels.memory import allocate
from leveret.kernels.simd import LANES, Floats, Longs
from leveret.kernels.threads import iter_ranges
from leveret.methods.base import QueryBatch, SearchIndex
from leveret.metrics import BINARY
from leveret.scan.arguments import ScanArgs
from leveret.scan.candidates import CandidateLists, begin_queries
from leveret.scan.exact import bind_exact_scan
from leveret.scan.int8 import bind_code_scan, scan_vectors
from leveret.scan.readahead import add_readahead
from leveret.scan.rerank import RerankArgs, rerank
from leveret.scan.tiled_rerank import bind_tiled_rerank
from leveret.search.features import FEATURE_COUNT, DifficultyModel, FeatureInputs, write_features
from leveret.search.monitor import Monitor, review_queries
from leveret.search.steps import ScanKind, Workload, select_steps
from leveret.store.int8_codes import Codes, encode_rows
from leveret.store.rows import ALL_ROWS, Rows
from leveret.store.vectors import Vectors, are_finite


class SearchParams(Protocol):
    """The fields of a `Searcher` that a context binds."""

    rows: Rows
    k: int
    labels: Longs
    search_index: SearchIndex | None
    effort: float
    add_noise: bool
    capacity: int
    max_bytes: float
    model: DifficultyModel | None


class Reviewer(NamedTuple):
    """The check of each single query.

    If `monitor` calls for it, `respond` gets the query, its features and its cost, each as an
    array of one row. It may return results that replace those of the search.
    """

    monitor: Monitor
    policy_version: int
    respond: Callable[[NDArray[Any], Floats, Longs], tuple[Longs, Floats] | None]


def _describe_workload(searcher: SearchParams, query_count: int) -> Workload:
    rows, search_index = searcher.rows, searcher.search_index
    return Workload(
        query_count=query_count,
        k=searcher.k,
        metric=rows.transform.metric,
        dim=rows.vectors.dim,
        row_count=len(rows),
        vector_bytes=rows.vectors.data.nbytes if rows.has_vectors else None,
        uses_codes=rows.transform.width > 0,
        first_coded_row=rows.first_coded_row,
        indexed_rows=None if search_index is None else len(search_index),
        is_approximate=search_index is not None and not search_index.is_exact,
    )


class SearchContext:
    """Buffers for a block of exactly `count` queries, with every kernel call bound to them.

    `run()` searches for the queries in `query_buffer`, and fills `result_labels` and `distances`.
    It returns False if a query is not finite or has fewer than k results, if a distance is
    outside float32's range, or if the `reviewer` must respond.
    """

    def __init__(self, searcher: SearchParams, count: int, reviewer: Reviewer | None) -> None:
        rows, k, transform = searcher.rows, searcher.k, searcher.rows.transform
        workload, width = _describe_workload(searcher, count), transform.width
        scan, is_squared, error_scale, may_lag, uses_tiled_rerank = select_steps(workload)

        itemsize = 1 if transform.metric in BINARY else 4
        queries = Vectors.allocate_queries(count, rows.vectors.dim, itemsize)
        codes, points = Codes.allocate(count, width), allocate((count + 1) * width, float32)
        capacity = searcher.capacity
        lists = CandidateLists.create(count, width, k, capacity, is_squared, error_scale, may_lag)
        self.query_buffer = queries.matrix
        self.leave_out_rows, self.bytes_read = np.full(count, -1, int32), np.zeros(count, int64)
        results = np.empty((count, k), int64), np.empty((count, k), float32)
        self.result_labels, self.distances = results
        matrices = self.query_buffer, *results
        self.buffers_by_ndim = {1: tuple(matrix[0] for matrix in matrices), 2: matrices}

        calls: list[Callable[[], bool | None]] = [
            encode_rows.bind(transform, queries, codes, 0, count, True, points)
            if width
            else are_finite.bind(queries),
            begin_queries.bind(lists, codes, np.arange(count, dtype=int32)),
        ]
        model, search_index = searcher.model, searcher.search_index
        bounds = allocate(count * LANES if model else 0, float32)
        if search_index is not None:
            outputs = self.bytes_read, searcher.add_noise, bounds, searcher.max_bytes
            batch = QueryBatch(lists, queries, points, self.leave_out_rows, *outputs)
            calls.append(search_index.bind(rows, batch, searcher.effort))
        if scan is not ScanKind.NONE:
            calls.append(_bind_scan(scan, lists, queries, rows, workload.indexed_rows))
        if model is not None and search_index is not None:
            self.features = allocate(count * FEATURE_COUNT, float32).reshape(count, -1)
            source = Vectors(width, width, 4, points.view(np.uint8)) if width else queries
            bound_count = 0 if search_index.writes_nearest_bounds else k
            inputs = FeatureInputs(source, lists.base, bound_count, lists.upper_bounds, bounds)
            calls.append(write_features.bind(model, inputs, self.features))
        vectors = rows.vectors if rows.has_vectors else rows.vectors.slice_rows(0, 0)
        if uses_tiled_rerank:
            calls.append(bind_tiled_rerank(lists, queries, transform.metric, vectors))
            transform = replace(transform, width=0)  # so that `rerank` only sorts
        args = RerankArgs(lists, queries, transform, vectors, searcher.labels)
        rerank_call = rerank.bind(args, allocate(lists.capacity, int64), *results)
        calls += add_readahead(rerank_call, lists, vectors) if transform.width else [rerank_call]
        self.review_flag, self.review = np.zeros(1, int64), None
        if reviewer is not None:
            self.review = review_queries.bind(*reviewer[:2], self.review_flag, self.features)
            calls.append(self.review)
        self.run = chain_calls(calls)
        self._calls, self._bind_scan = calls, partial(_bind_scan, scan, lists, queries)
        self._lists, self._search_index = lists, search_index

    def iter_scan(self, rows: Rows, step_size: int) -> Generator[int, None, bool]:
        """Do the `run` of a scan, `step_size` rows at a time. It yields each step's row count.

        With a search index, it scans that index's own codes. Otherwise it is exact, and the rows
        must all have codes, unless their metric has none.
        """
        encode, begin, _, *final_calls = self._calls
        encode(), begin()
        if self._search_index is not None:
            yield from self._search_index.iter_scan(rows, self._lists, step_size)
            return chain_calls(final_calls)()
        for start, stop in iter_ranges(0, len(rows), step_size):
            codes = rows.codes.slice_rows(0, stop) if rows.transform.width else rows.codes
            vectors = rows.vectors.slice_rows(0, stop)
            self._bind_scan(replace(rows, count=stop, vectors=vectors, codes=codes), start)()
            yield stop - start
        return chain_calls(final_calls)()


def _bind_scan(
    kind: ScanKind, lists: CandidateLists, queries: Vectors, rows: Rows, first_row: int | None
) -> Callable[[], None]:
    """Return a call that scans the rows from `first_row` or, for None, the selected rows."""
    if kind is ScanKind.CODES:
        return bind_code_scan(lists, rows, first_row)
    if kind is ScanKind.TEMPORARY_CODES:
        return partial(scan_vectors, lists, rows)
    selected_rows = rows.selected_rows if first_row is None else ALL_ROWS
    args = ScanArgs(lists, queries, rows.transform, rows.vectors, selected_rows, rows.tombstones)
    return bind_exact_scan(args, first_row or 0)
