"""The stored rule that decides, from a query's features alone, whether its search may stop.

Effort is counted in *levels* above the calibrated one, each of which costs about COST_GROWTH times
the last. A query's difficulty is the level that it is predicted to need.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leveret.kernels.simd import Doubles, Floats
from leveret.methods.base import SearchIndex
from leveret.search.features import FEATURE_COUNT, MAX_RANK, NEAREST

COST_GROWTH, MAX_LEVEL = 1.5, 12
MAX_EFFORT_GROWTH = 3.2  # per level; a graph's cost rises slowly with its effort
FEATURE_LIMIT = 6  # standard deviations, so that one outlier cannot dominate an average
WEIGHT_COUNT = FEATURE_COUNT - NEAREST
TABLE_COLUMNS = 4 + WEIGHT_COUNT
_MIN_GAP_K = 3  # the gap between two distances is mostly noise
_EXTRA_RANKS = 3  # beyond k; the distance of a farther rank would depend on the effort


class RuleParams(NamedTuple):
    """The parameters of a rule at one k."""

    threshold: float  # a query of a greater difficulty is searched again
    unaudited_threshold: float  # a lower one, for an index that no audit may adapt
    effort_growth: float  # per level
    center: Floats  # the mean features of the held-out rows


def get_feature_rank(search_index: SearchIndex, k: int) -> int:
    """Return the rank of the farthest neighbour that describes a query."""
    if search_index.writes_nearest_bounds:
        return min(k + _EXTRA_RANKS, MAX_RANK)
    return min(k, MAX_RANK) if k >= _MIN_GAP_K else 1


@dataclass(frozen=True)
class StoppingRule:
    """A difficulty model, and the distribution of the held-out rows' features.

    A row of `table` is k, the first three `RuleParams`, and `center` from NEAREST on.
    """

    table: Doubles
    center: Floats
    scale: Floats
    weights: Floats
    max_level: int  # what the hardest training queries needed
    whitening: Floats  # [feature][feature]
    spread: float  # the mean squared norm of the whitened features
    sample_count: int

    def get_params(self, search_index: SearchIndex, k: int) -> RuleParams:
        """Return the parameters for `k`, interpolated between those that were measured."""
        ks, *columns = self.table.reshape(-1, TABLE_COLUMNS).T
        position = math.log(k if get_feature_rank(search_index, k) > 1 else 1)
        values = [float(np.interp(position, np.log(ks), column)) for column in columns]
        center = np.r_[self.center[:NEAREST], values[3:]].astype(np.float32)
        return RuleParams(values[0], values[1], values[2], center)

    def whiten(self, features: Floats) -> Floats:
        return features @ self.whitening.reshape(FEATURE_COUNT, FEATURE_COUNT)

    def is_valid(self) -> bool:
        ks, _, _, growths = self.table.reshape(-1, TABLE_COLUMNS).T[:4]
        arrays = self.center, self.scale, self.weights, self.whitening
        sizes = FEATURE_COUNT, FEATURE_COUNT, WEIGHT_COUNT, FEATURE_COUNT**2
        return bool(
            tuple(map(len, arrays)) == sizes
            and all(np.isfinite(array).all() for array in (self.table, *arrays))
            and len(ks) > 0
            and (np.diff(ks, prepend=0) > 0).all()
            and ((growths >= COST_GROWTH) & (growths <= MAX_EFFORT_GROWTH)).all()
            and 0 < self.max_level <= MAX_LEVEL
            and 0 < self.spread < math.inf
            and self.sample_count > 0
        )
