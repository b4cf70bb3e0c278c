"""Measure the methods on the caller's vectors: recall against speed and memory."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leveret.errors import InputError, RecallError
from leveret.index.index import Index
from leveret.inputs.validation import VectorFormat
from leveret.methods.settings import list_supported_methods
from leveret.metrics import BINARY, DENSE, Metric
from leveret.search.neighbors import Neighbors
from leveret.store.vectors import require_finite_as_float32

RECALL_TARGETS = (0.8, 0.9, 0.95, 0.99)
CODES_ONLY = "ivf-codes"  # IVF with keep_vectors=False
_MAX_ROUNDS, _TARGET_SECONDS = 7, 0.5  # per timing: a stable median against total run time
_MAX_DIM_BY_METHOD = {"kdtree": 32, "voronoi": 3}  # wider rows skip these methods by default
_MIN_ROWS = 20  # so that a tenth of them gives two queries
_WARMUP_ROWS = 1100  # a small build that compiles the kernels before the timed one
_QUERY_COUNT = 500  # trades the precision of the recall against run time


@dataclass(frozen=True)
class BenchmarkResult:
    method: str
    target: float
    recall: float
    single: float  # queries per second on one thread, with one call per query
    batch: float  # the same, with one call for all queries
    bytes: int
    build_seconds: float


def _select_methods(requested: Sequence[str], metric: str, dim: int) -> Sequence[str]:
    parsed = Metric.parse(metric)
    supported = list_supported_methods(parsed) + [CODES_ONLY] * (parsed.kind in DENSE)
    if unknown := set(requested) - {"auto", *supported}:
        raise InputError(f"for {metric}, use auto, {', '.join(supported)}; not {min(unknown)!r}")
    return requested or [name for name in supported if dim <= _MAX_DIM_BY_METHOD.get(name, dim)]


def sample_rows_and_queries(
    vectors: NDArray[Any], queries: NDArray[Any] | None, metric: str, max_rows: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return up to `max_rows` random rows, and the first `queries` or else held-out rows."""
    if len(vectors) < _MIN_ROWS:
        raise InputError(f"a comparison needs at least {_MIN_ROWS} rows, got {len(vectors)}")
    if Metric.parse(metric).kind in BINARY:  # so that an error gives the row's index in the file
        VectorFormat(True).parse(vectors, "row")
    require_finite_as_float32(vectors, "row")
    holdout_count = min(_QUERY_COUNT, len(vectors) // 10) if queries is None else 0
    sample_size = min(holdout_count + max_rows, len(vectors))
    sample = np.random.default_rng(0).choice(len(vectors), sample_size, replace=False)
    holdout, rows = sample[:holdout_count], vectors[np.sort(sample[holdout_count:])]
    return rows, vectors[holdout] if queries is None else np.array(queries[:_QUERY_COUNT])


def compare_methods(
    rows: NDArray[Any],
    queries: NDArray[Any],
    metric: str,
    methods: Sequence[str],
    k: int,
    threads: int | None,
) -> Iterator[BenchmarkResult]:
    """Yield a result per method and reachable recall target. An exact method has only target 1."""
    methods = _select_methods(methods, metric, rows.shape[1])
    ground_truth = _build_index(rows, metric, "flat", threads).search(queries, k, threads=threads)
    for method in methods:
        _build_index(rows[:_WARMUP_ROWS], metric, method, threads).search(queries, k)  # compiles
        start = time.perf_counter()
        index = _build_index(rows, metric, method, threads)
        seconds, summary = time.perf_counter() - start, index.describe()
        for target in RECALL_TARGETS if summary["recall_curve"] else (1.0,):
            try:
                neighbors, single, batch = _time_searches(index, queries, k, target)
            except RecallError:
                break
            recall = compute_recall(neighbors, ground_truth, summary["vectors"] != "none")
            size = summary["bytes"]["total"]
            yield BenchmarkResult(method, target, recall, single, batch, size, seconds)


def _build_index(rows: NDArray[Any], metric: str, method: str, threads: int | None) -> Index:
    name, keep_vectors = ("ivf", False) if method == CODES_ONLY else (method, True)
    index = Index(metric, name, recall=0.95 if keep_vectors else 0.01, keep_vectors=keep_vectors)
    index.add(rows, threads=threads)
    return index


def _time_searches(
    index: Index, queries: NDArray[Any], k: int, target: float
) -> tuple[Neighbors, float, float]:
    """Return the results of the first single calls, and the single and batch throughputs."""
    neighbors = search_each(index, queries, k, target)
    times: list[tuple[float, float]] = []
    while len(times) < _MAX_ROUNDS and sum(map(sum, times)) < _TARGET_SECONDS:
        start = time.perf_counter()
        for query in queries:
            index.search(query, k, recall=target)
        middle = time.perf_counter()
        index.search(queries, k, recall=target, threads=1)
        times.append((middle - start, time.perf_counter() - middle))
    single, batch = (len(queries) / np.median(times, axis=0)).tolist()
    return neighbors, single, batch


def search_each(index: Index, queries: NDArray[Any], k: int, target: float) -> Neighbors:
    """Return the results of one call for each query, since a batch may be scanned exactly."""
    results = [index.search(query, k, recall=target) for query in queries]
    return Neighbors(*map(np.array, zip(*results, strict=True)))


def compute_recall(
    neighbors: Neighbors, ground_truth: Neighbors, has_exact_distances: bool = True
) -> float:
    """Return the recall. With exact distances, a tie with the k-th neighbour counts as a hit."""
    hits = np.array(list(map(np.isin, neighbors.ids, ground_truth.ids)))
    is_tied = has_exact_distances & (neighbors.distances <= ground_truth.distances[:, -1:])
    return float((hits | is_tied).mean())
