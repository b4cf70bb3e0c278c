"""Describe each searched query by a vector of features, and predict how hard it is.

The features come from the candidate lists, so every method has them. A row of FEATURE_COUNT is:

    0 to DIFFICULTY − 1   the query's coordinates, summed modulo FEATURE_COUNT
    DIFFICULTY            a weighted sum of the rest
    NEAREST, FARTHEST     the log distances of the first and of the `rank`-th neighbour
    GAP                   the log of their relative difference, which is small in high dimensions
    NORM                  the log squared distance of the query from the mean of the rows
"""

import math

from numpy import float32

from leveret.kernels.jit import inline, kernel
from leveret.kernels.ranking import merge_value
from leveret.kernels.simd import (
    LANES,
    Floats,
    Longs,
    Struct,
    iota,
    load,
    maximum,
    minimum,
    reduce_max,
    slice_span,
    splat,
    store,
    where,
)
from leveret.kernels.topk import get_key_value
from leveret.store.vectors import Vectors, load_elements

FEATURE_COUNT = 4 * LANES  # more coordinates detect a smaller change of topic, at a higher cost
DIFFICULTY, NEAREST, FARTHEST, GAP, NORM = range(FEATURE_COUNT - 5, FEATURE_COUNT)
MAX_RANK = 10  # so that the features are the same for every larger k
_MIN_VALUE, _MIN_GAP = float32(1e-30), float32(1e-3)


class DifficultyModel(Struct):
    """Standardises the features, and weighs those from NEAREST on into a difficulty."""

    rank: int
    limit: float32  # on the magnitude of a standardised feature
    center: Floats
    scale: Floats
    weights: Floats


class FeatureInputs(Struct):
    """What a search knows about each query of a batch once its candidates are collected."""

    points: Vectors  # the transformed queries or, with no codes, the queries
    norms_sq: Floats
    k: int  # 0 if `nearest_bounds` is already filled
    upper_bounds: Longs  # [query][k] keys, as in `CandidateLists`
    nearest_bounds: Floats  # [query][LANES], ascending


@inline
def _to_log(value: float32) -> float32:
    return float32(math.log(maximum(math.fabs(value), _MIN_VALUE)))


@inline
def _write_distances(inputs: FeatureInputs, rank: int, slot: int, row: Floats) -> None:
    bounds = slice_span(inputs.nearest_bounds, slot * LANES, LANES)
    if inputs.k:
        store(bounds, 0, splat(float32, math.inf))
    for i in range(slot * inputs.k, (slot + 1) * inputs.k):
        merge_value(bounds, get_key_value(inputs.upper_bounds[i]))
    values, nearest = load(bounds, 0), bounds[0]
    farthest = reduce_max(where((iota() < rank) & (values < math.inf), values, nearest))
    gap = (farthest - nearest) / (math.fabs(farthest) + _MIN_VALUE)
    row[NEAREST], row[FARTHEST] = _to_log(nearest), _to_log(farthest)
    row[GAP], row[NORM] = _to_log(gap + _MIN_GAP), _to_log(inputs.norms_sq[slot])


@kernel
def write_features(model: DifficultyModel, inputs: FeatureInputs, features: Floats) -> None:
    """Write a row of standardised features for each query. NaN becomes −`model.limit`."""
    for slot in range(len(features) // FEATURE_COUNT):
        row = slice_span(features, slot * FEATURE_COUNT, FEATURE_COUNT)
        for i in range(0, FEATURE_COUNT, LANES):
            sums = splat(float32, 0)
            for offset in range(i, inputs.points.pitch, FEATURE_COUNT):
                sums += load_elements(inputs.points, slot, offset)
            store(row, i, sums)
        _write_distances(inputs, model.rank, slot, row)
        for i in range(0, FEATURE_COUNT, LANES):
            values = (load(row, i) - load(model.center, i)) * load(model.scale, i)
            store(row, i, minimum(maximum(values, -model.limit), model.limit))
        difficulty = float32(0)
        for i in range(len(model.weights)):
            difficulty += model.weights[i] * row[NEAREST + i]
        row[DIFFICULTY] = difficulty
