"""Measure what makes a data set hard to search, and recommend a method."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leveret.analysis.comparison import RECALL_TARGETS, compute_recall, search_each
from leveret.errors import InputError
from leveret.index.config import DataShape, Settings, select_config
from leveret.index.index import Index
from leveret.inputs import validation
from leveret.kernels.simd import Doubles, Longs
from leveret.kernels.threads import run_parallel
from leveret.methods.graph_toolkit.duplicates import compute_row_hashes
from leveret.methods.settings import get_method_name
from leveret.metrics import BINARY, COSINE, DOT, Minkowski
from leveret.store.precision import needs_float64
from leveret.store.vectors import Vectors

# The sample sizes trade the precision of the statistics against run time.
_PAIR_SAMPLE_SIZE, _QUERY_COUNT, _MAX_SEARCHED_ROWS = 1000, 500, 200_000
_NEIGHBOR_COUNT = 20  # for the intrinsic dimension: fewer add variance, and more add bias
_MAX_PLOT_SAMPLES = 50_000  # limits the size of a Diagnosis
_MIN_ROWS = 4  # two on each side of the pair sample
# The thresholds of the findings trade false alarms against missed causes.
_LOW_CONTRAST, _HIGH_DIMENSION = 1.3, 35
_HIGH_DUPLICATE_FRACTION, _HIGH_NORM_RATIO = 0.01, 10
_HIGH_QUERY_DISTANCE_RATIO = 1.15
_RECALL_K = 10  # the default of `Index.search`


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. Printing it gives a report. Under dot, distances are cosine.

    Attributes:
        distance_mean: The mean distance between two random rows.
        distance_variation: Its coefficient of variation: the standard deviation over the mean.
        squared_mean: The mean squared distance, with `squared_variation` as its variation.
        relative_contrast: `distance_mean` over the mean distance to the nearest neighbour.
        intrinsic_dimension: The maximum-likelihood estimate.
        duplicates: The number of rows that equal an earlier row.
        zero_rows: The number of all-zero rows.
        norm_ratio: The 99th percentile of the non-zero norms over the 1st.
        method: The method that `Index` would select, with its `reason`.
        findings: A message for each likely cause of low recall or slow search.
        pair_distances: A float64 sample for plots, as are `nearest_distances` and `norms`.
        query_distance_ratio: The queries' mean distance to the nearest row, over that of the rows.
        query_recalls: The recall that the queries achieved at k=10, by target. Both are None if
            no queries were given.
    """

    metric: str
    rows: int
    dim: int
    distance_mean: float
    distance_variation: float
    squared_mean: float
    squared_variation: float
    relative_contrast: float
    intrinsic_dimension: float
    duplicates: int
    zero_rows: int
    norm_ratio: float
    method: str
    reason: str
    findings: tuple[str, ...]
    pair_distances: Doubles = field(repr=False, compare=False)
    nearest_distances: Doubles = field(repr=False, compare=False)
    norms: Doubles = field(repr=False, compare=False)
    query_distance_ratio: float | None = None
    query_recalls: dict[float, float] | None = field(default=None, hash=False)

    def __str__(self) -> str:
        spread = f"mean {self.distance_mean:.4g}, varying by {self.distance_variation:.1%}"
        figures = {
            "rows": f"{self.rows:,} of width {self.dim}",
            "metric": self.metric,
            "cosine distances" if self.metric == "dot" else "distances": spread,
            "relative contrast": f"{self.relative_contrast:.3g}",
            "intrinsic dimension": f"{self.intrinsic_dimension:.1f}",
            "duplicates": f"{self.duplicates:,}",
            "zero rows": f"{self.zero_rows:,}",
            "long / short rows": f"{self.norm_ratio:.3g}",
            "method advised": f"{self.method} ({self.reason})",
        }
        if self.query_distance_ratio is not None:
            figures["query / row distance"] = f"{self.query_distance_ratio:.3g}"
        for target, recall in (self.query_recalls or {}).items():
            figures[f"recall at {target:g}"] = f"{recall:.3f}"
        findings = self.findings or ("Nothing here should hold recall down.",)
        return "\n".join([*(f"{name:21}{value}" for name, value in figures.items()), "", *findings])


