"""Execute searches: encode the queries, fill their candidate lists, and re-rank."""

import math
from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy import float32, int64
from numpy.typing import NDArray

from leveret.errors import FormatError
from leveret.kernels.memory import round_up
from leveret.kernels.simd import Floats, Ints, Longs
from leveret.kernels.threads import run_parallel
from leveret.methods.base import EXHAUSTIVE, SearchIndex
from leveret.scan.candidates import TILE_QUERIES
from leveret.scan.float64.search import repair_out_of_range
from leveret.search.context import Reviewer, SearchContext
from leveret.search.features import DifficultyModel
from leveret.search.scratch import BATCH_LIMIT, SINGLE_LIMIT, FreeList, ScratchLimit
from leveret.store.device import Device
from leveret.store.rows import Rows
from leveret.store.vectors import require_finite

_SCAN_BLOCK_SIZE = 256  # queries that share one pass over the codes
_ENCODING_BLOCK_SIZE = 1024  # larger, since each block encodes the rows that have no codes again
_MIN_PARALLEL_BYTES = 1 << 23  # a smaller scan does not amortise waking the threads
_MAX_BLOCK_CANDIDATES = 1 << 21  # limits a block's candidate lists to 16 MiB
CAPACITY_GROWTH = 16  # per retry; large, since each retry repeats the whole search
_MIN_POOLED_QUERIES = TILE_QUERIES // 2  # fewer would leave most of a tile unused
_MAX_CACHED_BLOCK_SIZES = 4  # each block size needs its own contexts
_CONTEXT_BYTES, _QUERY_BYTES = 1 << 16, 1 << 12  # estimates of a search index's scratch
NO_LABELS: Longs = np.zeros(0, int64)

type BlockObserver = Callable[[int, Floats], None]  # takes a block's start and its features


class AnySearcher(Protocol):
    """The interface that a `Searcher` shares with a searcher that varies its effort."""

    rows: Rows
    k: int
    labels: Longs
    search_index: SearchIndex | None

    def search_one(self, query: NDArray[Any], /) -> tuple[Longs, Floats]: ...
    def search_batch(self, queries: Any, threads: int, /) -> tuple[Longs, Floats, Longs]: ...
    def make_candidate_searcher(self, k: int, uses_index: bool) -> "AnySearcher": ...


