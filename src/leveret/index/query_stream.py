"""Audit the queries of one k and recall target, and select the policy that they need.

The monitor compares recent queries with the current profile. While they match, a sparse sample is
audited. Once they differ, the stream searches cautiously until it has matched them to a known
profile, or has audited them as a new one. An audit runs in short steps, one for each query.
"""

import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from leveret.index.audit import Auditor
from leveret.index.cost import CostModel
from leveret.index.ground_truth import QuerySet, iter_reference_search
from leveret.index.ladder import Ladder, LadderSample, Policy
from leveret.index.query_profile import MIN_SAMPLE_COUNT, QueryProfile, Target
from leveret.kernels.locks import ProcessLocalLock
from leveret.kernels.memory import allocate
from leveret.kernels.simd import Floats, Longs
from leveret.scan.candidates import TILE_QUERIES
from leveret.search.features import DIFFICULTY, FEATURE_COUNT
from leveret.search.monitor import (
    BIAS,
    CALL_AT,
    EFFECTIVE_SIZE,
    HAS_SHIFTED,
    MAX_BATCH_WEIGHT,
    MAX_DIFFICULTY,
    NOISE,
    POLICY_VERSION,
    SEEN,
    WINDOW_COUNT,
    Monitor,
)

_STEP_COST = 12 << 20  # of one step of an audit, which takes a few milliseconds at most
_STEP_OVERHEAD = 1 << 20  # its Python code and scratch memory, in the same unit
_SPARSE_COST_FRACTION = 0.01  # of the searches' cost, spent on audits while nothing is new
_LADDER_COST_RATIO = 10  # an audit's own searches, in first searches, until one is measured
# Queries that never settle, such as rows in topic order, must not be audited without end.
_MAX_URGENT_AUDITS, _URGENT_PER_SPARSE_AUDIT = 4096 // TILE_QUERIES, 4
_MAX_PROFILES = 16  # the least recently used is dropped
_MATCH_INTERVAL = 256  # queries between comparisons of a new profile with the known ones
_BATCH_SAMPLE_FRACTION = 1 / 8  # the most of a large batch that one call audits
_NEVER = np.iinfo(np.int64).max

type QueryGetter = Callable[[Longs], Floats]  # copies the queries at some indices of a batch


class _Audit(NamedTuple):
    profile: QueryProfile
    served_policy: Policy | None  # None if the queries will be searched again as needed
    steps: Generator[float, None, LadderSample]


def _iter_audit(ladder: Ladder, queries: QuerySet, max_miss: float, step_cost: float) -> Any:
    rows, search_index, k = ladder.searcher.rows, ladder.searcher.search_index, ladder.searcher.k
    assert search_index is not None
    step_cost = step_cost if rows.device is None else math.inf  # or it would be all launch overhead
    reference = yield from iter_reference_search(queries, rows, search_index, k, step_cost)
    return (yield from ladder.iter_measurement(queries, reference, max_miss / 2, step_cost / 2))


