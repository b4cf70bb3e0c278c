"""Refine searches that rounding to float32 may affect: float64 queries or float64 rows."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy import float32, float64, int32, int64
from numpy.typing import NDArray

from leveret.kernels.bitset import has_rows
from leveret.kernels.simd import LANES, Doubles, Floats, Longs
from leveret.kernels.threads import iter_ranges, run_parallel
from leveret.metrics import DOT, NORMS
from leveret.scan.float64.candidates import (
    get_max_offset,
    mark_inexact,
    rank_candidates,
    round_queries,
)
from leveret.scan.float64.distances import RowSource
from leveret.scan.float64.search import (
    QueryIndices,
    has_out_of_range,
    require_in_range,
    search_float64,
)
from leveret.scan.float64.tree import has_trees
from leveret.scan.subset import search_subset
from leveret.search.searcher import AnySearcher
from leveret.store.float64_rows import CHUNK_ELEMENTS
from leveret.store.precision import MAX_DENSE_DIM, is_wider_than_float32
from leveret.store.rows import Rows
from leveret.store.vectors import require_finite_as_float32

_MAX_CANDIDATES = 1 << 22  # over the queries that are refined at once, which bounds their memory
_CANDIDATE_GROWTH = 8  # per attempt; large, since each attempt repeats the search
_LARGE_OFFSET_RATIO = 1000  # centre norm over spread, at which products share about 10 leading bits


def needs_refining(rows: Rows, queries: Any) -> bool:
    """Return True if `rows` or `queries` have more precision than float32."""
    return rows.is_float64 or (
        isinstance(queries, np.ndarray) and is_wider_than_float32(queries.dtype)
    )


class QueryRounder:
    """Rounds float64 queries to float32, and detects those whose results that may change."""

    def __init__(self, rows: Rows) -> None:
        self.source, transform = RowSource.from_rows(rows), rows.transform
        # Rows far from the origin have products that float32 may not distinguish.
        self.are_products_tied = (
            transform.metric == DOT
            and float(np.linalg.norm(transform.center)) * transform.scale > _LARGE_OFFSET_RATIO
        )

    def round_queries(self, queries: Doubles, threads: int) -> tuple[Floats, Doubles, bool]:
        """Return the rounded queries, their rounding errors, and whether any error is nonzero.

        Raises InputError if a query is not finite in float32.
        """
        count, dim = queries.shape
        rounded, errors = np.empty((count, dim), float32), np.empty(count)
        if queries.size <= CHUNK_ELEMENTS:
            error_sum = self._round(queries, np.empty(2 * dim), rounded, errors)
        else:

            def round_chunk(start: int, stop: int) -> None:
                chunk = slice(start, stop)
                self._round(queries[chunk], np.empty(2 * dim), rounded[chunk], errors[chunk])

            run_parallel(round_chunk, count, CHUNK_ELEMENTS // dim, threads, None)
            error_sum = errors.sum()
        if not math.isfinite(error_sum):
            require_finite_as_float32(rounded, "query")
        return rounded, errors, error_sum > 0

    # Bound on first use, so that float32 queries compile neither kernel.
    @cached_property
    def _round(self) -> Callable[..., float]:
        return round_queries.bind(self.source)

    @cached_property
    def mark_inexact(self) -> Callable[[Doubles, Doubles, Floats], bool]:
        return mark_inexact.bind(self.source)


class Refiner:
    """Wraps a `Searcher` to rank its results in float64. It is thread-safe.

    The searcher supplies slightly more than k candidates. If a query's rounding error allows a
    nearer row, it is retried with more candidates, and finally with a search in float64.
    """

    def __init__(self, searcher: AnySearcher) -> None:
        rows = searcher.rows
        self._searcher, self._rounder = searcher, QueryRounder(rows)
        self._candidate_searchers: dict[int, AnySearcher | None] = {}
        needs_float64 = rows.is_float64 or self._rounder.are_products_tied
        self._always_refines = rows.has_vectors and needs_float64
        # In few dimensions rounding nearly always matters, so a first search for k is skipped.
        self._is_low_dim = rows.transform.metric in NORMS and rows.vectors.dim <= MAX_DENSE_DIM

    def search(self, matrix: NDArray[Any], threads: int) -> tuple[Longs, Floats]:
        """Return the labels and distances for a matrix of queries, each of shape (queries, k)."""
        queries, rows = np.ascontiguousarray(matrix, float64), self._searcher.rows
        rounded, errors, is_rounded = self._rounder.round_queries(queries, threads)
        if self._always_refines or (is_rounded and self._is_low_dim and rows.has_vectors):
            return self._refine(0, queries, rounded, errors, range(len(queries)), threads)
        found, distances = _run_searcher(self._searcher, rounded, threads)
        if not rows.has_vectors:
            if rows.is_float64 and rows.transform.metric == DOT:
                shifted = distances - (queries @ rows.origin)[:, None]
                require_in_range(shifted, DOT, range(len(queries)))
                distances = shifted.astype(float32)
        elif is_rounded and self._rounder.mark_inexact(queries, errors, distances):
            marked = np.flatnonzero(np.isnan(distances[:, 0]))
            subset = queries[marked], rounded[marked], errors[marked]
            found[marked], distances[marked] = self._refine(0, *subset, marked, threads)
        return found, distances

    def _refine(
        self,
        attempt: int,
        queries: Doubles,
        rounded: Floats,
        errors: Doubles,
        indices: QueryIndices,
        threads: int,
    ) -> tuple[Longs, Floats]:
        rows, k, labels = self._searcher.rows, self._searcher.k, self._searcher.labels
        if attempt not in self._candidate_searchers:
            self._candidate_searchers[attempt] = self._make_candidate_searcher(attempt)
        if (searcher := self._candidate_searchers[attempt]) is None:
            found, distances = search_float64(rows, queries, k, indices, threads)
            return labels[found] if len(labels) else found, distances
        count, dim = queries.shape
        found, distances = np.empty((count, k), int64), np.empty((count, k), float32)
        if count == 1:
            candidates = searcher.search_one(rounded)
            buffer = np.empty(3 * searcher.k + dim + LANES)
            if not self._rank_kernel(queries, errors, *candidates, buffer, found, distances):
                return found, distances
            return self._refine(attempt + 1, queries, rounded, errors, indices, threads)
        for start, stop in iter_ranges(0, count, _MAX_CANDIDATES // searcher.k + 1):
            chunk = slice(start, stop)
            candidates = _run_searcher(searcher, rounded[chunk], threads)
            arrays = queries[chunk], errors[chunk], *candidates, found[chunk], distances[chunk]
            self._rank_in_parallel(arrays, threads)
        if len(marked := np.flatnonzero(np.isnan(distances[:, 0]))):
            subset = queries[marked], rounded[marked], errors[marked], np.asarray(indices)[marked]
            found[marked], distances[marked] = self._refine(attempt + 1, *subset, threads)
        return found, distances

    @cached_property
    def _rank_kernel(self) -> Callable[..., bool]:
        rows, labels = self._searcher.rows, self._searcher.labels
        max_offset = get_max_offset(rows) if rows.transform.metric == DOT else 0.0
        return rank_candidates.bind(self._rounder.source, labels, rows.live_count, max_offset)

    def _rank_in_parallel(self, arrays: tuple[NDArray[Any], ...], threads: int) -> None:
        (count, dim), candidate_count = arrays[0].shape, arrays[2].shape[1]
        rank_kernel, buffer_size = self._rank_kernel, 3 * candidate_count + dim + LANES

        def rank_chunk(start: int, stop: int) -> None:
            *inputs, found, distances = (array[start:stop] for array in arrays)
            rank_kernel(*inputs, np.empty(buffer_size), found, distances)

        chunk_size = CHUNK_ELEMENTS // (candidate_count * dim) + 1
        run_parallel(rank_chunk, count, chunk_size, threads, None)

    def _make_candidate_searcher(self, attempt: int) -> AnySearcher | None:
        """Return the searcher for `attempt`, or None if a search in float64 is cheaper."""
        base = self._searcher
        rows, index = base.rows, base.search_index
        is_tree = index is not None and index.is_exact
        k = (base.k + base.k // 8 + (2 if is_tree else 4)) * _CANDIDATE_GROWTH**attempt
        is_too_costly = 8 * k > rows.live_count or (attempt > 1 and not is_tree)
        if attempt and (has_trees(rows) or is_too_costly):
            return None
        uses_index = is_tree or not attempt  # the effort was calibrated for `base.k` only
        return base.make_candidate_searcher(min(k, rows.live_count), uses_index)


def search_among(
    rows: Rows, rounder: QueryRounder, selected_rows: Longs, matrix: NDArray[Any], k: int
) -> tuple[Longs, Floats]:
    """Return the result of `search_subset`, computed in float64 if float32 is too imprecise."""
    if not rows.is_float64:
        found, distances = search_subset(rows, selected_rows, matrix, k)
        if not found.size or not _needs_float64_search(rounder, matrix, distances):
            return found, distances
    require_finite_as_float32(matrix, "query")
    selected_rows = np.unique(selected_rows)
    live_rows = selected_rows[~has_rows(rows.tombstones, selected_rows)].astype(int32)
    if not (k := min(k, len(live_rows))):
        return np.empty((len(matrix), 0), int64), np.empty((len(matrix), 0), float32)
    return search_float64(rows, matrix, k, range(len(matrix)), selected_rows=live_rows)


def _needs_float64_search(rounder: QueryRounder, matrix: NDArray[Any], distances: Floats) -> bool:
    if has_out_of_range(distances):
        return True
    if not is_wider_than_float32(matrix.dtype):
        return False
    queries = np.ascontiguousarray(matrix, float64)
    _, errors, is_rounded = rounder.round_queries(queries, 1)
    return rounder.are_products_tied or (
        is_rounded and rounder.mark_inexact(queries, errors, distances)
    )


def _run_searcher(searcher: AnySearcher, queries: Floats, threads: int) -> tuple[Longs, Floats]:
    if len(queries) == 1:
        return searcher.search_one(queries)
    return searcher.search_batch(queries, threads)[:2]
