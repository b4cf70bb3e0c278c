"""Measure the recall and the cost of each effort on held-out rows or on given queries."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from leveret.index.calibration import (
    COST,
    EFFORT,
    LOWER_BOUND,
    RECALL_TOLERANCE,
    SUFFICIENT_RECALL,
    Calibration,
    DeferredCurves,
    K,
    compute_recall_lower_bound,
)
from leveret.index.cost import CostModel
from leveret.index.ground_truth import (
    DistanceGroundTruth,
    GroundTruth,
    QuerySet,
    RowGroundTruth,
    measure_miss_ratio,
    simulate_ground_truth,
)
from leveret.index.ladder import MAX_EFFORT_PER_ROW
from leveret.index.rule_training import CalibrationQueries, fit_params, train_rule
from leveret.index.stopping_rule import StoppingRule
from leveret.kernels.bitset import add_rows
from leveret.kernels.simd import Doubles, Floats
from leveret.methods.base import MAX_HOLDOUT_ROWS, SearchIndex
from leveret.search.searcher import create_searcher
from leveret.store.rows import Rows

# Recall varies less at a large k, so fewer queries suffice. Each dict shares one exact search.
_QUERY_COUNTS_BY_K = (
    {1: MAX_HOLDOUT_ROWS, 3: MAX_HOLDOUT_ROWS, 10: MAX_HOLDOUT_ROWS, 30: 1000, 100: 700},
    {1000: 100},
)
DEFAULT_K = 10  # that of `Index.search`
_MAX_DEFERRED_ELEMENTS = 1 << 29  # of the rows; with more, a first use would pause for many seconds
_MIN_ROWS_PER_RESULT = 16  # for a larger k, a scan is about as fast, and is exact
_MAX_SCANS_PER_STEP = 8  # bounds calibration time: what one effort may read, in scans of the codes
_MIN_QUERY_COUNT = 100  # whatever they read, since fewer give too low a bound on recall
_EFFORT_GROWTH = 1.8  # per step; trades calibration time against interpolation error


def calibrate(
    rows: Rows,
    search_index: SearchIndex,
    sample: Floats | None,
    threads: int,
    miss_ratio: float = 1,
    full_rows: Rows | None = None,
    filter_start: tuple[int, float] | None = None,
    trains_rule: bool = True,
    eager_ks: Collection[int] | None = None,
) -> Calibration:
    """Measure curves on `sample` or else on the holdout rows, each left out of its own search.

    If `rows` has no vectors, `full_rows` is the same rows with them. Without it the ground truth
    is simulated, and corrected by the `miss_ratio` that was measured while vectors existed.

    For a filter, `filter_start` is the only k to measure and the effort to start from. With
    `eager_ks`, any other k but the default may be deferred.
    """
    filter_k, min_effort = filter_start or (0, None)
    groups = (
        [{filter_k: 1000 if filter_k <= 100 else 200}] if filter_k else _get_groups(search_index)
    )
    max_k = rows.live_count // _MIN_ROWS_PER_RESULT
    ks = {k for group in groups for k in group if k <= max_k}
    can_defer = rows.has_vectors and not rows.device and DEFAULT_K in ks
    if (
        eager_ks is None
        or not can_defer
        or len(rows) * rows.transform.width > _MAX_DEFERRED_ELEMENTS
    ):
        eager_ks = ks
    eager_ks = ks & {DEFAULT_K, filter_k, *eager_ks}
    groups = [{k: count for k, count in group.items() if k in eager_ks} for group in groups]
    rows, table, queries_by_k, miss_ratio = _measure_curves(
        rows, search_index, sample, threads, groups, miss_ratio, full_rows, min_effort
    )
    curves = Calibration(table, float(miss_ratio))
    if not (trains_rule and len(table)):
        return curves
    deferred = DeferredCurves(tuple(sorted(ks - eager_ks))) if ks - eager_ks else None
    rule = train_rule(rows, search_index, curves, queries_by_k)
    return replace(curves, rule=rule, deferred=deferred)


def measure_more_curves(
    rows: Rows,
    search_index: SearchIndex,
    sample: Floats | None,
    threads: int,
    rule: StoppingRule,
    ks: Collection[int],
) -> dict[int, tuple[Doubles, Doubles]]:
    """Return, for each of `ks`, its rows of a calibration's table and of the table of `rule`."""
    groups = [{k: n for k, n in group.items() if k in ks} for group in _get_groups(search_index)]
    rows, table, queries_by_k, _ = _measure_curves(rows, search_index, sample, threads, groups)
    curves, points = Calibration(table), table.reshape(-1, 5)
    return {
        k: (
            points[points[:, K] == k].ravel(),
            fit_params(rule, rows, search_index, curves, k, queries),
        )
        for k, queries in queries_by_k.items()
    }


def _get_groups(search_index: SearchIndex) -> list[dict[int, int]]:
    fraction = search_index.calibration_fraction
    return [{k: int(n * fraction) for k, n in group.items()} for group in _QUERY_COUNTS_BY_K]