@dataclass(eq=False)
class Searcher:
    """Searches fixed `rows` for one `k`: with `search_index` at one `effort`, or else exactly.

    Results are `labels[row]`, or row numbers if `labels` is empty. It is thread-safe. With
    `checks_range`, distances outside float32's range are ranked in float64, or raise InputError.
    With a `model`, it also computes each query's features.
    """

    rows: Rows
    k: int
    labels: Longs = field(default_factory=lambda: NO_LABELS)
    search_index: SearchIndex | None = None
    effort: float = 0
    add_noise: bool = False
    capacity: int = 0
    checks_range: bool = False
    model: DifficultyModel | None = None
    reviewer: Reviewer | None = None  # needs a `model`
    block_size: int = 0  # if set, batches of every size share the same scratch
    max_bytes: float = math.inf  # a query that reads more is left to a scan that the batch shares

    def __post_init__(self) -> None:
        self.capacity = self.capacity or (
            self.search_index.get_list_capacity(self.k) if self.search_index else 6 * self.k + 256
        )
        self.retry_count = 0  # of queries; calibration adds their cost
        self._free_lists: dict[int, FreeList] = {}  # by block size
        self._single_free_list = self._make_free_list()
        self._single_contexts: list[SearchContext] = self._single_free_list.items

    def search_one(self, query: NDArray[Any]) -> tuple[Longs, Floats]:
        """Return the labels and distances for a vector or a one-row matrix (the hot path)."""
        try:
            context = self._single_contexts.pop()
        except IndexError:
            context = self._make_context(1, self._single_free_list, SINGLE_LIMIT)
            self._single_contexts.append(context)
            try:
                return self.search_one(query)
            finally:
                SINGLE_LIMIT.trim()
        query_buffer, found, distances = context.buffers_by_ndim[query.ndim]
        query_buffer[...] = query
        if not context.run():
            self._finish_single_query(context)
        results = found.copy(), distances.copy()
        self._single_contexts.append(context)
        return results

    def search_batch(
        self,
        queries: NDArray[Any],
        threads: int,
        leave_out_rows: Ints | None = None,
        observe: BlockObserver | None = None,
    ) -> tuple[Longs, Floats, Longs]:
        """Return each query's labels, distances and bytes read.

        For query i, the search index treats row `leave_out_rows[i]` as absent. `observe` needs a
        `model`, and is called from any thread.
        """
        count = len(queries)
        threads = threads if count * self.rows.scan_bytes > _MIN_PARALLEL_BYTES else 1
        found, distances = np.empty((count, self.k), int64), np.empty((count, self.k), float32)
        bytes_read = np.zeros(count, int64)
        hard_queries: list[int] = []
        if len(self._free_lists) > _MAX_CACHED_BLOCK_SIZES:
            self._free_lists = {}

        def search_block(start: int, stop: int) -> None:
            if (free_list := self._free_lists.get(stop - start)) is None:
                free_list = self._free_lists.setdefault(stop - start, self._make_free_list())
            free_list.touch()
            try:
                context = free_list.items.pop()
            except IndexError:
                context = self._make_context(stop - start, free_list, BATCH_LIMIT)
            with np.errstate(over="ignore"):
                context.query_buffer[...] = queries[start:stop]
            context.leave_out_rows[:] = -1 if leave_out_rows is None else leave_out_rows[start:stop]
            if not context.run():
                self._retry_failed_queries(context, start, hard_queries)
            found[start:stop], distances[start:stop] = context.result_labels, context.distances
            bytes_read[start:stop] = context.bytes_read
            if observe:
                observe(start, context.features)
            free_list.items.append(context)

        block_size = self._get_block_size(count, threads)
        try:
            run_parallel(search_block, count, block_size, threads, "Searching")
        finally:
            BATCH_LIMIT.trim()
        if hard := sorted(hard_queries):
            searcher = self._get_pool_searcher(len(hard))
            found[hard], distances[hard], _ = searcher.search_batch(queries[hard], threads)
            if searcher.search_index is not None:  # only a scanned query reports more
                bytes_read[hard] = self.max_bytes
        return found, distances, bytes_read

    def iter_scan(self, queries: Floats, step_size: int) -> Generator[int, None, Floats]:
        """Return the distances of a scan, by the steps of `SearchContext.iter_scan`."""
        context = SearchContext(self, len(queries), None)
        context.query_buffer[...] = queries
        if not (yield from context.iter_scan(self.rows, step_size)):
            self._retry_failed_queries(context, 0)
        return context.distances

    def make_candidate_searcher(self, k: int, uses_index: bool) -> "Searcher":
        """Return a searcher for the row numbers of `k` candidates, at this effort or exactly."""
        index, model = (self.search_index, self.model) if uses_index else (None, None)
        options: dict[str, Any] = {"labels": NO_LABELS, "capacity": 0, "checks_range": False}
        return replace(self, k=k, search_index=index, model=model, **options)

    def copy_queries(self, queries: Any, indices: Longs) -> Floats:
        """Return `queries[indices]` as a float32 array in host memory."""
        return np.asarray(queries[indices], float32)

    def _make_context(self, count: int, owner: FreeList, limit: ScratchLimit) -> SearchContext:
        query_bytes = 8 * self.capacity + 16 * self.rows.vectors.dim + _QUERY_BYTES
        limit.record_item(owner, count * query_bytes + len(self.rows) + _CONTEXT_BYTES)
        return SearchContext(self, count, self.reviewer if limit is SINGLE_LIMIT else None)

    def _make_free_list(self) -> FreeList:
        return FreeList((self.rows, self.search_index, self.labels), len(self.rows))

    def _get_block_size(self, count: int, threads: int) -> int:
        """Return a size that amortises Python overhead, balances threads and allows Ctrl-C."""
        if self.block_size:
            return self.block_size
        if self.search_index is None:
            encodes_rows = self.rows.first_coded_row and self.rows.transform.width
            max_size = _ENCODING_BLOCK_SIZE if encodes_rows else _SCAN_BLOCK_SIZE
            size = min(max_size, round_up(-(-count // threads), TILE_QUERIES))
        else:
            size = self.search_index.get_batch_size(self.k, self.effort)
            if threads > 1:
                size = min(size, count // (2 * threads) + 16)
        return max(1, min(size, _MAX_BLOCK_CANDIDATES // self.capacity))

    def _finish_single_query(self, context: SearchContext) -> None:
        if not context.review_flag[0]:  # so the search itself failed, before any review
            self._retry_failed_queries(context, 0)
            if context.review is None or context.review():
                return
        assert self.reviewer is not None
        context.review_flag[0] = 0
        results = self.reviewer.respond(context.query_buffer, context.features, context.bytes_read)
        if results is not None:
            context.result_labels[...], context.distances[...] = results

    def _get_pool_searcher(self, count: int) -> "Searcher":
        """Return the searcher for `count` queries that exceeded `max_bytes`."""
        unlimited = replace(self, max_bytes=math.inf, model=None, reviewer=None)
        if count < _MIN_POOLED_QUERIES:
            return unlimited
        return replace(unlimited, search_index=None, effort=0, capacity=0)

    def _retry_failed_queries(
        self, context: SearchContext, first_index: int, hard_queries: list[int] | None = None
    ) -> None:
        """Retry the queries that overflowed a list or float32, or found fewer than k rows.

        Those that exceeded `max_bytes` are only added to `hard_queries`.
        """
        require_finite(context.query_buffer, "query", first_index)
        queries, found, distances = context.query_buffer, context.result_labels, context.distances
        if hard_queries is not None:
            is_hard = np.isnan(distances[:, -1]) & (context.bytes_read > self.max_bytes)
            hard_queries += (first_index + np.flatnonzero(is_hard)).tolist()
            distances[is_hard] = 1  # any value that is in range
        if len(failed := np.flatnonzero(np.isnan(distances[:, -1]))):
            self.retry_count += len(failed)
            found[failed], distances[failed], _ = self._fallback.search_batch(queries[failed], 1)
        if self.checks_range:
            repair_out_of_range(self.rows, self.labels, queries, found, distances, first_index)

    @cached_property
    def _fallback(self) -> "Searcher":
        """An exhaustive searcher with longer candidate lists."""
        max_capacity = 2 * len(self.rows)
        is_exhaustive = self.search_index is None or self.effort == EXHAUSTIVE
        if is_exhaustive and self.capacity >= max_capacity:
            raise FormatError(f"the index is damaged: a full scan found fewer than k={self.k} rows")
        index = None if self.rows.has_vectors else self.search_index
        capacity = min(self.capacity * CAPACITY_GROWTH, max_capacity)
        options: dict[str, Any] = dict(checks_range=False, model=None, reviewer=None, block_size=0)
        options["max_bytes"] = math.inf
        return replace(self, search_index=index, effort=EXHAUSTIVE, capacity=capacity, **options)


class SearchDevice(Device):
    """A device that runs searches."""

    @abstractmethod
    def upload(self, rows: Rows, search_index: SearchIndex | None) -> None:
        """Copy `rows` and `search_index` to the device now, to detect a lack of memory early."""

    @abstractmethod
    def adapt_searcher(self, searcher: Searcher) -> Searcher:
        """Return a searcher with the same parameters that runs on the device."""


def create_searcher(
    rows: Rows,
    k: int,
    labels: Longs = NO_LABELS,
    search_index: SearchIndex | None = None,
    effort: float = 0,
    add_noise: bool = False,
    checks_range: bool = False,
    model: DifficultyModel | None = None,
) -> Searcher:
    """Return a searcher that runs on the device of `rows`, or on the CPU if they have none."""
    searcher = Searcher(rows, k, labels, search_index, effort, add_noise, 0, checks_range, model)
    device = rows.device
    return device.adapt_searcher(searcher) if isinstance(device, SearchDevice) else searcher
