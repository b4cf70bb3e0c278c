"""Bind search plans to the rows of a snapshot, cache them, and run them.

A snapshot has one `PlanCache`, and one more for each filter in use, which is freed with the filter.

The recall of an index under a filter depends on where the allowed rows lie, so each filter needs
its own calibration. It is scanned exactly until its scans have cost as much as calibrating would.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leveret.errors import RecallError
from leveret.index.adaptive import AdaptiveSearcher
from leveret.index.audit import Auditor, StreamCache
from leveret.index.calibration import Calibration
from leveret.index.calibrator import calibrate
from leveret.index.cost import FILTER_CALIBRATION_SCANS, CostModel
from leveret.index.data import IndexData
from leveret.index.deferred_curves import get_curves
from leveret.index.filters import Filter
from leveret.index.ladder import Ladder
from leveret.index.planner import IndexStats, SearchPlan, plan_filter_calibration, plan_search
from leveret.index.query_profile import Target
from leveret.index.query_stream import QueryStream
from leveret.index.request import SearchRequest
from leveret.inputs.validation import resolve_threads
from leveret.kernels.simd import Floats, Longs
from leveret.methods.base import EXHAUSTIVE
from leveret.search.refiner import Refiner, needs_refining
from leveret.search.searcher import NO_LABELS, AnySearcher, Searcher, create_searcher
from leveret.store.ids import Ids

_MAX_CACHED_PLANS = 16  # each keeps scratch memory, and a program seldom uses more
_MIN_REUSE_QUERIES = 8  # gathering a filter's codes copies them, which fewer queries do not repay
_STALE_AUDIT_FRACTION = 1 / 50  # of the rows; once so many have changed, audits start again


@dataclass(frozen=True)
class BoundPlan:
    """A plan and the searchers that run it. Any number of threads may share it."""

    plan: SearchPlan
    default_searcher: AnySearcher
    scan_searcher: Searcher
    is_final: bool  # False while a filter's queries must be counted, since its plan may change
    _refiners: dict[AnySearcher, Refiner] = field(default_factory=dict)

    def get_refiner(self, searcher: AnySearcher) -> Refiner:
        """Return the wrapper of `searcher` that ranks float64 rows or queries exactly."""
        refiner = self._refiners.get(searcher)
        return refiner or self._refiners.setdefault(searcher, Refiner(searcher))

    def search(self, queries: NDArray[Any], threads: int) -> tuple[Longs, Floats]:
        """Return the labels and the distances for a matrix of `queries`."""
        count = len(queries)
        searcher = self.scan_searcher if self.plan.is_scan(count) else self.default_searcher
        if count and needs_refining(searcher.rows, queries):
            return self.get_refiner(searcher).search(queries, threads)
        if count == 1:
            with np.errstate(over="ignore"):
                return searcher.search_one(queries)
        return searcher.search_batch(queries, threads)[:2]


class PlanCache:
    """The bound plans for the live rows of one snapshot, by valid request with `allow=None`."""

    def __init__(self, data: IndexData, ids: Ids, default_recall: float, auditor: Auditor) -> None:
        self.plans: dict[tuple[object, ...], BoundPlan] = {}
        self.rows = data.rows
        self._data, self._ids, self._default_recall = data, ids, default_recall
        self._auditor, self._streams = auditor, auditor.streams

    @cached_property
    def stats(self) -> IndexStats:
        costs, has_index = CostModel.from_rows(self.rows), self._data.search_index is not None
        return IndexStats(costs, self._default_recall, has_index, self._data.calibration)

    def get_plan(self, request: SearchRequest, query_count: float) -> BoundPlan:
        """Return the plan for a search of `query_count` queries. Raises RecallError."""
        if plan := self.plans.get(request):
            return plan
        return self._add_plan(request, self._get_stats(request).calibration, True)

    def _get_stats(self, request: SearchRequest) -> IndexStats:
        """Return `stats`, with any deferred curves that `request` needs."""
        k, recall = self.stats.get_target(request)
        if request.effort is not None or recall == 1:
            return self.stats
        curves = get_curves(self._data, k, resolve_threads(request.threads))
        return self.stats._replace(calibration=curves)

    def finish_audits(self) -> None:
        for plan in list(self.plans.values()):
            if isinstance(plan.default_searcher, AdaptiveSearcher):
                plan.default_searcher.finish_audits()

    def _add_plan(
        self, request: SearchRequest, curves: Calibration | None, is_final: bool
    ) -> BoundPlan:
        k, recall = self.stats.get_target(request)
        if request.effort is None and recall > (max_recall := self.stats.get_max_recall(request)):
            max_recall = math.floor(max_recall * 1000) / 1000
            raise RecallError(
                f"with no vectors kept, this index can guarantee a recall of {max_recall} at "
                f"k={k}, not {recall}; lower recall, or build with more bits or keep_vectors=True",
                max_recall,
            )
        plan = plan_search(request, self.stats, curves)
        bind = partial(create_searcher, self.rows, k, self._ids.integers, checks_range=True)
        scan_searcher = bind()
        searcher = bind(self._data.search_index, plan.effort) if plan.uses_index else scan_searcher
        default_searcher: AnySearcher = searcher
        if curves and plan.uses_index and request.effort is None and plan.effort != EXHAUSTIVE:
            default_searcher = self._make_adaptive(searcher, curves, recall)
        if len(self.plans) >= _MAX_CACHED_PLANS:
            self.plans.clear()
        self.plans[request] = bound_plan = BoundPlan(
            plan, default_searcher, scan_searcher, is_final
        )
        return bound_plan

    def _make_adaptive(self, searcher: Searcher, curves: Calibration, recall: float) -> AnySearcher:
        """Return `searcher` under the stopping rule of `curves` and the audit of its target."""
        data, costs, k = self._data, self.stats.costs, searcher.k
        if (rule := curves.rule) is None or (search_index := data.search_index) is None:
            return searcher

        def create_stream() -> QueryStream:
            _, cost = curves.estimate_effort(k, recall) or (0, math.inf)
            ceiling = 1 if costs.has_vectors else curves.get_max_recall(k)
            target = Target(rule, search_index, k, recall, ceiling, cost)
            return QueryStream(target, self._auditor, costs)

        epoch = data.change_count // (int(_STALE_AUDIT_FRACTION * data.built_row_count) + 1)
        stream = self._streams.get_stream((k, recall), (id(rule), epoch), create_stream)
        searcher = replace(searcher, model=stream.target.model)
        unlabelled = replace(searcher, labels=NO_LABELS, checks_range=False, block_size=1)
        growth = stream.target.effort_growth
        ladder, audit_ladder = Ladder(searcher, growth, costs), Ladder(unlabelled, growth, costs)
        return AdaptiveSearcher(ladder, audit_ladder, stream)


class FilterPlanCache(PlanCache):
    """The bound plans for the rows of one snapshot that a filter allows.

    It must not refer to the filter, which is its key in a weak dictionary.
    """

    def __init__(
        self, data: IndexData, ids: Ids, default_recall: float, auditor: Auditor, allow: Filter
    ) -> None:
        super().__init__(data, ids, default_recall, auditor)
        self.rows = data.rows.restrict_to(allow.get_matching_rows(ids))
        self._history = allow.get_history(data.calibration)
        self._streams = auditor.filter_streams.setdefault(allow, StreamCache())
        self._query_count = 0.0

    def get_plan(self, request: SearchRequest, query_count: float) -> BoundPlan:
        if (cached := self.plans.get(request)) and cached.is_final:
            return cached
        if self._query_count < _MIN_REUSE_QUERIES <= self._query_count + query_count:
            self.rows, cached = self.rows.mark_reused(), None
            self.plans.clear()
        self._query_count += query_count
        is_final = self._query_count >= _MIN_REUSE_QUERIES
        _, scan_counts, calibrations = self._history
        k, recall = target = self.stats.get_target(request)
        is_uncalibrated = request.effort is None and target not in calibrations
        stats = self._get_stats(request) if is_uncalibrated else self.stats
        if is_uncalibrated and (min_effort := plan_filter_calibration(stats, k, recall)):
            scan_counts[target] += self.stats.costs.count_equivalent_scans(query_count)
            if is_final := scan_counts[target] >= FILTER_CALIBRATION_SCANS:
                calibrations[target] = self._calibrate(k, min_effort, request.threads)
        if cached and not is_final:
            return cached
        return self._add_plan(request, calibrations.get(target), is_final)

    def _calibrate(self, k: int, min_effort: float, threads: int | None) -> Calibration:
        data, threads = self._data, resolve_threads(threads)
        assert data.search_index is not None
        arguments = self.rows, data.search_index, data.sample_matrix, threads
        return calibrate(*arguments, data.miss_ratio, filter_start=(k, min_effort))
