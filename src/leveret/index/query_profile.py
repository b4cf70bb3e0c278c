"""What audits have shown about one distribution of queries, and the level that it needs."""

import math

import numpy as np

from leveret.index.ladder import LadderSample, Policy, make_policy
from leveret.index.mixtures import find_mixture_components
from leveret.index.stopping_rule import (
    COST_GROWTH,
    FEATURE_LIMIT,
    MAX_LEVEL,
    StoppingRule,
    get_feature_rank,
)
from leveret.kernels.simd import Doubles, Floats
from leveret.methods.base import SearchIndex
from leveret.search.features import DIFFICULTY, FEATURE_COUNT, DifficultyModel

MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 64, 256  # the most recent are kept
_TOLERANCE = 0.012  # how far the upper bound on the misses may exceed the target's
_CONFIDENCE, _GROUP_CONFIDENCE, _DISTRUST_CONFIDENCE = 2.5, 1.5, 3.0  # in standard errors
_LEVELS = np.arange(0, MAX_LEVEL + 0.1, 0.25)
_EASY_DIFFICULTY = -0.5  # queries that look this much easier than the rows need no precaution
_TAIL_EXPONENT = 12  # a stream that has not changed fails one test in e¹², by a chi-squared bound
# Differences in squared distance that are ignored, since features vary a little with the effort.
_ABSOLUTE_BIAS, _RELATIVE_BIAS = 0.15, 0.03


class Target:
    """The misses that are allowed to a stream of queries, and its rule at its k."""

    def __init__(
        self,
        rule: StoppingRule,
        search_index: SearchIndex,
        k: int,
        recall: float,
        ceiling: float,
        cost: float,
    ) -> None:
        self.rule, self.k, self.recall, self.cost = rule, k, recall, cost
        # With no vectors, misses are relative to an exhaustive search, whose recall is `ceiling`.
        self.max_miss = max(1 - recall / ceiling, (1 - recall) / 10)
        self._threshold, unaudited_threshold, self.effort_growth, center = rule.get_params(
            search_index, k
        )
        rank, limit = get_feature_rank(search_index, k), np.float32(FEATURE_LIMIT)
        self.model = DifficultyModel(rank, limit, center, rule.scale, rule.weights)
        self.default_policy = self.make_policy(0, 0)
        self.unaudited_policy = self.default_policy._replace(threshold=unaudited_threshold)

    def make_policy(self, level: float, difficulty: float, cost: float | None = None) -> Policy:
        cost = self.cost * COST_GROWTH**level if cost is None else cost
        return make_policy(level, cost, self._threshold, difficulty, self.rule.max_level)

    def predict_policy(self, difficulty: float, min_level: float = 0) -> Policy:
        """Return a cautious policy for unaudited queries of this mean `difficulty`."""
        level = 0 if difficulty < _EASY_DIFFICULTY else round(max(difficulty, 0)) + 1
        return self.make_policy(max(min(level, self.rule.max_level), min_level), difficulty)

    def is_met(self, misses: Doubles, confidence: float) -> bool:
        """Return True if the mean meets the target, and a bound on it is within the tolerance."""
        if (mean := misses.mean()) > self.max_miss:
            return False
        return bool(mean + confidence * self.compute_error(misses) <= self.max_miss + _TOLERANCE)

    def compute_error(self, misses: Doubles) -> float:
        """Return the standard error of the mean. A prior keeps few misses from looking certain."""
        prior = 0.1 / math.sqrt(self.k) / len(misses)
        return math.sqrt((misses.var() + prior) / len(misses))


