"""Searches of fixed rows at each level of effort, and the policy that assigns queries to levels."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.index.cost import CostModel
from leveret.index.ground_truth import GroundTruth, QuerySet
from leveret.index.stopping_rule import COST_GROWTH, MAX_LEVEL
from leveret.kernels.simd import Doubles, Floats, Longs
from leveret.kernels.threads import iter_ranges
from leveret.search.features import FEATURE_COUNT
from leveret.search.searcher import Searcher

SCAN_LEVEL = math.inf
MIN_LEVEL_STEP = 2  # a second search starts from nothing, which a smaller step would not repay
MAX_EFFORT_PER_ROW = 1e3  # beyond it every method has considered every row
_MIN_POOLING_BATCH = 64  # a smaller batch rarely has enough costly queries to fill a tile
_MIN_POOLED_BYTES = 1 << 20  # a cheaper query does not repay setting up a scan


class Policy(NamedTuple):
    """Each query is searched at `level`, and again at a higher one if it proves hard."""

    level: float
    cost: float  # of a query at `level`
    threshold: float  # the greatest difficulty at which a query is not searched again
    mean_difficulty: float  # of the queries for which `level` suffices
    max_level: int

    def assign_level(self, difficulty: float) -> float:
        """Return the level at which a query's search ends."""
        if difficulty <= self.threshold:
            return self.level
        step = max(difficulty - self.mean_difficulty, MIN_LEVEL_STEP)
        return min(math.ceil(self.level + step), self.max_level)

    def assign_levels(self, difficulties: NDArray[Any]) -> Doubles:
        levels, is_hard = (
            np.full(len(difficulties), self.level, float),
            difficulties > self.threshold,
        )
        levels[is_hard] = list(map(self.assign_level, difficulties[is_hard].tolist()))
        return levels


def make_policy(
    level: float, cost: float, threshold: float, mean_difficulty: float, max_level: int
) -> Policy:
    """Return the policy whose `threshold` is relative to queries of `mean_difficulty`."""
    offset = max(mean_difficulty, 0)
    threshold = threshold + offset if level + MIN_LEVEL_STEP <= max_level else math.inf
    return Policy(level, cost, threshold, offset, max_level)


class LadderSample(NamedTuple):
    """Queries that were searched at every level from 0 to MAX_LEVEL."""

    features: Floats
    misses: Doubles  # [query][level]: the fraction of the true neighbours that was not found
    costs: Doubles  # [query][level]

    @staticmethod
    def concatenate(samples: Sequence["LadderSample"], max_count: int = 0) -> "LadderSample":
        """Join `samples`, keeping the last `max_count` queries, or all for 0."""
        columns: Any = zip(*samples, strict=True)
        return LadderSample(*(np.concatenate(arrays)[-max_count:] for arrays in columns))

    def get_misses(self, levels: Doubles) -> Doubles:
        """Return each query's misses at its own level, interpolated between measured levels."""
        lower, indices = np.minimum(levels, MAX_LEVEL - 1).astype(int), np.arange(len(levels))
        below, above = self.misses[indices, lower], self.misses[indices, lower + 1]
        return below + (above - below) * (levels - lower)

    def get_mean_cost(self, level: float) -> float:
        return float(np.interp(level, np.arange(MAX_LEVEL + 1), self.costs.mean(axis=0)))