def diagnose(
    vectors: ArrayLike,
    metric: str | Minkowski,
    *,
    queries: ArrayLike | None = None,
    threads: int | None = None,
) -> Diagnosis:
    """Explain why recall on `vectors` may be low or costly, and which method suits them.

    Counts cover every row. Distances come from a sample, and neighbours from up to 200,000 rows.

    Args:
        vectors: Shape (n, dim) with n ≥ 4, in any dtype that `Index.add` accepts.
        metric: As for `Index`.
        queries: Real queries of shape (n, dim). The first 500 are compared with the rows, and are
            searched for in a default index at several recall targets.
        threads: The number of threads. None uses every core.

    Returns:
        A `Diagnosis`, which prints as a report.

    Raises:
        InputError: There are too few rows, or a row, a query or the metric is invalid.

    Example:
        >>> diagnosis = lv.diagnose(np.vstack([np.eye(4), np.eye(4)]), "euclidean")
        >>> diagnosis.rows, diagnosis.duplicates
        (8, 4)
    """
    settings = Settings.parse(metric, "auto", 0.95, None, True, 0)
    threads = validation.resolve_threads(threads)
    kind, rng = settings.metric.kind, np.random.default_rng(0)
    matrix, _, vector_format = validation.VectorFormat(kind in BINARY).parse(vectors, "row")
    if len(matrix) < _MIN_ROWS:
        raise InputError(f"`vectors` must have at least {_MIN_ROWS} rows, got {len(matrix)}")
    query_matrix = None if queries is None else vector_format.parse(queries, "query")[0]
    if query_matrix is not None and not len(query_matrix):
        raise InputError("`queries` must have at least 1 row, got 0")
    is_float64 = needs_float64(matrix, kind, matrix[:0])
    hashes, norms = _compute_hashes_and_norms(matrix, vector_format.is_binary, is_float64, threads)
    distinct = rng.permutation(np.unique(hashes, return_index=True)[1])
    name = "cosine" if kind == DOT else settings.metric.name

    sample = rng.choice(len(matrix), min(2 * _PAIR_SAMPLE_SIZE, len(matrix)), replace=False)
    left, right = np.array_split(matrix[sample], 2)
    pairs = _compute_knn_distances(name, left, right, len(left), threads).ravel()
    rows, sampled = matrix[np.sort(distinct[:_MAX_SEARCHED_ROWS])], matrix[distinct[:_QUERY_COUNT]]
    knn = _compute_knn_distances(name, rows, sampled, _NEIGHBOR_COUNT + 1, threads)[:, 1:]
    nearest = knn[:, :1].ravel()
    low_norm, high_norm = np.percentile(norms[norms > 0], [1, 99]) if norms.any() else (1, 1)
    config = select_config(settings, DataShape(len(matrix), matrix.shape[1], 4))
    diagnosis = Diagnosis(
        metric=settings.metric.name,
        rows=len(matrix),
        dim=vector_format.width or 0,
        distance_mean=float(pairs.mean()),
        distance_variation=_compute_variation(pairs),
        squared_mean=float((pairs**2).mean()),
        squared_variation=_compute_variation(pairs**2),
        relative_contrast=float(pairs.mean() / nearest.mean()) if nearest.any() else math.inf,
        intrinsic_dimension=_estimate_dimension(np.sqrt(knn) if kind in (COSINE, DOT) else knn),
        duplicates=len(matrix) - len(distinct),
        zero_rows=int((norms == 0).sum()),
        norm_ratio=float(high_norm / low_norm),
        method=get_method_name(config.method),
        reason=config.reason,
        findings=(),
        pair_distances=pairs[:: len(pairs) // _MAX_PLOT_SAMPLES + 1],
        nearest_distances=nearest,
        norms=norms[:: len(norms) // _MAX_PLOT_SAMPLES + 1],
    )
    if query_matrix is not None:
        query_matrix = query_matrix[:_QUERY_COUNT]
        mean = _compute_knn_distances(name, rows, query_matrix, 1, threads).mean()
        ratio = float(mean / nearest.mean()) if nearest.any() else math.inf
        recalls = _measure_recalls(settings.metric.name, rows, query_matrix, threads)
        diagnosis = replace(diagnosis, query_distance_ratio=ratio, query_recalls=recalls)
    return replace(diagnosis, findings=tuple(_iter_findings(diagnosis)))


def _measure_recalls(
    metric: str, rows: NDArray[Any], queries: NDArray[Any], threads: int
) -> dict[float, float]:
    index = Index(metric)
    index.add(rows, threads=threads)
    ground_truth = index.search(queries, _RECALL_K, recall=1, threads=threads)
    return {
        target: compute_recall(search_each(index, queries, _RECALL_K, target), ground_truth)
        for target in RECALL_TARGETS
    }


def _compute_hashes_and_norms(
    matrix: NDArray[Any], is_binary: bool, is_float64: bool, threads: int
) -> tuple[Longs, Doubles]:
    """Return each row's hash and Euclidean norm. The norm of a binary row is its popcount."""
    hashes, norms = np.empty(len(matrix), np.int64), np.empty(len(matrix))

    def process_chunk(start: int, stop: int) -> None:
        chunk = Vectors.borrow(matrix[start:stop], "row", 1, start)
        stored = np.ascontiguousarray(matrix[start:stop], np.float64) if is_float64 else chunk.data
        hashes[start:stop] = compute_row_hashes(stored.view(np.uint8).reshape(stop - start, -1), 1)
        if is_binary:
            norms[start:stop] = np.bitwise_count(chunk.matrix).sum(axis=1)
        else:
            norms[start:stop] = np.linalg.norm(chunk.matrix.astype(np.float64), axis=1)

    run_parallel(process_chunk, len(matrix), (1 << 20) // matrix.shape[1] + 1, threads, "Counting")
    return hashes, norms


def _compute_knn_distances(
    metric: str, rows: NDArray[Any], queries: NDArray[Any], k: int, threads: int
) -> Doubles:
    index = Index(metric, "flat")
    index.add(rows, threads=threads)
    return index.search(queries, k, threads=threads).distances.astype(np.float64)


def _compute_variation(values: Doubles) -> float:
    return float(values.std() / values.mean()) if values.mean() else 0.0


def _estimate_dimension(knn_distances: Doubles) -> float:
    """Return the maximum-likelihood intrinsic dimension: 1 / mean(log(d_k / d_i)) over i < k."""
    inner, outer = np.broadcast_arrays(knn_distances[:, :-1], knn_distances[:, -1:])
    logs = np.log(outer[inner > 0] / inner[inner > 0])
    return float(1 / logs.mean()) if logs.any() else 0.0


def _iter_findings(diagnosis: Diagnosis) -> Iterator[str]:
    has_low_contrast = diagnosis.relative_contrast < _LOW_CONTRAST
    if has_low_contrast or diagnosis.intrinsic_dimension > _HIGH_DIMENSION:
        yield (
            "The nearest rows are hardly nearer than the rest, so a high recall takes much effort "
            "with any method. A recall target still holds, by a scan if need be. For speed, "
            "search in batches, lower the target, or use vectors that have more structure."
        )
    if (ratio := diagnosis.query_distance_ratio or 0) > _HIGH_QUERY_DISTANCE_RATIO:
        yield (
            f"The queries are {ratio:.3g} times as far from their nearest rows as the rows are "
            "from each other, so they take more effort than held-out rows. Check that they are "
            "embedded and scaled as the rows are."
        )
    if diagnosis.duplicates > _HIGH_DUPLICATE_FRACTION * diagnosis.rows:
        fraction = diagnosis.duplicates / diagnosis.rows
        yield (
            f"{fraction:.0%} of the rows are copies. They crowd other rows "
            "out of results, and recall that is counted by ids looks low, since any copy is as "
            "near as another. Index.duplicates finds them."
        )
    if diagnosis.zero_rows and diagnosis.metric in ("cosine", "dot", "jaccard"):
        yield (
            f"Zero rows, {diagnosis.zero_rows:,} in all, are equally far from everything else. "
            "They often stand for inputs that were empty, or failed to embed."
        )
    has_skewed_norms = diagnosis.norm_ratio > _HIGH_NORM_RATIO
    if has_skewed_norms and diagnosis.metric == "dot":
        yield (
            "The rows' lengths differ widely, so the longest few answer most queries, and those "
            "are slow to find by a graph. Use cosine if length should not count."
        )
    elif has_skewed_norms and diagnosis.metric == "euclidean" and diagnosis.dim > _NEIGHBOR_COUNT:
        yield (
            "The rows' lengths differ widely, so distance follows length more than direction. "
            "If these are embeddings, cosine probably suits them better."
        )