class QueryProfile:
    """Queries whose features have this `mean`, estimated from `count` of them.

    The profile of the calibration queries `is_trusted`, and keeps level 0, until audits show a
    shortfall. Any other must show that its level suffices.
    """

    def __init__(self, target: Target, mean: Floats, count: int, is_trusted: bool = False) -> None:
        self._target, self.mean, self._count = target, mean, count
        self.is_trusted = self._is_reference = is_trusted
        self.sample: LadderSample | None = None
        self.needs_audit, self._spread = not is_trusted, target.rule.spread
        self.noise_scale = 1.0  # raised if the queries prove to vary more than their sample did
        self.policy = target.default_policy if is_trusted else self._predict_policy()

    @staticmethod
    def create_reference(target: Target) -> "QueryProfile":
        mean = np.zeros(FEATURE_COUNT, np.float32)
        return QueryProfile(target, mean, target.rule.sample_count, is_trusted=True)

    @property
    def sample_count(self) -> int:
        return len(self.sample.misses) if self.sample else 0

    def get_shift_limit(self) -> tuple[float, float]:
        """Return the monitor's BIAS and NOISE for this profile."""
        rule = self._target.rule
        noise = rule.spread + 2 * math.sqrt(_TAIL_EXPONENT * rule.spread) + 2 * _TAIL_EXPONENT
        noise *= self.noise_scale * max(self._spread / rule.spread, 1)
        bias = _ABSOLUTE_BIAS + _RELATIVE_BIAS * self._compute_distance_sq(0 * self.mean)
        return bias + noise / self._count, noise

    def compute_mismatch(self, mean: Floats, count: int) -> float:
        """Return how far the `mean` of `count` queries is from this profile, or infinity."""
        (bias, noise), distance_sq = self.get_shift_limit(), self._compute_distance_sq(mean)
        limit = bias + noise / count
        if self._spread > self._target.rule.spread:  # a broad profile must not absorb all others
            limit = min(limit, max(self._compute_distance_sq(0 * mean) / 2, noise / self._spread))
        return distance_sq - self._spread / self._count if distance_sq <= limit else math.inf

    def add_sample(self, sample: LadderSample) -> None:
        """Record audited queries, and select the policy again."""
        samples = [self.sample, sample] if self.sample else [sample]
        self.sample = sample = LadderSample.concatenate(samples, MAX_SAMPLE_COUNT)
        target, count, difficulties = (
            self._target,
            self.sample_count,
            sample.features[:, DIFFICULTY],
        )
        if not self._is_reference:
            self.mean, self._count = sample.features.mean(axis=0), count
            self._spread = float(target.rule.whiten(sample.features).var(axis=0).sum())
        if self.is_trusted:
            misses = sample.get_misses(self.policy.assign_levels(difficulties))
            lower_bound = misses.mean() - _DISTRUST_CONFIDENCE * target.compute_error(misses)
            if lower_bound <= 1 - target.recall:
                return
        policy, error = self._select_policy(sample)
        is_precise = count >= MIN_SAMPLE_COUNT and _CONFIDENCE * error <= _TOLERANCE
        self.is_trusted, self.needs_audit = False, not is_precise and count < MAX_SAMPLE_COUNT
        is_provisional = count < MIN_SAMPLE_COUNT and not self._is_reference
        self.policy = max(policy, self._predict_policy()) if is_provisional else policy

    def _predict_policy(self) -> Policy:
        return self._target.predict_policy(float(self.mean[DIFFICULTY]))

    def _compute_distance_sq(self, mean: Floats) -> float:
        return float(np.square(self._target.rule.whiten(mean - self.mean)).sum())

    def _select_policy(self, sample: LadderSample) -> tuple[Policy, float]:
        """Return the lowest level that is shown to meet the target, and its standard error."""
        target = self._target
        groups = find_mixture_components(target.rule, sample.features)
        mean_misses = sample.misses.mean(axis=0)
        top_level = min(int(mean_misses.argmin()) + 1, MAX_LEVEL)  # nothing higher was measured
        for level in _LEVELS[: 4 * top_level + 1].tolist():
            policy = target.make_policy(level, float(self.mean[DIFFICULTY]))
            misses = sample.get_misses(policy.assign_levels(sample.features[:, DIFFICULTY]))
            if target.is_met(misses, _CONFIDENCE) and all(
                target.is_met(misses[group], _GROUP_CONFIDENCE) for group in groups
            ):
                break
        return policy._replace(cost=sample.get_mean_cost(level)), target.compute_error(misses)