class Ladder:
    """The searchers of each level above `searcher`, which is level 0 and has a model."""

    def __init__(self, searcher: Searcher, effort_growth: float, costs: CostModel) -> None:
        self.searcher, self.effort_growth, self.costs = searcher, effort_growth, costs
        self.max_cost = costs.scan_cost if costs.has_vectors else math.inf
        self._searchers: dict[float, Searcher] = {0: searcher}
        self._pooling_searchers: dict[float, Searcher] = {}

    def get_searcher(self, level: float) -> Searcher:
        if (searcher := self._searchers.get(level)) is None:
            base, effort = self.searcher, self.searcher.effort * self.effort_growth**level
            if self.costs.has_vectors and level == SCAN_LEVEL:
                searcher = replace(base, search_index=None, effort=0, capacity=0, model=None)
            else:
                searcher = replace(base, effort=min(effort, MAX_EFFORT_PER_ROW * len(base.rows)))
            self._searchers[level] = searcher
        return searcher

    def get_batch_searcher(self, level: float, query_count: int) -> Searcher:
        """Return the searcher of `level`. In a large batch, its costliest queries share a scan."""
        searcher = self.get_searcher(level)
        can_pool = self.costs.has_all_codes and searcher.search_index and not searcher.rows.device
        if query_count < _MIN_POOLING_BATCH or not can_pool:
            return searcher
        if level not in self._pooling_searchers:
            max_bytes = max(self.costs.tile_cost, _MIN_POOLED_BYTES)
            self._pooling_searchers[level] = replace(searcher, max_bytes=max_bytes)
        return self._pooling_searchers[level]

    def _is_scan_cheaper(self, cost: float, query_count: int) -> bool:
        """Return True if a scan beats `query_count` searches that each cost `cost`."""
        if cost > self.max_cost or not self.costs.has_vectors:
            return cost > self.max_cost
        return query_count >= max(self.costs.get_min_scan_batch_size(cost), 2)

    def prefers_scan(self, policy: Policy, query_count: int) -> bool:
        """Return True if a scan beats `policy`. At level 0, the search plan has decided that."""
        return policy.level > 0 and self._is_scan_cheaper(policy.cost, query_count)

    def select_searcher(self, level: float, first_level: float, cost: int) -> Searcher | None:
        """Return the searcher, if any, for one query that has had this `cost` at `first_level`."""
        if level <= first_level:
            return None
        is_scanned = cost * COST_GROWTH ** (level - first_level) > self.max_cost
        return self.get_searcher(SCAN_LEVEL if is_scanned else level)

    def select_scans(self, levels: Doubles, first_level: float, first_costs: Longs) -> Doubles:
        """Return `levels`, with SCAN_LEVEL for the queries that one shared scan answers cheaper."""
        costs = first_costs * COST_GROWTH ** (levels - first_level)
        is_costly = costs > self.costs.tile_cost
        if (count := int(is_costly.sum())) and self._is_scan_cheaper(
            costs[is_costly].mean(), count
        ):
            return np.where(is_costly, SCAN_LEVEL, levels)
        return np.where(costs > self.max_cost, SCAN_LEVEL, levels)

    def iter_measurement(
        self, queries: QuerySet, ground_truth: GroundTruth, max_miss: float, step_cost: float
    ) -> Generator[float, None, LadderSample]:
        """Raise the level until the mean misses are at most `max_miss`, or a scan is cheaper.

        It yields the cost of each step, which is about `step_cost` at most. Later levels repeat
        the last misses, or have none if they would be scanned.
        """
        count, searcher = len(queries), self.searcher
        features = np.empty((count, FEATURE_COUNT), np.float32)
        misses, costs = np.zeros((count, MAX_LEVEL + 1)), np.zeros((count, MAX_LEVEL + 1))
        max_recalls, pending = ground_truth.compute_max_recalls(searcher.k), np.arange(count)
        step_size = count
        for level in range(MAX_LEVEL + 1):
            for start, stop in iter_ranges(0, len(pending), step_size):
                batch = pending[start:stop]
                found, distances, costs[batch, level] = queries.select(batch).run(
                    self.get_searcher(level), None if level else features
                )
                recalls = ground_truth.compute_recalls(batch, found, distances)
                misses[batch, level:] = np.maximum(max_recalls[batch] - recalls, 0)[:, None]
                yield float(costs[batch, level].sum())
            if level:  # a query with no misses is not searched again, so its cost is extrapolated
                growth = costs[pending, level].sum() / max(costs[pending, level - 1].sum(), 1)
                costs[:, level] = costs[:, level - 1] * growth
            costs[:, level:] = costs[:, level, None] * COST_GROWTH ** np.arange(
                len(costs.T) - level
            )
            pending = np.flatnonzero(misses[:, level] > 0)
            if misses[:, level].mean() <= max_miss:
                break
            if (cost := COST_GROWTH * costs[pending, level].mean()) > self.max_cost:
                misses[:, level + 1 :] = 0
                costs[:, level + 1 :] = np.maximum(costs[:, level + 1 :], COST_GROWTH * cost)
                break
            step_size = int(min(step_cost / max(cost, 1) + 1, count))
        return LadderSample(features, misses, costs)


def run_to_completion[T](steps: Generator[float, None, T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value
