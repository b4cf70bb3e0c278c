"""The ground truth of calibration queries, and the recall of a search against it."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from leveret.index.cost import CostModel
from leveret.kernels.simd import Doubles, Floats, Ints, Longs
from leveret.kernels.threads import iter_ranges
from leveret.methods.base import EXHAUSTIVE, SearchIndex
from leveret.metrics import DOT
from leveret.scan.candidates import TILE_QUERIES
from leveret.search.searcher import Searcher, create_searcher
from leveret.store.int8_codes import Transform
from leveret.store.rows import Rows

_MISS_RATE_SMOOTHING = 0.005  # added to both miss rates, since a ratio of smaller ones is noise
_MISS_RATIO_K, _MISS_RATIO_QUERY_COUNT = 10, 500  # trade the ratio's precision against build time
_SAFE_NORM = 1e12  # the product of two such norms is well within float32's range
# Relative. The mean of two rows is equally far from both, but for rounding.
_TIE_TOLERANCE = np.float32(1e-6)


@dataclass(frozen=True)
class QuerySet:
    """Queries, each with a row that its search must leave out, or −1."""

    queries: Floats
    leave_out_rows: Ints
    threads: int

    @staticmethod
    def from_rows(rows: Rows, search_index: SearchIndex, numbers: Ints, threads: int) -> "QuerySet":
        """Return the rows with these `numbers` as queries, decoded if `rows` has no vectors."""
        if rows.has_vectors:
            return QuerySet(rows.vectors.take(numbers), numbers, threads)
        points = search_index.reconstruct(numbers)
        return QuerySet(rows.transform.invert(points, rows.vectors.dim), numbers, threads)

    @staticmethod
    def from_queries(queries: Floats, threads: int) -> "QuerySet":
        return QuerySet(queries, np.full(len(queries), -1, np.int32), threads)

    def __len__(self) -> int:
        return len(self.queries)

    def select(self, indices: slice | Longs) -> "QuerySet":
        return QuerySet(self.queries[indices], self.leave_out_rows[indices], self.threads)

    def run(
        self, searcher: Searcher, features: Floats | None = None
    ) -> tuple[Longs, Floats, Longs]:
        """Return each query's rows, distances and bytes read, and fill `features` if given."""

        def copy_features(start: int, block: Floats) -> None:
            assert features is not None
            features[start : start + len(block)] = block

        observe = None if features is None else copy_features
        queries = _scale_into_range(self.queries, searcher.rows.transform)
        return searcher.search_batch(queries, self.threads, self.leave_out_rows, observe)

    def search_exact(self, rows: Rows, k: int) -> tuple[Longs, Floats]:
        """Return the true neighbours and distances. A scan cannot leave a row out, so drop it."""
        neighbors, distances, _ = self.run(create_searcher(rows, k + 1))
        order = np.argsort(neighbors == self.leave_out_rows[:, None], axis=1, kind="stable")[:, :k]
        return np.take_along_axis(neighbors, order, 1), np.take_along_axis(distances, order, 1)

    def search_exhaustive(
        self, rows: Rows, search_index: SearchIndex, k: int, add_noise: bool = False
    ) -> Longs:
        """Return the best rows that `search_index` can find or, with `add_noise`, simulated truth.

        An estimate is the true distance plus noise of a known size. So, given the estimate, the
        true distance is distributed much as the estimate plus fresh noise of that size.
        """
        rows = replace(rows, device=None) if add_noise else rows
        searcher = create_searcher(
            rows, k, search_index=search_index, effort=EXHAUSTIVE, add_noise=add_noise
        )
        return self.run(searcher)[0]


@dataclass(frozen=True)
class DistanceGroundTruth:
    """The ground truth for a search that returns exact distances. A tie with the k-th counts."""

    distances: Floats

    def compute_recalls(self, query_indices: Longs, results: Longs, distances: Floats) -> Doubles:
        return (distances <= self.distances[query_indices, results.shape[1] - 1, None]).mean(axis=1)

    def compute_max_recalls(self, k: int) -> Doubles:
        """Return the recall of each query at unlimited effort."""
        return np.ones(len(self.distances))


@dataclass(frozen=True)
class RowGroundTruth:
    """The ground truth for a search that returns estimates, and at best finds `exhaustive_rows`."""

    rows: Longs
    exhaustive_rows: Longs
    miss_ratio: float = 1  # the real misses of `exhaustive_rows` per miss against simulated `rows`

    def compute_recalls(self, query_indices: Longs, results: Longs, _: object = None) -> Doubles:
        miss_rate = self.compute_miss_rate(results.shape[1])
        correction = max(1 - self.miss_ratio * miss_rate, 0) / max(1 - miss_rate, 1e-9)
        return _compute_overlap(results, self.rows[query_indices]) * correction

    def compute_max_recalls(self, k: int) -> Doubles:
        return self.compute_recalls(np.arange(len(self.rows)), self.exhaustive_rows[:, :k])

    def compute_miss_rate(self, k: int) -> float:
        return 1 - float(_compute_overlap(self.exhaustive_rows[:, :k], self.rows).mean())


