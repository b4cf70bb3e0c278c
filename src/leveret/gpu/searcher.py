"""Run queries on the devices: each searches its own partition, and the results are merged."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leveret.gpu import kernels, scans
from leveret.gpu.candidates import CandidateLists
from leveret.gpu.codes import apply_transform, quantize_points, upload
from leveret.gpu.context import CudaContext
from leveret.gpu.partitions import Partition
from leveret.kernels.bitset import find_unset_rows
from leveret.kernels.simd import LANES, Bytes, Floats, Ints, Longs
from leveret.kernels.threads import run_parallel
from leveret.methods.ivf.index import IVFIndex
from leveret.metrics import COSINE, DOT, EUCLIDEAN
from leveret.scan.candidates import MIN_ERROR_SCALE
from leveret.scan.distances import SMALLEST_NORMAL
from leveret.scan.float64.search import repair_out_of_range
from leveret.search.features import FEATURE_COUNT, FeatureInputs, write_features
from leveret.search.neighbors import merge_neighbors
from leveret.search.searcher import CAPACITY_GROWTH, NO_LABELS, BlockObserver, Searcher
from leveret.store.vectors import Vectors, require_finite

DISTANCE_TILES = {"TILE_ROWS": 16, "TILE_DIMS": 128}  # small, since the sums are float64
SCRATCH_BYTES = 1 << 31  # for one block of queries
_MAX_BLOCK_SIZE = 1 << 14  # queries; keeps a block short enough for Ctrl-C
_BYTES_PER_CANDIDATE, _BYTES_PER_LIST, _BYTES_PER_DIM = 80, 48, 64  # with torch's temporaries


class _FilteredPartition(NamedTuple):
    partition: Partition
    excluded: Tensor  # a byte for each row
    unindexed_rows: Tensor  # the live rows that no inverted list holds, in random order


class _PartitionResult(NamedTuple):
    rows: Longs
    distances: Floats  # NaN where a query found fewer than k rows
    costs: Longs
    overflowed: NDArray[np.bool_]
    signals: Floats | None  # with a model: LANES nearest estimates, a squared norm and coordinates


@dataclass(eq=False, kw_only=True)
class GpuSearcher(Searcher):
    """A searcher whose queries may be arrays or tensors."""

    context: CudaContext

    def search_one(self, query: NDArray[Any]) -> tuple[Longs, Floats]:
        found, distances, _ = self.search_batch(query.reshape(1, -1), 1)
        return (found[0], distances[0]) if query.ndim == 1 else (found, distances)

    def search_batch(
        self,
        queries: NDArray[Any] | Tensor,
        threads: int,
        leave_out_rows: Ints | None = None,
        observe: BlockObserver | None = None,
    ) -> tuple[Longs, Floats, Longs]:
        count, k, partitions = len(queries), self.k, self._partitions
        found, distances = np.empty((count, k), np.int64), np.empty((count, k), np.float32)
        costs, overflowed = np.zeros(count, np.int64), np.zeros(count, bool)
        left_out = np.full(count, -1, np.int32) if leave_out_rows is None else leave_out_rows

        def search_block(start: int, stop: int) -> None:
            block, results = slice(start, stop), dict[int, _PartitionResult]()
            arguments = _to_finite_tensor(queries[block], start), left_out[block]

            def search_on_device(index: int, _: int) -> None:
                search = partial(self._search_partition, partitions[index], *arguments)
                results[index] = self.context.run_on(partitions[index].partition.device, search)

            run_parallel(search_on_device, len(partitions), 1, len(partitions), None)
            neighbors = [results[index][:2] for index in sorted(results)]
            found[block], distances[block] = merge_neighbors(neighbors, k)
            costs[block] = sum(result.costs for result in results.values())
            overflowed[block] = np.any([result.overflowed for result in results.values()], axis=0)
            if observe:
                observe(start, self._compute_features([r.signals for r in results.values()]))

        run_parallel(search_block, count, self._get_block_size(count, 1), 1, "Searching")
        is_incomplete = np.isnan(distances[:, -1]) & ~overflowed
        if len(self.labels):
            found = self.labels[found]
        for mask in (overflowed, is_incomplete):
            if len(retried := np.flatnonzero(mask)):
                self.retry_count += len(retried)
                searcher = self._fallback if mask is is_incomplete else self._overflow_fallback
                result = searcher.search_batch(queries[retried], 1, left_out[retried])
                found[retried], distances[retried], _ = result
        if self.checks_range:
            repair_out_of_range(self.rows, self.labels, queries, found, distances, 0)
        return found, distances, costs

    def copy_queries(self, queries: NDArray[Any] | Tensor, indices: Longs) -> Floats:
        return _to_finite_tensor(queries[indices], 0).cpu().numpy()

    def _compute_features(self, signals: list[Any]) -> Floats:
        """Return the features of a block of queries, from the signals of each partition."""
        bounds = np.sort(np.hstack([part[:, :LANES] for part in signals]))[:, :LANES].copy()
        norms_sq, coordinates = signals[0][:, LANES].copy(), signals[0][:, LANES + 1 :]
        points = Vectors.allocate_queries(len(coordinates), coordinates.shape[1], 4)
        points.matrix[...] = coordinates
        features = np.empty((len(bounds), FEATURE_COUNT), np.float32)
        assert self.model is not None
        write_features(self.model, FeatureInputs(points, norms_sq, 0, NO_LABELS, bounds), features)
        return features

    def _get_block_size(self, count: int, threads: int) -> int:
        indexes = [filtered.partition.inverted_lists for filtered in self._partitions]
        list_count = max(len(index.centroids) if index else 0 for index in indexes)
        query_bytes = _BYTES_PER_CANDIDATE * self.capacity + _BYTES_PER_LIST * list_count
        query_bytes += _BYTES_PER_DIM * self.rows.transform.width
        scratch_bytes = self.context.limit_scratch_bytes(SCRATCH_BYTES)
        return min(max(scratch_bytes // query_bytes, 1), _MAX_BLOCK_SIZE)

    @cached_property
    def _overflow_fallback(self) -> Searcher:
        capacity = min(self.capacity * CAPACITY_GROWTH, 2 * len(self.rows) + self.k)
        return replace(self, capacity=capacity, checks_range=False)

    @cached_property
    def _partitions(self) -> list[_FilteredPartition]:
        partitions = self.context.get_partitions(self.rows, self.search_index)
        excluded = np.ones(partitions[-1].stop, np.uint8)  # with any rows of a later snapshot
        excluded[find_unset_rows(self.rows.tombstones, len(self.rows))] = 0
        run_on = self.context.run_on
        return [run_on(p.device, partial(self._filter_rows, p, excluded)) for p in partitions]

    def _filter_rows(self, partition: Partition, excluded: Bytes) -> _FilteredPartition:
        device, start = partition.device, partition.start
        mask = upload(excluded[start : partition.stop], device)
        first = max(len(self.search_index or ()) - start, 0) if partition.inverted_lists else 0
        rows = first + (mask[first:] == 0).nonzero()[:, 0]
        generator = torch.Generator(device).manual_seed(0)
        order = torch.randperm(len(rows), generator=generator, device=device)
        return _FilteredPartition(partition, mask, rows[order].int())

    def _search_partition(
        self, filtered: _FilteredPartition, queries: Tensor, leave_out_rows: Ints
    ) -> _PartitionResult:
        partition, excluded, unindexed_rows = filtered
        transform, device, k = self.rows.transform, partition.device, self.k
        queries, has_vectors = queries.to(device), self.rows.has_vectors
        lists = CandidateLists(len(queries), k, self.capacity, transform.metric != DOT, device)
        points, biases = apply_transform(transform, queries, as_query=True)
        costs = torch.zeros(len(queries), dtype=torch.int64)
        if (index := partition.inverted_lists) and isinstance(self.search_index, IVFIndex):
            nprobe, margin = self.search_index.get_search_params(self.effort)
            routes = scans.route_queries(points, biases, index.centroids, nprobe, lists.is_squared)
            left_out = upload(leave_out_rows - np.int32(partition.start), device)
            split, margin = scans.split_queries(points, left_out), margin * has_vectors
            costs = scans.scan_inverted_lists(lists, split, routes, index, excluded, margin)
        if partition.codes:
            query_codes = quantize_points(points, biases)
            error_scale = 1 if has_vectors else MIN_ERROR_SCALE
            scans.scan_rows(lists, query_codes, partition.codes, unindexed_rows, error_scale)
        rows, estimates, _ = lists.get_candidates()
        signals = _collect_signals(estimates, points) if self.model else None
        rows, order = rows.sort(dim=1)  # so that ties do not depend on the order of the atomics
        if has_vectors:
            distances = _compute_distances(transform.metric, queries, partition.vectors, rows)
        else:
            distances = self._convert_estimates(estimates.gather(1, order), queries)
        distances, order = distances.where(rows >= 0, math.nan).sort(dim=1, stable=True)
        nearest = rows.gather(1, order[:, :k]).clamp(min=0).long() + partition.start
        tensors = nearest.clamp(max=len(self.rows) - 1), distances[:, :k], costs, lists.overflowed
        return _PartitionResult._make([*(tensor.cpu().numpy() for tensor in tensors), signals])

    def _convert_estimates(self, estimates: Tensor, queries: Tensor) -> Tensor:
        """Return estimates in the transform's units as distances, never rounded to zero."""
        transform, queries = self.rows.transform, queries.double()
        distances = estimates.double() / transform.scale
        if transform.metric == DOT:
            distances *= torch.linalg.vector_norm(queries, dim=1, keepdim=True) / 2
            center = upload(transform.center[: queries.shape[1], None], queries.device)
            distances -= queries @ center
        elif transform.metric == COSINE:
            distances = (distances * distances / 2).clamp(max=2)
        return (distances.sign() * distances.abs().clamp(min=SMALLEST_NORMAL)).float()


