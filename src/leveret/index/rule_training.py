"""Train a `StoppingRule` on the calibration queries and on synthetic ones.

A logistic regression predicts a query's misses from its features and the level, which gives the
level that it needs. Then, for each k, the threshold is set as low as a small cost allows.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.index.calibration import Calibration
from leveret.index.cost import CostModel
from leveret.index.ground_truth import GroundTruth, QuerySet, iter_reference_search
from leveret.index.ladder import MIN_LEVEL_STEP, Ladder, LadderSample, Policy, run_to_completion
from leveret.index.stopping_rule import (
    COST_GROWTH,
    FEATURE_LIMIT,
    MAX_EFFORT_GROWTH,
    MAX_LEVEL,
    WEIGHT_COUNT,
    StoppingRule,
    get_feature_rank,
)
from leveret.index.synthetic_queries import make_synthetic_queries
from leveret.kernels.bitset import find_unset_rows
from leveret.kernels.simd import Doubles, Floats, Longs
from leveret.methods.base import SearchIndex
from leveret.search.features import DIFFICULTY, FEATURE_COUNT, NEAREST, DifficultyModel
from leveret.search.searcher import create_searcher
from leveret.store.rows import Rows

_TRAINING_K, _TRAINING_RECALL = 10, 0.95  # the defaults; a rule transfers well to other values
# The sample sizes trade the rule's precision against build time.
_FAMILY_SIZE, _SOURCE_ROW_COUNT, _HOLDOUT_COUNT = 32, 256, 200
_MAX_SCANS_PER_PASS, _MIN_QUERY_COUNT = 1, 400
_FITTED_LEVELS = 5  # higher ones have few misses left, most of them unpredictable
_RIDGE, _NEWTON_STEPS = 3.0, 8
_MIN_SLOPE = 0.2  # of the log odds of a miss per level; a flatter fit would inflate every weight
# What second searches may add to the cost of queries like the rows: with an audit, and without.
_EXTRA_COST_FRACTIONS = 0.012, 0.3
_MIN_THRESHOLD = 0.5  # levels; an easier query gains too little from a second search
_MIN_LOG_DEVIATION = 0.01  # a log feature that varies less is rounding error
_SHRINKAGE = 0.1  # of the correlation matrix, whose smallest eigenvalues are unreliable
_ROUNDING_STEP = 1 / 64  # of a stored statistic, which could otherwise reveal a deleted row

type CalibrationQueries = tuple[QuerySet, GroundTruth]


class _FirstPass(NamedTuple):
    """The calibration queries of one k, searched at the effort of _TRAINING_RECALL."""

    ladder: Ladder
    queries: QuerySet
    ground_truth: GroundTruth
    features: Floats  # not standardised
    costs: Longs


def train_rule(
    rows: Rows,
    search_index: SearchIndex,
    curves: Calibration,
    queries_by_k: Mapping[int, CalibrationQueries],
) -> StoppingRule:
    """Return the rule for `curves`, which were measured on `queries_by_k`."""
    passes = {k: _search_once(rows, search_index, curves, k, *v) for k, v in queries_by_k.items()}
    main = passes[min(passes, key=lambda k: abs(math.log(k / _TRAINING_K)))]
    scale = _fit_scale(main.features)
    center = _compute_center(main.features, scale)
    sample = _measure_training_queries(main)
    inputs = _standardize(sample.features, center, scale)[:, NEAREST:]
    weights = _fit_weights(inputs, sample.misses)
    max_level = _find_max_level(inputs @ weights, sample.misses)
    distribution = _fit_whitening(_standardize(main.features, center, scale))
    rule = StoppingRule(np.zeros(0), center, scale, weights, max_level, *distribution)
    table = [_fit_row(rule, k, first_pass) for k, first_pass in passes.items()]
    return replace(rule, table=np.concatenate(table))


def fit_params(
    rule: StoppingRule,
    rows: Rows,
    search_index: SearchIndex,
    curves: Calibration,
    k: int,
    queries: CalibrationQueries,
) -> Doubles:
    """Return the row of `rule.table` for a `k` on which it was not trained."""
    return _fit_row(rule, k, _search_once(rows, search_index, curves, k, *queries))


def _fit_row(rule: StoppingRule, k: int, first_pass: _FirstPass) -> Doubles:
    center = _compute_center(first_pass.features, rule.scale)
    difficulties = _standardize(first_pass.features, center, rule.scale)[:, NEAREST:] @ rule.weights
    thresholds = _select_thresholds(difficulties, first_pass.costs, rule.max_level)
    return np.array([k, *thresholds, first_pass.ladder.effort_growth, *center[NEAREST:]], float)


def _estimate_effort(curves: Calibration, k: int, target: float) -> tuple[float, float]:
    estimate = curves.estimate_effort(k, min(target, curves.get_max_recall(k)))
    assert estimate is not None
    return estimate


def _search_once(
    rows: Rows,
    search_index: SearchIndex,
    curves: Calibration,
    k: int,
    queries: QuerySet,
    ground_truth: GroundTruth,
) -> _FirstPass:
    effort, cost = _estimate_effort(curves, k, _TRAINING_RECALL)
    low, high = (np.log(_estimate_effort(curves, k, recall)) for recall in (0.9, 0.99))
    effort_range, cost_range = high - low
    exponent = np.clip(effort_range / max(cost_range, 1e-9), 1, 10)
    growth = min(COST_GROWTH**exponent, MAX_EFFORT_GROWTH)

    zeros, rank = np.zeros(FEATURE_COUNT, np.float32), get_feature_rank(search_index, k)
    model = DifficultyModel(rank, np.float32(1e30), zeros, zeros + 1, zeros[:WEIGHT_COUNT])
    searcher = create_searcher(rows, k, search_index=search_index, effort=effort, model=model)
    max_count = _MAX_SCANS_PER_PASS * len(rows) * rows.vectors.dim / cost
    queries = queries.select(slice(max(int(max_count), _MIN_QUERY_COUNT)))
    features = np.empty((len(queries), FEATURE_COUNT), np.float32)
    costs = queries.run(searcher, features)[2]
    ladder = Ladder(searcher, growth, CostModel.from_rows(rows))
    return _FirstPass(ladder, queries, ground_truth, features, costs)


def _measure_training_queries(first_pass: _FirstPass) -> LadderSample:
    ladder, queries, max_miss = first_pass.ladder, first_pass.queries, 1 - _TRAINING_RECALL
    rows, search_index, k = ladder.searcher.rows, ladder.searcher.search_index, ladder.searcher.k
    assert search_index is not None
    rng, live_rows = np.random.default_rng(0), find_unset_rows(rows.tombstones, len(search_index))
    numbers = rng.choice(live_rows if len(live_rows) else len(search_index), _SOURCE_ROW_COUNT)
    sources = QuerySet.from_rows(rows, search_index, numbers.astype(np.int32), 1).queries
    matrix = make_synthetic_queries(sources, rows.transform.metric, _FAMILY_SIZE, rng)
    synthetic = QuerySet.from_queries(matrix, queries.threads)
    reference = run_to_completion(iter_reference_search(synthetic, rows, search_index, k, math.inf))
    parts = (synthetic, reference), (queries.select(slice(_HOLDOUT_COUNT)), first_pass.ground_truth)
    samples = [
        run_to_completion(ladder.iter_measurement(*p, max_miss / 2, math.inf)) for p in parts
    ]
    return LadderSample.concatenate(samples)


def _round(values: NDArray[Any]) -> NDArray[Any]:
    return np.round(values / _ROUNDING_STEP) * _ROUNDING_STEP


def _fit_scale(features: Floats) -> Floats:
    """Return the reciprocal standard deviations, with 0 for a constant coordinate."""
    lower, upper = np.quantile(features.astype(float), [0.01, 0.99], axis=0)
    deviations = features.clip(lower, upper).std(axis=0)
    deviations[NEAREST:] = deviations[NEAREST:].clip(_MIN_LOG_DEVIATION)
    deviations[DIFFICULTY] = 0
    is_varying = deviations > 1e-30
    return (is_varying / np.exp2(_round(np.log2(np.where(is_varying, deviations, 1))))).astype("f4")


def _compute_center(features: Floats, scale: Floats) -> Floats:
    """Return the point about which the clipped features have a mean of about 0."""
    center = np.median(features, axis=0)
    center = center * scale + _standardize(features, center, scale).mean(axis=0)
    return (_round(center) / np.where(scale, scale, 1)).astype(np.float32)


def _standardize(features: Floats, center: Floats, scale: Floats) -> Doubles:
    return ((features.astype(float) - center) * scale).clip(-FEATURE_LIMIT, FEATURE_LIMIT)


def _fit_weights(inputs: Doubles, misses: Doubles) -> Floats:
    """Fit logit(miss) = slope × (weights · inputs − level) + intercept, and return the weights."""
    levels = np.tile(np.arange(_FITTED_LEVELS), len(inputs))
    design = np.c_[inputs.repeat(_FITTED_LEVELS, axis=0), -levels, np.ones(len(levels))]
    labels, coefficients = misses[:, :_FITTED_LEVELS].ravel(), np.zeros(design.shape[1])
    penalty = np.diag(np.r_[np.full(WEIGHT_COUNT, _RIDGE), 0.1, 0.1])
    for _ in range(_NEWTON_STEPS):
        predictions = (1 + np.tanh(design @ coefficients / 2)) / 2
        hessian = design.T * (predictions * (1 - predictions)) @ design + penalty
        gradient = design.T @ (labels - predictions) - penalty @ coefficients
        coefficients += np.linalg.solve(hessian, gradient)
    return _round(coefficients[:WEIGHT_COUNT] / max(coefficients[-2], _MIN_SLOPE)).astype("f4")


def _find_max_level(difficulties: Doubles, misses: Doubles) -> int:
    """Return the level at which the hardest eighth of the queries meets the training target."""
    hardest = misses[difficulties >= np.quantile(difficulties, 7 / 8)].mean(axis=0)
    is_sufficient = hardest <= max(1 - _TRAINING_RECALL, hardest.min())
    return min(max(int(is_sufficient.argmax()), MIN_LEVEL_STEP) + 1, MAX_LEVEL)


def _select_thresholds(difficulties: Doubles, costs: Longs, max_level: int) -> list[float]:
    """Return the lowest threshold that each of _EXTRA_COST_FRACTIONS affords."""
    order = np.argsort(-difficulties, kind="stable")
    levels = Policy(0, 0, -math.inf, 0, max_level).assign_levels(difficulties[order])
    extra_costs = np.cumsum(costs[order] * COST_GROWTH**levels + costs.mean())  # with Python's
    budgets = np.multiply(_EXTRA_COST_FRACTIONS, costs.sum())
    return np.interp(budgets, extra_costs, difficulties[order]).clip(_MIN_THRESHOLD).tolist()


def _fit_whitening(features: Doubles) -> tuple[Floats, float, int]:
    """Return the `whitening`, `spread` and `sample_count` of a rule."""
    count, noise = len(features), FEATURE_COUNT / len(features)
    covariance = features.T @ features / count + (_SHRINKAGE + noise) * np.eye(FEATURE_COUNT)
    whitening = _round(np.linalg.inv(np.linalg.cholesky(covariance)).T)
    whitening[DIFFICULTY] = 0
    spread = ((features @ whitening) ** 2).sum(axis=1).mean() * (1 + noise)  # out of sample
    return whitening.astype(np.float32).ravel(), max(float(spread), 1.0), count