type GroundTruth = DistanceGroundTruth | RowGroundTruth


def iter_reference_search(
    queries: QuerySet, rows: Rows, search_index: SearchIndex, k: int, step_cost: float
) -> Generator[float, None, DistanceGroundTruth]:
    """Find the best results that `rows` can give, in steps. It yields the cost of each step.

    They are those of an exact scan. If `search_index` holds the only codes, they are those of an
    exhaustive search, which is many times cheaper than encoding every vector.
    """
    count, costs = len(queries), CostModel.from_rows(rows)
    lacks_codes = rows.transform.width and rows.first_coded_row and rows.device is None
    scanned_index = search_index if lacks_codes and search_index.scans_own_codes else None
    if (lacks_codes and not scanned_index) or not rows.has_vectors:
        searcher = create_searcher(rows, k, search_index=search_index, effort=EXHAUSTIVE)
        query_cost, parts = len(rows) * rows.transform.width / 8, []  # about one bit a coordinate
        for start, stop in iter_ranges(0, count, int(min(step_cost / query_cost + 1, count))):
            _, part, bytes_read = queries.select(slice(start, stop)).run(searcher)
            parts.append(part)
            yield float(bytes_read.sum())
        distances = np.vstack(parts)
    elif count * costs.tile_cost <= step_cost and not scanned_index:
        distances = queries.run(create_searcher(rows, k))[1]
        yield count * costs.tile_cost
    else:
        row_cost = max(count, TILE_QUERIES) * rows.scoring_matrix.shape[1] / costs.tile_speed
        matrix = _scale_into_range(queries.queries, rows.transform)
        searcher = Searcher(rows, k, search_index=scanned_index, effort=1)
        steps = searcher.iter_scan(matrix, int(min(step_cost / row_cost, len(rows))) + 1)
        try:
            while True:
                yield next(steps) * row_cost
        except StopIteration as end:
            distances = end.value
    with np.errstate(over="ignore"):
        return DistanceGroundTruth(distances * (1 + np.sign(distances) * _TIE_TOLERANCE))


def simulate_ground_truth(
    queries: QuerySet, rows: Rows, search_index: SearchIndex, k: int, miss_ratio: float = 1
) -> RowGroundTruth:
    """Return a ground truth for rows that have no vectors, from their codes alone."""
    noisy_rows = queries.search_exhaustive(rows, search_index, k, add_noise=True)
    return RowGroundTruth(noisy_rows, queries.search_exhaustive(rows, search_index, k), miss_ratio)


def measure_miss_ratio(
    queries: QuerySet, rows: Rows, search_index: SearchIndex, ground_truth: RowGroundTruth
) -> float:
    """Return the factor by which a later, simulated ground truth would understate the misses."""
    queries = queries.select(slice(_MISS_RATIO_QUERY_COUNT))
    if queries.leave_out_rows[0] >= 0:
        queries = QuerySet.from_rows(rows, search_index, queries.leave_out_rows, queries.threads)
    k = min(_MISS_RATIO_K, ground_truth.rows.shape[1])
    simulated_rate = simulate_ground_truth(queries, rows, search_index, k).compute_miss_rate(k)
    real_rate = ground_truth.compute_miss_rate(k)
    return (real_rate + _MISS_RATE_SMOOTHING) / (simulated_rate + _MISS_RATE_SMOOTHING)


def _scale_into_range(queries: Floats, transform: Transform) -> Floats:
    """Under dot, scale `queries` so that products cannot tie by overflow or underflow."""
    if transform.metric != DOT:
        return queries
    row_norm = 1 / transform.scale + float(np.linalg.norm(transform.center))
    if 1 / _SAFE_NORM < row_norm < _SAFE_NORM:
        return queries
    exponents = np.frexp(np.abs(queries).max(axis=1, keepdims=True))[1]
    return np.ldexp(queries, -exponents - math.frexp(row_norm)[1] * 3 // 4)


def _compute_overlap(results: Longs, true_rows: Longs) -> Doubles:
    """Return, for each query, the fraction of its k `results` among its first k `true_rows`."""
    k = results.shape[1]
    return (np.diff(np.sort(np.hstack([results, true_rows[:, :k]]))) == 0).sum(axis=1) / k
