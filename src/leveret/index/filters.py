"""Filters: the rows that a search may return, and what was measured about searching them."""

import math
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leveret.index.calibration import Calibration
from leveret.inputs.types import IdsLike
from leveret.kernels.simd import Longs
from leveret.store.ids import Ids, parse_ids, require_id_kind


class FilterHistory(NamedTuple):
    """A filter's scans and calibrations by (k, recall), valid until the index is recalibrated."""

    index_calibration: Calibration | None
    scan_counts: defaultdict[tuple[int, float], float]
    calibrations: dict[tuple[int, float], Calibration]


class Filter:
    """A reusable set of allowed rows for `allow=`, which stays correct as the index changes.

    Create one with `Index.filter`.

    Example:
        >>> index = lv.Index("euclidean")
        >>> index.add([[0.0], [1.0]])
        >>> odd = index.filter([1, 3])
        >>> index.add([[2.0], [3.0]])
        >>> index.search([0.0], allow=odd).ids.tolist()
        [1, 3]
    """

    max_row_count = math.inf  # finite only for a single-use filter, which may skip planning

    def __init__(self) -> None:
        self._match_cache: tuple[object, int, Longs] = None, 0, np.zeros(0, np.int64)
        self._history: FilterHistory | None = None

    def find_rows(self, ids: Ids, start: int) -> Longs:
        """Return the allowed rows from `start` on, including deleted ones."""
        raise NotImplementedError

    def get_matching_rows(self, ids: Ids) -> Longs:
        """Return every allowed row, testing only those that were appended since the last call."""
        row_epoch, tested_count, rows = self._match_cache
        if row_epoch is not ids.row_epoch or tested_count > ids.count:
            tested_count, rows = 0, rows[:0]
        if tested_count < ids.count:
            rows = np.concatenate([rows, self.find_rows(ids, tested_count)])
        self._match_cache = ids.row_epoch, ids.count, rows
        return rows

    def get_history(self, index_calibration: Calibration | None) -> FilterHistory:
        """Return the history under `index_calibration`, discarding that under any other."""
        if (history := self._history) is None or history.index_calibration is not index_calibration:
            history = self._history = FilterHistory(index_calibration, defaultdict(float), {})
        return history


class IdFilter(Filter):
    """A filter that allows `ids`, whether or not the index has them yet."""

    def __init__(self, ids: IdsLike, is_single_use: bool = False) -> None:
        super().__init__()
        self._keys = parse_ids(ids)[0]
        self.max_row_count = len(self._keys) if is_single_use else math.inf

    def find_rows(self, ids: Ids, start: int) -> Longs:
        require_id_kind(self._keys, ids.strings is not None, "allow")
        if start and len(self._keys) > ids.count - start:  # look up the shorter list of ids
            return start + np.flatnonzero(self._lookup.find_rows(ids.get_ids_from(start)) >= 0)
        rows = ids.find_rows(self._keys)
        return rows[rows >= start]

    @cached_property
    def _lookup(self) -> Ids:
        return Ids.from_values(self._keys, 0)