def _measure_curves(
    rows: Rows,
    search_index: SearchIndex,
    sample: Floats | None,
    threads: int,
    groups: list[dict[int, int]],
    miss_ratio: float = 1,
    full_rows: Rows | None = None,
    min_effort: float | None = None,
) -> tuple[Rows, Doubles, dict[int, CalibrationQueries], float]:
    """Return the rows that were searched, the table, each k's queries, and the miss ratio."""
    full_rows = full_rows or (rows if rows.has_vectors else None)
    if sample is None:
        holdout_rows, duplicate_rows = search_index.get_holdout_rows()
        rows = replace(rows, tombstones=add_rows(rows.tombstones, duplicate_rows))
        full_rows = full_rows and replace(full_rows, tombstones=rows.tombstones)
        queries = QuerySet.from_rows(full_rows or rows, search_index, holdout_rows, threads)
    else:
        queries = QuerySet.from_queries(sample, threads)
    table: list[tuple[float, ...]] = []
    queries_by_k: dict[int, CalibrationQueries] = {}
    max_k = rows.live_count // _MIN_ROWS_PER_RESULT if len(queries) else 0
    for group in groups:
        if not (counts := {k: count for k, count in group.items() if k <= max_k}):
            continue
        batch, group_k = queries.select(slice(max(counts.values()))), max(counts)
        if rows.has_vectors:
            # Right after a lean graph's build, `full_rows` still has codes, which scan faster.
            uses_full_rows = rows.first_coded_row and not rows.device
            distances = batch.search_exact(
                full_rows if full_rows and uses_full_rows else rows, group_k
            )[1]
            ground_truth: GroundTruth = DistanceGroundTruth(distances)
        elif full_rows is None:
            ground_truth = simulate_ground_truth(batch, rows, search_index, group_k, miss_ratio)
        else:
            exhaustive_rows = batch.search_exhaustive(rows, search_index, group_k)
            true_rows = batch.search_exact(full_rows, group_k)[0]
            ground_truth = RowGroundTruth(true_rows, exhaustive_rows)
            if not table:
                miss_ratio = measure_miss_ratio(batch, rows, search_index, ground_truth)
        for k, count in counts.items():
            subset = queries.select(slice(count))
            table += _measure_curve(rows, search_index, k, subset, ground_truth, min_effort)
            queries_by_k[k] = subset, ground_truth
    return rows, np.array(table, np.float64).ravel(), queries_by_k, miss_ratio


def _measure_curve(
    rows: Rows,
    search_index: SearchIndex,
    k: int,
    queries: QuerySet,
    ground_truth: GroundTruth,
    filter_effort: float | None,
) -> list[tuple[float, ...]]:
    """Raise the effort until recall is near its ceiling or a scan is cheaper. Return the points."""
    scan_cost = CostModel.from_rows(rows).scan_cost if rows.has_vectors else math.inf
    scan_bytes = rows.scan_bytes if rows.has_vectors else math.inf
    unfiltered_bytes = scan_bytes * len(rows) / (len(rows.selected_rows) or len(rows))
    max_recalls = ground_truth.compute_max_recalls(k)[: len(queries)]
    recalls, costs = np.full(len(queries), -1.0), np.zeros(len(queries))
    curve: list[tuple[float, ...]] = []
    effort, step, cost, bound = filter_effort or search_index.get_min_effort(k), 1.0, 0.0, 0.0
    max_effort = MAX_EFFORT_PER_ROW * len(rows)
    while cost < scan_cost and bound < SUFFICIENT_RECALL and effort < max_effort:
        # A query at its ceiling would give the same result again, so it is not rerun. Under a
        # filter, though, it may owe that to a fallback scan that more effort would not trigger.
        needs_rerun = (recalls < max_recalls) | bool(filter_effort)
        is_affordable = np.cumsum(costs * needs_rerun) <= _MAX_SCANS_PER_STEP * unfiltered_bytes
        count = max(int(is_affordable.sum()), _MIN_QUERY_COUNT)
        recalls, costs, max_recalls = recalls[:count], costs[:count], max_recalls[:count]
        batch, previous_gap = np.flatnonzero(needs_rerun[:count]), (max_recalls - recalls).mean()
        if previous_gap < RECALL_TOLERANCE / 10:
            break
        searcher = create_searcher(rows, k, search_index=search_index, effort=effort)
        result_rows, distances, bytes_read = queries.select(batch).run(searcher)
        new_costs = bytes_read + searcher.retry_count * rows.scan_bytes / len(batch)
        cost = cost * new_costs.sum() / costs[batch].sum() if cost else new_costs.mean()
        recalls[batch] = ground_truth.compute_recalls(batch, result_rows, distances)
        costs[batch] = new_costs
        bound = compute_recall_lower_bound(recalls)
        curve.append((k, effort, recalls.mean(), bound, cost))
        # Take a double step once a costly curve flattens, and half steps at a low recall, where it
        # bends most. With no vectors it bends so that interpolation overestimates the effort.
        is_flat = (max_recalls - recalls).mean() > 0.7 ** min(step, 1) * previous_gap
        if is_flat and cost > scan_bytes / 100 and effort > 4 * curve[0][EFFORT]:
            step = 2
        else:
            step = 0.5 if 0.5 < bound < 0.85 and rows.has_vectors else 1
        effort *= _EFFORT_GROWTH**step
    # Interpolation needs strictly increasing bounds, so each is capped by all the later ones.
    bounds = np.minimum.accumulate([point[LOWER_BOUND] for point in curve][::-1])[::-1]
    return [(*p[:LOWER_BOUND], bounds[i] + 1e-9 * i, p[COST]) for i, p in enumerate(curve)]
