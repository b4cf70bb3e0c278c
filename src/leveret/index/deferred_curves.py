"""Measure the recall curve of each k but the default when a search first needs it.

A stored calibration is always complete, so a loaded index never pauses for this.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from leveret.index.calibration import Calibration
from leveret.index.calibrator import measure_more_curves
from leveret.index.data import IndexData
from leveret.index.stopping_rule import TABLE_COLUMNS
from leveret.kernels.simd import Doubles


def get_curves(data: IndexData, k: int, threads: int) -> Calibration | None:
    """Return a calibration of `data` that has the curves from which that of `k` is interpolated."""
    if (calibration := data.calibration) is None or (deferred := calibration.deferred) is None:
        return calibration
    ks = sorted({*deferred.ks, *calibration.ks})
    if k > ks[-1]:
        return calibration
    adjacent_ks = max(other for other in ks if other <= k), min(other for other in ks if other >= k)
    return _add_curves(data, calibration, adjacent_ks, threads)


def complete_curves(data: IndexData, threads: int) -> IndexData:
    """Return `data` with every curve."""
    if (calibration := data.calibration) is None or (deferred := calibration.deferred) is None:
        return data
    return replace(data, calibration=_add_curves(data, calibration, deferred.ks, threads))


def _add_curves(data: IndexData, base: Calibration, ks: Iterable[int], threads: int) -> Calibration:
    deferred, search_index = base.deferred, data.search_index
    assert deferred is not None and base.rule is not None and search_index is not None
    if not (key := frozenset(ks).intersection(deferred.ks)):
        return base
    if key in deferred.merged:  # with no lock, which another k may hold for seconds
        return deferred.merged[key]
    with deferred.lock():
        if missing := key - deferred.measured.keys():
            arguments = data.rows, search_index, data.sample_matrix, threads, base.rule
            measured = measure_more_curves(*arguments, missing)
            # A k has no curve if deletes or duplicates have left too few rows for it.
            deferred.measured.update({k: measured.get(k, (np.zeros(0),) * 2) for k in missing})
        curves, params = zip(*(deferred.measured[k] for k in key), strict=True)
        rule = replace(base.rule, table=_merge_tables([base.rule.table, *params], TABLE_COLUMNS))
        table = _merge_tables([base.table, *curves], 5)
        return deferred.merged.setdefault(key, replace(base, table=table, rule=rule, deferred=None))


def _merge_tables(tables: list[Doubles], column_count: int) -> Doubles:
    """Return the rows of flat `tables`, sorted by their first column, which is k."""
    rows = np.concatenate(tables).reshape(-1, column_count)
    return rows[np.argsort(rows[:, 0], kind="stable")].ravel()
