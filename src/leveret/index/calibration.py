"""The recall and the cost of each effort, from which a recall target selects the effort."""

import math
from dataclasses import dataclass, field

import numpy as np

from leveret.index.stopping_rule import StoppingRule
from leveret.kernels.locks import ProcessLocalLock
from leveret.kernels.simd import Doubles

# Raise it whenever a search at a given effort, or its features, change. A stored calibration of
# another version is measured again when it is opened.
ALGORITHM_VERSION = 2
RECALL_TOLERANCE = 0.01  # how far recall may fall below its target
SUFFICIENT_RECALL = 1 - RECALL_TOLERANCE  # which is within the tolerance of every target
K, EFFORT, RECALL, LOWER_BOUND, COST = range(5)


@dataclass(frozen=True)
class DeferredCurves:
    """The ks that are calibrated on first use, and the results so far. See `deferred_curves`."""

    ks: tuple[int, ...]
    # By k, its rows of the calibration's table and of the rule's.
    measured: dict[int, tuple[Doubles, Doubles]] = field(default_factory=dict)
    merged: dict[frozenset[int], "Calibration"] = field(default_factory=dict)
    lock: ProcessLocalLock = field(default_factory=ProcessLocalLock)


@dataclass(frozen=True)
class Calibration:
    """Recall curves: a flat `table` of rows (K, EFFORT, RECALL, LOWER_BOUND, COST).

    Rows are sorted by k and then by effort. COST is per query, in the unit of `cost`.
    """

    table: Doubles
    miss_ratio: float = 1.0  # see `RowGroundTruth`
    rule: StoppingRule | None = None  # None if there were too few rows or queries to train it
    algorithm_version: int = ALGORITHM_VERSION
    deferred: DeferredCurves | None = None  # never stored

    @property
    def ks(self) -> set[int]:
        return set(map(int, self.table[K::5]))

    @property
    def max_k(self) -> int:
        return int(self.table[K::5].max(initial=0))

    def get_max_recall(self, k: int) -> float:
        """Return the highest target that the curves support at `k`, which is 0 above `max_k`."""
        curves = self._get_adjacent_curves(k).values()
        bound = min((curve[-1, LOWER_BOUND] for curve in curves), default=0)
        return math.nextafter(1, 0) if bound >= SUFFICIENT_RECALL else float(bound)

    def estimate_effort(self, k: int, target: float) -> tuple[float, float] | None:
        """Return the effort that reaches recall `target` and its cost, or None if none does."""
        if target > self.get_max_recall(k):
            return None
        curves = self._get_adjacent_curves(k)

        def interpolate_column(column: int) -> float:
            logs = [_interpolate_log(curve, column, target) for curve in curves.values()]
            return math.exp(np.interp(math.log(k), np.log(list(curves)), logs))

        return interpolate_column(EFFORT), interpolate_column(COST)

    def describe_curves(self) -> dict[int, list[dict[str, float]]]:
        curves: dict[int, list[dict[str, float]]] = {}
        for k, effort, recall, _, _ in self.table.reshape(-1, 5).tolist():
            point = {"effort": round(effort, 1), "recall": round(recall, 4)}
            curves.setdefault(int(k), []).append(point)
        return curves

    def _get_adjacent_curves(self, k: int) -> dict[float, Doubles]:
        """Return the curves of the nearest measured k on each side of `k`."""
        table = self.table.reshape(-1, 5)
        ks = np.unique(table[:, K])
        adjacent_ks = [*ks[ks <= k][-1:], ks[ks >= k][0]] if 0 < k <= self.max_k else []
        return {adjacent_k: table[table[:, K] == adjacent_k] for adjacent_k in adjacent_ks}

    def is_valid(self) -> bool:
        table = self.table.reshape(-1, 5)
        return bool(
            np.isfinite(table).all()
            and 0 < self.miss_ratio < math.inf
            and (table[:, [K, EFFORT, COST]] > 0).all()
            and (table[:, LOWER_BOUND] < 1).all()
            and (table[:1, K] == 1).all()
        )


def _interpolate_log(curve: Doubles, column: int, target: float) -> float:
    """Return log(`column`) at recall `target`. It is nearly linear in x = −log(1 − recall).

    Past the end of the curve it follows the slope of the last three points.
    """
    xs, ys = -np.log1p(-curve[:, LOWER_BOUND]), np.log(curve[:, column])
    x, start = -math.log1p(-target), max(len(curve) - 3, 0)
    slope = (ys[-1] - ys[start]) / max(xs[-1] - xs[start], 0.5)
    return float(np.interp(x, xs, ys) + slope * max(x - xs[-1], 0))


def compute_recall_lower_bound(recalls: Doubles) -> float:
    """Return the highest target that a sample of per-query `recalls` supports.

    The mean is at least 1.5 standard errors above the target, and 3.5 above the target less the
    tolerance. A prior on the variance keeps a small sample with no misses from looking certain.
    """
    error = math.sqrt((recalls.var() + 0.1 / len(recalls)) / len(recalls))
    return float(recalls.mean() - max(1.5 * error, 3.5 * error - RECALL_TOLERANCE))