class QueryStream:
    """The audit state of one `target`. It is thread-safe, and holds no rows between audits."""

    def __init__(self, target: Target, auditor: Auditor, costs: CostModel) -> None:
        self.target, self._log = target, auditor.log if costs.has_vectors else None
        self._adapts, self._lock = auditor.mode == "adapt", ProcessLocalLock()
        vectors = allocate(FEATURE_COUNT, np.float32), allocate(FEATURE_COUNT, np.float32)
        arrays = allocate(POLICY_VERSION + 1, np.int64), allocate(NOISE + 1, np.float32)
        self.monitor = Monitor(auditor.mode != "off", target.rule.whitening, *vectors, *arrays)
        self._profile = QueryProfile.create_reference(target)
        self._profiles, self._is_identified = [self._profile], True  # the reference stays first
        self._queries: list[Floats] = []
        self._audit: _Audit | None = None
        self._audit_cost = TILE_QUERIES * (costs.tile_cost + _LADDER_COST_RATIO * target.cost)
        self._credit = self._spent = 0.0
        self._credited_count, self._urgent_audits = 0, _MAX_URGENT_AUDITS
        self._default_policy = target.default_policy if self._adapts else target.unaudited_policy
        self._rng = np.random.default_rng(0)
        self.policy = self._default_policy
        self._update_monitor()

    @property
    def has_known_profiles(self) -> bool:
        """True if a batch may need another policy than the default."""
        return self._adapts and len(self._profiles) > 1

    def guess_policy(self, mean: Floats, count: int) -> Policy:
        """Return the policy for a batch, from the `mean` features of `count` of its queries."""
        profile = self._find_profile(mean, count)
        return profile.policy if profile else self._default_policy

    def review_queries(self, ladder: Ladder, get_queries: QueryGetter, count: int) -> None:
        """Do the work that is due after the monitor has tracked `count` queries."""
        counters, lock = self.monitor.counters, self._lock()
        if (counters[SEEN] < counters[CALL_AT] and not counters[HAS_SHIFTED]) or lock.is_owned():
            return
        try:
            with lock.limit_wait(0, BlockingIOError):
                self._review_queries(ladder, get_queries, count)
        except BlockingIOError:  # another thread is doing it
            pass

    def review_batch(
        self, ladder: Ladder, get_queries: QueryGetter, count: int, mean: Floats, threads: int
    ) -> Policy:
        """Audit a large batch whose features have this `mean`, and return the policy it needs."""
        if self._lock().is_owned():
            return self.policy
        with self._lock():
            window_count = min(count, MAX_BATCH_WEIGHT)
            profile = self._find_profile(mean, window_count)
            self._select_profile(profile or QueryProfile(self.target, mean, window_count))
            self.monitor.counters[HAS_SHIFTED] = 0
            self._add_credit()
            max_count = min(max(int(_BATCH_SAMPLE_FRACTION * count), MIN_SAMPLE_COUNT), count)
            for start in range(0, max_count - TILE_QUERIES + 1, TILE_QUERIES):
                if not self._is_audit_due() and (start or len(self._queries) == TILE_QUERIES):
                    break
                if not start:
                    indices = self._rng.choice(count, max_count, replace=False)
                self._queries = list(get_queries(indices[start : start + TILE_QUERIES]))
                if self._is_audit_due():
                    self._run_steps(self._start_audit(ladder, None, threads, math.inf), math.inf)
            self._update_monitor()
            return self.policy

    def finish_audits(self, ladder: Ladder) -> None:
        """Audit now the queries that were sampled, if the recall has not been measured yet."""
        if self._log is None or self._lock().is_owned():
            return
        with self._lock():
            self._advance_audit(math.inf)
            if self._queries and self._is_identified and self._profile.sample_count < TILE_QUERIES:
                self._run_steps(self._start_audit(ladder, self.policy, 1, math.inf), math.inf)
            self._update_monitor()

    def _review_queries(self, ladder: Ladder, get_queries: QueryGetter, count: int) -> None:
        counters, average = self.monitor.counters, self.monitor.average
        self._add_credit()
        if counters[HAS_SHIFTED]:
            counters[HAS_SHIFTED], self._is_identified = 0, False
            if counters[WINDOW_COUNT] > TILE_QUERIES:  # so the sample predates the shift
                self._queries, counters[WINDOW_COUNT] = [], 1
        elif self._is_identified and counters[WINDOW_COUNT] >= EFFECTIVE_SIZE and not self._audit:
            self._select_profile(self._find_profile(average, EFFECTIVE_SIZE) or self._profile)
        if free_count := min(TILE_QUERIES - len(self._queries), count):
            self._queries += list(get_queries(np.arange(free_count)))
        if len(self._queries) == TILE_QUERIES:
            if not self._is_identified:
                self._identify_profile()
            if self._audit is None and self._is_audit_due():
                self._audit = self._start_audit(ladder, self.policy, 1, _STEP_COST)
        self._advance_audit(count * _STEP_COST * (1 if self._is_policy_known() else 2))
        self._update_monitor()

    def _find_profile(self, mean: Floats, count: int) -> QueryProfile | None:
        profiles = list(self._profiles)
        mismatches = [profile.compute_mismatch(mean, count) for profile in profiles]
        return profiles[int(np.argmin(mismatches))] if min(mismatches) < math.inf else None

    def _identify_profile(self) -> None:
        mean, count = self.monitor.average.copy(), int(self.monitor.counters[WINDOW_COUNT])
        profile = self._find_profile(mean, min(count, EFFECTIVE_SIZE))
        if profile is self._profile and profile is not self._profiles[0]:
            profile.noise_scale *= 1.5  # a false alarm, as a mixture of distributions gives
        elif profile is None or profile is self._profile:  # so the shift is real, though small
            profile = QueryProfile(self.target, mean, count)
        queries = self._queries
        self._select_profile(profile)
        self._queries = queries

    def _select_profile(self, profile: QueryProfile) -> None:
        reference, *others = self._profiles
        if profile is not self._profile:
            self._queries = []
        if profile is not reference:
            others = [other for other in others if other is not profile]
            self._profiles = [reference, *others[2 - _MAX_PROFILES :], profile]
        self._profile, self._is_identified = profile, True

    def _add_credit(self) -> None:
        seen_count = int(self.monitor.counters[SEEN])
        earned = (seen_count - self._credited_count) * self.policy.cost * _SPARSE_COST_FRACTION
        self._credit, self._credited_count = self._credit + max(earned, 0), seen_count

    def _is_policy_known(self) -> bool:
        return self._is_identified and (self._profile.is_trusted or bool(self._profile.sample))

    def _is_urgent(self) -> bool:
        return self._profile.needs_audit and self._urgent_audits > 0

    def _is_audit_due(self) -> bool:
        return self._is_urgent() or self._credit >= self._audit_cost

    def _start_audit(
        self, ladder: Ladder, served_policy: Policy | None, threads: int, step_cost: float
    ) -> _Audit:
        if self._is_urgent():
            self._urgent_audits -= 1
        elif self._credit >= self._audit_cost:
            self._credit = min(self._credit - self._audit_cost, self._audit_cost * TILE_QUERIES)
            refilled = self._urgent_audits + _URGENT_PER_SPARSE_AUDIT
            self._urgent_audits = min(refilled, _MAX_URGENT_AUDITS)
        queries, self._queries = QuerySet.from_queries(np.array(self._queries), threads), []
        steps = _iter_audit(ladder, queries, self.target.max_miss, step_cost)
        return _Audit(self._profile, served_policy, steps)

    def _advance_audit(self, budget: float) -> None:
        audit, self._audit = self._audit, None  # so that an error or a fork only discards it
        if audit is not None and not self._run_steps(audit, budget):
            self._audit = audit

    def _run_steps(self, audit: _Audit, budget: float) -> bool:
        """Run steps until they have cost `budget`. Record an audit that ends, and return True."""
        try:
            while budget > _STEP_COST / 2:
                cost = next(audit.steps) + _STEP_OVERHEAD
                self._spent, budget = self._spent + cost, budget - cost
            return False
        except StopIteration as stop:
            sample: LadderSample = stop.value
        self._audit_cost, self._spent = self._spent * TILE_QUERIES / len(sample.misses), 0
        audit.profile.add_sample(sample)
        if self._log is not None:
            policy = audit.served_policy or self._get_policy(audit.profile)
            levels = policy.assign_levels(sample.features[:, DIFFICULTY])
            self._log.record(1 - sample.get_misses(levels))
        return True

    def _get_policy(self, profile: QueryProfile) -> Policy:
        if not self._adapts:
            return self._default_policy
        if self._is_policy_known():
            return profile.policy
        min_level = profile.policy.level if profile.sample else 0
        return self.target.predict_policy(float(self.monitor.average[DIFFICULTY]), min_level)

    def _update_monitor(self) -> None:
        """Publish the policy, the test for a shift, and when Python must be called next."""
        profile, monitor, policy = self._profile, self.monitor, self._get_policy(self._profile)
        if policy != self.policy:
            self.policy = policy
            monitor.counters[POLICY_VERSION] += 1
        is_testable = self._is_policy_known()
        monitor.expected[:], monitor.limits[MAX_DIFFICULTY] = profile.mean, policy.threshold
        monitor.limits[[BIAS, NOISE]] = profile.get_shift_limit() if is_testable else math.inf
        delay = self._compute_delay() if monitor.is_tracking else _NEVER
        monitor.counters[CALL_AT] = monitor.counters[SEEN] + delay

    def _compute_delay(self) -> int:
        """Return the number of queries until the next one is sampled or an audit continues."""
        free_count = TILE_QUERIES - len(self._queries)
        is_first_sample = free_count and not self._profile.sample
        if self._audit or not self._is_identified or self._is_urgent() or is_first_sample:
            return 1
        query_count = (self._audit_cost - self._credit) / self.policy.cost / _SPARSE_COST_FRACTION
        delay = max(int(query_count / max(free_count, 1)), 0) + 1
        return delay if self._profile is self._profiles[0] else min(delay, _MATCH_INTERVAL)