def _to_finite_tensor(queries: NDArray[Any] | Tensor, first_index: int) -> Tensor:
    """Return float32 queries, on the device of a tensor. Raises InputError if one is not finite."""
    if isinstance(queries, np.ndarray):
        with np.errstate(over="ignore"):
            queries = np.require(queries, np.float32, ["C", "W"])
    tensor = torch.as_tensor(queries).float().contiguous()
    if not bool(tensor.isfinite().all()):
        require_finite(tensor.cpu().numpy(), "query", first_index)
    return tensor


def _collect_signals(estimates: Tensor, points: Tensor) -> Floats:
    padded = torch.nn.functional.pad(estimates, (0, LANES), value=math.inf)
    nearest, norms_sq = padded.topk(LANES, largest=False).values, points.square().sum(1, True)
    return torch.cat([nearest, norms_sq, points[:, :FEATURE_COUNT]], 1).cpu().numpy()


def _compute_distances(metric: int, queries: Tensor, vectors: Tensor, rows: Tensor) -> Tensor:
    distances = torch.empty(rows.shape, device=rows.device)
    tile_count = math.ceil(rows.shape[1] / DISTANCE_TILES["TILE_ROWS"]) * len(rows)
    kernels.compute_distances[(tile_count,)](
        distances, rows, rows.shape[1], queries, vectors, vectors.shape[1],
        IS_EUCLIDEAN=metric == EUCLIDEAN, IS_COSINE=metric == COSINE, **DISTANCE_TILES,
    )  # fmt: skip
    return distances
